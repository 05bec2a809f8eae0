"""Beam search: the likeliest whole answer, where greedy decoding takes the likeliest next token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from vlm_pipeline.answers import TokenLogprob
from vlm_pipeline.decoders.detokenizer import LoopDetector
from vlm_pipeline.decoders.gguf.sampling.completion import Completion, Start
from vlm_pipeline.decoders.gguf.sampling.confidence import describe, log_softmax
from vlm_pipeline.decoders.gguf.sampling.sampler import Logits
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.options.generation import GenerationOptions

if TYPE_CHECKING:
    from vlm_pipeline.decoders.gguf.sampling.grammar import Constraint

LENGTH_PENALTY = 0.5  # at 1, a caption that pads itself with likely words wins


@dataclass(frozen=True)
class _Beam:
    steps: tuple[tuple[int, TokenLogprob], ...]
    logprob: float
    constraint: "Constraint | None"

    @property
    def text(self) -> bytes:
        return b"".join(bytes(described.utf8) for _, described in self.steps)


class BeamSearch(Completion):
    """Shows nothing until the search has ended, and then writes the winner as if it had been sampled."""

    def __init__(self, tokenizer: Tokenizer, options: GenerationOptions, start: Start) -> None:
        super().__init__(tokenizer, options, start)
        self.width = options.beams or 1
        self._live = [_Beam((), 0.0, self._constraint)]
        self._ended: list[_Beam] = []

    def _choose(self, rows: Logits) -> str:
        live, parents = [], []
        for rank, (parent, beam) in enumerate(self._candidates(rows)):
            if not self._has_ended(beam):
                live.append(beam)
                parents.append(parent)
            elif rank < self.width:
                self._ended.append(beam)
            if len(live) == self.width:
                break
        if len(self._ended) >= self.width or not live or len(live[0].steps) >= self._limit:
            winner = max(self._ended or live, key=lambda beam: beam.logprob / len(beam.steps) ** LENGTH_PENALTY)
            return "".join(self._write(*step) for step in winner.steps if self.finish_reason is None)
        self._live, spare = live, self.width - len(live)
        self.next_tokens = [beam.steps[-1][0] for beam in live] + [0] * spare
        self.parents = parents + list(range(len(live), self.width))
        return ""

    def _candidates(self, rows: Logits) -> Iterator[tuple[int, _Beam]]:
        """Each beam's likeliest continuations, best first, with the beam's number.

        Beams are ranked by the model's own probabilities. If what a constraint bars were shared out among the rest,
        a beam that had run into it would go on for free, with words that the model never meant.
        """
        found = []
        for parent, (beam, logits) in enumerate(zip(self._live, rows, strict=False)):
            logits[:] = log_softmax(logits)
            if beam.constraint:
                beam.constraint.restrict(logits)
            top = np.argpartition(-logits, 2 * self.width)[: 2 * self.width].tolist()
            found += [(beam.logprob + float(logits[token]), parent, token) for token in top if logits[token] > -np.inf]
            if beam.constraint:  # They are reported among the allowed tokens, as without beams.
                logits[:] = log_softmax(logits)
        for logprob, parent, token in sorted(found, reverse=True):
            beam = self._live[parent]
            constraint = beam.constraint and beam.constraint.fork()
            if constraint and token not in self._tokenizer.end_tokens:
                constraint.advance(token)
            step = token, describe(self._tokenizer, token, rows[parent], self._options.logprobs)
            yield parent, _Beam((*beam.steps, step), logprob, constraint)

    def _has_ended(self, beam: _Beam) -> bool:
        if beam.steps[-1][0] in self._tokenizer.end_tokens or (beam.constraint and beam.constraint.complete):
            return True
        text = beam.text
        return any(stop.encode(errors="replace") in text for stop in self._options.stop) or LoopDetector().push(text)
