"""One field of a schema as a question in plain words, and the answer read as its value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vlm_pipeline.tasks.caption.options import Style

Kind = Literal["text", "number", "integer", "date", "boolean", "choice", "list", "json"]

BRIEFLY = "Give a very brief answer."  # what these models were trained to see before a short answer

# Names that do not make a clear question as they stand.
_WORDINGS = {
    **dict.fromkeys(("company", "merchant", "vendor", "shop", "store", "business", "seller"), "full name of the {}"),
    "total": "total amount",
}
_STYLES: dict[str, Style] = {
    **dict.fromkeys(("caption", "short caption", "short description"), "short"),
    **dict.fromkeys(("description", "detailed description", "long description"), "detailed"),
    **dict.fromkeys(("alt", "alt text", "alttext"), "alt-text"),
    **dict.fromkeys(("keywords", "tags"), "tags"),
}
_KINDS: dict[str, Kind] = {"string": "text", "number": "number", "integer": "integer", "boolean": "boolean"}


@dataclass(frozen=True)
class Field:
    name: str
    schema: Mapping[str, Any]  # without its reference, and without the null that it may allow
    is_nullable: bool

    @classmethod
    def of(cls, name: str, schema: Any, root: Mapping[str, Any]) -> "Field":
        schema = schema if isinstance(schema, dict) else {}
        forms = schema.get("anyOf", [])
        kinds = schema["type"] if isinstance(schema.get("type"), list) else []
        is_nullable = {"type": "null"} in forms or "null" in kinds
        if is_nullable and len(forms) == 2:
            schema = {key: value for key, value in schema.items() if key != "anyOf"} | forms[
                forms[0] == {"type": "null"}
            ]
        elif is_nullable and len(kinds) == 2:
            schema = schema | {"type": kinds[kinds[0] == "null"]}
        if target := root.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/")):
            schema = target | {"description": None} | schema
        return cls(name, schema, is_nullable)

    @property
    def words(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]+", " ", self.name).strip().lower()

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

    def question(self) -> str:
        described, words = " ".join(str(self.schema.get("description") or "").split()), self.words
        if described.endswith("?"):
            question = described
        elif self.kind == "boolean":
            question = _yes_or_no(words)
        elif self.kind == "integer" and (
            words.endswith(("s", " count", "people")) or words.startswith(("num ", "number of "))
        ):
            counted = re.sub(r"^(num|number of) | count$", "", words)
            question = f"How many {counted} are there?"
        elif self.kind == "list":
            question = f"What are the {words}?"
        else:
            noun = words.removesuffix(" name")
            question = f"What is the {_WORDINGS[noun].format(noun) if noun in _WORDINGS else words}?"
        hint = f" ({described.rstrip('.')})" if described and not described.endswith("?") else ""
        endings = {
            "boolean": "Answer yes or no.",
            "choice": f"Answer with one of: {', '.join(self.choices)}." if self.kind == "choice" else "",
            "list": "List them, separated by commas.",
        }
        return f"{question[:-1]}{hint}? {endings.get(self.kind, BRIEFLY)}"


def _yes_or_no(words: str) -> str:
    verb, _, rest = words.partition(" ")
    if verb in ("has", "contains", "shows") and rest:
        return f"Is there any {rest} in the image?"
    return f"Is this {rest if verb == 'is' and rest else words}?"
