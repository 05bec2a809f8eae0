import json
from datetime import date
from decimal import Decimal

import pydantic
import pytest

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline
from tests.tasks.extract.printed import PHOTO, answering, questions, typed_pdf
from tests.tasks.read.pages import scan, text
from vlm_pipeline.images.reading import Page

FIRST = """
Seaview Supplies Ltd
Invoice number: SV-104
Invoice date: 14 March 2024
Description      Qty   Price   Amount
Rope             2     12.00    24.00
"""
LAST = """
Paint            1      6.00     6.00
Subtotal                        30.00
VAT 20%                          6.00
Total                       GBP 36.00
"""
TERMS = "Goods remain ours until they are paid for."
INVOICE = typed_pdf(FIRST, TERMS, LAST)
SAID = {"company": "Seaview Supplies", "invoice number": "SV-104", "date": "14 March 2024", "total": "36", "tax": "20%"}


def test_all_pages_are_one_document_and_need_no_reader():
    model = answering(SAID)
    found = model.extract(INVOICE, "invoice")
    assert [each["amount"] for each in found.fields.pop("items")] == [24, 6]
    assert found.fields == {
        "shop": "Seaview Supplies Ltd",
        "invoice_number": "SV-104",
        "date": "2024-03-14",
        "due_date": None,
        "total": 36,
        "currency": "GBP",
        "tax": 6,
    }
    assert found.doubtful == () and "due_date" not in found.sources
    total = found.sources["total"]
    assert (total["page"], total["text"]) == (3, "36.00") and total["box"] == pytest.approx([264, 131, 294, 138], abs=4)
    assert [each["page"] for each in found.sources["items"]["parts"]] == [1, 3]
    assert len(model.pipeline.decoder.requests[0][0][0].parts) == 3  # two pages, and the question


def test_ask_and_caption_use_the_same_code(tmp_path):
    answer = answering(SAID).ask("Read it.", [INVOICE], schema="total float, tax float, tip float?")
    assert answer.parsed == {"total": 36, "tax": 6, "tip": None} and answer.sources["tax"]["page"] == 3
    (tmp_path / "a.pdf").write_bytes(typed_pdf(LAST))
    (row,) = answering(SAID).caption(tmp_path, schema="tax float")
    assert (row["fields"], row["doubtful"], row["sources"]["tax"]["text"]) == ({"tax": 6}, [], "6.00")


def test_a_pydantic_class_comes_back_filled(caplog):
    class Line(pydantic.BaseModel):
        name: str
        quantity: int
        price: Decimal
        total: Decimal

    class Seller(pydantic.BaseModel):
        name: str

    class Bill(pydantic.BaseModel):
        seller: Seller
        issued_on: date
        line_items: list[Line]
        tip: float = 0
        due_date: date

    bill = answering({"seller": "Seaview Supplies Ltd", "": "14 March 2024"}).extract(INVOICE, Bill)
    assert (bill.seller.name, bill.issued_on, bill.tip) == ("Seaview Supplies Ltd", date(2024, 3, 14), 0)
    assert bill.line_items[0] == Line(name="Rope", quantity=2, price=12, total=24)
    assert [record.message.split(".")[0] for record in caplog.records] == ["Check due_date"]


def test_a_schemas_own_labels_and_checks():
    number = {"type": "number"}
    properties = {"gross": number | {"x-labels": ["Earnings"]}, "withheld": number, "take_home": number}
    schema = {"properties": properties, "x-checks": ["take_home = gross - withheld"]}
    model = answering({"gross": "900.00", "withheld": "100.00", "take home": "750.00"})
    found = model.extract(typed_pdf("Earnings  900.00\nWithheld  100.00\nTake home  750.00"), schema)
    assert found.fields == {"gross": 900, "withheld": 100, "take_home": 750} and len(found.doubtful) == 3
    assert model.extract(typed_pdf("Earnings  900.00\nWithheld  150.00\nTake home  750.00"), schema).doubtful == ()


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"properties": {"a": {"type": "number"}}, "x-checks": ["a = b * 2"]}, "Cannot read the check"),
        ({"properties": {"a": {"type": "number"}}, "x-checks": ["a = b"]}, "names 'b'"),
        ({"properties": {"a": {"type": "number", "x-term": "shop"}}}, "x-term"),
        ({"properties": {"a": {"type": "number", "x-labels": "A"}}}, "list of strings"),
        ({"type": "array"}, "plain object"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(schema, complaint):
    with pytest.raises(vp.InputError, match=complaint):
        answering({}).extract(PHOTO, schema)


@pytest.mark.parametrize(("source", "reason"), [(PHOTO, "has no print"), (typed_pdf(TERMS), "states no total")])
def test_what_is_no_receipt_gives_no_fields(source, reason):
    model = answering({"": "Poodle"})
    with pytest.raises(vp.WrongDocumentError, match=reason):
        model.extract(source, "receipt")
    assert model.pipeline.vision.encoder.calls == 0
    answer = model.ask("Read it.", [source], schema="receipt")
    assert set(answer.parsed.values()) == {None} and reason in answer.notes[0]


def test_a_judged_field_is_the_models_alone():
    found = answering({"colour": "White", "category": "Hardware", "motto": "Sail on"}).extract(
        INVOICE, "colour, category, motto"
    )
    assert found.fields == {"colour": "White", "category": "Hardware", "motto": "Sail on"}
    assert found.doubtful == ("motto",) and found.sources == {}


def test_a_photo_without_print_does_not_load_the_reader(monkeypatch):
    model = answering({"animal": "Dog", "": "About 12 kg"})
    monkeypatch.setattr(type(model.models), "text_reader", property(lambda _: pytest.fail("It was loaded.")))
    assert model.extract(PHOTO, "animal").doubtful == ()
    assert model.ask("How heavy?", [PHOTO]).text == "About 12 kg"


SCAN = scan(text(["Seaview Supplies Ltd", "Invoice 104", "Total due: 782.15"], 100, size=24))


def test_without_the_reader_a_scan_is_marked_unchecked():
    found = answering({"total": "Rp 125.000", "colour": "White"}).extract(SCAN, "total float, colour")
    assert found.fields == {"total": 125000, "colour": "White"} and found.doubtful == ("total",)
    assert "reader is missing" in found.doubts["total"]


def test_with_the_reader_a_scan_is_read(text_reader):
    found = answering({"total": "$782."}).extract(SCAN, "total float, tax float?")
    assert (found.fields, found.doubtful) == ({"total": 782.15, "tax": None}, ())


def test_json_that_the_model_writes_itself_is_compared_with_the_print():
    model = answering({}, '{"total": 36.0, "tax": 20.0}')
    answer = model.ask("Go.", [INVOICE], schema="total float, tax float", extraction="joint")
    assert json.loads(answer.text)["tax"] == 20 and answer.doubts == {"tax": "The document has 6.0."}
    assert list(answer.sources) == ["total"] and questions(model) == ["Go."]


@pytest.mark.parametrize(
    ("pieces", "shown", "note"),
    [
        (["$", "7", "82", "."], "$782.15.", "completed"),
        (["It is ", "782.", "15", " or ", "12"], "It is 782.15 or 12", None),
        (["782.16"], "782.16", "not in the print, which has 782.15"),
        (["In 2024, about 30"], "In 2024, about 30", None),
        (["It is", " about", " $", "782", "."], "It is about $782.", None),
        (["Call 555", "-", "782", "."], "Call 555-782.", None),
        (["782", "-", "900"], "782-900", None),
        (["782", " people"], "782 people", None),
    ],
)
def test_a_number_in_a_free_answer_is_compared_with_the_print(pieces, shown, note):
    stream = vp.Model(scripted_pipeline(lambda *_: pieces)).stream(
        "?", [typed_pdf("Total due: 782.15\n30.00 2024.03.14")]
    )
    assert "".join(chunk.text for chunk in stream) == stream.answer.text == shown
    assert [note in each for each in stream.answer.notes] == ([True] if note else [])


@pytest.mark.parametrize(("source", "rereads"), [(typed_pdf("Total due: 782.15"), 1), (SCAN, 0)], ids=["PDF", "scan"])
def test_without_the_reader_only_a_pdf_is_read_again_for_its_print(monkeypatch, source, rereads):
    def again(page):
        return lambda: pages.append(page) or plain_again(page)()

    pages, plain_again = [], Page.again
    monkeypatch.setattr(Page, "again", again)
    vp.Model(scripted_pipeline(lambda *_: ["782.16"])).ask("?", [source])
    assert len(pages) == rereads


def test_the_sample_invoice_with_real_weights(model, samples):
    found = model.extract(
        samples / "invoice.pdf", "invoice_number, total float, due_date date, tip float?", detail="low"
    )
    assert found.fields == {"invoice_number": "2024-0117", "total": 428.4, "due_date": "2024-04-04", "tip": None}
