"""The product of `microkernel` with AMX. Four registers hold the sums, two the tile's rows and two the panel's."""

from itertools import product
from typing import Any

from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.code import CACHE_LINE, Code, Value
from vlm_pipeline.kernels.vision.packing import PANEL_COLUMNS, PANEL_ROW, RUN

ROWS, COLUMNS = (4, 5), (6, 7)  # registers
SUMS = list(product(range(2), repeat=2))  # each register's half of the rows and of the columns
RUNS_TOGETHER = amx.ROW_BYTES // RUN
STEP_BYTES = amx.ROW_BYTES * PANEL_COLUMNS  # that one turn takes of the panel, and as many of the tile
FETCHED_LINES = 8  # in a turn


def write_product(module: Any, *, signed_tile: bool) -> Any:
    code = Code(module, f"product_{signed_tile}", 5)
    tile, panel, runs, sums, upcoming = code.arguments
    for register in range(len(SUMS)):
        amx.clear(code, register)
    whole, rest = runs // RUNS_TOGETHER * STEP_BYTES, runs % RUNS_TOGETHER * (RUN * PANEL_COLUMNS)
    with code.loop(0, whole, STEP_BYTES) as at:
        for line in range(FETCHED_LINES):
            (upcoming + at // (STEP_BYTES // (FETCHED_LINES * CACHE_LINE)) + line * CACHE_LINE).prefetch()
        _add_step(tile + at, panel + at, signed_tile)
    with code.when(rest.compare(">", 0)):
        # A tile has room for a whole last run, but a panel may end the weights.
        padded = code.scratch(STEP_BYTES)
        code.clear(padded, STEP_BYTES)
        with code.loop(0, rest, code.wide.bytes) as at:
            (padded + at).store((panel + whole + at).load(code.wide.ints))
        _add_step(tile + whole, padded, signed_tile)
    for register, (row, column) in enumerate(SUMS):
        amx.store(register, sums + (row * amx.ROWS * PANEL_ROW + column * amx.ROW_BYTES), PANEL_ROW)
    return code.finish()


def _add_step(tile: Value, panel: Value, signed_tile: bool) -> None:
    for register, (row, column) in enumerate(SUMS):
        if not column:
            amx.load(ROWS[row], tile + row * amx.REGISTER_BYTES, passing=True)
        if not row:
            amx.load(COLUMNS[column], panel + column * amx.ROW_BYTES, PANEL_ROW)
        amx.add_products(
            tile.code, register, ROWS[row], COLUMNS[column], signed_rows=signed_tile, signed_quads=not signed_tile
        )
