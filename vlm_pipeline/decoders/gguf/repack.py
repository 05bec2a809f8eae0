"""GGUF's block formats, rearranged for ONNX Runtime's MatMulNBits without rounding again."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.file import Tensor

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Blocks:
    """weight = scale * (code - 2 ** (bits - 1)) + offset."""

    codes: Bytes  # (rows, blocks, block size), one code a byte
    bits: int
    scales: Floats  # (rows, blocks)
    offsets: Floats | None = None  # (rows, blocks)

    def packed(self) -> Bytes:
        return self.codes if self.bits == 8 else _stacked(self.codes[..., 0::2], self.codes[..., 1::2])

    def widened(self) -> "Blocks":
        """Join neighbouring blocks if they share their scales, as vlm's own Q8_0 does: it runs faster."""
        rows, count, size = self.codes.shape
        if self.offsets is not None or count % 2 or not np.array_equal(self.scales[:, 0::2], self.scales[:, 1::2]):
            return self
        return replace(self, codes=self.codes.reshape(rows, -1, 2 * size), scales=self.scales[:, 0::2])


def repack(tensor: Tensor, raw: Bytes) -> Blocks:
    """`raw` is some of the tensor's rows."""
    if tensor.type in UNPACKERS:
        flat = UNPACKERS[tensor.type](raw.reshape(-1, GGML_QUANT_SIZES[tensor.type][1]))
    else:
        flat = _round_to_8_bits(tensor.dequantise(raw).reshape(-1, 32))
    scales = flat.scales.reshape(len(raw), -1)
    offsets = None if flat.offsets is None else flat.offsets.reshape(scales.shape)
    return Blocks(flat.codes.reshape(*scales.shape, -1), flat.bits, scales, offsets)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _fields(packed: Bytes, run: int, bits: int) -> Bytes:
    """ggml stores the lowest field of `run` bytes first, then their next field, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(len(packed), -1)


def _stacked(low: Bytes, high: Bytes) -> Bytes:
    """`high` above the four bits of `low`."""
    return low | (high << np.uint8(4))


def _unsigned(codes: Bytes, bits: int, scales: Floats, lowest: Floats) -> Blocks:
    """weight = scale * code + lowest. Codes are centred, which keeps the activations' rounding error small."""
    middle = 1 << (bits - 1)
    offsets = (lowest + middle * scales).astype(np.float32)
    return (
        Blocks(codes, 4, scales, offsets) if bits == 4 else Blocks(codes + np.uint8(128 - middle), 8, scales, offsets)
    )


def _five_bits(blocks: Bytes, at: int) -> Bytes:
    return _stacked(_fields(blocks[:, at + 4 :], 16, 4), _fields(blocks[:, at : at + 4], 1, 1))


def _k_quant(blocks: Bytes, codes: Bytes, bits: int) -> Blocks:
    # Twelve bytes hold a 6-bit scale and a 6-bit minimum for each of eight sub-blocks.
    low_scales, low_minima, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([low_scales & 63, (rest & 15) | (low_scales >> 6 << 4)])
    minima = np.hstack([low_minima & 63, (rest >> 4) | (low_minima >> 6 << 4)])
    return _unsigned(codes, bits, _half(blocks, 0) * scales, -_half(blocks, 2) * minima)


def _q6_k(blocks: Bytes) -> Blocks:
    codes = _stacked(_fields(blocks[:, :128], 64, 4), _fields(blocks[:, 128:192], 32, 2))
    return Blocks(codes + np.uint8(96), 8, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _round_to_8_bits(values: Floats) -> Blocks:
    scales = np.abs(values).max(axis=1, keepdims=True) / 127
    return Blocks((np.rint(values / np.where(scales, scales, 1)) + 128).astype(np.uint8), 8, scales)


UNPACKERS: dict[Type, Callable[[Bytes], Blocks]] = {
    Type.Q8_0: lambda b: Blocks(b[:, 2:] ^ np.uint8(128), 8, _half(b, 0)),
    Type.Q4_0: lambda b: Blocks(_fields(b[:, 2:], 16, 4), 4, _half(b, 0)),
    Type.Q4_1: lambda b: _unsigned(_fields(b[:, 4:], 16, 4), 4, _half(b, 0), _half(b, 2)),
    Type.Q5_0: lambda b: Blocks(_five_bits(b, 2) + np.uint8(112), 8, _half(b, 0)),
    Type.Q5_1: lambda b: _unsigned(_five_bits(b, 4), 5, _half(b, 0), _half(b, 2)),
    Type.Q4_K: lambda b: _k_quant(b, _fields(b[:, 16:], 32, 4), 4),
    Type.Q5_K: lambda b: _k_quant(b, _stacked(_fields(b[:, 48:], 32, 4), _fields(b[:, 16:48], 32, 1)), 5),
    Type.Q6_K: _q6_k,
}
