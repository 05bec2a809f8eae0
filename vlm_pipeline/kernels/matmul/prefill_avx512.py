"""The prefill GEMM with AVX-512 VNNI. It multiplies and adds in one instruction, so the plain way is best.

It rounds as `prefill_avx2` does, within the bounds in `packing`, and gives the same bits.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vlm_pipeline.gguf_format.blocks import Format
from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.code import CACHE_LINE, Code, Value, Variable
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.x86 import multiply_pairs, pair_at
from vlm_pipeline.kernels.matmul.activations import Rows, prefill_unit, row_bytes, write_rounding
from vlm_pipeline.kernels.matmul.packing import TOGETHER
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, each_block, in_rows

CHUNK = 1024  # inputs whose weights are widened at once
PASS_TOKENS = 256  # whose totals a task keeps on its stack
TILE_TOKENS = 8
UNROLLED_PAIRS = 8
FETCHED_BYTES = CACHE_LINE // (2 * UNROLLED_PAIRS)  # of upcoming weights, for each input of a tile
PANELS = range(TOGETHER)
ROW = TOGETHER * PANEL_ROW


@dataclass(frozen=True)
class InputChunk:
    """Some inputs of a task's two panels, and the tokens whose `totals` they add to."""

    format: Format
    weights: Value
    panel_bytes: Value
    units: Value
    first: Value
    stop: Value
    rows: Rows
    tokens: Value
    totals: Value
    upcoming: Variable  # the next task's weights, which are fetched during this one

    @contextmanager
    def each_block(self, panel: int) -> Iterator[tuple[Value, Callable[[int], Value]]]:
        """A loop that gives each block's first input within the chunk, and its pairs of weights as whole numbers."""
        with each_block(self.format, self.weights + self.panel_bytes * panel, self.first, self.stop) as block:
            yield block.first_input - self.first, block.in_units(0, in_rows(self.units, panel))

    def next_to_fetch(self) -> Value:
        address, end = self.upcoming.value, self.weights + self.panel_bytes * (2 * TOGETHER)
        self.upcoming.value = (address + (self.stop - self.first) * FETCHED_BYTES).at_most(end)
        return address


class Avx512Prefill:
    tile_tokens = TILE_TOKENS

    def __init__(self, module: Any) -> None:
        self._module = module
        self._round_row, self._tile = write_rounding(module, prefill_unit), _write_tile(module)

    @contextmanager
    def inputs(self, code: Compute, floats: Value, width: Value, tokens: Value) -> Iterator[Value]:
        """The address of the tokens as the tasks want them."""
        # The last tile reads whole rows, and the results of the spare ones are dropped.
        with code.working_space((tokens + self.tile_tokens) * row_bytes(width)) as rows:
            code.in_parallel(self._round_row, tokens, [floats, rows, width])
            yield rows

    def write_task(self, format: Format) -> Any:
        """A task for each two panels."""
        code = ParallelTask(self._module, f"prefill_{format.name}", 8)
        weights, panel_bytes, all_units, output, output_stride, start, width, tokens = code.shared
        weights += panel_bytes * TOGETHER * code.index
        units, output = (table + code.index * ROW for table in (all_units, output))
        totals, upcoming = code.scratch(PASS_TOKENS * ROW), Variable(weights + panel_bytes * TOGETHER)
        with amx.configured(code), code.loop(0, tokens, PASS_TOKENS) as first_token:
            rows = Rows(start + row_bytes(width) * first_token, width)
            count = (tokens - first_token).at_most(PASS_TOKENS)
            code.clear(totals, count * ROW)
            with code.loop(0, width, CHUNK) as first:
                stop = (first + CHUNK).at_most(width)
                chunk = InputChunk(format, weights, panel_bytes, units, first, stop, rows, count, totals, upcoming)
                self._add_chunk(code, chunk)
            with code.loop(0, count) as token:
                unit = rows.wide_scale(token)
                for panel in PANELS:
                    whole = in_rows(totals + token * ROW, panel).load(code.wide.ints)
                    scaled = whole.to_float() * in_rows(units, panel).load(code.wide.floats) * unit
                    in_rows(output + (first_token + token) * output_stride, panel).store(scaled)
        return code.finish()

    def _add_chunk(self, code: Code, chunk: InputChunk) -> None:
        widened, pairs = code.scratch(CHUNK // 2 * ROW), (chunk.stop - chunk.first) // 2
        for panel in PANELS:
            with chunk.each_block(panel) as (first_input, whole_numbers):
                target = in_rows(widened + first_input // 2 * ROW, panel)
                for pair in range(chunk.format.block // 2):
                    (target + pair * ROW).store(whole_numbers(pair))
        with code.loop(0, chunk.tokens, TILE_TOKENS) as token:
            inputs, totals = chunk.rows.codes(token, chunk.first), chunk.totals + token * ROW
            code.call(self._tile, inputs, chunk.rows.stride, widened, pairs, totals, chunk.next_to_fetch())


def _write_tile(module: Any) -> Any:
    """Adds a few tokens times `pairs` rows of widened weights to `totals`, and fetches `upcoming` weights."""
    code = Code(module, "prompt_tile", 6)
    inputs, stride, weights, pairs, totals, upcoming = code.arguments
    places = [[in_rows(totals + token * ROW, panel) for panel in PANELS] for token in range(TILE_TOKENS)]
    sums = [[Variable(place.load(code.wide.ints)) for place in row] for row in places]
    with code.loop(0, pairs, UNROLLED_PAIRS) as first:
        (upcoming + first * (2 * FETCHED_BYTES)).prefetch()
        for pair in range(UNROLLED_PAIRS):
            vectors = [in_rows(weights + first * ROW + pair * ROW, panel).load(code.wide.shorts) for panel in PANELS]
            for token, token_sums in enumerate(sums):
                both = pair_at(inputs + stride * token + first * 4 + pair * 4)
                for vector, total in zip(vectors, token_sums, strict=True):
                    total.value += multiply_pairs(vector, both)
    for token_places, token_sums in zip(places, sums, strict=True):
        for place, total in zip(token_places, token_sums, strict=True):
            place.store(total.value)
    return code.finish()
