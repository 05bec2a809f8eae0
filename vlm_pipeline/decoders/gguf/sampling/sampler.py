"""Choosing the next token from its logits."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import VlmError
from vlm_pipeline.options.generation import GenerationOptions

REPEAT_WINDOW = 64  # tokens that the repeat penalty looks back over, into the prompt too
_NUCLEUS_GUESS = 256  # top-p sorts the whole vocabulary only if this many tokens fall short
_ZIPF_TOKENS = 100  # from which Mirostat 1 estimates how fast probabilities fall

_ADVICE = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}

Logits = NDArray[np.float32]
Tokens = NDArray[np.intp]
Weights = NDArray[np.float64]


class Sampler:
    """The sampling state of one answer."""

    def __init__(self, options: GenerationOptions, recent: Iterable[int] = ()) -> None:
        self._options = options
        self._recent = deque(recent, maxlen=REPEAT_WINDOW)
        self._uses: Counter[int] = Counter()
        self._max_surprise = 2 * options.mirostat_tau

    def choose(self, logits: Logits) -> int:
        """Pick a token and remember it. Changes `logits`; -inf rules a token out."""
        self._penalise(logits)
        token = likeliest(logits)
        if self._options.temperature > 0:
            with np.errstate(over="ignore"):
                weights = np.exp((logits.astype(np.float64) - logits[token]) / self._options.temperature)
            token = self._mirostat(weights) if self._options.mirostat else self._draw(weights, self._kept(weights))
        self._recent.append(token)
        self._uses[token] += 1
        return token

    def _penalise(self, logits: Logits) -> None:
        options = self._options
        if options.repeat_penalty != 1 and self._recent:
            tokens = list(set(self._recent))
            seen = logits[tokens]
            logits[tokens] = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        if (options.frequency_penalty or options.presence_penalty) and self._uses:
            counts = np.array(list(self._uses.values()), dtype=np.float32)
            logits[list(self._uses)] -= counts * options.frequency_penalty + options.presence_penalty

    def _kept(self, weights: Weights) -> Tokens:
        """Top-k, then top-p, then min-p. The likeliest token has weight 1 and always stays."""
        options = self._options
        tokens = _top(weights, options.top_k) if options.top_k else np.flatnonzero(weights)
        if options.top_p < 1:
            needed = options.top_p * weights[tokens].sum()
            head = _top(weights, min(_NUCLEUS_GUESS, len(tokens)))
            tokens = head if weights[head].sum() >= needed else _top(weights, len(tokens))
            tokens = tokens[: np.searchsorted(np.cumsum(weights[tokens]), needed) + 1]
        return tokens[weights[tokens] >= options.min_p]

    def _mirostat(self, weights: Weights) -> int:
        """Cut the tail so that the answer's surprise stays near tau (Basu et al., 2021)."""
        options = self._options
        if options.mirostat == 1:
            tokens = _top(weights, self._zipf_cut(weights))
        else:
            floor = weights.sum() * 2.0 ** -max(self._max_surprise, 0)
            tokens = np.flatnonzero((weights >= min(floor, 1)) & (weights > 0))
        token = self._draw(weights, tokens)
        surprise = -math.log2(weights[token] / weights[tokens].sum())
        self._max_surprise -= options.mirostat_eta * (surprise - options.mirostat_tau)
        return token

    def _zipf_cut(self, weights: Weights) -> int:
        """How many tokens of a Zipf distribution like this one give the wanted surprise."""
        head = weights[_top(weights, _ZIPF_TOKENS)]
        steps = np.diff(np.log(np.arange(1, len(head) + 1)))
        with np.errstate(all="ignore"):
            exponent = -(steps @ np.diff(np.log(head))) / (steps @ steps)
            excess = exponent - 1
            count = (excess * np.exp2(self._max_surprise) / (1 - len(weights) ** -excess)) ** (1 / exponent)
        return int(np.clip(np.nan_to_num(count, nan=len(weights)), 1, len(weights)))

    def _draw(self, weights: Weights, tokens: Tokens) -> int:
        bounds = np.cumsum(weights[tokens])
        return int(tokens[np.searchsorted(bounds, self._random.random() * bounds[-1])])

    @cached_property
    def _random(self) -> "np.random.Generator":
        seed = self._options.seed
        return np.random.default_rng(None if seed is None else int(seed) % 2**64)


def with_publishers_sampling(
    options: GenerationOptions, metadata: Mapping[str, Any]
) -> tuple[GenerationOptions, list[str]]:
    """The options with what the GGUF advises, if that was asked for, and any note. Options that were set win."""
    if options.sampling != "publisher":
        return options, []
    advised = {
        name: metadata[key] for short, name in _ADVICE.items() if (key := f"general.sampling.{short}") in metadata
    }
    if not advised:
        return options, ["[[sampling=publisher]] changed nothing: this model's file holds no such advice."]
    return replace(options, **advised | options.changed()), []


def likeliest(logits: Logits) -> int:
    token = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[token]):
        raise VlmError(
            "The model produced logits that are not finite numbers. "
            "Its file may be damaged: download or convert it again, or try [[device=cpu]]."
        )
    return token


def _top(weights: Weights, count: int) -> Tokens:
    """The heaviest tokens, heaviest first, less any of no weight."""
    tokens = np.flatnonzero(weights)
    if count < len(tokens):
        tokens = tokens[np.argpartition(-weights[tokens], count)[:count]]
    return tokens[np.argsort(-weights[tokens])]
