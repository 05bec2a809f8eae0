"""Answering with one of a list of strings, and saying how sure the model is."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.sampling.sampler import Logits, likeliest
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer, well_formed
from vlm_pipeline.errors import InputError

MAX_CHOICE_CHARACTERS = 100_000  # of all choices together
# Shares of the probability from which a branch is followed: at once, or by starting again from the prompt.
_WORTH_A_STEP, _WORTH_A_PASS = 0.001, 0.02
_MAX_PASSES = 6
_LEAST_CHANCE = 1e-30

_word_ends: WeakKeyDictionary[Tokenizer, NDArray[np.bool_]] = WeakKeyDictionary()


@dataclass
class _Node:
    """The spellings that begin with the same tokens."""

    choices: set[int] = field(default_factory=set)  # those spelled here or further on
    ending: set[int] = field(default_factory=set)  # those whose spelling is complete here
    children: dict[int, "_Node"] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Branch:
    node: _Node
    path: tuple[int, ...] = ()
    weight: float = 1.0
    shorter: frozenset[int] = frozenset()  # choices that the path has already spelled, as "1" in "1.5"


class ChoiceScorer:
    """Shares the model's probability among the choices.

    A choice collects what the model gives to any of its spellings, so a habit of leading spaces or capitals
    decides nothing. It is scored to the end of its first word, so that "A cat" does not count for "Ape", and further
    only to tell it from another choice, so that its length decides nothing.
    """

    def __init__(self, tokenizer: Tokenizer, choices: Sequence[str], max_steps: int) -> None:
        if sum(map(len, choices)) > MAX_CHOICE_CHARACTERS:
            raise InputError(f"[[choices]] has over {MAX_CHOICE_CHARACTERS:,} characters. Give fewer choices.")
        self.shares = np.zeros(len(choices))  # sums to 1 once `decided`
        self.decided = self.cut_off = False
        self.starts_over = False  # the next logits must be the prompt's again: a sequence cannot fork
        self.steps = 0  # of the longest pass
        self._ends_word = _word_ending_tokens(tokenizer)
        self._branch = _Branch(_spelling_tree(tokenizer, [well_formed(each).strip() or each for each in choices]))
        self._open: list[_Branch] = []
        self._max_steps, self._depth, self._passes = max_steps, 0, 1

    def count(self, logits: Logits) -> int:
        """Share out the present branch, and return the token to go on with."""
        token, self.starts_over = likeliest(logits), False
        self.steps = max(self.steps, self._depth + 1)
        if self._depth == len(self._branch.path):
            self._choose_next(self._split(logits))
        if self.decided or self.starts_over:
            return token
        self._depth += 1
        return self._branch.path[self._depth - 1]

    def _split(self, logits: Logits) -> list[_Branch]:
        """Credit what these logits settle, and return the branches that they leave open."""
        branch, tokens = self._branch, list(self._branch.node.children)
        chances = np.exp(logits.astype(np.float64) - logits.max())
        chances = np.maximum(chances / chances.sum(), _LEAST_CHANCE)
        going_on, stopping = chances[tokens], 0.0
        if branch.node.ending:
            chances[tokens] = 0
            stopping = chances[self._ends_word[: len(logits)]].sum()
        is_between_words = self._ends_word[tokens].any() and not branch.shorter
        scale = branch.weight / (going_on.sum() + stopping if branch.node.ending or is_between_words else 1)
        self._credit(branch.node.ending, stopping * scale)
        self._credit(branch.shorter, max(branch.weight - (going_on.sum() + stopping) * scale, 0))
        opened = []
        for token, chance in zip(tokens, going_on, strict=True):
            shorter = frozenset(branch.node.ending if self._ends_word[token] else ()) or branch.shorter
            child = _Branch(branch.node.children[token], (*branch.path, token), chance * scale, shorter)
            if self._is_in_doubt(child):
                opened.append(child)
            else:
                self._credit(child.node.choices, child.weight)
        return opened

    def _is_in_doubt(self, branch: _Branch) -> bool:
        node = branch.node
        if not node.children or len(self.shares) == 1:
            return False
        is_inside_word = not (node.ending or self._ends_word[list(node.children)].any())
        return len(node.choices) > 1 or (len(branch.path) < self._max_steps and bool(branch.shorter or is_inside_word))

    def _choose_next(self, opened: list[_Branch]) -> None:
        self._open += opened
        total = self.shares.sum() + sum(branch.weight for branch in self._open)
        ahead = [branch for branch in opened if branch.weight >= _WORTH_A_STEP * total]
        behind = [branch for branch in self._open if branch.weight >= _WORTH_A_PASS * total]
        if ahead or (behind and self._passes < _MAX_PASSES):
            self._branch = max(ahead or behind, key=lambda branch: branch.weight)
            self._open.remove(self._branch)
            self.cut_off = len(self._branch.path) >= self._max_steps
            if not ahead:
                self.starts_over, self._depth, self._passes = True, 0, self._passes + 1
            return
        for branch in self._open:
            self._credit(branch.node.choices, branch.weight)
        self.shares /= total
        self.decided = True

    def _credit(self, choices: Set[int], weight: float) -> None:
        if choices:
            self.shares[list(choices)] += weight / len(choices)


def _word_ending_tokens(tokenizer: Tokenizer) -> NDArray[np.bool_]:
    if tokenizer not in _word_ends:
        _word_ends[tokenizer] = np.array([not tokenizer.piece(token)[:1].isalnum() for token in range(tokenizer.size)])
    return _word_ends[tokenizer]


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
