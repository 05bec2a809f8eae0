import json
import random
import re

import jsonschema
import pydantic
import pytest

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.schema import MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES, parse_schema

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "total": {"type": "number"}},
    "required": ["name", "total"],
    "additionalProperties": False,
}


class Receipt(pydantic.BaseModel):
    total: float


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {"type": "string"}


def test_every_form_gives_the_same_schema(tmp_path):
    path = tmp_path / "my, schema.json"
    path.write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16")
    forms = [
        SCHEMA,
        path,
        str(path),
        f" {json.dumps(SCHEMA)}",
        "name, total float",
        "name: str\ntotal:Number,",
    ]
    for form in forms:
        assert parse_schema(form) == parse_schema(parse_schema(form)) == SCHEMA
    assert parse_schema(Receipt) == Receipt.model_json_schema()


def test_the_result_is_a_copy():
    parse_schema(SCHEMA)["required"].clear()
    assert SCHEMA["required"]


@pytest.mark.parametrize("spelling", ["list[int]", "int[]", "[int]"])
def test_lists(spelling):
    assert parse_schema(f"größe {spelling}")["properties"] == {"größe": {"type": "array", "items": {"type": "integer"}}}


def test_one_definition_may_be_used_often():
    schema = {"anyOf": [{"$ref": "#/$defs/a"}] * 400, "$defs": {"a": SCHEMA}}
    assert parse_schema(schema) == schema


def test_the_deepest_schema_is_accepted():
    assert parse_schema(nested(MAX_SCHEMA_DEPTH)) == nested(MAX_SCHEMA_DEPTH)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("missing.json", "Cannot read missing.json"),
        ("schemas/missing", "Cannot read schemas"),
        ("{'type': 'object'}", "not valid JSON.*column 2"),
        ("[]", "type list"),
        (Receipt(total=1), "type Receipt"),
        ('{"name": "string"}', "would allow any answer"),
        (" , ", "empty"),
        ("name total", "Unknown type 'total'"),
        ("a b c", "field 'a b c'"),
        ("a, a int", "twice"),
        ("a int" + "[]" * 2000, "levels deep"),
        (nested(MAX_SCHEMA_DEPTH + 1), "levels deep"),
        ("[" * 100_000, "levels deep"),
        ({"enum": [0] * MAX_SCHEMA_VALUES}, "100,000 values"),
        ({"anyOf": [{"$id": f"s{n}", "$ref": "#/$defs/a"} for n in range(400)]}, "too many definitions"),
        ({"const": {1}}, "JSON cannot"),
        ('{"const": NaN}', "JSON cannot"),
        ({"const": "\ud800"}, "JSON cannot"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_schemas_are_explained(source, named):
    with pytest.raises(InputError, match=named):
        parse_schema(source)


def test_any_short_form_gives_its_fields_in_order():
    chance = random.Random(0)
    kinds = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
    for _ in range(300):
        names = dict.fromkeys("".join(chance.choices("abcXé名_", k=chance.randint(1, 6))) for _ in range(5))
        written, expected = [], {}
        for name in names:
            kind, form = chance.choice(list(kinds)), chance.choice(["{}", "{}", "list[{}]", "{}[]", "[{}]"])
            written.append(name + chance.choice([" ", "  ", ":", ": "]) + form.format(kind))
            item = {"type": kinds[kind]}
            expected[name] = item if form == "{}" else {"type": "array", "items": item}
        schema = parse_schema(chance.choice([",", ", ", "\n", " ,\r\n"]).join(written))
        assert (schema["properties"], schema["required"]) == (expected, list(names))


def test_any_text_is_a_schema_of_its_own_words_or_a_clear_error():
    chance, accepted = random.Random(0), 0
    pieces = ["a", "b", " ", ",", ":", "\n", "[", "]", "int", "list", "str", "{", '"', "|", "\0"]
    for _ in range(1000):
        text = "".join(chance.choices(pieces, k=chance.randint(0, 8)))
        try:
            schema = parse_schema(text)
        except InputError as error:
            assert "schema" in str(error) and "\n" not in str(error)
            continue
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["required"] == re.findall(r"(?:^|[,\n]) *(\w+)", text)
        accepted += 1
    assert 50 < accepted < 950
