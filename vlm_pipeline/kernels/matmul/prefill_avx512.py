"""The prefill GEMM with AVX-512 VNNI. It multiplies and adds in one instruction, so the plain way is best.

It rounds as `prefill_avx2` does, within the bounds in `packing`, and gives the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlm_pipeline.gguf_format.blocks import Format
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
PANELS = range(TOGETHER)
ROW = TOGETHER * PANEL_ROW


class Avx512Prefill:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._round_row, self._tile = write_rounding(module, prefill_unit), _write_tile(module)

    @contextmanager
    def inputs(self, code: Compute, floats: Value, width: Value, tokens: Value) -> Iterator[Value]:
        """The address of the tokens as the tasks want them."""
        # The last tile reads whole rows, and the results of the spare ones are dropped.
        with code.working_space((tokens + TILE_TOKENS) * row_bytes(width)) as rows:
            code.in_parallel(self._round_row, tokens, [floats, rows, width])
            yield rows

    def write_task(self, format: Format) -> Any:
        """A task for each two panels."""
        code = ParallelTask(self._module, f"prefill_{format.name}", 8)
        weights, panel_bytes, all_units, output, output_stride, start, width, tokens = code.shared
        rows, first_panel = Rows(start, width), weights + panel_bytes * TOGETHER * code.index
        units, output = (table + code.index * ROW for table in (all_units, output))
        widened, totals = code.scratch(CHUNK // 2 * ROW), code.scratch(PASS_TOKENS * ROW)
        upcoming = Variable(first_panel + panel_bytes * TOGETHER)
        fetched_up_to = upcoming.value + panel_bytes * TOGETHER
        with code.loop(0, tokens, PASS_TOKENS) as first_token:
            count = (tokens - first_token).at_most(PASS_TOKENS)
            code.clear(totals, count * ROW)
            with code.loop(0, width, CHUNK) as first:
                stop = (first + CHUNK).at_most(width)
                for panel in PANELS:
                    with each_block(format, first_panel + panel_bytes * panel, first, stop) as block:
                        target = in_rows(widened + (block.first_input - first) // 2 * ROW, panel)
                        whole_numbers = block.in_units(0, in_rows(units, panel))
                        for pair in range(format.block // 2):
                            (target + pair * ROW).store(whole_numbers(pair))
                pairs = (stop - first) // 2
                with code.loop(0, count, TILE_TOKENS) as token:
                    inputs = rows.codes(first_token + token, first)
                    code.call(self._tile, inputs, rows.stride, widened, pairs, totals + token * ROW, upcoming.value)
                    upcoming.value = (upcoming.value + _fetched_bytes(pairs)).at_most(fetched_up_to)
            with code.loop(0, count) as token:
                unit = rows.wide_scale(first_token + token)
                for panel in PANELS:
                    whole = in_rows(totals + token * ROW, panel).load(code.wide.ints)
                    scaled = whole.to_float() * in_rows(units, panel).load(code.wide.floats) * unit
                    in_rows(output + (first_token + token) * output_stride, panel).store(scaled)
        return code.finish()


def _write_tile(module: Any) -> Any:
    """Adds a few tokens times `pairs` rows of widened weights to `totals`, and fetches `upcoming` weights."""
    code = Code(module, "prompt_tile", 6)
    inputs, stride, weights, pairs, totals, upcoming = code.arguments
    places = [[in_rows(totals + token * ROW, panel) for panel in PANELS] for token in range(TILE_TOKENS)]
    sums = [[Variable(place.load(code.wide.ints)) for place in row] for row in places]
    with code.loop(0, pairs, UNROLLED_PAIRS) as first:
        (upcoming + _fetched_bytes(first)).prefetch()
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


def _fetched_bytes(pairs: Value) -> Value:
    """A cache line for each turn of the tile's loop."""
    return pairs * (CACHE_LINE // UNROLLED_PAIRS)
