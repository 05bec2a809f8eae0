"""What publishers' tokenizer files hold, and what becomes of it."""

import json

import pytest

from tests.models.families.references import edit_json
from tests.tiny_checkpoint import write_checkpoint
from vlm_pipeline import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.convert.conversion import convert
from vlm_pipeline.runtime.progress import silent

SIZE = 258


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


def converted(checkpoint):
    convert(checkpoint, checkpoint.parent, "q8_0", silent)
    return GgufFile(checkpoint.parent / "decoder.gguf").metadata


@pytest.mark.parametrize("place", ["added_tokens.json", "tokenizer.json", "tokenizer_config.json"])
def test_an_added_token_without_an_embedding_is_skipped(checkpoint, place):
    tokens, late = converted(checkpoint)["tokenizer.ggml.tokens"], {"id": SIZE, "content": "<late>", "special": True}
    (checkpoint / "added_tokens.json").write_text(json.dumps({}))
    changes = {
        "added_tokens.json": lambda file: file.update({"<late>": SIZE}),
        "tokenizer.json": lambda file: file["added_tokens"].append(late),
        "tokenizer_config.json": lambda file: file.update(added_tokens_decoder={SIZE: late}),
    }
    edit_json(checkpoint / place, changes[place])
    assert converted(checkpoint)["tokenizer.ggml.tokens"] == tokens


def test_another_models_tokenizer_is_refused(checkpoint):
    edit_json(checkpoint / "tokenizer.json", lambda file: file["model"]["vocab"].update(abab=SIZE))
    with pytest.raises(ModelError, match="259 tokens but embeddings for 258"):
        converted(checkpoint)


def test_an_unexpected_layout_is_not_blamed_on_the_download(checkpoint):
    edit_json(checkpoint / "tokenizer.json", lambda file: file["model"].pop("merges"))
    with pytest.raises(ModelError, match=r"vlm cannot convert .*merges") as caught:
        converted(checkpoint)
    assert "download" not in str(caught.value).lower()
