"""One field of a schema: what kind of thing it asks for, and its question in plain words."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.tasks.caption.options import Style
from vlm_pipeline.tasks.extract.terms import Term, fold, has_ending, known_terms, term_named

Kind = Literal["text", "number", "integer", "date", "boolean", "choice", "list", "json"]

MAX_FIELDS = 64
BRIEFLY = "Give a very brief answer."  # what these models were trained to see before a short answer

_STYLES: dict[str, Style] = {
    **dict.fromkeys(("caption", "short caption", "short description"), "short"),
    **dict.fromkeys(("description", "detailed description", "long description"), "detailed"),
    **dict.fromkeys(("alt", "alt text", "alttext"), "alt-text"),
    **dict.fromkeys(("keywords", "tags"), "tags"),
}
_KINDS: dict[str, Kind] = {"string": "text", "number": "number", "integer": "integer", "boolean": "boolean"}
# Any other keyword ties fields together, which separate questions cannot honour.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$defs", "$schema"}
_MAX_NESTING = 2
_TERM_KINDS: dict[Kind, tuple[str, ...]] = {
    "number": ("amount",),
    "integer": ("amount", "identifier"),
    "date": ("date",),
    "text": ("date", "identifier", "name", "text", "currency", "amount"),
    "choice": ("currency",),
    "list": ("items",),
    "json": ("items",),
}
_AMOUNTS_AS_TEXT = ("total", "subtotal", "tax", "amount_due")  # a text field `payment` or `service` asks for words
_NOT_PLURALS = ("ss", "us", "is")


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    schema: Mapping[str, Any]  # without its reference, and without the null that it may allow
    is_nullable: bool
    whole_schema: Any  # as it was given
    root: Mapping[str, Any]
    is_required: bool = True
    parents: tuple[str, ...] = ()  # the names of the objects that it is in

    @classmethod
    def of(cls, name: str, whole_schema: Any, root: Mapping[str, Any]) -> "Field":
        schema = whole_schema if isinstance(whole_schema, dict) else {}
        forms = schema.get("anyOf", [])
        kinds = schema["type"] if isinstance(schema.get("type"), list) else []
        is_nullable = {"type": "null"} in forms or "null" in kinds
        others = [form for form in forms if form != {"type": "null"}]
        # Pydantic writes a Decimal as a number or a string.
        is_decimal = [form.get("type") for form in others if isinstance(form, dict)] == ["number", "string"]
        if (is_nullable and len(others) == 1 and isinstance(others[0], dict)) or is_decimal:
            schema = {key: value for key, value in schema.items() if key != "anyOf"} | others[0]
        elif is_nullable and len(kinds) == 2:
            schema = schema | {"type": kinds[kinds[0] == "null"]}
        target = root.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"))
        if isinstance(target, dict):
            schema = target | {"description": None} | {key: each for key, each in schema.items() if key != "$ref"}
        return cls(name, schema, is_nullable, whole_schema, root)

    @property
    def path(self) -> str:
        return ".".join((*self.parents, self.name))

    @cached_property
    def members(self) -> list["Field"]:
        """The fields of a plain object, which are filled one by one."""
        if len(self.parents) >= _MAX_NESTING:
            return []
        return [replace(each, parents=(*self.parents, self.name)) for each in fields_of(self.schema, self.root)]

    @cached_property
    def columns(self) -> list["Field"]:
        """The fields of each object in a list."""
        if self.schema.get("type") != "array":
            return []
        return fields_of(Field.of(self.name, self.schema.get("items"), self.root).schema, self.root)

    def leaves(self) -> Iterator["Field"]:
        if not self.members:
            yield self
        for member in self.members:
            yield from member.leaves()

    @property
    def words(self) -> str:
        name = " ".join((*self.parents[-1:], self.name))
        return re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]+", " ", name).strip().lower()

    @cached_property
    def known_term(self) -> Term | None:
        if "x-term" in self.schema:
            term = known_terms().get(str(self.schema["x-term"]))
            if term is None or term.kind not in _TERM_KINDS.get(self.kind, ()):
                fitting = [each.name for each in known_terms().values() if each.kind in _TERM_KINDS.get(self.kind, ())]
                raise InputError(f"The x-term of {self.name!r} does not suit its type. Use one of {fitting}, or none.")
            return term
        term = term_named(self.words)
        if term is None and self.parents and self.kind in ("number", "date"):  # such as totals.tax
            term = term_named(self.words.rpartition(" ")[2])
        if term is None or term.kind not in _TERM_KINDS.get(self.kind, ()):
            return None
        if self.kind == "text" and term.kind in ("amount", "date"):
            return term if term.name in _AMOUNTS_AS_TEXT or "date" in self.words else None
        return term

    @cached_property
    def term(self) -> Term | None:
        """What to look for in the print. A field that is only ever judged has none."""
        known, own_labels = self.known_term, self.schema.get("x-labels", [])
        if not isinstance(own_labels, list) or not all(isinstance(each, str) for each in own_labels):
            raise InputError(f'The x-labels of {self.name!r} must be a list of strings, such as ["Policy no."].')
        labels = tuple(filter(None, map(fold, own_labels)))
        if self.is_printed is False:
            return None
        if known:
            return replace(known, more_labels=known.more_labels + labels)
        words = fold(self.words)
        kind = {"number": "amount", "integer": "amount", "date": "date", "text": "text"}.get(self.kind)
        if self.kind == "text" and "date" in words.split() and "time" not in words.split():
            kind = "date"
        stem = re.sub(r" (?:number|no|nr|num)$", "", words)
        spellings = (words, f"{stem} {{number}}", stem) if stem != words else (words,)
        return Term(self.path, kind, labels=(*filter(None, spellings), *labels)) if kind else None

    @cached_property
    def is_printed(self) -> bool | None:
        """Whether its value is read off the page, or is judged from the picture. None if it may be either."""
        if "x-printed" in self.schema:
            return bool(self.schema["x-printed"])
        if self.known_term:
            return None if self.known_term.name == "count" or self.kind == "list" else True
        if self.style or self.kind in ("boolean", "choice"):
            return False
        if self.kind == "date" or "x-labels" in self.schema or has_ending(self.words, "printed"):
            return True
        return False if has_ending(self.words, "judged") else None

    @property
    def is_count(self) -> bool:
        is_plural = self.words.endswith("s") and not self.words.endswith(_NOT_PLURALS)
        is_named_so = self.words.endswith((" count", "people")) or self.words.startswith(("num ", "number of "))
        return self.kind == "integer" and (is_plural or is_named_so)

    @property
    def choices(self) -> dict[str, Any]:
        """The values that it may have, by what the model would call them."""
        if self.schema.get("type") == "boolean":
            return {"yes": True, "no": False}
        return {each: each for each in self.schema.get("enum", ()) if each is not None}

    @property
    def kind(self) -> Kind:
        named = str(self.schema.get("type"))
        if "enum" in self.schema:
            return (
                "choice"
                if all(each is None or (each and isinstance(each, str)) for each in self.schema["enum"])
                else "json"
            )
        if named == "array":
            items = self.schema.get("items")
            return (
                "list" if isinstance(items, dict) and items.get("type") == "string" and "enum" not in items else "json"
            )
        return "date" if self.schema.get("format") == "date" else _KINDS.get(named, "json")

    @property
    def style(self) -> Style | None:
        """For a field that asks for what a caption style gives."""
        style = None if self.schema.get("description") else _STYLES.get(self.words)
        return style if self.kind == "text" or (self.kind, style) == ("list", "tags") else None

    def typed(self, number: Decimal) -> int | float | None:
        """A number as JSON has it. A fraction is no integer."""
        if self.kind == "integer":
            return int(number) if number == int(number) else None
        return float(number)

    def question(self) -> str:
        described, words = " ".join(str(self.schema.get("description") or "").split()), self.words
        term = self.known_term
        if described.endswith("?"):
            question = described
        elif self.kind == "boolean":
            question = _yes_or_no(words)
        elif self.is_count:
            counted = re.sub(r"^(num|number of) | count$", "", words)
            question = f"How many {counted} are there?"
        elif self.kind == "list":
            question = f"What are the {words}?"
        elif term and term.name == "shop":
            question = f"What is the full name of the {words.removesuffix(' name')}?"
        else:
            question = f"What is the {term.asked_as if term and term.asked_as and words == term.name else words}?"
        hint = f" ({described.rstrip('.')})" if described and not described.endswith("?") else ""
        endings = {
            "boolean": "Answer yes or no.",
            "choice": f"Answer with one of: {', '.join(self.choices)}." if self.kind == "choice" else "",
            "list": "List them, separated by commas.",
        }
        return f"{question[:-1]}{hint}? {endings.get(self.kind, BRIEFLY)}"


def fields_of(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[Field]:
    """The fields of a plain object. Any other schema has none."""
    properties, required = schema.get("properties"), schema.get("required", ())
    is_plain = all(key in _PLAIN_OBJECT or key.startswith("x-") or key == "default" for key in schema)
    if not is_plain or not isinstance(properties, dict) or len(properties) > MAX_FIELDS:
        return []
    if schema.get("type", "object") != "object" or set(required) - properties.keys():
        return []
    return [replace(Field.of(name, each, root), is_required=name in required) for name, each in properties.items()]


def _yes_or_no(words: str) -> str:
    verb, _, rest = words.partition(" ")
    if verb in ("has", "contains", "shows") and rest:
        return f"Is there any {rest} in the image?"
    return f"Is this {rest if verb == 'is' and rest else words}?"
