"""Intel's matrix unit. Each of its eight registers is set up as 16 rows of 64 bytes, or of 16 sums."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from vlm_pipeline.kernels.jit.code import I8, Code, Operand, Value, vector

ROWS, ROW_BYTES, REGISTERS = 16, 64, 8
REGISTER_BYTES = ROWS * ROW_BYTES
# The palette, reserved bytes, each register's 16-bit length of a row, and each one's rows.
_CONFIGURATION = [1, *[0] * 15, *[ROW_BYTES, 0] * REGISTERS, *[0] * 16, *[ROWS] * REGISTERS, *[0] * 8]


@contextmanager
def configured(code: Code) -> Iterator[None]:
    """Set the registers up, if there are any. Other libraries may do so differently on the same thread."""
    if code.instructions.has_amx:
        table = code.scratch(len(_CONFIGURATION))
        table.store(Value(code, vector(I8, len(_CONFIGURATION))(_CONFIGURATION)))
        _run(code, "ldtilecfg", [], Value(code, table.pointer()))
    yield
    if code.instructions.has_amx:
        _run(code, "tilerelease", [])


def clear(code: Code, register: int) -> None:
    _run(code, "tilezero", [register])


def load(register: int, address: Value, stride: Operand = ROW_BYTES, *, passing: bool = False) -> None:
    """What is only `passing` does not push other data out of the first-level cache."""
    _move("tileloaddt164" if passing else "tileloadd64", register, address, stride)


def store(register: int, address: Value, stride: Operand = ROW_BYTES) -> None:
    _move("tilestored64", register, address, stride)


def add_products(code: Code, sums: int, rows: int, quads: int, *, signed_rows: bool, signed_quads: bool) -> None:
    """Add the product of 16 rows of bytes and 16 columns, whose bytes lie in quads as they do for VNNI."""
    signs = "".join("s" if signed else "u" for signed in (signed_rows, signed_quads))
    _run(code, f"tdpb{signs}d", [sums, rows, quads])


def _move(name: str, register: int, address: Value, stride: Operand) -> None:
    _run(address.code, name, [register], Value(address.code, address.pointer()), address.code.value(stride))


def _run(code: Code, name: str, registers: list[int], *operands: Value) -> None:
    code.intrinsic(f"x86.{name}", ir.VoidType(), *(code.value(each, I8) for each in registers), *operands)
