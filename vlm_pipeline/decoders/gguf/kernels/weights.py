"""Reads weights in the layout of `panels`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from vlm_pipeline.decoders.gguf.blocks import Format
from vlm_pipeline.decoders.gguf.kernels.panels import OUTPUTS, WORD_BITS, WORD_BYTES, Offsets
from vlm_pipeline.runtime.native.code import CACHE_LINE, F16, I8, LANES, SHORTS, VECTOR_BYTES, Operand, Value, vector

HALVES = range(OUTPUTS // LANES)  # a panel is two vectors wide
PANEL_ROW = 4 * OUTPUTS  # bytes of a float, or of a pair of 16-bit codes, for each output
AHEAD = 2048  # bytes by which prefetching leads


@dataclass(frozen=True)
class Block:
    """One block of a panel."""

    format: Format
    group: Value
    index: Value  # within the group
    first_input: Value

    def codes(self, pair: int, half: int) -> Value:
        offsets, bits = Offsets.of(self.format), self.format.bits
        word, shift = divmod(pair * bits, WORD_BITS)
        at = self.group + self.index * offsets.block_bytes + (offsets.codes + word * WORD_BYTES + half * VECTOR_BYTES)
        spare = WORD_BITS - shift - bits
        if spare >= 0:
            topmost = at.load(SHORTS) << spare
        else:
            low = at.load(SHORTS).shifted_right(-spare, signed=False)
            topmost = low | (at + WORD_BYTES).load(SHORTS) << (WORD_BITS + spare)
        return topmost.shifted_right(WORD_BITS - bits, signed=not self.format.has_minimum)

    def scales(self, half: int) -> Value:
        return self._factors(0, Offsets.of(self.format).scale_multipliers, half)

    def minima(self, half: int) -> Value:
        offsets = Offsets.of(self.format)
        return self._factors(offsets.minima, offsets.minimum_multipliers, half)

    def in_panel_after(self, panel_bytes: Value) -> "Block":
        return replace(self, group=self.group + panel_bytes)

    def prefetch_ahead(self) -> None:
        share = -(-Offsets.of(self.format).group_bytes // self.format.blocks)
        for line in range(0, share, CACHE_LINE):
            (self.group + self.index * share + (AHEAD + line)).prefetch()

    def _factors(self, halves: int, multipliers: int, half: int) -> Value:
        factors = (self.group + (halves + half * LANES * 2)).load(vector(F16)).to_float()
        if self.format.blocks == 1:
            return factors
        return factors * (self.group + self.index * OUTPUTS + (multipliers + half * LANES)).load(vector(I8)).to_float()


def in_rows(rows: Value, row: Operand, half: int = 0) -> Value:
    """An address in a table that is as wide as a panel."""
    return rows + row * PANEL_ROW + half * VECTOR_BYTES


def group_at(format: Format, panel: Value, first_input: Value) -> Value:
    return panel + first_input // format.group * Offsets.of(format).group_bytes


@contextmanager
def each_block(format: Format, panel: Value, start: Value, stop: Value) -> Iterator[Block]:
    """A loop over the blocks of these inputs."""
    code = panel.code
    with code.loop(start // format.group, stop // format.group) as group:
        address, first = panel + group * Offsets.of(format).group_bytes, group * format.group
        if format.blocks == 1:
            yield Block(format, address, code.value(0), first)
        else:
            with code.loop(0, format.blocks) as index:
                yield Block(format, address, index, first + index * format.block)
