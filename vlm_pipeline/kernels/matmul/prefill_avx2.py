"""The prefill GEMM with AVX2: whole rows of 16-bit integers, with no scale inside a row.

Weights are widened on the fly to whole multiples of their row's unit, within the bounds in `packing`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from vlm_pipeline.gguf_format.blocks import Format
from vlm_pipeline.kernels.jit.code import CACHE_LINE, F32, FLOATS, I32, INTS, LANES, Operand, Value, Variable
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.x86 import multiply_pairs
from vlm_pipeline.kernels.matmul import strassen
from vlm_pipeline.kernels.matmul.activations import STEP, prefill_unit, whole_numbers
from vlm_pipeline.kernels.matmul.packing import TOGETHER
from vlm_pipeline.kernels.matmul.strassen import PRODUCTS, TILE_COUPLES
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, WeightBlock, each_block, in_rows, parts

CHUNK = 1024  # inputs for which one factor of the weights stays in the first-level cache
FACTOR_BYTES = CHUNK // 4 * PANEL_ROW
PASS_COUPLES = 128  # whose totals a task keeps on its stack
SURPLUS, UNITS = 0, 4  # bytes after a factor's codes


@dataclass(frozen=True)
class Factors:
    """The inputs' side: a row for each product and couple. The first product's rows also hold the tokens' units."""

    start: Value
    width: Value
    tokens: Value

    @property
    def couples(self) -> Value:
        """A last token without a partner is repeated."""
        return (self.tokens + 1) // 2

    @property
    def stride(self) -> Value:
        return self.width + CACHE_LINE  # half of the inputs, at two bytes each

    @property
    def size(self) -> Value:
        return self.stride * self.couples * PRODUCTS

    def codes(self, product: Operand, couple: Value, first_input: Value) -> Value:
        return self.start + (self.couples * product + couple) * self.stride + first_input

    def surplus(self, product: Operand, couple: Value) -> Value:
        return self.codes(product, couple, self.width) + SURPLUS

    def unit(self, couple: Value, member: int) -> Value:
        return self.codes(0, couple, self.width) + (UNITS + 4 * member)

    def token(self, couple: Value, member: int) -> Value:
        return (couple * 2 + member).at_most(self.tokens - 1)


class Avx2Prefill:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._input_factors = _input_factors(module)
        self._tiles = {couples: strassen.write_tile(module, couples) for couples in (TILE_COUPLES, 1)}

    @contextmanager
    def inputs(self, code: Compute, floats: Value, width: Value, tokens: Value) -> Iterator[Value]:
        """The address of the tokens as the tasks want them."""
        factors = Factors(code.value(0), width, tokens)
        with code.working_space(factors.size) as start:
            code.in_parallel(self._input_factors, factors.couples, [floats, start, width, tokens])
            yield start

    def write_task(self, format: Format) -> Any:
        return _two_panels(self._module, format, self._tiles)


def _input_factors(module: Any) -> Any:
    """A task for each couple. It shares the floats and the `Factors`."""
    code = ParallelTask(module, "input_factors", 4)
    floats, factors, couple = code.shared[0], Factors(*code.shared[1:]), code.index
    sources, inverses = [floats + factors.width * 4 * factors.token(couple, member) for member in (0, 1)], []
    for member, source in enumerate(sources):
        unit = prefill_unit(source, factors.width)
        factors.unit(couple, member).store(unit.lane(0))
        inverses.append(unit.like(1.0) / unit)
    surpluses = [Variable(code.value(0, INTS)) for _ in range(PRODUCTS)]
    with code.loop(0, factors.width, STEP) as at:
        quarters = [_halves(source, at, each) for source, each in zip(sources, inverses, strict=True)]
        for product, factor in enumerate(strassen.input_factors(quarters)):
            factors.codes(product, couple, at).store(factor)
            neighbours = factor.viewed_as(INTS).shuffled([lane ^ 1 for lane in range(LANES)])
            surpluses[product].value += multiply_pairs(factor, neighbours)
    for product, surplus in enumerate(surpluses):
        even_lanes = [surplus.value.lane(lane) for lane in range(0, LANES, 2)]  # the odd ones repeat them
        factors.surplus(product, couple).store(reduce(Value.__add__, even_lanes))
    return code.finish()


def _halves(floats: Value, at: Value, per_unit: Value) -> list[Value]:
    # A token that is not a number becomes zeros, or its codes would overflow into its partner's.
    is_number = per_unit.lane(0).compare(">=", 0.0)
    first, second = (codes.only_if(is_number) for codes in whole_numbers(floats, at, per_unit))
    return [first.shuffled([*range(lane, lane + 8), *range(lane + 16, lane + 24)], second) for lane in (0, 8)]


def _two_panels(module: Any, format: Format, tiles: dict[int, Any]) -> Any:
    """A task for each two panels."""
    code = ParallelTask(module, f"prefill_{format.name}", 8)
    weights, panel_bytes, all_units, output, output_stride, *rest = code.shared
    factors, first_panel = Factors(*rest), weights + panel_bytes * TOGETHER * code.index
    units, output = (start + code.index * (TOGETHER * PANEL_ROW) for start in (all_units, output))
    widened, surpluses = code.scratch(PRODUCTS * FACTOR_BYTES), code.scratch(PRODUCTS * PANEL_ROW)
    totals = code.scratch(PRODUCTS * PASS_COUPLES * PANEL_ROW)
    upcoming = Variable(first_panel + panel_bytes * TOGETHER)
    fetched_up_to = upcoming.value + panel_bytes * TOGETHER
    with code.loop(0, factors.couples, PASS_COUPLES) as first_couple:
        count = (factors.couples - first_couple).at_most(PASS_COUPLES)
        code.clear(surpluses, PRODUCTS * PANEL_ROW)
        code.clear(totals, count * (PRODUCTS * PANEL_ROW))
        with code.loop(0, factors.width, CHUNK) as first:
            stop = (first + CHUNK).at_most(factors.width)
            with each_block(format, first_panel, first, stop) as block:
                target = widened + (block.first_input - first) // 4 * PANEL_ROW
                _widen([block, block.in_panel_after(panel_bytes)], units, target, surpluses)
            pairs = (stop - first) // 4
            with code.loop(0, PRODUCTS) as product:
                done, factor = code.value(0), widened + product * FACTOR_BYTES
                for height, tile in tiles.items():
                    with code.loop(done, count & -height, height) as couple:
                        inputs = factors.codes(product, first_couple + couple, first)
                        sums = in_rows(totals, product * count + couple)
                        code.call(tile, inputs, factors.stride, factor, pairs, sums, upcoming.value)
                        upcoming.value = (upcoming.value + strassen.fetched_bytes(pairs)).at_most(fetched_up_to)
                    done = count & -height
        with code.loop(0, count) as index:
            couple = first_couple + index
            for part in parts(code):
                products = [
                    in_rows(totals, count * product + index, part).load(INTS)
                    - in_rows(surpluses, product, part).load(INTS)
                    - factors.surplus(product, couple).load(I32).spread()
                    for product in range(PRODUCTS)
                ]
                for member, by_panel in enumerate(strassen.by_token_and_panel(products)):
                    row, unit = output + factors.token(couple, member) * output_stride, factors.unit(couple, member)
                    for panel, whole in enumerate(by_panel):
                        scaled = whole.to_float() * in_rows(units, panel, part).load(FLOATS) * unit.load(F32).spread()
                        in_rows(row, panel, part).store(scaled)
    return code.finish()


def _widen(blocks: list[WeightBlock], units: Value, target: Value, surpluses: Value) -> None:
    """Writes the weights' factors for one block of each panel."""
    for part in parts(target.code):
        codes = [block.in_units(part, in_rows(units, panel, part)) for panel, block in enumerate(blocks)]
        for sixteen in range(0, blocks[0].format.block // 2, 8):
            for pair in (0, 2):
                factors = [
                    strassen.weight_factors([[each(sixteen + half + at) for each in codes] for half in (0, 4)])
                    for at in (pair, pair + 1)
                ]
                for product, (first, second) in enumerate(zip(*factors, strict=True)):
                    row = in_rows(target + product * FACTOR_BYTES, sixteen // 2 + pair, part)
                    row.store(first)
                    (row + PANEL_ROW).store(second)
                    surplus = in_rows(surpluses, product, part)
                    surplus.store(surplus.load(INTS) + multiply_pairs(first, second))
