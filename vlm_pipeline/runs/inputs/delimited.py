"""The records of a CSV or TSV file. Cells stay text, so no number or date is guessed at."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.runs.inputs.jsonl import Record
from vlm_pipeline.runs.inputs.lists import BLANK, MAX_LINE_CHARACTERS, UNDECODABLE, ListText, undecodable

MAX_LINES_ABOVE_HEADER = 100
# The first stands for a table of one column, in whose cells a spreadsheet may leave the others unquoted.
_DELIMITERS = "\x1f\t,;|"
_CODE_FENCE = ["```"]


class Table:
    """The header is found by a name that it must hold. That settles the delimiter, and what is only a title."""

    def __init__(self, source: ListText) -> None:
        self._name = source.path
        self._rest = iter(lambda: source.text.readline(MAX_LINE_CHARACTERS + 1), "")
        self._head = list(islice(self._rest, MAX_LINES_ABOVE_HEADER + 1))
        self._delimiter, self._start = ",", 0
        self.columns: list[str] = []
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))

    def find_header(self, is_wanted: Callable[[str], bool]) -> bool:
        """Of the lines that have such a cell, the fullest. "Query,all photos" above a table is not its header."""
        found = [each for each in self._splits() if any(map(is_wanted, each[2]))]
        if not found:
            return False
        number, self._delimiter, cells = max(found, key=lambda each: _filled(each[2]))
        self._start, self.columns = number + 1, _distinct(cells)
        return True

    def find_column(self, is_wanted: Callable[[str], bool]) -> str | None:
        """For a table with no known header: the column of the first such cell. The records start at its line."""
        found = [each for each in self._splits() if any(map(is_wanted, each[2]))]
        if not found:
            return None
        first = [each for each in found if each[0] == found[0][0]]
        # A delimiter that some line lacks is only a character in a name.
        usual = [each for each in first if all(each[1] in self._head[other[0]] for other in found)]
        self._start, self._delimiter, cells = max(usual or first[:1], key=lambda each: len(each[2]))
        self.columns = _distinct([""] * len(cells))
        return next(name for name, cell in zip(self.columns, cells, strict=True) if is_wanted(cell))

    def first_line(self) -> str:
        line = next(filter(None, (line.strip(BLANK) for line in self._head)), "")
        return line if len(line) <= 80 else f"{line[:80]}..."

    def spell_columns(self, names: Iterable[str]) -> None:
        """A column that differs from one of these only in case takes its spelling."""
        for name in names:
            folded = [column.casefold() for column in self.columns]
            if name not in self.columns and name.casefold() in folded:
                self.columns[folded.index(name.casefold())] = name

    def records(self) -> Iterator[Record]:
        columns, has_header = self.columns, not all(map(_is_unnamed, self.columns))
        above = [line for line in self._head[: self._start - has_header] if line.strip(BLANK + _DELIMITERS + '"')]
        if titles := [line for line in above if not line.lstrip('\ufeff"').startswith(("sep=", "```"))]:
            notify(f"Passed over lines at the top of {self._name}, as titles: {len(titles)}.")
        unnamed = [name for name in columns if _is_unnamed(name)] if has_header else []
        for number, cells in self._rows():
            if isinstance(cells, InputError):
                yield number, cells
            elif any(cells[len(columns) :]) and has_header:
                cause = f"has {len(cells)} cells, and the header {len(columns)}"
                yield number, InputError(f"Line {number} {cause}. Put quotes around text with {self._delimiter!r}.")
            elif any(cells) and cells != _CODE_FENCE and cells != columns:  # joined files repeat the header
                record = dict(zip(columns, cells + [""] * (len(columns) - len(cells)), strict=False))
                for name in unnamed:
                    if not record[name]:
                        del record[name]
                yield number, record

    def _splits(self) -> Iterator[tuple[int, str, list[str]]]:
        for number, line in enumerate(self._head):
            for delimiter in _DELIMITERS:
                with suppress(csv.Error):
                    # With the lines below, as a cell may hold a line break.
                    lines = [line.lstrip("\ufeff"), *self._head[number + 1 : number + 10]]
                    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                    cells = [cell.strip(BLANK) for cell in next(reader)]
                    if len(cells) > 1 or delimiter == _DELIMITERS[0]:
                        yield number + reader.line_num - 1, delimiter, cells

    def _rows(self) -> Iterator[tuple[int, list[str] | InputError]]:
        line, spoilt = "", 0

        def lines() -> Iterator[str]:
            nonlocal line, spoilt
            for at, line in enumerate(chain(self._head[self._start :], self._rest), self._start + 1):
                if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
                    raise InputError(
                        f"Line {at} of {self._name} is over {MAX_LINE_CHARACTERS:,} characters. Shorten it."
                    )
                if UNDECODABLE in line:
                    spoilt = at
                yield line

        reader = csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        while True:
            number = self._start + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if self._start + reader.line_num > number:  # there is no telling where the next record starts
                    raise InputError(
                        f"The quote that opens at line {number} of {self._name} does not end its cell. "
                        "Close it, or double it if it is part of the text."
                    ) from error
                if self._delimiter not in "\x1f\t":
                    yield number, InputError(f"Line {number} has a stray quote. Double it, and quote the whole cell.")
                    continue
                cells = line.split(self._delimiter)  # such files are often written with no quoting at all
            yield number, undecodable(spoilt) if spoilt >= number else [cell.strip(BLANK) for cell in cells]


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_unnamed(column: str) -> bool:
    return column.startswith("column_") and column[7:].isdigit()


def _distinct(header: Sequence[str]) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = cell or f"column_{number}"
        while name in names:
            name = f"{name}_{number}"
        names.append(name)
    return names
