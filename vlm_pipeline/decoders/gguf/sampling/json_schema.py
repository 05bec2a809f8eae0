"""Keeping an answer inside a JSON Schema, with llguidance."""

from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.sampling.sampler import Logits
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import IncompleteAnswerError, InputError

_CLOSERS = '"}],'  # in the order in which they are tried
_MAX_QUOTED_CHARACTERS = 300

_guides: WeakKeyDictionary[Tokenizer, LLTokenizer] = WeakKeyDictionary()
_guides_lock = Lock()


class JsonConstraint:
    """The state of one answer in its schema's grammar."""

    def __init__(self, tokenizer: Tokenizer, schema: dict[str, Any]) -> None:
        # One line with one space after each separator: the style that models know, with no room to stall.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        if "properties" in schema:  # with no type, a bare number would satisfy it
            schema = {"type": "object"} | schema
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=style)
        except ValueError as error:
            raise _unusable(str(error)) from error
        self._matcher = LLMatcher(_guide(tokenizer), grammar, log_level=0)
        self._allowed = self._next_tokens()
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())
        self._ends = sorted(tokenizer.end_tokens)
        self._closers = [token for closer in _CLOSERS for token in tokenizer.encode_exactly(closer)]

    @property
    def complete(self) -> bool:
        """Whether the value is whole and nothing can follow. A bare number needs an end token instead."""
        return self._matcher.is_stopped()

    def restrict(self, logits: Logits) -> None:
        """Rule out every token that would break the schema."""
        allowed = self._allowed[: len(logits)]
        # A small model that has said its piece tries to end the answer. Barred from that, it rambles;
        # so count the wish towards closing the open string, list or object.
        closer = next((token for token in self._closers if allowed[token]), None)
        if closer is not None and not allowed[self._ends].any():
            logits[closer] = np.logaddexp.reduce(logits[[closer, *self._ends]])
        logits[~allowed] = -np.inf

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        if not self._matcher.is_stopped():
            self._allowed = self._next_tokens()
        if self._matcher.is_error():
            raise IncompleteAnswerError(
                f"The schema could not be followed ({_quote(self._matcher.get_error())}). Simplify it."
            )

    def _next_tokens(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8).astype(np.bool_)


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = proxy(tokenizer)  # or the cache would keep a closed model's tokenizer alive
        self.special_token_ids = sorted({*tokenizer.control.values(), *tokenizer.end_tokens})
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = [tokenizer.piece(token) for token in range(tokenizer.size)]

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = self._tokenizer.encode_exactly(text.decode())
        return tokens


def _guide(tokenizer: Tokenizer) -> LLTokenizer:
    if not tokenizer.end_tokens:
        raise InputError("This model names no end token, which [[schema]] needs. Use another model file.")
    with _guides_lock:
        if tokenizer not in _guides:
            wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
            ends = sorted(tokenizer.end_tokens)
            _guides[tokenizer] = LLTokenizer(wrapper, eos_token=ends, slices=LLTokenizer.json_slices())
        return _guides[tokenizer]


def _unusable(reason: str) -> InputError:
    return InputError(f"The schema cannot be used ({_quote(reason)}). Correct or remove that part.")


def _quote(reason: str) -> str:
    if reason.startswith("NoExtensionBias"):
        return "no value satisfies it"
    return " ".join(reason.partition("\n<state>")[0].split())[:_MAX_QUOTED_CHARACTERS]
