"""Byte-level BPE and SentencePiece BPE, built on the `tokenizers` library.

`llama-spm`, `qwen2`, `qwen35`, `llama-bpe`, `gpt-2`, `starcoder`, `refact` and `command-r` are checked against
llama.cpp's cases, and `smollm` against its tokenizer.json. The other pre-tokenizers have only round trips. `smollm`
drops a few control characters that its vocabulary lacks, as transformers does.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import tokenizers
from tokenizers import Regex, models, pre_tokenizers

from vlm_pipeline.errors import ModelError

COMPOSES = "tokenizer.ggml.normalizer.nfc"  # our own key: llama.cpp never composes


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits further what the one before has left
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    composes: bool = False  # text is put in Unicode form NFC first, unless the file says otherwise
    adds_bos: bool = False  # unless the file says otherwise


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


def _words(letters: str = r"\p{L}", number: str = r"\p{N}") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
        rf"|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


_LLAMA3 = _words(number=r"\p{N}{1,3}")

# Keyed by `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", r"[0-9]{3}")),
        "gpt-2 phi-2 olmo granite-docling": PreTokenizer((_GPT2,)),
        # Digits split first, as in the published tokenizer.json and llama.cpp. transformers 5.27 drops that rule.
        "smollm starcoder refact command-r": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
        "smaug-bpe dbrx": PreTokenizer((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_words(),), composes=True),
        "qwen35": PreTokenizer((_words(letters=r"\p{L}\p{M}"),), composes=True),
        "tekken pixtral": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}

# Byte-level vocabularies spell each byte as a printable character: itself, or the next one from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_STAND_INS = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_SPACE_MARK = "▁"


class SubwordModel(Protocol):
    model: tokenizers.Tokenizer
    adds_bos: bool

    def normalise(self, text: str) -> str:
        """What the model expects in place of a run of text between added tokens."""

    def spell(self, text: str) -> bytes:
        """The bytes that an ordinary vocabulary entry stands for."""


class ByteLevelBpe:
    def __init__(self, metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> None:
        name = metadata.get("tokenizer.ggml.pre") or "default"
        if name not in PRE_TOKENIZERS:
            raise ModelError(
                f"The model's pre-tokenizer {name!r} is not supported. "
                f"Use a model with one of: {', '.join(sorted(PRE_TOKENIZERS))}."
            )
        rules = PRE_TOKENIZERS[name]
        self.adds_bos, self._composes = rules.adds_bos, metadata.get(COMPOSES, rules.composes)
        merges = [tuple(merge.split(" ")) for merge in metadata.get("tokenizer.ggml.merges", ())]
        self.model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rules.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.model.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    def normalise(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self._composes else text

    def spell(self, text: str) -> bytes:
        try:
            return text.translate(_STAND_INS).encode("latin-1")
        except UnicodeEncodeError:  # an added token that the converter labelled as ordinary
            return text.encode()


class SentencePiece:
    def __init__(self, metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> None:
        self.adds_bos = True
        self._prefix = " " if metadata.get("tokenizer.ggml.add_space_prefix", True) else ""
        merges = _merges_by_score(vocabulary, list(metadata["tokenizer.ggml.scores"]))
        self.model = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        self.model.normalizer = tokenizers.normalizers.Replace(" ", _SPACE_MARK)

    def normalise(self, text: str) -> str:
        return self._prefix + text

    def spell(self, text: str) -> bytes:
        return text.replace(_SPACE_MARK, " ").encode()


def _merges_by_score(vocabulary: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored piece, which is BPE with these merges."""
    ranked = sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
    return [
        (piece[:cut], piece[cut:])
        for piece in ranked
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


# Keyed by `tokenizer.ggml.model`.
SUBWORD_MODELS: dict[str, type[ByteLevelBpe | SentencePiece]] = {"gpt2": ByteLevelBpe, "llama": SentencePiece}
