"""Constrained decoding with llguidance: a regular expression, or a JSON Schema."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from threading import Lock, stack_size
from typing import Any, Self
from weakref import WeakKeyDictionary, proxy

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.sampling.sampler import Logits, likeliest
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import IncompleteAnswerError, InputError

_MAX_DIGITS = 80  # A 256-bit integer has 78.
_QUOTE = ord('"')
_CLOSERS = '"]},'  # in the order in which they are tried
_MAX_QUOTED_CHARACTERS = 300
_STACK_BYTES = 16 << 20

_guides: WeakKeyDictionary[Tokenizer, LLTokenizer] = WeakKeyDictionary()
_guides_lock = Lock()


class Constraint:
    """The state of one answer in its grammar."""

    def __init__(self, tokenizer: Tokenizer, grammar: str, name: str) -> None:
        self._name = name
        self._matcher = _compiled(_guide(tokenizer), grammar)
        self._allowed = self._next_tokens()
        if self._matcher.is_error():
            raise _unusable(name, self._matcher.get_error())

    @property
    def complete(self) -> bool:
        """Whether the value is whole and nothing can follow. A bare number needs an end token instead."""
        return self._matcher.is_stopped()

    def restrict(self, logits: Logits) -> None:
        """Rule out every token that would break the grammar."""
        likeliest(logits)  # masking would hide a NaN
        logits[~self._allowed[: len(logits)]] = -np.inf

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        if not self._matcher.is_stopped():
            self._allowed = self._next_tokens()
        if self._matcher.is_error():
            cause = _quote(self._matcher.get_error())
            raise IncompleteAnswerError(f"The {self._name} could not be followed ({cause}). Simplify it.")

    @property
    def is_in_endless_number(self) -> bool:
        """Whether a JSON number has grown longer than any that is meant."""
        return False

    def end_loop(self) -> bool:
        """Close what repeats itself, if the grammar lets it. Says whether it will."""
        return False

    def fork(self) -> Self:
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _next_tokens(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8).astype(np.bool_)


def _compiled(guide: LLTokenizer, grammar: str) -> LLMatcher:
    """On a thread of its own: llguidance follows references by recursion, and Windows' usual stack is too small."""
    with ThreadPoolExecutor(1) as pool:
        with _guides_lock:
            usual = stack_size(_STACK_BYTES)
            try:
                matcher = pool.submit(LLMatcher, guide, grammar, log_level=0)
            finally:
                stack_size(usual)
        return matcher.result()


def regex_constraint(tokenizer: Tokenizer, regex: str, *, leading_space: bool) -> Constraint:
    """A `leading_space` is allowed where it is no part of the answer: models expect to write one."""
    grammar = LLMatcher.grammar_from_regex(f" ?(?:{regex})" if leading_space else regex)
    return Constraint(tokenizer, grammar, "regular expression")


class JsonConstraint(Constraint):
    """Also steers a small model round what it does in place of writing JSON."""

    def __init__(self, tokenizer: Tokenizer, schema: dict[str, Any]) -> None:
        # One line with one space after each separator: the style that models know, with no room to stall.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        if "properties" in schema:  # with no type, a bare number would satisfy it
            schema = {"type": "object"} | schema
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=style)
        except ValueError as error:
            raise _unusable("schema", str(error)) from error
        super().__init__(tokenizer, grammar, "schema")
        self._tokenizer = tokenizer
        self._ends = sorted(tokenizer.end_tokens)
        self._closers = [token for closer in _CLOSERS for token in tokenizer.encode_exactly(closer)]
        self._string: bytes | None = None  # the open string so far
        self._forced: list[int] = []
        self._is_looping = False
        self._digits = 0  # in a row, outside strings

    @property
    def is_in_endless_number(self) -> bool:
        return self._digits > _MAX_DIGITS

    def end_loop(self) -> bool:
        self._is_looping = bool(self._allowed[self._closers[self._string is None]])
        return self._is_looping

    def restrict(self, logits: Logits) -> None:
        closer = next((token for token in self._closers if self._allowed[token]), None)
        self._forced = self._forced or self._escaped(self._tokenizer.piece(likeliest(logits)))
        if self._is_looping:
            self._is_looping = self._string is not None  # a string may be an item of the list that loops
            closer = closer if self._is_looping else self._closers[1]
            self._forced = [closer] if closer is not None and self._allowed[closer] else []
        if self._forced:
            logits[np.arange(len(logits)) != self._forced.pop(0)] = -np.inf
            return
        # A small model that has said its piece tries to end the answer. Barred from that, it rambles;
        # so count the wish towards closing the open string, list or object.
        if closer is not None and not self._allowed[self._ends].any():
            logits[closer] = np.logaddexp.reduce(logits[[closer, *self._ends]])
        super().restrict(logits)

    def advance(self, token: int) -> None:
        super().advance(token)
        for byte in self._tokenizer.piece(token):
            if self._string is None:
                self._string = b"" if byte == _QUOTE else None
                self._digits = self._digits + 1 if byte in b"0123456789" else 0
            else:
                self._string = None if byte == _QUOTE and not _in_escape(self._string) else self._string + bytes([byte])

    def _escaped(self, wanted: bytes) -> list[int]:
        """Tokens for a quotation mark that the model means as part of the open string, and not as its end."""
        before, mark, after = wanted.partition(b'"')
        if self._string is None or not mark or _in_escape(text := self._string + before):
            return []
        is_closing = text.count(b'\\"') % 2 == 1 and not text.endswith(b'\\"')
        is_opening = text.endswith((b" ", b"(")) and not after.startswith((b",", b"}", b"]"))
        if not (is_closing or is_opening):
            return []
        tokens = self._tokenizer.encode_exactly(before.decode(errors="ignore") + '\\"')
        return tokens if self._matcher.validate_tokens(tokens) == len(tokens) else []


def _in_escape(text: bytes) -> bool:
    return (len(text) - len(text.rstrip(b"\\"))) % 2 == 1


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
        raise InputError("This model names no end token, which [[schema]] and [[regex]] need. Use another model file.")
    with _guides_lock:
        if tokenizer not in _guides:
            wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
            ends = sorted(tokenizer.end_tokens)
            _guides[tokenizer] = LLTokenizer(wrapper, eos_token=ends, slices=LLTokenizer.json_slices())
        return _guides[tokenizer]


def _unusable(name: str, reason: str) -> InputError:
    return InputError(f"The {name} cannot be used ({_quote(reason)}). Correct or remove that part.")


def _quote(reason: str) -> str:
    if reason.startswith("NoExtensionBias"):
        return "no value satisfies it"
    return " ".join(reason.partition("\n<state>")[0].split())[:_MAX_QUOTED_CHARACTERS]
