"""Answering with one of a list of strings, and saying how sure the model is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.sampler import Logits, likeliest
from vlm_pipeline.decoders.gguf.tokenizer import Tokenizer, well_formed
from vlm_pipeline.errors import InputError

MAX_CHOICE_CHARACTERS = 100_000  # of all choices together
_NEGLIGIBLE = 0.001  # a share of the probability that is not worth another step

_word_ends: WeakKeyDictionary[Tokenizer, NDArray[np.bool_]] = WeakKeyDictionary()


@dataclass
class _Node:
    """The spellings that begin with the same tokens."""

    choices: set[int] = field(default_factory=set)  # those spelled here or further on
    ending: set[int] = field(default_factory=set)  # those whose spelling is complete here
    children: dict[int, "_Node"] = field(default_factory=dict)


class Ballot:
    """Shares the model's probability among the choices.

    A choice collects what the model gives to any of its spellings, so a habit of leading spaces or capitals
    decides nothing. Tokens that tell the choices apart are all that is scored, so length decides nothing.
    """

    def __init__(self, tokenizer: Tokenizer, choices: Sequence[str]) -> None:
        if sum(map(len, choices)) > MAX_CHOICE_CHARACTERS:
            raise InputError(f"--choices has over {MAX_CHOICE_CHARACTERS:,} characters. Give fewer choices.")
        self.shares = np.zeros(len(choices))  # sums to 1 once `decided`
        self.decided = False
        self._tokenizer = tokenizer
        self._node = _spelling_tree(tokenizer, [well_formed(choice).strip() or choice for choice in choices])
        self._open_share = 1.0

    def count(self, logits: Logits) -> int:
        """Share out what is still open, and return the token to go on with."""
        likeliest(logits)
        node = self._node
        tokens = list(node.children)
        ending = self._ending_logit(logits, tokens) if node.ending else -np.inf
        scores = np.maximum([*logits[tokens], ending], np.finfo(np.float32).min, dtype=np.float64)
        weights = np.exp(scores - scores.max())
        *shares, ending_share = self._open_share * weights / weights.sum()
        self._credit(node.ending, ending_share)

        branches = dict(zip(tokens, shares, strict=True))
        # A sequence cannot fork, so only the likeliest branch that holds several choices is followed.
        shared = [token for token in tokens if len(node.children[token].choices) > 1]
        followed = max(shared, key=branches.__getitem__, default=None)
        if followed is not None and branches[followed] < _NEGLIGIBLE:
            followed = None
        for token, share in branches.items():
            if token != followed:
                self._credit(node.children[token].choices, share)
        if followed is None:
            self.decided = True
            return max(tokens, key=branches.__getitem__, default=likeliest(logits))
        self._node, self._open_share = node.children[followed], branches[followed]
        return followed

    def _credit(self, choices: set[int], share: float) -> None:
        if choices:
            self.shares[list(choices)] += share / len(choices)

    def _ending_logit(self, logits: Logits, continuations: list[int]) -> float:
        """For "cat" beside "cat food": the weight of all that ends the word without going on to "food"."""
        tokenizer = self._tokenizer
        if tokenizer not in _word_ends:
            ends = [not tokenizer.piece(token)[:1].isalnum() for token in range(tokenizer.size)]
            _word_ends[tokenizer] = np.array(ends)
        ends_word = _word_ends[tokenizer][: len(logits)].copy()
        ends_word[continuations] = False
        return float(np.logaddexp.reduce(logits[ends_word]))


def _spelling_tree(tokenizer: Tokenizer, choices: Sequence[str]) -> _Node:
    root, taken = _Node(), set(choices)
    for index, choice in enumerate(choices):
        recased = {choice[0].upper() + choice[1:], choice.lower(), choice.title(), choice.upper()} - taken
        for spelling in sorted({choice, *recased}):
            for text in (spelling, " " + spelling):
                node = root
                for token in tokenizer.encode_exactly(text):
                    node = node.children.setdefault(token, _Node())
                    node.choices.add(index)
                node.ending.add(index)
    return root
