"""Reads weights in the layout of `packing`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from vlm_pipeline.gguf_format.blocks import Format
from vlm_pipeline.kernels.jit.code import CACHE_LINE, F16, I8, Code, Operand, Value, vector
from vlm_pipeline.kernels.jit.vectors import rounded
from vlm_pipeline.kernels.jit.x86 import doubled, multiply_fractions
from vlm_pipeline.kernels.matmul.packing import OUTPUTS, WORD_BITS, WORD_BYTES, Offsets

PANEL_ROW = 4 * OUTPUTS  # bytes of a float, or of a pair of 16-bit codes, for each output
AHEAD = 2048  # bytes by which prefetching leads in a single stream


@dataclass(frozen=True)
class WeightBlock:
    """One block of a panel."""

    format: Format
    group: Value
    index: Value  # within the group
    first_input: Value

    def codes(self, pair: int, part: int) -> Value:
        offsets, bits, wide = Offsets.of(self.format), self.format.bits, self.group.code.wide
        word, shift = divmod(pair * bits, WORD_BITS)
        at = self.group + self.index * offsets.block_bytes + (offsets.codes + word * WORD_BYTES + part * wide.bytes)
        spare = WORD_BITS - shift - bits
        if spare >= 0:
            topmost = at.load(wide.shorts) << spare
        else:
            low = at.load(wide.shorts).shifted_right(-spare, signed=False)
            topmost = low | (at + WORD_BYTES).load(wide.shorts) << (WORD_BITS + spare)
        return topmost.shifted_right(WORD_BITS - bits, signed=not self.format.has_minimum)

    def scales(self, part: int) -> Value:
        return self._factors(0, Offsets.of(self.format).scale_multipliers, part)

    def minima(self, part: int) -> Value:
        offsets = Offsets.of(self.format)
        return self._factors(offsets.minima, offsets.minimum_multipliers, part)

    def in_units(self, part: int, units: Value) -> Callable[[int], Value]:
        """Gives a pair's weights in their rows' units. A code moved to the top of its word is a fraction of a reach."""
        format, floats = self.format, units.code.wide.floats
        per_unit, middle = units.code.value(1.0, floats) / units.load(floats), 1 << (format.bits - 1)
        reach = self.scales(part) * float(middle)
        whole_reach, shift = doubled(rounded(reach * per_unit)), WORD_BITS - format.bits
        if not format.has_minimum:
            return lambda pair: multiply_fractions(self.codes(pair, part) << shift, whole_reach)
        centre = doubled(rounded((self.minima(part) + reach) * per_unit))
        return lambda pair: multiply_fractions((self.codes(pair, part) - middle) << shift, whole_reach) + centre

    def in_panel_after(self, panel_bytes: Value) -> "WeightBlock":
        return replace(self, group=self.group + panel_bytes)

    def prefetch_ahead(self, lead: int = AHEAD, *, nearest: bool = False) -> None:
        share = -(-Offsets.of(self.format).group_bytes // self.format.blocks)
        for line in range(0, share, CACHE_LINE):
            (self.group + self.index * share + (lead + line)).prefetch(nearest=nearest)

    def _factors(self, halves: int, multipliers: int, part: int) -> Value:
        lanes = self.group.code.wide.lanes
        factors = (self.group + (halves + part * lanes * 2)).load(vector(F16, lanes)).to_float()
        if self.format.blocks == 1:
            return factors
        at = self.group + self.index * OUTPUTS + (multipliers + part * lanes)
        return factors * at.load(vector(I8, lanes)).to_float()


def parts(code: Code) -> range:
    """An index for each vector across a panel: two with AVX2, one with AVX-512."""
    return range(OUTPUTS // code.wide.lanes)


def in_rows(rows: Value, row: Operand, part: int = 0) -> Value:
    """An address in a table that is as wide as a panel."""
    return rows + row * PANEL_ROW + part * rows.code.wide.bytes


def group_at(format: Format, panel: Value, first_input: Value) -> Value:
    return panel + first_input // format.group * Offsets.of(format).group_bytes


@contextmanager
def each_block(format: Format, panel: Value, start: Value, stop: Value) -> Iterator[WeightBlock]:
    """A loop over the blocks of these inputs."""
    code = panel.code
    with code.loop(start // format.group, stop // format.group) as group:
        address, first = panel + group * Offsets.of(format).group_bytes, group * format.group
        if format.blocks == 1:
            yield WeightBlock(format, address, code.value(0), first)
        else:
            with code.loop(0, format.blocks) as index:
                yield WeightBlock(format, address, index, first + index * format.block)
