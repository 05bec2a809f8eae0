"""The records of a JSONL file or a JSON array, one at a time."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from vlm_pipeline.errors import InputError
from vlm_pipeline.runs.inputs.lists import BLANK, BLOCK, MAX_LINE_CHARACTERS, UNDECODABLE, ListText, undecodable

MAX_DEPTH = 100  # of objects and lists inside each other

_SPANS_LINES = re.compile(r"\[\s*[{\]]|\{[ \t]*[\r\n]\s*\"")
_BETWEEN_RECORDS = re.compile(rf"[{BLANK},\[\]]*")

Record = tuple[int, dict[str, Any] | InputError]  # the line it starts on, and its fields or its fault


def parse_json(text: str | bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        return json.loads(text, strict=False)  # much slower, but takes NaN, bare tabs and half a surrogate pair


def json_records(source: ListText) -> Iterator[Record]:
    return _from_document(source.text, source.path) if _SPANS_LINES.match(source.start) else _from_lines(source.text)


def _from_lines(text: io.TextIOWrapper) -> Iterator[Record]:
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(BLOCK)
            yield number, InputError(f"Line {number} is over {MAX_LINE_CHARACTERS:,} characters long. Shorten it.")
        elif line := line.strip(BLANK):
            yield number, _parse(line.removesuffix(","), number)


def _parse(line: str, number: int) -> dict[str, Any] | InputError:
    try:
        return _checked(parse_json(line), line, number)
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
            if held < MAX_LINE_CHARACTERS and (more := text.read(min(max(BLOCK, held), MAX_LINE_CHARACTERS - held))):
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
    if UNDECODABLE in source:
        return undecodable(number)
    if not isinstance(value, dict):
        return InputError(f'Line {number} is not a JSON object. Write records such as {{"query": "Hello"}}.')
    if len(source) > 2 * MAX_DEPTH and source.count("{") + source.count("[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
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
