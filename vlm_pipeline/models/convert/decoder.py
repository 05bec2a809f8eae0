"""A checkpoint's language model as a standard GGUF."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.models.convert import delta_net
from vlm_pipeline.models.convert.checkpoint import Checkpoint
from vlm_pipeline.models.convert.rope import llama3_divisors, rope_metadata, rope_parameters
from vlm_pipeline.models.convert.tensors import Contents, Entry, renamed
from vlm_pipeline.models.convert.vocabulary import vocabulary_metadata
from vlm_pipeline.options.model import Quant

# The language model's `model_type`, and its architecture in GGUF.
ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2_5_vl": "qwen2vl",
    "qwen2_5_vl_text": "qwen2vl",
    "qwen3": "qwen3",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_5_text": "qwen35",
}
PREFIX = re.compile(r"(?:model\.|text_model\.|language_model\.)*(?=layers\.|embed_tokens\.|norm\.|lm_head\.)")
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    r"layers\.(\d+)\.input_layernorm": r"blk.\1.attn_norm",
    r"layers\.(\d+)\.self_attn\.([qkv])_proj": r"blk.\1.attn_\2",
    r"layers\.(\d+)\.self_attn\.([qk])_norm": r"blk.\1.attn_\2_norm",
    r"layers\.(\d+)\.self_attn\.o_proj": r"blk.\1.attn_output",
    r"layers\.(\d+)\.post_attention_layernorm": r"blk.\1.ffn_norm",
    r"layers\.(\d+)\.mlp\.(gate|up|down)_proj": r"blk.\1.ffn_\2",
}
# In generation_config.json, and under general.sampling in GGUF.
SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
PENALTIES = {"repetition_penalty": "penalty_repeat"}


def text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    return dict(config.get("text_config") or config.get("llm_config") or config)


def decoder_contents(checkpoint: Checkpoint, quant: Quant) -> Contents:
    config = text_config(checkpoint)
    architecture = ARCHITECTURES[config.get("model_type", "llama")]
    if config.get("use_sliding_window"):
        raise ModelError(f"{checkpoint.folder} uses sliding-window attention, which is not supported. Use another.")
    names = _names(checkpoint, NAMES | (delta_net.NAMES if architecture == "qwen35" else {}))
    vocabulary, width = checkpoint.shapes[names["token_embd.weight"]]
    sizes, rope = _sizes(config, width), rope_parameters(config, architecture)
    head_size = sizes["attention.key_length"]
    sizes |= rope_metadata(rope, head_size) | {"vocab_size": vocabulary}
    if architecture == "qwen35":
        sizes |= delta_net.metadata(config)
    if tapped := checkpoint.config.get("vision_config", {}).get("deepstack_visual_indexes"):
        sizes["n_deepstack_layers"] = len(tapped)
    entries = []
    for name, source in names.items():
        shape = checkpoint.shapes[source]
        entries.append(_adapt(Entry(name, source, _type(shape, name, quant)), shape, architecture, config, head_size))
    if rope["rope_type"] == "llama3":
        divisors = llama3_divisors(rope, sizes["rope.dimension_count"] // 2)
        entries.append(Entry("rope_freqs.weight", "", values=divisors, shape=divisors.shape))
    metadata = {
        "general.architecture": architecture,
        "general.file_type": int(LlamaFileType["ALL_F32" if quant == "f32" else f"MOSTLY_{quant.upper()}"]),
        "general.quantization_version": 2,
        **_sampling(checkpoint.json("generation_config.json")),
        **{f"{architecture}.{key}": value for key, value in sizes.items()},
        **vocabulary_metadata(checkpoint, vocabulary),
    }
    return Contents(metadata, entries)


def _sampling(settings: dict[str, Any]) -> dict[str, float]:
    """What the publisher recommends. One who turns sampling off may still leave a temperature in the file."""
    names = PENALTIES if settings.get("do_sample") is False else SAMPLING | PENALTIES
    stated = {new: settings[old] for old, new in names.items() if settings.get(old) is not None}
    values = ({"temp": 1} if settings.get("do_sample") else {}) | stated
    return {f"general.sampling.{key}": int(value) if key == "top_k" else float(value) for key, value in values.items()}


def _names(checkpoint: Checkpoint, rules: dict[str, str]) -> dict[str, str]:
    """The source of each GGUF tensor. The encoder and multi-token prediction layers have other prefixes."""
    sources = {
        name[prefix.end() :]: name
        for name in checkpoint.shapes
        if (prefix := PREFIX.match(name)) and not name.endswith("inv_freq")
    }
    return {new: sources[old] for old, new in renamed(sources, rules).items()}


def _sizes(config: dict[str, Any], width: int) -> dict[str, Any]:
    # Saved configurations leave out what equals transformers' defaults for Llama.
    heads = config.get("num_attention_heads", 32)
    head_size = config.get("head_dim") or width // heads
    return {
        "block_count": config.get("num_hidden_layers", 32),
        "context_length": config.get("max_position_embeddings", 2048),
        "embedding_length": width,
        "feed_forward_length": config.get("intermediate_size", 11008),
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
    }


def _type(shape: tuple[int, ...], name: str, quant: Quant) -> Type:
    if len(shape) != 2:
        return Type.F32
    if quant in ("q8_0", "q4_0") and shape[1] % 32:
        return Type.F16
    # Small models suffer most from rounding these two, so llama.cpp spares them too.
    return Type.Q8_0 if quant == "q4_0" and not name.startswith("blk.") else Type[quant.upper()]


def _adapt(entry: Entry, shape: tuple[int, ...], architecture: str, config: dict[str, Any], head_size: int) -> Entry:
    if architecture == "llama" and re.search(r"\.attn_[qk]\.", entry.name):
        return replace(entry, change=partial(_interleave, head_size=head_size))
    return delta_net.adapt(entry, shape, config) if architecture == "qwen35" else entry


def _interleave(weights: Floats, head_size: int) -> Floats:
    """transformers rotates a head's two halves against each other; GGUF's llama rotates neighbours."""
    halves = weights.reshape(-1, 2, head_size // 2, math.prod(weights.shape[1:]))
    return np.swapaxes(halves, 1, 2).reshape(weights.shape)
