"""sums[r, c] = sum over k of tile[r, k] * panel[k, c], for a tile's rows and 32 columns of bytes, in exact integers.

A block of rows and two vectors of columns keep their sums in registers. Each quad of a row is broadcast to all columns.
On x86 one operand is unsigned. On ARM both are signed. AVX2 and AMX have modules of their own.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, I32, Code, Value, Variable, shared
from vlm_pipeline.kernels.jit.neon import BYTES, REGISTER, products_for
from vlm_pipeline.kernels.jit.x86 import add_quad_products
from vlm_pipeline.kernels.vision import microkernel_amx, microkernel_avx2
from vlm_pipeline.kernels.vision.packing import PANEL_ROW, QUAD, RUN, SPAN, TILE_ROWS

# Given a tile, where its sums go, and an address from which to fetch a line for each run of inputs.
Multiplier = Callable[[Value, Value, Value], object]


def unsigned_multiplier(module: Any, panel: Value, width: Value, avx2_zero: int, spare: Value) -> Multiplier:
    """For tiles that are unsigned on x86. AVX2 takes its zero off their codes, and needs 4 `spare` bytes an input."""
    code = panel.code
    if not code.instructions.saturates:
        product = _write_product(module, signed_tile=False)
        return lambda tile, sums, upcoming: code.call(product, tile, panel, width // RUN, sums, upcoming)
    code.call(microkernel_avx2.write_starts(module, avx2_zero), panel, width // SPAN, spare)
    product = microkernel_avx2.write_product(module, signed_tile=False)
    return lambda tile, sums, upcoming: code.call(product, tile, panel, width // RUN, sums, upcoming, spare)


def signed_multiplier(module: Any, panel: Value, width: Value) -> Multiplier:
    """For a panel that is unsigned on x86."""
    code = panel.code
    write, unused = (microkernel_avx2.write_product, [0]) if code.instructions.saturates else (_write_product, [])
    product = write(module, signed_tile=True)
    return lambda tile, sums, upcoming: code.call(product, tile, panel, width // RUN, sums, upcoming, *unused)


@shared
def _write_product(module: Any, *, signed_tile: bool) -> Any:
    if module.instructions.has_amx:
        return microkernel_amx.write_product(module, signed_tile=signed_tile)
    code = Code(module, f"product_{signed_tile}", 5)
    (_on_arm if code.instructions.is_arm else partial(_with_vnni, signed_tile=signed_tile))(code, *code.arguments)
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


def _with_vnni(
    code: Code, tile: Value, panel: Value, runs: Value, sums: Value, upcoming: Value, signed_tile: bool
) -> None:
    wide, vectors = code.wide, 2
    height = wide.lanes // vectors  # so that the sums take half of the registers
    for top, left in product(range(0, TILE_ROWS, height), range(0, PANEL_ROW, vectors * wide.bytes)):
        rows, offsets = range(top, top + height), range(left, left + vectors * wide.bytes, wide.bytes)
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
