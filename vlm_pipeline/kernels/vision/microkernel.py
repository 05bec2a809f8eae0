"""sums[r, c] = sum over k of tile[r, k] * panel[k, c], for 8 rows and 32 columns of bytes, in exact integers.

A block of rows and two vectors of columns keep their sums in registers. Each quad of a row is broadcast to all columns.
On x86 one operand is unsigned. On ARM both are signed. AVX2 takes a second multiplication to widen its 16-bit sums.
Where the codes are small enough, two `quads` share that one, in a block of all rows and one vector of columns.
"""

from functools import partial
from itertools import product
from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, I32, Code, Value, Variable, shared
from vlm_pipeline.kernels.jit.neon import BYTES, REGISTER, products_for
from vlm_pipeline.kernels.jit.x86 import add_quad_products
from vlm_pipeline.kernels.vision.packing import PANEL_ROW, QUAD, RUN, TILE_ROWS


@shared
def write_product(module: Any, *, signed_tile: bool, quads: int = 1) -> Any:
    """It fetches a line of `upcoming` for each run of inputs."""
    code = Code(module, f"product_{signed_tile}_{quads}", 5)
    on_x86 = partial(_on_x86, signed_tile=signed_tile, quads=quads if code.instructions.saturates else 1)
    (_on_arm if code.instructions.is_arm else on_x86)(code, *code.arguments)
    return code.finish()


def _on_arm(code: Code, tile: Value, panel: Value, runs: Value, sums: Value, upcoming: Value) -> None:
    kind = products_for(code, TILE_ROWS)
    for top, left in product(range(0, TILE_ROWS, kind.height), range(0, PANEL_ROW, 2 * REGISTER)):
        rows, offsets, products = range(top, top + kind.height), (left, left + REGISTER), kind(code, kind.height, 2)
        with code.loop(0, runs) as run:
            if not top and not left:
                (upcoming + run * CACHE_LINE).prefetch()
            tile_run, panel_run = tile + run * (TILE_ROWS * RUN), panel + run * (RUN // QUAD * PANEL_ROW)
            columns = [[(panel_run + (quad * PANEL_ROW + at)).load(BYTES) for at in offsets] for quad in range(QUAD)]
            products.add([(tile_run + row * RUN).load(BYTES) for row in rows], columns)
        for row, totals in zip(rows, products.totals(), strict=True):
            for offset, total in zip(offsets, totals, strict=True):
                (sums + (row * PANEL_ROW + offset)).store(total)


def _on_x86(
    code: Code, tile: Value, panel: Value, runs: Value, sums: Value, upcoming: Value, signed_tile: bool, quads: int
) -> None:
    wide, vectors = code.wide, 2 // quads
    height = wide.lanes // vectors  # so that the sums take half of the registers
    for top, left in product(range(0, TILE_ROWS, height), range(0, PANEL_ROW, vectors * wide.bytes)):
        rows, offsets = range(top, top + height), range(left, left + vectors * wide.bytes, wide.bytes)
        totals = {place: Variable(code.value(0, wide.ints)) for place in product(rows, offsets)}
        with code.loop(0, runs) as run:
            if not top and not left:
                (upcoming + run * CACHE_LINE).prefetch()
            tile_run, panel_run = tile + run * (TILE_ROWS * RUN), panel + run * (RUN // QUAD * PANEL_ROW)
            for first in range(0, RUN // QUAD, quads):
                together = range(first, first + quads)
                columns = {
                    offset: [(panel_run + (quad * PANEL_ROW + offset)).load(wide.ints) for quad in together]
                    for offset in offsets
                }
                for row in rows:
                    inputs = [(tile_run + (row * RUN + quad * QUAD)).load(I32).spread_wide() for quad in together]
                    for offset, column in columns.items():
                        unsigned, signed = (column, inputs) if signed_tile else (inputs, column)
                        total = totals[row, offset]
                        total.value = add_quad_products(total.value, list(zip(unsigned, signed, strict=True)))
        for (row, offset), total in totals.items():
            (sums + (row * PANEL_ROW + offset)).store(total.value)
