"""Rotary position tables, computed once."""

import math

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.config import DecoderConfig, size
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile


class Rope:
    def __init__(self, file: GgufFile, config: DecoderConfig, context: int) -> None:
        frequencies, gain = _frequencies(file, config)
        angles = np.outer(np.arange(context, dtype=np.float32), frequencies.astype(np.float32))
        self._cos, self._sin = np.cos(angles) * np.float32(gain), np.sin(angles) * np.float32(gain)
        self._pairs = np.arange(len(frequencies))
        self._axes = _axes(file, len(frequencies))

    @property
    def is_spatial(self) -> bool:
        return bool(self._axes.any())

    def rows(self, positions: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """(tokens, 3) positions in time, height and width -> (tokens, pairs) cosines and sines."""
        index = positions[:, self._axes], self._pairs
        return self._cos[index], self._sin[index]


def _frequencies(file: GgufFile, config: DecoderConfig) -> tuple[NDArray[np.float64], float]:
    prefix, pairs = f"{file.architecture}.rope", np.arange(config.rotary_size // 2)
    base = file.get(f"{prefix}.freq_base", float, 10000.0)
    factor = file.get(f"{prefix}.scaling.factor", float, 0.0) or file.get(f"{prefix}.scale_linear", float, 0.0) or 1.0
    kind = file.get(f"{prefix}.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn") or not (base > 1 and factor > 0):
        raise ModelError(
            f"{file.path} asks for RoPE scaling {kind!r} by {factor} on base {base}, which is not supported. "
            "Use a model with no, linear, YaRN or Llama 3 scaling."
        )
    frequencies = float(base) ** (-pairs / len(pairs))
    if "rope_freqs.weight" in file.tensors:  # Llama 3's scaling
        frequencies /= file.tensor("rope_freqs.weight", len(pairs)).floats()
    if kind != "yarn":
        return frequencies / (factor if kind == "linear" else 1), 1.0
    trained = size(file, "rope.scaling.original_context_length", config.context)

    def pair_that_turns(key: str, default: float) -> float:
        turns = file.get(f"{prefix}.scaling.{key}", float, default)
        return len(pairs) * math.log(trained / (2 * math.pi * turns), base)

    # Fast pairs keep their frequency, slow ones are stretched, and those between are blended.
    first = max(math.floor(pair_that_turns("yarn_beta_fast", 32.0)), 0)
    last = min(math.ceil(pair_that_turns("yarn_beta_slow", 1.0)), config.rotary_size - 1)
    stretched = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
    return frequencies * (1 - stretched + stretched / factor), 1 + 0.1 * math.log(max(factor, 1))


def _axes(file: GgufFile, pairs: int) -> NDArray[np.int64]:
    """Which of time, height and width turns each pair."""
    axes = np.zeros(pairs, np.int64)
    if (layout := architecture_of(file).mrope) is None:
        return axes
    time, height, width = np.resize(file.get(f"{file.architecture}.rope.dimension_sections", np.ndarray), 3)
    if layout == "interleaved":
        axes[1 : 3 * height : 3], axes[2 : 3 * width : 3] = 1, 2
    else:
        axes[time : time + height], axes[time + height :] = 1, 2
    return axes
