"""Quantises a matmul's activations to 16 bits, with one scale for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, F32, FLOATS, LANES, VECTOR_BYTES, Operand, Value, Variable
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.vectors import folded, magnitude, rounded, square_root
from vlm_pipeline.kernels.jit.x86 import multiply_pairs, narrowed
from vlm_pipeline.kernels.matmul.packing import LARGEST, LONGEST

LARGEST_CODE = 32767
SMALLEST_RANGE = 1e-30  # a row of zeros gets a scale that can be divided by
STEP = 32  # inputs at a time, which is also the size of a block that has a minimum


@dataclass(frozen=True)
class Rows:
    """Each holds its codes, the float sum of each block's codes, and its scale in every lane."""

    start: Value
    width: Value

    @property
    def stride(self) -> Value:
        return row_bytes(self.width)

    def codes(self, row: Operand, first_input: Value) -> Value:
        return self.start + self.stride * row + first_input * 2

    def sums(self, row: Operand, first_input: Value) -> Value:
        return self.codes(row, self.width) + first_input // STEP * 4

    def scale(self, row: Operand) -> Value:
        return self.sums(row, self.width)

    def wide_scale(self, row: Operand) -> Value:
        return self.scale(row).load(F32).spread_wide()


def row_bytes(width: Value) -> Value:
    return (width * 2 + width // STEP * 4 + (VECTOR_BYTES + CACHE_LINE - 1)) & -CACHE_LINE


def finest_unit(floats: Value, width: Value) -> Value:
    return _magnitudes(floats, width)[0] / LARGEST_CODE


def prefill_unit(floats: Value, width: Value) -> Value:
    """Coarser, so that a whole row's product fits 32 bits."""
    largest, length = _magnitudes(floats, width)
    return (largest / LARGEST).at_least(length / LONGEST)


def _magnitudes(floats: Value, width: Value) -> tuple[Value, Value]:
    """A row's largest magnitude and its Euclidean length, in every lane. Neither is a number if one input is not."""
    code = floats.code
    largest, squares = Variable(code.value(SMALLEST_RANGE, FLOATS)), Variable(code.value(0.0, FLOATS))
    with code.loop(0, width, STEP) as at:
        values = _floats_at(floats, at)
        largest.value = reduce(Value.at_least, [*map(magnitude, values), largest.value])
        squares.value += reduce(Value.__add__, [each * each for each in values])
    length = square_root(folded(squares.value, Value.__add__))
    poison = length * 0.0
    return folded(largest.value, Value.at_least) + poison, length + poison


def whole_numbers(floats: Value, at: Value, factor: Value) -> tuple[Value, Value]:
    a, b, c, d = (rounded(values * factor) for values in _floats_at(floats, at))
    return narrowed(a, b), narrowed(c, d)


def _store_codes(rows: Rows, row: Value, first_input: Value, first: Value, second: Value) -> None:
    rows.codes(row, first_input).store(first)
    (rows.codes(row, first_input) + VECTOR_BYTES).store(second)


def write_rounding(
    module: Any,
    unit: Callable[[Value, Value], Value],
    store: Callable[[Rows, Value, Value, Value, Value], None] = _store_codes,
) -> Any:
    """A task for each row. It shares the floats, the `Rows` and their width."""
    code = ParallelTask(module, f"round_to_{unit.__name__}", 3)
    floats, start, width = code.shared
    rows, source = Rows(start, width), floats + width * 4 * code.index
    scale = unit(source, width)
    rows.scale(code.index).store(scale)
    factor = scale.like(1.0) / scale
    with code.loop(0, width, STEP) as at:
        first, second = whole_numbers(source, at, factor)
        store(rows, code.index, at, first, second)
        sums = multiply_pairs(first, first.like(1)) + multiply_pairs(second, first.like(1))
        rows.sums(code.index, at).store(folded(sums, Value.__add__).lane(0).to_float())
    return code.finish()


def _floats_at(floats: Value, at: Value) -> list[Value]:
    return [(floats + (at + lane) * 4).load(FLOATS) for lane in range(0, STEP, LANES)]
