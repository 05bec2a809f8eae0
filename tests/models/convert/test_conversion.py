"""What publishers' small files hold, and what becomes of it."""

import json
import unicodedata

import pytest
import tokenizers

from tests.models.families.references import edit_json
from tests.tiny_checkpoint import write_checkpoint
from vlm_pipeline import ModelError
from vlm_pipeline.decoders.gguf.text.bpe import ByteLevelBpe
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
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


DECOMPOSED = unicodedata.normalize("NFD", "café Việt 한글 が")


def with_rules(checkpoint, pre, normaliser):
    splits = json.loads(ByteLevelBpe({"tokenizer.ggml.pre": pre}, {}).model.to_str())["pre_tokenizer"]
    edit_json(checkpoint / "tokenizer.json", lambda file: file.update(pre_tokenizer=splits, normalizer=normaliser))
    return checkpoint


@pytest.mark.parametrize("normaliser", [None, {"type": "NFC"}, {"type": "Sequence", "normalizers": [{"type": "NFC"}]}])
@pytest.mark.parametrize("pre", ["qwen35", "qwen2", "smollm"])
def test_text_is_normalised_as_the_checkpoint_says(checkpoint, pre, normaliser):
    ours = Tokenizer(converted(with_rules(checkpoint, pre, normaliser)))
    theirs = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    assert ours.encode(DECOMPOSED, special=False) == theirs.encode(DECOMPOSED).ids


def test_qwen3_5_composes_in_a_file_that_does_not_say():
    assert ByteLevelBpe({"tokenizer.ggml.pre": "qwen35"}, {}).normalise(DECOMPOSED) == "café Việt 한글 が"


@pytest.mark.parametrize("kind", ["NFKC", "NFD", "Lowercase"])
def test_any_other_normaliser_is_refused(checkpoint, kind):
    with pytest.raises(ModelError, match="normaliser"):
        converted(with_rules(checkpoint, "qwen2", {"type": kind}))


@pytest.mark.parametrize(
    ("settings", "recorded"),
    [
        ({"_from_model_config": True}, {}),
        (
            {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0, "repetition_penalty": 1.05},
            {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0, "penalty_repeat": 1.05},
        ),
        ({"do_sample": True, "top_k": None}, {"temp": 1}),
        ({"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.1}, {"penalty_repeat": 1.1}),
    ],
)
def test_the_publishers_sampling_is_recorded(checkpoint, settings, recorded):
    (checkpoint / "generation_config.json").write_text(json.dumps(settings))
    found = {key.rpartition(".")[2]: value for key, value in converted(checkpoint).items() if ".sampling." in key}
    assert found == pytest.approx(recorded)


def test_a_folder_of_gguf_files_lists_them(checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint / "M-Q4_K_M.gguf")
    with pytest.raises(ModelError, match=r"Name one of them: M-Q4_K_M\.gguf"):
        converted(checkpoint)
