"""A file of records: JSON Lines, a JSON array, or a table that a spreadsheet saved."""

import codecs
import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vlm_pipeline.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")

MAX_LINE_CHARACTERS = 8 * 2**20
BLOCK = 2**16
# Joined files have byte-order marks in the middle, and those joined by Windows' `copy` end in \x1a.
BLANK = " \t\r\n\xa0\ufeff\x1a"

# A byte that is not text spoils its own record only, where this lone surrogate gives it away.
UNDECODABLE = "\udcff"
codecs.register_error("vlm-mark", lambda error: (UNDECODABLE, error.end))
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def undecodable(line: int) -> InputError:
    return InputError(
        f"Line {line} is not Unicode text. Save the file as UTF-8, or name its encoding, "
        "as in [[input_encoding=cp1252]]."
    )


@dataclass(frozen=True)
class ListText:
    path: Path
    text: io.TextIOWrapper
    start: str  # a look at its first characters that are not blank

    @property
    def is_json(self) -> bool:
        suffix = self.path.suffix.lower()
        openings = ('{"', '[{"') if suffix in TABLE_SUFFIXES else ("{", "[")
        return suffix in JSON_SUFFIXES or self.start.startswith(openings)


@dataclass(frozen=True)
class ListFile:
    path: Path  # "-" is stdin
    encoding: str | None = None  # by default UTF-8, UTF-16 or UTF-32

    def __fspath__(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self) -> Iterator[ListText]:
        path = self.path
        try:
            file = io.FileIO(sys.stdin.fileno(), closefd=False) if str(path) == "-" else io.FileIO(path)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        with io.BufferedReader(file, BLOCK) as buffered:
            if (head := buffered.peek(BLOCK)).startswith(_WORKBOOK_SIGNATURES):
                raise InputError(f"{path} is a workbook or an archive. Save the list as CSV.")
            encoding = self.encoding or json.detect_encoding(head)
            try:
                text = io.TextIOWrapper(buffered, encoding, "vlm-mark")
            except LookupError:
                raise InputError(f"[[input_encoding]] cannot be {encoding!r}. Give one such as cp1252.") from None
            with text:
                yield ListText(path, text, head.decode(encoding, "ignore").lstrip(BLANK))
