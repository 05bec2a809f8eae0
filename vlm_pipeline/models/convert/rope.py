"""A checkpoint's rotary positions in GGUF's terms."""

import math
from typing import Any

import numpy as np

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.models.convert.vocabulary import OTHER_ROUTE

# Dynamic scaling only starts beyond the trained context, which is never exceeded. Llama 3's is a tensor.
UNSCALED = ("default", "mrope", "dynamic", "llama3")
SCALED = ("linear", "yarn")
# What transformers assumes where a configuration says nothing.
DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2vl": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    "qwen3vl": {"rope_theta": 5e5, "mrope_section": [24, 20, 20]},
    "qwen35": {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}


def rope_parameters(config: dict[str, Any], architecture: str) -> dict[str, Any]:
    """One dictionary, wherever the version of transformers that saved `config` put each value."""
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    inner = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 1} | DEFAULTS.get(architecture, {}) | outer | inner
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    if rope["rope_type"] not in UNSCALED + SCALED:
        raise ModelError(f"The checkpoint uses {rope['rope_type']} RoPE scaling. {OTHER_ROUTE}")
    return rope


def rope_metadata(rope: dict[str, Any], head_size: int) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope["partial_rotary_factor"]),
    }
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if rope["rope_type"] not in SCALED:
        return keys
    keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if trained := rope.get("original_max_position_embeddings"):
        keys["rope.scaling.original_context_length"] = trained
    return keys | {f"rope.scaling.yarn_{key}": float(rope[key]) for key in ("beta_fast", "beta_slow") if key in rope}


def llama3_divisors(rope: dict[str, Any], pairs: int) -> Floats:
    """Pairs that turned often in training keep their frequency, slow ones are stretched, and the rest blend."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(pairs) / pairs)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
