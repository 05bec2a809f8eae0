"""The forms that a schema can be given in."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.text import read_text

BUILT_IN = ("receipt", "invoice")  # each is a file in schemas/
MAX_SCHEMA_DEPTH = 64  # of objects and lists inside each other
MAX_SCHEMA_VALUES = 100_000
# The depths of all distinct references, added up. The grammar compiler follows them by recursion, and a
# chain of a few thousand levels overflows its stack and kills the process.
MAX_REFERENCE_DEPTH = 1000

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {name: name for name in _TYPES.values()}
_FIELD = re.compile(r"(\w[\w-]*)(\??)(?:(?:\s*:\s*|\s+)([^\s?]+))? ?(\??)")
_LIST = re.compile(r"list\[(.+)\]|\[(.+)\]|(.+)\[\]")
_LOOKS_LIKE_PATH = re.compile(r"[/\\]|\.\w+$")
# An object with none of these constrains nothing, so it is more likely an example of the answer.
_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_KEYWORDS |= {"required", "additionalProperties", "patternProperties", "pattern", "$schema"}


def parse_schema(source: Any) -> dict[str, Any]:
    """A JSON Schema, from a dict, a pydantic model class, a file, inline JSON, the short form or a name."""
    if isinstance(source, os.PathLike):
        schema = _from_file(source)
    elif isinstance(source, str):
        schema = _from_text(source.strip())
    elif isinstance(source, type) and hasattr(source, "model_json_schema"):
        schema = source.model_json_schema()
    else:
        schema = source
    if not isinstance(schema, Mapping):
        raise InputError(
            f"A schema cannot be of type {type(schema).__name__}. "
            'Give a JSON Schema object, a pydantic class, a file, or fields such as "name, total float".'
        )
    if schema and not _KEYWORDS & schema.keys():
        raise InputError(
            'The schema has no keyword such as "type" or "properties", so it would allow any answer. '
            'Give a JSON Schema, or fields such as "name, total float".'
        )
    _check_limits(schema)
    return _plain_copy(schema)


def schema_file(text: str) -> Path | None:
    """Return the user's file that `parse_schema` would read for this text, if there is one."""
    text = text.strip()
    # A bare word is a field even if a file has that name: the working folder must not change its meaning.
    return Path(text) if not text.startswith(("{", "[")) and _LOOKS_LIKE_PATH.search(text) else None


def _from_text(text: str) -> Any:
    if text in BUILT_IN:
        return _from_file(Path(__file__).with_name("schemas") / f"{text}.json")
    if text.startswith(("{", "[")):
        return _from_json(text, "The schema")
    file = schema_file(text)
    return _from_file(file) if file else _from_fields(text)


def _from_file(path: "os.PathLike[str]") -> Any:
    return _from_json(read_text(path), os.fspath(path))


def _from_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        _too_deep()
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON ({error}). Correct it.") from error


def _from_fields(text: str) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        if not (match := _FIELD.fullmatch(entry)):
            raise InputError(f'Cannot read the schema field {entry[:80]!r}. Write "name", "name type" or "name type?".')
        if match[1] in properties:
            raise InputError(f"The schema names the field {match[1]!r} twice. Remove one.")
        field = _field_type((match[3] or "str").lower())
        properties[match[1]] = field | {"type": [field["type"], "null"]} if match[2] or match[4] else field
    if not properties:
        raise InputError('The schema is empty. Give a file, JSON, or fields such as "name, total float".')
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _field_type(name: str, depth: int = 0) -> dict[str, Any]:
    if depth > MAX_SCHEMA_DEPTH:
        _too_deep()
    if match := _LIST.fullmatch("list[str]" if name == "list" else name):
        return {"type": "array", "items": _field_type(match[1] or match[2] or match[3], depth + 1)}
    if name == "date":
        return {"type": "string", "format": "date"}
    if name not in _TYPES:
        raise InputError(
            f"Unknown type {name[:80]!r} in the schema. "
            "Use str, int, float, bool, date or a list such as list[str], and put commas between fields."
        )
    return {"type": _TYPES[name]}


def _check_limits(schema: Mapping[str, Any]) -> None:
    references: dict[tuple[int, str], int] = {}  # the deepest use of each, by the `$id` it is relative to
    pending: list[tuple[Any, int, int]] = [(schema, 1, 0)]
    for count, (value, depth, scope) in enumerate(pending, 1):
        if not isinstance(value, Mapping | list | tuple):
            continue
        if depth > MAX_SCHEMA_DEPTH:
            _too_deep()
        if len(pending) + len(value) > MAX_SCHEMA_VALUES:
            raise InputError(f"The schema holds over {MAX_SCHEMA_VALUES:,} values. Make it smaller.")
        if isinstance(value, Mapping):
            scope = count if isinstance(value.get("$id", value.get("id")), str) else scope
            if isinstance(target := value.get("$ref"), str):
                references[scope, target] = depth
            value = value.values()
        pending.extend((item, depth + 1, scope) for item in value)
    if sum(references.values()) > MAX_REFERENCE_DEPTH:
        raise InputError("The schema refers to too many definitions with $ref. Use fewer.")


def _plain_copy(schema: Mapping[str, Any]) -> dict[str, Any]:
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(schema), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"The schema holds a value that JSON cannot ({error}). Remove it.") from error
    return copy


def _too_deep() -> NoReturn:
    raise InputError(f"The schema is nested over {MAX_SCHEMA_DEPTH} levels deep. Flatten it.")
