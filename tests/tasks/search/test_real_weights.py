"""SigLIP2 itself, which is a large download."""

import json
import shutil

import numpy as np
import pytest

import vlm_pipeline as vp
from tests.runs.commands import parse_rows
from tests.ui.server.serving import b64, error_of, vlm_serve
from vlm_pipeline import pool
from vlm_pipeline.models.catalogue import ALIASES
from vlm_pipeline.options.model import ModelOptions

pytestmark = pytest.mark.full
QUERIES = {"eine Katze": "chelsea.png", "a rocket on its pad": "rocket.jpg", "une tasse de café": "coffee.png"}


def test_vectors_match_transformers(samples):
    import torch
    from transformers import AutoModel, AutoProcessor

    texts, rgb = ["A Tabby  cat, é猫!", "rocket"], vp.read_image(samples / "chelsea.png")
    processor, reference = (
        AutoProcessor.from_pretrained(ALIASES["siglip2"]),
        AutoModel.from_pretrained(ALIASES["siglip2"]),
    )
    with torch.no_grad():
        lowered = [text.lower() for text in texts]
        theirs = reference(
            **processor(text=lowered, images=[rgb], padding="max_length", max_length=64, return_tensors="pt")
        )
    for precision, least in (("fp32", 0.9999), ("int8", 0.995)):
        with pool.Models(ModelOptions(model="siglip2", precision=precision)) as models:
            assert models.embedder().embed_image(rgb) @ theirs.image_embeds[0].numpy() > least
            ours = np.stack([models.embedder().embed_text(text) for text in texts])
    assert (ours * theirs.text_embeds.numpy()).sum(axis=1).min() > 0.998


def test_the_commands(run_vlm, samples, tmp_path):
    flag = ("--index", tmp_path / "index.sqlite")
    assert "8 indexed" in run_vlm("index", samples, *flag).stderr
    for text, name in QUERIES.items():
        (hit,) = map(json.loads, run_vlm("search", text, *flag, "--limit", 1, "--json").stdout.splitlines())
        assert hit["path"].endswith(name) and 0 < hit["score"] < 1


def test_frigate_finds_a_picture_by_its_text(samples):
    with vlm_serve("--model", "siglip2") as server:
        marker = server.get("/props").json()["media_marker"]
        content = [
            {"prompt_string": f"{marker}\n", "multimodal_data": [b64((samples / name).read_bytes())]}
            for name in QUERIES.values()
        ]
        pictures = np.array([each["embedding"][0] for each in server.post("/embeddings", {"content": content}).json()])
        texts = np.array(server.post("/api/embed", {"input": list(QUERIES)}).json()["embeddings"])
        assert pictures.shape == (3, 768) and (texts @ pictures.T).argmax(axis=1).tolist() == [0, 1, 2]
        assert "search model" in error_of(server.chat("Hi"))


def test_keywords_reach_rows_and_sidecars(run_vlm, vlm_home, samples, tmp_path):
    shutil.copy(samples / "chelsea.png", tmp_path)
    (words := tmp_path / "words.lst").write_text("Animals|cat\nAnimals|horse\nbus\n")
    done = run_vlm("caption", tmp_path / "chelsea.png", "-m", "smolvlm-256m", "--keywords", words, "--xmp", "-o", "-")
    (row,) = parse_rows(done.stdout.encode())
    assert (row["keywords"], row["keyword_paths"]) == (["cat"], ["Animals|cat"])
    assert "Animals/cat" in (tmp_path / "chelsea.png.xmp").read_text()
