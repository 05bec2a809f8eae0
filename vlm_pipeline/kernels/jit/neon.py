"""Products of signed bytes with NEON: sums[r, c] += sum over k of row[r][k] * column[c][k], for 16 inputs at a time.

A row is a register of 16 inputs. A register of columns holds a quad of inputs for each of four columns.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from vlm_pipeline.kernels.jit.code import I8, I16, I32, Code, Value, Variable, vector
from vlm_pipeline.kernels.jit.instruction_sets import I8MM, NEON

REGISTER = 16  # bytes
BYTES, WORDS = vector(I8, REGISTER), vector(I32, 4)
Columns = Sequence[Sequence[Value]]  # four quads, each a register for every four columns


class Products(ABC):
    height: ClassVar[int] = 8  # rows whose sums with eight columns take half of the registers
    _sums_each: ClassVar[int] = 1

    def __init__(self, code: Code, rows: int, registers: int) -> None:
        self._code = code
        self._sums = [[Variable(code.value(0, WORDS)) for _ in range(registers * self._sums_each)] for _ in range(rows)]

    @abstractmethod
    def add(self, rows: Sequence[Value], columns: Columns) -> None: ...

    def totals(self) -> list[list[Value]]:
        """For each row, a register for every four columns."""
        return [[each.value for each in row] for row in self._sums]


class _Widening(Products):
    """smull, smlal and sadalp. Two products fit 16 bits, since one operand is never -128."""

    height, _sums_each = 4, 2

    def add(self, rows: Sequence[Value], columns: Columns) -> None:
        code, shorts = self._code, vector(I16, 8)
        for first in (0, 2):
            for row, sums in zip(rows, self._sums, strict=True):
                quads = [_quad(row, first + each) for each in (0, 1)]
                for at, total in enumerate(sums):
                    half = range(at % 2 * 8, at % 2 * 8 + 8)
                    pairs = (
                        (columns[first + each][at // 2].shuffled(half), quads[each].shuffled(half)) for each in (0, 1)
                    )
                    one, other = (code.intrinsic("aarch64.neon.smull.v8i16", shorts, *pair) for pair in pairs)
                    total.value += code.intrinsic("aarch64.neon.saddlp.v4i32.v8i16", WORDS, one + other)

    def totals(self) -> list[list[Value]]:
        return [
            [
                self._code.intrinsic("aarch64.neon.addp.v4i32", WORDS, *pair)
                for pair in zip(row[::2], row[1::2], strict=True)
            ]
            for row in super().totals()
        ]


class _Dot(Products):
    """sdot, by element."""

    def add(self, rows: Sequence[Value], columns: Columns) -> None:
        for quad, registers in enumerate(columns):
            for row, sums in zip(rows, self._sums, strict=True):
                for column, total in zip(registers, sums, strict=True):
                    operands = total.value, column, _quad(row, quad)
                    total.value = self._code.intrinsic("aarch64.neon.sdot.v4i32.v16i8", WORDS, *operands)


class _Matrix(Products):
    """smmla multiplies two rows by two columns, eight inputs deep. Sums [r][at] are of rows r & ~1 and r | 1."""

    def add(self, rows: Sequence[Value], columns: Columns) -> None:
        for first in (0, 2):
            pairs = [
                [_words([at, at + 4, at + 1, at + 5], *both) for at in (0, 2)]
                for both in zip(columns[first], columns[first + 1], strict=True)
            ]
            for top in range(0, len(rows), 2):
                two_rows = _words([first, first + 1, first + 4, first + 5], rows[top], rows[top + 1])
                for register, halves in enumerate(pairs):
                    for half, two_columns in enumerate(halves):
                        total = self._sums[top + half][register]
                        operands = total.value, two_rows, two_columns
                        total.value = self._code.intrinsic("aarch64.neon.smmla.v4i32.v16i8", WORDS, *operands)

    def totals(self) -> list[list[Value]]:
        sums = super().totals()
        return [
            [
                left.shuffled([lane + row % 2 * 2 for lane in (0, 1, 4, 5)], right)
                for left, right in zip(sums[row & ~1], sums[row | 1], strict=True)
            ]
            for row in range(len(sums))
        ]


def products_for(code: Code, rows: int) -> type[Products]:
    if code.instructions == NEON:
        return _Widening
    return _Matrix if code.instructions == I8MM and rows >= 4 else _Dot  # with fewer, rearranging costs the gain


def _quad(row: Value, index: int) -> Value:
    return _words([index] * 4, row, row)


def _words(lanes: Sequence[int], first: Value, second: Value) -> Value:
    return first.viewed_as(WORDS).shuffled(lanes, second.viewed_as(WORDS)).viewed_as(BYTES)
