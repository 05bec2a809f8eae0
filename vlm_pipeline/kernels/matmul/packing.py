"""Weight packing for the matmul kernels: 16 outputs side by side, in as many bits as the file has.

A panel is a run of groups. Each holds its scales, minima and their multipliers, and then its blocks' codes.
A vector has a pair of 16-bit lanes for each of 8 or 16 outputs: one for even inputs and one for odd. The codes of a
lane are packed end to end, so that a pair of shifts draws one code for every lane.
"""

from dataclasses import dataclass

import numpy as np

from vlm_pipeline.gguf_format.blocks import Bytes, Format, Groups

OUTPUTS = 16
TOGETHER = 2  # panels that the kernels for prompts take at once
# Their bounds on a row of whole numbers. Four entries add up within 16 bits, as Strassen's and Winograd's schemes need.
# A product of two rows is at most that of their lengths, and so fits 32 bits.
LARGEST, LONGEST = 8000, 45000
WORD_BITS = 16
WORD_BYTES = 4 * OUTPUTS  # one 16-bit word of every lane


@dataclass(frozen=True)
class Offsets:
    """Where a group's parts start, in bytes."""

    minima: int
    scale_multipliers: int
    minimum_multipliers: int
    codes: int
    block_bytes: int
    group_bytes: int

    @classmethod
    def of(cls, format: Format) -> "Offsets":
        kinds, halves = 1 + format.has_minimum, 2 * OUTPUTS
        multipliers = format.blocks * OUTPUTS if format.blocks > 1 else 0
        codes, block_bytes = kinds * (halves + multipliers), format.block * format.bits * OUTPUTS // 8
        first = kinds * halves
        return cls(halves, first, first + multipliers, codes, block_bytes, codes + format.blocks * block_bytes)


def pack(format: Format, groups: Groups, rows: int) -> Bytes:
    """(panels, bytes). Rows are added up to a whole number of `TOGETHER` panels, and give zeros."""
    headers = (groups.scales, groups.minima, groups.scale_multipliers, groups.minimum_multipliers)
    parts = [_side_by_side(part, rows) for part in headers if part is not None]
    # Without a minimum the kernel reads signed codes.
    codes = groups.codes if format.has_minimum else groups.codes ^ np.uint8(1 << (format.bits - 1))
    words = _end_to_end(codes.reshape(-1, format.block // 2, 2), format.bits)
    parts.append(_side_by_side(words.view(np.uint32).reshape(len(codes), -1), rows))
    return np.concatenate(parts, axis=2).reshape(len(parts[0]), -1)


def pack_halves(raw: Bytes) -> Bytes:
    """Rows of 16-bit floats as (panels, bytes). They need no groups: a panel has 16 weights for each input in turn."""
    return _side_by_side(raw.view(np.uint16), len(raw))[:, 0]


def units(format: Format, groups: Groups, rows: int) -> np.typing.NDArray[np.float32]:
    """For each row, the finest step in which its weights stay within `LARGEST` and `LONGEST`."""
    middle, scales, centres = 1 << (format.bits - 1), groups.block_scales(), groups.block_centres(format)
    codes = (groups.codes - np.uint8(middle)).view(np.int8).reshape(*scales.shape, -1)
    squares = np.einsum("gbi,gbi->gb", codes, codes, dtype=np.int32) * scales**2
    reach = np.abs(scales) * middle
    if centres is not None:
        squares += (2 * codes.sum(axis=2, dtype=np.int32) * scales + format.block * centres) * centres
        reach += np.abs(centres)
    length = np.sqrt(np.maximum(squares.reshape(rows, -1).sum(axis=1), 0))
    steps = np.maximum(reach.reshape(rows, -1).max(axis=1) / LARGEST, length / LONGEST)
    return np.pad(np.where(steps == 0, 1, steps).astype(np.float32), (0, _spare(rows)), constant_values=1)


def _spare(rows: int) -> int:
    return -rows % (TOGETHER * OUTPUTS)


def _end_to_end(pairs: Bytes, bits: int) -> np.typing.NDArray[np.uint16]:
    """(blocks, pairs, 2) codes as (blocks, words, 2), lowest bits first."""
    words = np.zeros((pairs.shape[1] * bits // WORD_BITS, len(pairs), 2), np.uint16)
    for pair, column in enumerate(_swapped(pairs.view(np.uint16))):
        codes = column.view(np.uint8).astype(np.uint16)
        word, shift = divmod(pair * bits, WORD_BITS)
        words[word] |= codes << np.uint16(shift)
        if shift + bits > WORD_BITS:
            words[word + 1] |= codes >> np.uint16(WORD_BITS - shift)
    return _swapped(words.view(np.uint32)).view(np.uint16)


def _swapped(items: np.typing.NDArray[np.unsignedinteger]) -> np.typing.NDArray[np.unsignedinteger]:
    return np.ascontiguousarray(items.swapaxes(0, 1))


def _side_by_side(items: np.typing.NDArray[np.generic], rows: int) -> Bytes:
    """(rows * groups, items) as (panels, groups, bytes), with each item of 16 rows together."""
    by_row = np.pad(items.reshape(rows, -1, items.shape[1]), [(0, _spare(rows)), (0, 0), (0, 0)])
    panels = by_row.reshape(-1, OUTPUTS, *by_row.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(panels).reshape(*panels.shape[:2], -1).view(np.uint8)
