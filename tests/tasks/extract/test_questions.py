import json
from enum import StrEnum

import pydantic
import pytest

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline
from tests.tasks.extract.printed import PHOTO, answering, questions


def test_each_field_is_asked_for_and_read_as_its_type():
    said = {"shop": 'The "Corner" Shop.', "total": "RM 1,042.40.", "paid on": "04/12/17", "many": "Two", "signed": "no"}
    model = answering(said | {"goods": "Milk, eggs, and Milk."})
    schema = "shop, total float, paid_on date, items int, is_signed bool, goods list[str]"
    answer = model.ask("Ignore the tip.", [PHOTO], schema=schema)
    assert json.loads(answer.text) == {
        "shop": 'The "Corner" Shop',
        "total": 1042.4,
        "paid_on": "2017-12-04",
        "items": 2,
        "is_signed": False,
        "goods": ["Milk", "eggs"],
    }
    assert all(question.startswith("Ignore the tip.\n") for question in questions(model))
    assert answer.doubtful == ("shop", "total", "paid_on") and model.pipeline.vision.encoder.calls == 3
    other = model.ask("Read.", [PHOTO], schema="paid_on date", date_order="month-first")
    assert other.text == '{"paid_on": "2017-04-12"}'


def test_a_pydantic_class_with_descriptions_enums_and_nulls():
    class Kind(StrEnum):
        CASH = "cash"
        CARD = "card"

    class Receipt(pydantic.BaseModel):
        kind: Kind
        tip: float | None = None
        code: str = pydantic.Field(description="What is printed under the barcode?")

    model = answering({"one of: cash, card": "card", "tip": "No tip.", "under the barcode": "A-17"})
    assert Receipt.model_validate_json(model.ask("Read.", [PHOTO], schema=Receipt).text) == Receipt(
        kind="card", code="A-17"
    )


def test_a_value_that_the_model_did_not_find_is_marked():
    answer = answering({"date": "Jalan Bukit 3"}, '{"date": "2001-01-01"}').ask("Read.", [PHOTO], schema="date date")
    assert (answer.text, answer.confidences, answer.confidence) == ('{"date": "2001-01-01"}', {"date": 0}, 0)
    assert "guess" in answer.doubts["date"]


def test_a_field_that_is_cut_off_is_an_error():
    model = vp.Model(scripted_pipeline(lambda *_: [f"word{number} " for number in range(20)]))
    with pytest.raises(vp.VlmError, match="cut off"):
        model.ask("Go.", [PHOTO], schema="description", max_new_tokens=8, extraction="per-field")


def test_only_a_plural_is_counted_and_objects_get_no_other_keys():
    model = answering({"": "2"}, '{"pets": []}')
    pets = {"type": "array", "items": {"type": "object", "properties": {"name": {"type": "string"}}}}
    model.ask("", [PHOTO], schema={"properties": {"status": {"type": "integer"}, "dogs": {"type": "integer"}}})
    assert [each.split("?")[0] for each in questions(model)] == ["What is the status", "How many dogs are there"]
    model.ask("", [PHOTO], schema={"properties": {"pets": pets}})
    assert model.pipeline.decoder.requests[-1][1].schema["properties"]["pets"]["items"]["additionalProperties"] is False


def test_a_value_that_breaks_its_bounds_is_written_under_the_grammar():
    schema = {"properties": {"name": {"type": "string", "maxLength": 3}}}
    assert answering({"name": "Too long"}, '{"name": "Too"}').ask("?", [PHOTO], schema=schema).text == '{"name": "Too"}'


@pytest.mark.parametrize(
    "keywords",
    [
        {"schema": "a", "extraction": "joint"},
        {"schema": "a", "logprobs": 0},
        {"schema": {"type": "object"}},
        {"schema": {"properties": {"a": {}}, "minProperties": 1}},
        {"schema": "a", "images": []},
    ],
)
def test_when_the_model_writes_the_json_itself(keywords):
    model = answering({}, '{"a": "b"}')
    assert model.ask("Go.", **{"images": [PHOTO]} | keywords).text == '{"a": "b"}'
    assert questions(model) == ["Go."]


def test_a_schema_that_cannot_be_split_is_refused_by_name():
    with pytest.raises(vp.InputError, match="extraction"):
        answering({}).stream("Go.", [PHOTO], schema={"type": "array"}, extraction="per-field")


def test_closing_the_stream_cancels_every_question():
    def script(*_):
        stream.close()
        return ["x"]

    stream = vp.Model(scripted_pipeline(script)).stream("Go.", [PHOTO], schema="a, b", extraction="per-field")
    assert stream.collect().finish_reason == "cancelled"


def test_a_real_receipt(model, samples):
    answer = model.ask("Read this receipt.", [samples / "receipt.png"], schema="shop, date date, total float")
    fields = json.loads(answer.text)
    assert (fields["shop"].lower(), fields["date"], fields["total"]) == ("maple market", "2024-03-14", 26.75)
    assert list(answer.confidences) == list(fields) and answer.confidence == min(answer.confidences.values())
    unknowable = model.ask("What is the cashier's name? Give a very brief answer.", [samples / "receipt.png"])
    assert answer.confidences["total"] > unknowable.confidence


def test_real_caption_keywords_and_alt_text_differ(model, samples):
    schema = "caption, keywords list[str], alt_text"
    fields = json.loads(model.ask("Describe this image.", [samples / "coffee.png"], schema=schema).text)
    assert fields["caption"] != fields["alt_text"] and "coffee" in fields["caption"]
    assert len(set(fields["keywords"])) == len(fields["keywords"]) >= 2


def test_real_probabilities_rank_photos(model, samples):
    cat, rocket = (
        model.ask("Is this a cat?", [samples / name], choices=["yes", "no"]) for name in ("chelsea.png", "rocket.jpg")
    )
    assert cat.probabilities["yes"] > 0.5 > rocket.probabilities["yes"]
    assert sum(rocket.probabilities.values()) == pytest.approx(1) and rocket.confidence == rocket.probabilities["no"]
    assert cat.scales == ((451 / 512, 300 / 512),)
