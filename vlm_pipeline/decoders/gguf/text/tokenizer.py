"""Text to token ids and back, from a GGUF file's own metadata."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from vlm_pipeline.decoders.gguf.text.bpe import SUBWORD_MODELS, SubwordModel
from vlm_pipeline.errors import InputError, ModelError

MAX_TEXT_CHARACTERS = 2_000_000

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)

# Tokens that end a turn in some family, which files often do not list as such.
_END_MARKERS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>"),
)


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        kind = metadata.get("tokenizer.ggml.model")
        if not isinstance(kind, str) or kind not in SUBWORD_MODELS:
            raise ModelError(
                f"The model's tokenizer type {kind!r} is not supported. "
                "Use a model with byte-level BPE (gpt2) or SentencePiece (llama)."
            )
        try:
            self._read(metadata, kind)
        except ModelError:
            raise
        except Exception as error:  # the library reports a bad merge as a bare Exception
            reason = repr(error)[:100]
            raise ModelError(
                f"The model's tokenizer is damaged ({reason}). Download or convert the model again."
            ) from error

    def _read(self, metadata: Mapping[str, Any], kind: str) -> None:
        self._texts: list[str] = metadata["tokenizer.ggml.tokens"]
        self.size = len(self._texts)
        types = np.array(metadata.get("tokenizer.ggml.token_type", np.full(self.size, _NORMAL)))
        self._types = types.reshape(self.size)
        vocabulary = dict(zip(self._texts, range(self.size), strict=True))

        declared = {name: self._declared(metadata, name) for name in ("bos", "eos", "eot", "eom")}
        known = (vocabulary[text] for text in _END_MARKERS if text in vocabulary)
        self.end_tokens = frozenset(
            [token for name, token in declared.items() if name != "bos" and token is not None]
            + [token for token in known if self._types[token] != _NORMAL]  # Qwen's "</s>" is plain text
        )
        self.control = self._of_type(_UNKNOWN, _CONTROL)
        self.user_defined = self._of_type(_USER_DEFINED)
        self._added = self.control | self.user_defined
        # Control tokens that are part of an answer's text. Without its DocTags, a page is words run together.
        is_text = re.compile(r"</?(?:think|tool_call)>" if "<doctag>" not in self._added else r"<[^|].*").fullmatch
        self.markup = frozenset(
            text for text, token in self._added.items() if is_text(text) and token not in self.end_tokens
        )
        if kind == "llama":  # or its merges would assemble a control token from typed characters
            vocabulary = {text: token for text, token in vocabulary.items() if text not in self.control}
        self._subwords: SubwordModel = SUBWORD_MODELS[kind](metadata, vocabulary)

        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", self._subwords.adds_bos)
        self.first_token = declared["bos"] if adds_bos else None  # what every prompt must start with
        self.bos_text, self.eos_text = (
            "" if token is None else self._texts[token] for token in (declared["bos"], declared["eos"])
        )

    def encode(self, text: str, *, special: bool) -> list[int]:
        """Adds no BOS. User-defined tokens are always recognised; control tokens only if `special`."""
        check_length(len(text))
        return self.encode_with(well_formed(text), frozenset(self._added if special else self.user_defined))

    def encode_with(self, text: str, added: frozenset[str]) -> list[int]:
        """Encode, recognising only these added tokens."""
        tokens = []
        for run in self.split(text, added):
            tokens += [run] if isinstance(run, int) else self.encode_exactly(self._subwords.normalise(run))
        return tokens

    def encode_exactly(self, text: str) -> list[int]:
        """Ordinary tokens that spell `text` as it is: no space in front, no normalisation."""
        # The batch call lets other threads run meanwhile.
        ids: list[int] = self._subwords.model.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_answer(self, text: str) -> list[int]:
        """As the model would have written it."""
        runs = self.split(well_formed(text), self.markup)
        return [token for run in runs for token in ([run] if isinstance(run, int) else self.encode_exactly(run))]

    def split(self, text: str, added: frozenset[str]) -> Iterator[str | int]:
        """The ids of these added tokens, and the runs of text between them."""
        for index, run in enumerate(_any_of(added).split(text)):
            if run:
                yield self._added[run] if index % 2 else run

    def piece(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        text, kind = self._texts[token], self._types[token]
        if kind == _NORMAL:
            return self._subwords.spell(text)
        if kind == _BYTE and (code := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(code[1])
        return b"" if kind == _UNUSED else text.encode()

    def is_control(self, token: int) -> bool:
        return int(self._types[token]) in (_UNKNOWN, _CONTROL)

    def _declared(self, metadata: Mapping[str, Any], name: str) -> int | None:
        token = metadata.get(f"tokenizer.ggml.{name}_token_id")
        return int(token) if token is not None and 0 <= token < self.size else None

    def _of_type(self, *kinds: int) -> dict[str, int]:
        tokens: Iterable[int] = np.flatnonzero(np.isin(self._types, kinds)).tolist()
        return {self._texts[token]: token for token in tokens if self._texts[token]}


def check_length(characters: int) -> None:
    """Tokenising takes far more time and memory than the text, so refuse what no context could hold."""
    if characters > MAX_TEXT_CHARACTERS:
        raise InputError(f"The prompt has {characters:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}. Shorten it.")


def well_formed(text: str) -> str:
    """Join surrogate pairs, and replace lone surrogates (bad bytes in arguments or JSON) by U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@lru_cache(maxsize=32)
def _any_of(texts: frozenset[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
