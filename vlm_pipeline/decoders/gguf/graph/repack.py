"""GGUF's block formats, rearranged for ONNX Runtime's MatMulNBits without rounding again."""

from dataclasses import dataclass, replace

import numpy as np

from vlm_pipeline.gguf_format.blocks import Bytes, Floats, format_of, stacked, unpack
from vlm_pipeline.gguf_format.reader import Tensor


@dataclass(frozen=True)
class Blocks:
    """weight = scale * (code - 2 ** (bits - 1)) + offset."""

    codes: Bytes  # (rows, blocks, block size), one code a byte
    bits: int
    scales: Floats  # (rows, blocks)
    offsets: Floats | None = None  # (rows, blocks)

    def packed(self) -> Bytes:
        return self.codes if self.bits == 8 else stacked(self.codes[..., 0::2], self.codes[..., 1::2])

    def widened(self) -> "Blocks":
        """Join neighbouring blocks if they share their scales, as vlm's own Q8_0 does: it runs faster."""
        rows, count, size = self.codes.shape
        if self.offsets is not None or count % 2 or not np.array_equal(self.scales[:, 0::2], self.scales[:, 1::2]):
            return self
        return replace(self, codes=self.codes.reshape(rows, -1, 2 * size), scales=self.scales[:, 0::2])


def repack(tensor: Tensor, raw: Bytes) -> Blocks:
    """`raw` is some of the tensor's rows. The operator has 4 and 8 bits, so 5 and 6 become 8."""
    format, groups = format_of(tensor), unpack(tensor, raw)
    scales, centres = groups.block_scales().reshape(len(raw), -1), groups.block_centres(format)
    bits = 4 if format.bits == 4 else 8
    # Centred codes keep the activations' rounding error small.
    codes = groups.codes + np.uint8((1 << (bits - 1)) - (1 << (format.bits - 1)))
    offsets = None if centres is None else centres.reshape(scales.shape)
    return Blocks(codes.reshape(*scales.shape, -1), bits, scales, offsets)
