"""A schema with the bounds of Frigate's review description."""


def text_between(shortest, longest):
    return {"type": "string", "minLength": shortest, "maxLength": longest}


_REQUIRED = {
    "observations": {"type": "array", "items": text_between(20, 200), "minItems": 3, "maxItems": 8},
    "scene": text_between(150, 600),
    "title": text_between(0, 80),
    "shortSummary": text_between(70, 140),
    "confidence": {"type": "number", "minimum": 0, "maximum": 1},
    "potential_threat_level": {"type": "integer", "minimum": 0, "maximum": 2},
}
_CONCERNS = {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}], "default": None}
REVIEW_SCHEMA = {
    "type": "object",
    "properties": _REQUIRED | {"other_concerns": _CONCERNS},
    "required": list(_REQUIRED),
    "additionalProperties": False,
}
REVIEW_FORMAT = {"type": "json_schema", "json_schema": {"name": "review", "strict": True, "schema": REVIEW_SCHEMA}}
