"""sums[r, c] = sum over k of tile[r, k] * panel[k, c], for 8 rows and 32 columns of bytes, in exact integers.

A block of rows and two vectors of columns keep their sums in registers. Each quad of a row is broadcast to all columns.
"""

from itertools import product
from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, I32, Code, Variable
from vlm_pipeline.kernels.jit.x86 import add_quad_products
from vlm_pipeline.kernels.vision.packing import PANEL_ROW, QUAD, RUN, TILE_ROWS


def write_product(module: Any, *, signed_tile: bool) -> Any:
    """One operand is signed and the other is not. It fetches a line of `upcoming` for each run of inputs."""
    if (name := f"product_{signed_tile}") in module.globals:
        return module.globals[name]
    code = Code(module, name, 5)
    tile, panel, runs, sums, upcoming = code.arguments
    wide = code.wide
    height = wide.lanes // 2  # so that the sums take half of the registers
    for top, left in product(range(0, TILE_ROWS, height), range(0, PANEL_ROW, 2 * wide.bytes)):
        rows, offsets = range(top, top + height), (left, left + wide.bytes)
        totals = {place: Variable(code.value(0, wide.ints)) for place in product(rows, offsets)}
        with code.loop(0, runs) as run:
            if not top and not left:
                (upcoming + run * CACHE_LINE).prefetch()
            tile_run, panel_run = tile + run * (TILE_ROWS * RUN), panel + run * (RUN // QUAD * PANEL_ROW)
            for quad in range(RUN // QUAD):
                columns = {offset: (panel_run + (quad * PANEL_ROW + offset)).load(wide.ints) for offset in offsets}
                for row in rows:
                    inputs = (tile_run + (row * RUN + quad * QUAD)).load(I32).spread_wide()
                    for offset, column in columns.items():
                        unsigned, signed = (column, inputs) if signed_tile else (inputs, column)
                        totals[row, offset].value = add_quad_products(totals[row, offset].value, unsigned, signed)
        for (row, offset), total in totals.items():
            (sums + (row * PANEL_ROW + offset)).store(total.value)
    return code.finish()
