import random
import unicodedata

import numpy as np
import pytest

from tests.decoders.gguf.vocabularies import byte_level, small_tokenizer, token_of
from tests.llama_cpp_source import llama_cpp_source
from vlm_pipeline.decoders.gguf.text.bpe import PRE_TOKENIZERS
from vlm_pipeline.decoders.gguf.text.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.gguf_format.reader import GgufFile


def spelled(tokenizer, text, special=False):
    return [tokenizer.piece(token) for token in tokenizer.encode(text, special=special)]


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pieces_join_to_the_text(pre):
    tokenizer, rng = Tokenizer(byte_level(pre=pre)), random.Random(0)
    for _ in range(30):
        text = "".join(rng.choices([*"aZ 1\n\t\0\x7f\xad\xa0é猫🙂'<", "<s>", "<think>"], k=20))
        assert b"".join(spelled(tokenizer, text, rng.random() < 0.5)) == text.encode()


def test_control_tokens_are_parsed_only_on_request():
    tokenizer = small_tokenizer()
    assert spelled(tokenizer, "<s><think>", special=True) == [b"<s>", b"<think>"]
    assert spelled(tokenizer, "<s><think>") == [b"<", b"s", b">", b"<think>"]
    assert [tokenizer.is_control(token_of(text)) for text in ("<s>", "<think>", "a")] == [True, False, False]


def test_end_tokens_are_declared_or_well_known():
    tokens = ["a", "</s>", "<end_of_utterance>", "<done>", "<other>"]
    metadata = byte_level(tokens=tokens, token_type=[1, 1, 3, 3, 3], merges=[], eot_token_id=3)
    assert Tokenizer(metadata).end_tokens == {2, 3}


def test_surrogates_are_joined_or_replaced():
    assert b"".join(spelled(small_tokenizer(), "\ud83d\ude42 \udcff")).decode() == "🙂 \ufffd"


def test_qwen_composes_accents():
    assert b"".join(spelled(Tokenizer(byte_level(pre="qwen2")), "e\u0301")).decode() == "é"


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "<", "s", ">", "<s"]
    scores = np.array([0, 0, 0, -9, -9, -9, -9, -2, -1, -9, -9, -9, -3], dtype=np.float32)
    types = [3, 6, 6] + [1] * 10
    tokenizer = Tokenizer(byte_level(model="llama", tokens=tokens, scores=scores, token_type=types))
    assert spelled(tokenizer, "abc é") == [b" ", b"a", b"bc", b" ", b"\xc3", b"\xa9"]
    assert spelled(tokenizer, "<s>") == [b" ", b"<s", b">"]
    assert spelled(tokenizer, "<s>ab", special=True) == [b"<s>", b" ", b"ab"]


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"model": "bert"}, "type 'bert'"),
        ({"model": "llama"}, "scores"),
        ({"merges": ["q q"]}, "damaged"),
        ({"merges": ["q"]}, "damaged"),
        ({"token_type": [1, 1]}, "damaged"),
        ({"tokens": 7}, "damaged"),
    ],
)
def test_an_unusable_tokenizer_is_named(fault, named):
    with pytest.raises(ModelError, match=named) as raised:
        Tokenizer(byte_level(**fault))
    assert "\n" not in str(raised.value)


def test_huge_text_is_refused():
    with pytest.raises(InputError, match="limit is 2,000,000"):
        small_tokenizer().encode("a" * (MAX_TEXT_CHARACTERS + 1), special=False)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gpt-2", "starcoder", "refact", "command-r"]
)
def test_llama_cpp_cases(name):
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(GgufFile(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    if name == "qwen35":  # its publisher composes accents first, and llama.cpp does not
        expected = [ids for text, ids in zip(texts, expected, strict=True) if unicodedata.is_normalized("NFC", text)]
        texts = [text for text in texts if unicodedata.is_normalized("NFC", text)]
    assert len(texts) > 40
    assert [tokenizer.encode(text, special=False) for text in texts] == expected
