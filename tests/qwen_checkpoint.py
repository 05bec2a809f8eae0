"""Writes random-weight checkpoints in Qwen3-VL's layout, of any size, without holding them in memory."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

NOISE_WEIGHTS = 4_000_037  # repeated to fill large tensors; a prime, so that no two rows are equal
MARKERS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}<|im_start|>assistant{{ '\n' }}"
)
QWEN3_VL_2B: dict[str, Any] = {
    "model_type": "qwen3_vl",
    "tie_word_embeddings": True,
    "text_config": {
        "model_type": "qwen3_vl_text",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_theta": 5000000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
    },
    "vision_config": {
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "out_hidden_size": 2048,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [5, 11, 17],
    },
}
Shapes = Iterator[tuple[str, tuple[int, ...]]]


def decoder_shapes(config: dict[str, Any]) -> Shapes:
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        **{f"self_attn.{part}_norm": (head,) for part in "qk"},
        **{f"self_attn.{part}_proj": (keys, width) for part in "kv"},
        "self_attn.q_proj": (queries, width),
        "self_attn.o_proj": (width, queries),
        **{f"mlp.{part}_proj": (inner, width) for part in ("gate", "up")},
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return ((f"model.language_model.{name}.weight", shape) for name, shape in shapes.items())


def encoder_shapes(config: dict[str, Any]) -> Shapes:
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    merged = width * config["spatial_merge_size"] ** 2
    block = {
        "norm1": (width,),
        "norm2": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.linear_fc1": (inner, width),
        "mlp.linear_fc2": (width, inner),
    }
    merger = {"norm": (merged,), "linear_fc1": (merged, merged), "linear_fc2": (config["out_hidden_size"], merged)}
    groups = {
        "patch_embed": {"proj": (width, 3, 2, patch, patch)},
        **{f"blocks.{index}": block for index in range(config["depth"])},
        **{f"deepstack_merger_list.{index}": merger for index in range(len(config["deepstack_visual_indexes"]))},
        "merger": merger | {"norm": (width,)},
    }
    yield "model.visual.pos_embed.weight", (config["num_position_embeddings"], width)
    for group, layers in groups.items():
        for name, shape in layers.items():
            yield f"model.visual.{group}.{name}.weight", shape
            yield f"model.visual.{group}.{name}.bias", shape[:1]


def write_weights(path: Path, shapes: dict[str, tuple[int, ...]], seed: int) -> None:
    """bfloat16 safetensors, one tensor in memory at a time."""
    ends = np.cumsum([0, *(2 * math.prod(shape) for shape in shapes.values())]).tolist()
    table = {
        name: {"dtype": "BF16", "shape": shape, "data_offsets": ends[index : index + 2]}
        for index, (name, shape) in enumerate(shapes.items())
    }
    header, random = json.dumps(table).encode(), np.random.default_rng(seed)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name, shape in shapes.items():
            noise = random.standard_normal(min(math.prod(shape), NOISE_WEIGHTS), np.float32)
            if len(shape) > 1:
                noise /= math.sqrt(math.prod(shape[1:]))
            else:
                noise = noise / 10 + name.endswith("weight")
            file.write(np.resize(noise.astype(ml_dtypes.bfloat16).view(np.uint16), shape).data)


def write_checkpoint(folder: Path, config: dict[str, Any], seed: int = 0, shapes: Any = None) -> Path:
    """A checkpoint in Qwen3-VL's layout, unless other `shapes` are given, with a tokenizer of single bytes."""
    folder.mkdir(parents=True)
    shapes = shapes or dict([*decoder_shapes(config["text_config"]), *encoder_shapes(config["vision_config"])])
    write_weights(folder / "model.safetensors", shapes, seed)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate([*alphabet, "no"])}, [("n", "o")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    for name, content in {
        "config": config,
        "preprocessor_config": {"size": size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "tokenizer_config": {"eos_token": "<|im_end|>"},
        "chat_template": {"chat_template": TEMPLATE},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")
    return folder
