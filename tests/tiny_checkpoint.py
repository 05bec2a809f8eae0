"""A text-only Llama checkpoint of a few kilobytes, made without torch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import pre_tokenizers

WIDTH = 64


def write_checkpoint(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "</s>"]
    layer = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    shapes = {"embed_tokens": (len(tokens), WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.0.{name}": (WIDTH, WIDTH) for name in layer}
    shapes |= {f"layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    random = np.random.default_rng(seed)
    weights = {
        f"model.{name}.weight": random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    files = {
        "config.json": {
            "model_type": "llama",
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
        "tokenizer_config.json": {"eos_token": "</s>"},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": len(tokens) - 1, "content": "</s>", "special": True, **flags}],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
            "model": {"type": "BPE", "vocab": {text: at for at, text in enumerate(tokens)}, "merges": ["a b"]},
        },
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder
