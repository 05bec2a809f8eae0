"""Which model answers a request. The store's models have real headers, and are loaded as scripted ones."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.scripted import scripted_pipeline
from tests.tasks.search.colours import colour_embedder
from tests.tiny_gguf import tiny_gguf, write_gguf
from tests.ui.server.serving import error_of, text_of
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.models import text_tower
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.store import combinations
from vlm_pipeline.models.store.manifest import DECODER, Manifest
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool, memory_needed


@pytest.fixture
def no_other_models():
    """These tests have a store of their own."""


def store(name, write=tiny_gguf):
    source = resolve(name)
    folder = source.copies()["q8_0"]
    folder.mkdir(parents=True)
    write(folder / DECODER)
    Manifest(
        source=source.name, revision="0" * 40, quant="q8_0", files={DECODER: (folder / DECODER).stat().st_size}
    ).write(folder)
    return folder


def search_header(path):
    write_gguf(path, text_tower.ARCHITECTURE, {}, {"v.position_embd.weight": np.zeros((64, 32), np.float32)})


@pytest.fixture
def start(serve, own_home, monkeypatch):
    """Each model answers with its own name. `loads` lists them as they are loaded."""
    store("smolvlm-256m"), store("siglip2", search_header)
    loads = []

    def load(options, _):
        loads.append(options.model)
        return scripted_pipeline(lambda *_: [options.model])

    def start(**limits):
        server = serve(pool=ModelPool(load=load, **limits), alias=("llava",))
        server.loads = loads
        return server

    monkeypatch.setattr(Embedder, "load", lambda options, _: loads.append(options.model) or colour_embedder())
    return start


def test_a_request_gets_the_stored_model_that_it_names(start):
    server = start()
    for name in ("smolvlm-256m", "SmolVLM-256M:latest", "HuggingFaceTB/SmolVLM-256M-Instruct"):
        reply = server.chat("hi", model=name)
        assert text_of(reply) == reply.json()["model"] == "smolvlm-256m"
    asked = {"model": "smolvlm-256m", "stream": False}
    assert server.post("/api/generate", asked | {"prompt": "hi"}).json()["response"] == "smolvlm-256m"
    assert server.post("/v1/completions", asked | {"prompt": "hi"}).json()["choices"][0]["text"] == "smolvlm-256m"
    assert "smolvlm-256m" in str(server.post("/v1/responses", asked | {"input": "hi"}).json()["output"])
    assert server.loads == ["scripted", "smolvlm-256m"]
    assert "writes no answers" in error_of(server.chat("hi", model="siglip2"))


def test_no_name_opens_a_path_or_starts_a_download(start, tmp_path):
    server = start()
    tiny_gguf(file := tmp_path / "mine.gguf")
    combinations.save("absent", ModelOptions(model="owner/not-pulled"))
    for name in ("gpt-4o", "llava", "", None, "owner/name", "owner/name:q4_0", str(file), "../mine.gguf", "absent"):
        assert text_of(server.chat("hi", model=name)) == "scripted"
    assert "vlm pull qwen3-vl-2b" in error_of(server.chat("hi", model="qwen3-vl-2b"), 404)
    assert "vlm pull" in error_of(server.post("/api/show", {"model": "qwen3-vl-2b"}), 404)
    assert server.loads == ["scripted"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed", "/api/embeddings", "/embeddings"])
def test_vectors_come_from_the_named_model_or_not_at_all(start, path):
    server = start()
    body = {{"/api/embeddings": "prompt", "/embeddings": "content"}.get(path, "input"): "green"}
    assert "siglip2" in error_of(server.post(path, body | {"model": "text-embedding-3-small"}), 404)
    reply = server.post(path, body | {"model": "siglip2"})
    assert str(colour_embedder().embed_text("green").tolist()) in reply.text
    assert server.loads == ["scripted", "siglip2"]


def test_listings_follow_the_store_and_load_nothing(start, tmp_path):
    server = start()
    (checkpoint := tmp_path / "tuned").mkdir()
    store(str(checkpoint))
    (store("smolvlm-500m") / DECODER).write_bytes(b"damaged")
    checkpoint.rmdir()
    listed = server.get("/v1/models")
    assert [each["id"] for each in listed.json()["data"]] == ["scripted", "siglip2", "smolvlm-256m", "tuned"]
    assert str(tmp_path) not in listed.text + server.get("/api/tags").text
    assert server.post("/api/show", {"model": "siglip2"}).json()["capabilities"] == ["embedding", "vision"]
    assert server.get("/props?model=siglip2").json()["default_generation_settings"]["n_ctx"] == 64
    assert [each["name"] for each in server.get("/api/ps").json()["models"]] == ["scripted", "llava"]
    assert server.loads == ["scripted"]


def test_models_take_turns_within_the_memory_limit(start):
    server = start(memory_limit=memory_needed(ModelOptions(model="smolvlm-256m")))
    names = ["scripted", "smolvlm-256m"] * 12
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(lambda name: text_of(server.chat("hi", model=name)), names)) == names
    assert len(server.service.pool.loaded()) == 1
    store("smolvlm-500m", lambda path: tiny_gguf(path, layers=4))
    assert "--memory-limit" in error_of(server.chat("hi", model="smolvlm-500m"))
