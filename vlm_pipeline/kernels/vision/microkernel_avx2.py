"""The product of `microkernel` for AVX2, which multiplies bytes only into 16-bit sums.

Widening those takes a second multiplication. So each half of a lane first adds up its products over a whole `SPAN` of
inputs. Such a sum is at most the product of two vectors' lengths, which `packing` bounds, so the result is exact.

Unsigned codes that lie around a `zero` would be too long. Their sums start from minus that zero's share, and may wrap
around on the way.
"""

from functools import reduce
from itertools import product
from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, I8, I32, INTS, SHORTS, VECTOR_BYTES, Code, Value, shared, vector
from vlm_pipeline.kernels.jit.x86 import multiply_bytes, multiply_pairs
from vlm_pipeline.kernels.vision.packing import PANEL_ROW, QUAD, RUN, SPAN, TILE_ROWS

HEIGHT, VECTORS = 4, 2  # of a block of sums, which then takes half of the registers
SPAN_BYTES = SPAN // QUAD * PANEL_ROW  # of a panel


@shared
def write_starts(module: Any, zero: int) -> Any:
    """Writes a row of `starts` for each span of the panel. They serve every tile with this zero."""
    code = Code(module, f"starts_{zero}", 3)
    panel, spans, starts = code.arguments
    zeros = code.value(zero, vector(I8, VECTOR_BYTES))
    with code.loop(0, spans) as span:
        for left in range(0, PANEL_ROW, VECTOR_BYTES):
            quads = [(panel + span * SPAN_BYTES + (at + left)).load(INTS) for at in range(0, SPAN_BYTES, PANEL_ROW)]
            share = reduce(Value.__add__, [multiply_bytes(zeros, quad) for quad in quads])
            (starts + span * PANEL_ROW + left).store(share.like(0) - share)
    return code.finish()


@shared
def write_product(module: Any, *, signed_tile: bool) -> Any:
    """It fetches a line of `upcoming` for each run of inputs. A signed tile has no zero, and needs no `starts`."""
    code = Code(module, f"product_{signed_tile}", 6)
    tile, panel, runs, sums, upcoming, starts = code.arguments
    for at in range(0, TILE_ROWS * PANEL_ROW, VECTOR_BYTES):
        (sums + at).store(code.value(0, INTS))
    with code.loop(0, runs // (SPAN // RUN)) as span:
        for run in range(SPAN // RUN):
            (upcoming + span * (SPAN // RUN * CACHE_LINE) + run * CACHE_LINE).prefetch()
        tile_span, panel_span = tile + span * (TILE_ROWS * SPAN), panel + span * SPAN_BYTES
        with code.loop(0, PANEL_ROW, VECTORS * VECTOR_BYTES) as left, code.loop(0, TILE_ROWS, HEIGHT) as top:
            start = None if signed_tile else starts + span * PANEL_ROW + left
            _add_span(tile_span + top * RUN, panel_span + left, start, sums + top * PANEL_ROW + left)
    return code.finish()


def _add_span(tile: Value, panel: Value, starts: Value | None, sums: Value) -> None:
    offsets = range(0, VECTORS * VECTOR_BYTES, VECTOR_BYTES)
    first = {offset: (starts + offset).load(SHORTS) if starts else tile.code.value(0, SHORTS) for offset in offsets}
    halves = {(row, offset): first[offset] for row, offset in product(range(HEIGHT), offsets)}
    for at in range(0, SPAN, QUAD):
        columns = {offset: (panel + (at // QUAD * PANEL_ROW + offset)).load(INTS) for offset in offsets}
        for row in range(HEIGHT):
            inputs = (tile + ((at // RUN * TILE_ROWS + row) * RUN + at % RUN)).load(I32).spread()
            for offset, column in columns.items():
                halves[row, offset] += multiply_bytes(inputs, column) if starts else multiply_bytes(column, inputs)
    for (row, offset), half in halves.items():
        place = sums + (row * PANEL_ROW + offset)
        place.store(multiply_pairs(half, half.like(1)) + place.load(INTS))
