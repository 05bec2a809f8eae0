"""Reading, extraction and search, and the document that describes them."""

import base64
from pathlib import Path

import jsonschema
import pytest

import vlm_pipeline as vp
from tests.tasks.extract.printed import answering, typed_pdf
from tests.tasks.read.pages import JOINED, MORE, PROSE, pdf, scripted_reader, tagged, text
from tests.tasks.search.colours import colour_embedder
from tests.ui.server.serving import BLUE, RED, b64, error_of, image, picture
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.options.schema import parse_schema
from vlm_pipeline.pool import ModelPool

RECEIPT = typed_pdf("Corner Shop\nDate 2024-03-05\nTea          2.50\nTotal        2.50")
FILE = base64.b64encode(pdf(text(MORE, 200), text(PROSE, 200))).decode()


def checked(server, path, body):
    """Post a request, and check it and its reply against the server's OpenAPI document."""
    document, reply = server.get("/openapi.json").json(), server.post(path, body)
    operation = document["paths"][path]["post"]
    shape = operation["responses"]["200" if reply.status_code == 200 else "default"]
    for part, value in ((operation["requestBody"], body), (shape, reply.json())):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})
        named = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        assert value.keys() <= named["properties"].keys()
    return reply


def test_a_document_is_read(serve):
    server = serve(scripted_reader(tagged("title", JOINED)).pipeline)
    said = checked(server, "/v1/read", {"file": FILE}).json()
    assert (said["markdown"], said["problems"]) == (f"{' '.join(MORE)}\n\n{JOINED}\n", [])
    said = server.post("/v1/read", {"file": FILE, "pages": 2, "text_layer": False, "format": "html", "dpi": 9}).json()
    assert f">{JOINED}</h1>" in said["html"] and said["blocks"][0]["page"] == 2 and "`dpi`" in said["notes"][0]
    assert "no page 3" in error_of(server.post("/v1/read", {"file": FILE, "pages": "3"}), 400)
    assert "reads no paths" in error_of(server.post("/v1/read", {"file": "a.pdf"}), 400)


def test_a_prediction_is_the_draft(server):
    assert server.chat("hi", prediction={"type": "content", "content": "hi there"}).json()["notes"] == []
    assert server.asked[1].draft == "hi there"


def test_reading_takes_the_reading_model_and_loads_it_only_on_need(serve):
    loads, reader = [], scripted_reader(tagged("title", JOINED)).pipeline
    chat = answering({}).pipeline
    server = serve(
        pool=ModelPool(load=lambda options, _: loads.append(options.model) or (reader if loads[1:] else chat))
    )
    assert server.post("/v1/read", {"file": FILE, "model": "any"}).json()["model"] == "granite-docling"
    assert server.post("/v1/read", {"file": FILE, "model": "scripted"}).json()["model"] == "scripted"
    assert loads == ["scripted"]
    assert JOINED in server.post("/v1/read", {"file": FILE, "pages": 2, "text_layer": False}).json()["markdown"]
    assert loads == ["scripted", "granite-docling"]


def test_fields_come_with_their_sources_and_doubts(serve):
    server = serve(answering({"colour": "green"}, forced='{"order_number": "77"}').pipeline)
    schema = "total float, date date, order_number"
    said = checked(server, "/v1/extract", {"file": b64(RECEIPT), "schema": schema}).json()
    assert (said["fields"]["total"], said["fields"]["date"]) == (2.5, "2024-03-05")
    assert said["sources"]["total"]["text"] == "2.50"
    assert said["doubtful"] == list(said["doubts"]) == ["order_number"]
    wanted = {"type": "json_schema", "json_schema": {"schema": parse_schema(schema)}}
    chat = server.chat(image(RECEIPT), "Fill it in.", response_format=wanted).json()
    assert (chat["doubtful"], chat["sources"]["total"]) == (said["doubtful"], said["sources"]["total"])
    assert "doubtful" not in server.chat("colour").json()


def test_extraction_refuses_what_it_cannot_do(serve, tmp_path):
    server = serve(answering({}).pipeline)
    (file := tmp_path / "fields.json").write_text('{"type": "object", "properties": {"a": {"type": "string"}}}')
    for schema in (str(file), f" {file} ", "fields.json"):
        assert "reads no paths" in error_of(server.post("/v1/extract", {"file": FILE, "schema": schema}))
    assert "schema" in error_of(server.post("/v1/extract", {"file": FILE}))
    assert "no receipt" in error_of(checked(server, "/v1/extract", {"file": FILE, "schema": "receipt"}), 422)
    assert "no page 3" in error_of(server.post("/v1/extract", {"file": FILE, "schema": "a", "pages": 3}))


@pytest.fixture
def index(tmp_path, monkeypatch, own_home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Embedder, "load", lambda *_: colour_embedder())
    for name, content in {"red.png": picture(RED), "blue.png": picture(BLUE), "model.rkllm": b"weights"}.items():
        Path(name).write_bytes(content)
    with vp.Index(model="model.rkllm") as made:
        made.update(["red.png", "blue.png"])
    return own_home / "index.sqlite"


def test_search_by_words_and_by_picture(serve, index):
    server = serve()
    for body, best in (({"query": "blue", "limit": 1}, "blue.png"), ({"like": b64(picture(RED))}, "red.png")):
        hits = checked(server, "/v1/search", body).json()["hits"]
        assert (Path(hits[0]["path"]).name, hits[0]["matched"], len(hits)) == (best, ["picture"], body.get("limit", 2))
    assert "reads no paths" in error_of(server.post("/v1/search", {"like": "red.png"}))
    assert "`like`" in error_of(server.post("/v1/search", {}))


@pytest.mark.parametrize("reach", [{"on_loopback": False}, {"allow_host": ["a.test"]}, {"allow_origin": ["*"]}])
def test_others_see_an_index_only_if_it_is_named(serve, index, reach):
    assert "--index" in error_of(serve(**reach).post("/v1/search", {"query": "red"}), 403)
    assert serve(index=index, **reach).post("/v1/search", {"query": "red"}).json()["hits"]


def test_the_openapi_document_is_behind_the_key(serve):
    server = serve(api_key="secret")
    error_of(server.get("/openapi.json"), 401)
    document = server.get("/openapi.json", headers={"Authorization": "Bearer secret"}).json()
    assert document["paths"]["/v1/chat/completions"]["post"]["security"] == [{"key": []}]
    assert "security" not in document["paths"]["/health"]["get"]
