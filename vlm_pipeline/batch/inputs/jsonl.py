"""The records of a JSONL file or a JSON array, however it was saved, one at a time."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlm_pipeline.errors import InputError

MAX_LINE_CHARACTERS = 8 * 2**20
MAX_DEPTH = 100  # of objects and lists inside each other
_BLOCK = 2**16

# A byte that is not text spoils its own record only, where this lone surrogate gives it away.
_UNDECODABLE = "\udcff"
codecs.register_error("vlm-mark", lambda error: (_UNDECODABLE, error.end))

# Joined files have byte-order marks in the middle, and those joined by Windows' `copy` end in \x1a.
_BLANK = " \t\r\n\xa0\ufeff\x1a"
_SPANS_LINES = re.compile(r"\[\s*[{\]]|\{[ \t]*[\r\n]\s*\"")
_BETWEEN_RECORDS = re.compile(rf"[{_BLANK},\[\]]*")

Record = tuple[int, dict[str, Any] | InputError]  # the line it starts on, and its fields or its fault


def read_records(path: Path) -> Iterator[Record]:
    """A path of "-" is stdin."""
    try:
        file = io.FileIO(sys.stdin.fileno(), closefd=False) if str(path) == "-" else io.FileIO(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    buffered = io.BufferedReader(file, _BLOCK)
    head = buffered.peek(_BLOCK)
    encoding = json.detect_encoding(head)
    with io.TextIOWrapper(buffered, encoding, "vlm-mark") as text:
        start = head.decode(encoding, "ignore").lstrip(_BLANK)
        yield from _from_document(text, path) if _SPANS_LINES.match(start) else _from_lines(text)


def _from_lines(text: io.TextIOWrapper) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK)
            yield number, InputError(f"Line {number} is over {MAX_LINE_CHARACTERS:,} characters long. Shorten it.")
        elif line := line.strip(_BLANK):
            yield number, _parse(line.removesuffix(","), number)


def _parse(line: str, number: int) -> dict[str, Any] | InputError:
    try:
        return _checked(json.loads(line, strict=False), line, number)
    except (ValueError, RecursionError) as error:
        return InputError(f"Line {number} is not JSON ({_cause(error)}). Write one object on each line.")


def _from_document(text: io.TextIOWrapper, path: Path) -> Iterator[Record]:
    """An array, or indented objects. After a fault there is no telling where the next record starts."""
    decoder = json.JSONDecoder(strict=False)
    buffer, start, number, open_arrays = "", 0, 1, 0
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, start)[0]  # type: ignore[index]
        start, number = start + len(gap), number + gap.count("\n")
        open_arrays += gap.count("[") - gap.count("]")
        try:
            value, end = decoder.raw_decode(buffer, start)
        except (ValueError, RecursionError) as error:
            held = len(buffer) - start
            if held < MAX_LINE_CHARACTERS and (more := text.read(min(max(_BLOCK, held), MAX_LINE_CHARACTERS - held))):
                buffer, start = buffer[start:] + more, 0
                continue
            if not held and not open_arrays:
                return
            cause = _cause(error) if held else "the array is not closed"
            raise InputError(
                f"The record at line {number} of {path} is not JSON ({cause}), "
                f"or is over {MAX_LINE_CHARACTERS:,} characters long. Mend it."
            ) from error
        yield number, _checked(value, buffer[start:end], number)
        start, number = end, number + buffer.count("\n", start, end)


def _checked(value: Any, source: str, number: int) -> dict[str, Any] | InputError:
    if _UNDECODABLE in source:
        return InputError(f"Line {number} is not Unicode text. Save the file as UTF-8.")
    if not isinstance(value, dict):
        return InputError(f'Line {number} is not a JSON object. Write records such as {{"query": "Hello"}}.')
    if source.count("{") + source.count("[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        return InputError(f"Line {number} is nested over {MAX_DEPTH} levels deep. Flatten it.")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    return depth


def _cause(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else "a number is too long, or the nesting too deep"
