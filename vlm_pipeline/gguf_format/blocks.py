"""GGUF's block formats, taken apart into their codes and scales."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import Tensor

Bytes = NDArray[np.uint8]
Halves = NDArray[np.float16]
HALF_TYPES = (Type.F16, Type.BF16)


@dataclass(frozen=True)
class Format:
    """A group of weights has one 16-bit scale, and perhaps a minimum. If it has several blocks, each has whole
    multipliers for them. weight = scale * code + minimum; without a minimum, scale * (code - 2 ** (bits - 1))."""

    name: str
    bits: int
    has_minimum: bool = False
    group: int = 32
    block: int = 32

    @property
    def blocks(self) -> int:
        return self.group // self.block


@dataclass(frozen=True)
class Groups:
    """Each array has a row for each group."""

    codes: Bytes  # one a byte
    scales: Halves
    minima: Halves | None = None
    scale_multipliers: NDArray[np.int8] | None = None
    minimum_multipliers: NDArray[np.int8] | None = None

    def block_scales(self) -> Floats:
        return _per_block(self.scales, self.scale_multipliers)

    def block_centres(self, format: Format) -> Floats | None:
        """The weight that the middle code stands for, unless that is always zero."""
        if self.minima is None:
            return None
        return _per_block(self.minima, self.minimum_multipliers) + (1 << (format.bits - 1)) * self.block_scales()


def format_of(tensor: Tensor) -> Format:
    return FORMATS.get(tensor.type, FORMATS[Type.Q8_0])


def unpack(tensor: Tensor, raw: Bytes) -> Groups:
    """`raw` is some of the tensor's rows. A type without a format here is rounded to Q8_0."""
    kind = tensor.type
    if kind not in FORMATS:
        kind, raw = Type.Q8_0, quants.quantize(tensor.dequantise(raw), Type.Q8_0)
    return _UNPACKERS[kind](raw.reshape(-1, GGML_QUANT_SIZES[kind][1]))


def _per_block(per_group: Halves, multipliers: NDArray[np.int8] | None) -> Floats:
    values = per_group.astype(np.float32)
    return values if multipliers is None else values * multipliers


def _half(groups: Bytes, at: int) -> Halves:
    return groups[:, at : at + 2].copy().view(np.float16)


def _fields(packed: Bytes, run: int, bits: int) -> Bytes:
    """ggml stores the lowest field of `run` bytes first, then their next field, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(len(packed), -1)


def stacked(low: Bytes, high: Bytes) -> Bytes:
    """`high` above the four bits of `low`."""
    return low | (high << np.uint8(4))


def _five_bits(groups: Bytes, at: int) -> Bytes:
    return stacked(_fields(groups[:, at + 4 :], 16, 4), _fields(groups[:, at : at + 4], 1, 1))


def _k_quant(groups: Bytes, codes: Bytes) -> Groups:
    # Twelve bytes hold a 6-bit scale and a 6-bit minimum for each of eight blocks.
    low_scales, low_minima, rest = groups[:, 4:8], groups[:, 8:12], groups[:, 12:16]
    scales = np.hstack([low_scales & 63, (rest & 15) | (low_scales >> 6 << 4)]).view(np.int8)
    minima = np.hstack([low_minima & 63, (rest >> 4) | (low_minima >> 6 << 4)]).view(np.int8)
    return Groups(codes, _half(groups, 0), -_half(groups, 2), scales, minima)


def _q6_k(groups: Bytes) -> Groups:
    codes = stacked(_fields(groups[:, :128], 64, 4), _fields(groups[:, 128:192], 32, 2))
    return Groups(codes, _half(groups, 208), scale_multipliers=groups[:, 192:208].view(np.int8))


FORMATS = {
    Type.Q8_0: Format("Q8_0", 8),
    Type.Q4_0: Format("Q4_0", 4),
    Type.Q4_1: Format("Q4_1", 4, has_minimum=True),
    Type.Q5_0: Format("Q5_0", 5),
    Type.Q5_1: Format("Q5_1", 5, has_minimum=True),
    Type.Q4_K: Format("Q4_K", 4, has_minimum=True, group=256),
    Type.Q5_K: Format("Q5_K", 5, has_minimum=True, group=256),
    Type.Q6_K: Format("Q6_K", 6, group=256, block=16),
}
_UNPACKERS: dict[Type, Callable[[Bytes], Groups]] = {
    Type.Q8_0: lambda g: Groups(g[:, 2:] ^ np.uint8(128), _half(g, 0)),
    Type.Q4_0: lambda g: Groups(_fields(g[:, 2:], 16, 4), _half(g, 0)),
    Type.Q4_1: lambda g: Groups(_fields(g[:, 4:], 16, 4), _half(g, 0), _half(g, 2)),
    Type.Q5_0: lambda g: Groups(_five_bits(g, 2), _half(g, 0)),
    Type.Q5_1: lambda g: Groups(_five_bits(g, 4), _half(g, 0), _half(g, 2)),
    Type.Q4_K: lambda g: _k_quant(g, _fields(g[:, 16:], 32, 4)),
    Type.Q5_K: lambda g: _k_quant(g, stacked(_fields(g[:, 48:], 32, 4), _fields(g[:, 16:48], 32, 1))),
    Type.Q6_K: _q6_k,
}
