"""The left operand of an 8-bit product lies in tiles: [runs of inputs][rows][inputs of a run]."""

from dataclasses import dataclass

from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.code import Code, Value
from vlm_pipeline.kernels.vision.packing import RUN, SPAN, TILE_ROWS


@dataclass(frozen=True)
class Tiles:
    rows: int
    run: int
    multiple: int  # of inputs that the product takes at a time

    @classmethod
    def of(cls, code: Code) -> "Tiles":
        if code.instructions.has_amx:
            return cls(2 * amx.ROWS, amx.ROW_BYTES, amx.ROW_BYTES)
        return cls(TILE_ROWS, RUN, SPAN if code.instructions.saturates else RUN)

    def row(self, start: Value, number: Value, width: Value) -> Value:
        """Return the address of a row's first input."""
        return start + (number & -self.rows) * whole_runs(width) + number % self.rows * self.run

    def offset(self, index: Value) -> Value:
        """Return how far an input lies from its row's first."""
        return (index & -self.run) * self.rows + index % self.run


def whole_runs(count: Value) -> Value:
    multiple = Tiles.of(count.code).multiple
    return (count + (multiple - 1)) & -multiple
