"""One answer in the making: logits in, tokens and text out."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.answers import Answer, Chunk, FinishReason, TokenLogprob
from vlm_pipeline.decoders.detokenizer import LoopDetector, TextStream, ThoughtSplitter
from vlm_pipeline.decoders.gguf.sampling.choices import ChoiceScorer
from vlm_pipeline.decoders.gguf.sampling.confidence import confidence, describe, field_confidences, log_softmax
from vlm_pipeline.decoders.gguf.sampling.drafting import Drafter
from vlm_pipeline.decoders.gguf.sampling.sampler import REPEAT_WINDOW, Logits, Sampler
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import IncompleteAnswerError, InputError
from vlm_pipeline.options.generation import GenerationOptions

if TYPE_CHECKING:
    from vlm_pipeline.decoders.gguf.sampling.grammar import Constraint

LOOP_ENDED = "A value of the JSON answer kept repeating itself, and was ended there."


@dataclass(frozen=True)
class Start:
    """Where an answer begins."""

    tokens: NDArray[np.int32]  # the prompt's
    room: int  # the free context
    # A raw answer continues its prompt, so it keeps its leading space. An open thought was begun by the prompt.
    kind: Literal["raw", "answer", "may_think", "open_thought"] = "answer"


class Completion:
    """Call `accept` once per step, until `finish_reason` is set."""

    width = 1  # sequences in the KV cache

    def __init__(
        self, tokenizer: Tokenizer, options: GenerationOptions, start: Start, until_answer: bool = False
    ) -> None:
        """`until_answer` stops at the end of the thought, if there is one."""
        if any(stop in choice for stop in options.stop for choice in options.choices):
            raise InputError("A stop string would cut one of the choices short. Remove [[stop]].")
        self.finish_reason: FinishReason | None = None
        self.tokens: list[int] = []  # the end token included
        self.next_tokens: list[int] = []  # for each sequence
        self.parents: list[int] = [0]  # the sequence that each goes on from
        self._tokenizer, self._options, self._until_answer = tokenizer, options, until_answer
        self._limit = min(start.room, options.max_new_tokens)
        thoughts = ThoughtSplitter(start.kind == "open_thought") if start.kind not in ("raw", "answer") else None
        self._text = TextStream(options.stop, start.kind != "raw", thoughts)
        self._written = self._unshown = self._text.push(options.answer_start.encode())
        self._loops, self._looped_at = LoopDetector(), list[int]()
        self._logprobs: list[TokenLogprob] = []
        self._scorer = ChoiceScorer(tokenizer, options.choices, self._limit) if options.choices else None
        recent = start.tokens[-REPEAT_WINDOW:]
        self._sampler = Sampler(options, () if self._scorer else recent[recent >= 0].tolist())
        self._constraint = _constraint(tokenizer, options, start)
        self._drafter = None
        if not self._scorer and (options.beams or 1) == 1:
            self._drafter = Drafter(tokenizer, options.draft, start.tokens[start.tokens >= 0].tolist())

    @property
    def starts_over(self) -> bool:
        """Whether the next step must be the prompt's last again."""
        return self.finish_reason is None and self._scorer is not None and self._scorer.starts_over

    def accept(self, logits: Logits) -> Chunk:
        """Takes (sequences, vocabulary) logits, and may change them. Gives what can now be shown."""
        logits = logits[:, : self._tokenizer.size]  # output matrices are often padded
        shown = len(self._logprobs)
        text = self._score(self._scorer, logits[0]) if self._scorer else self._choose(logits)
        self._written += text
        text, self._unshown = self._unshown + text, ""
        new = tuple(self._logprobs[shown:]) if self._options.logprobs is not None else ()
        return Chunk(text, thinking=self._text.new_thought(), logprobs=new)

    def draft(self) -> list[int]:
        if self._drafter is None:
            return []
        return self._drafter.propose(self.tokens)[: max(self._limit - len(self.tokens) - 1, 0)]

    def answer(self) -> Answer:
        """But for its prompt and timings."""
        answer = Answer(
            text=self._written,
            finish_reason=self.finish_reason or "cancelled",
            prompt_tokens=0,
            completion_tokens=self._scorer.steps if self._scorer else len(self.tokens),
            confidence=0.0 if self.finish_reason == "repetition" or self._looped_at else confidence(self._logprobs),
            logprobs=tuple(self._logprobs) if self._options.logprobs is not None else (),
            thinking=self._text.thoughts.thought if self._text.thoughts else "",
            notes=(LOOP_ENDED,) if self._looped_at else (),
        )
        if self.finish_reason == "stop" and self._scorer:
            shares = dict(zip(self._options.choices, self._scorer.shares.clip(0, 1).tolist(), strict=True))
            return replace(answer, confidence=shares[answer.text], probabilities=shares)
        if self.finish_reason == "stop" and self._options.schema is not None:
            doubted = [
                replace(each, logprob=-np.inf, token="?x") if at in self._looped_at else each
                for at, each in enumerate(self._logprobs)
            ]
            fields = field_confidences(doubted)
            return replace(answer, confidences=fields, confidence=min(fields.values(), default=answer.confidence))
        return answer

    def _score(self, scorer: ChoiceScorer, logits: Logits) -> str:
        self.next_tokens = [scorer.count(logits)]
        if scorer.cut_off:
            self.finish_reason = "length"
        if not scorer.decided:
            return ""
        with np.errstate(divide="ignore"):
            logprobs = np.log(scorer.shares).astype(np.float32)
        choices = [
            TokenLogprob(text, float(each), tuple(text.encode(errors="replace")))
            for text, each in zip(self._options.choices, logprobs, strict=True)
        ]
        winner = choices[self._sampler.choose(logprobs)]
        likeliest = sorted((each for each in choices if each.logprob > -np.inf), key=lambda each: -each.logprob)
        self._logprobs.append(replace(winner, top=tuple(likeliest[: self._options.logprobs])))
        self.finish_reason = "stop"
        return winner.token

    def _choose(self, rows: Logits) -> str:
        logits = rows[0]
        if self._constraint:
            self._constraint.restrict(logits)
        logprobs = log_softmax(logits)
        self.next_tokens = [token := self._sampler.choose(logits)]
        return self._write(token, describe(self._tokenizer, token, logprobs, self._options.logprobs))

    def _write(self, token: int, described: TokenLogprob) -> str:
        self.tokens.append(token)
        ends, thoughts = token in self._tokenizer.end_tokens, self._text.thoughts
        is_markup = (ends or self._tokenizer.is_control(token)) and described.token not in self._tokenizer.markup
        piece = b"" if is_markup and (self._options.skip_special_token or self._constraint) else bytes(described.utf8)
        was_thinking = thoughts and thoughts.state == "thinking"
        text = self._text.push(piece)
        if piece and not was_thinking and not (thoughts and thoughts.state == "thinking"):
            self._logprobs.append(described)
        if self._text.stopped and self._options.schema is not None:
            raise IncompleteAnswerError(
                "A stop string cut the JSON answer short. Remove [[stop]]; the schema ends the answer."
            )
        if ends or self._text.stopped or (self._until_answer and (not thoughts or thoughts.state == "answering")):
            self.finish_reason = "stop"
        else:
            self._follow(token, piece)
        if self.finish_reason is None and len(self.tokens) >= self._limit:
            self.finish_reason = "length"
        return text + self._text.flush() if self.finish_reason else text

    def _follow(self, token: int, piece: bytes) -> None:
        if self._constraint:
            self._constraint.advance(token)
        if self._constraint and self._constraint.complete:
            self.finish_reason = "stop"
        elif self._constraint and self._constraint.is_in_endless_number:
            self.finish_reason = "repetition"  # Closing it would pass nonsense off as a value.
        elif not self._loops.push(piece):
            return
        elif self._options.schema is None:
            self.finish_reason = "repetition"
        elif self._constraint and self._constraint.end_loop():
            self._loops = LoopDetector()
            self._looped_at.append(len(self._logprobs) - 1)


def _constraint(tokenizer: Tokenizer, options: GenerationOptions, start: Start) -> "Constraint | None":
    if options.schema is None and options.regex is None:
        return None
    from vlm_pipeline.decoders.gguf.sampling import grammar  # llguidance is slow to import

    if options.regex is None:
        return grammar.JsonConstraint(tokenizer, options.schema)
    return grammar.regex_constraint(
        tokenizer, options.regex, leading_space=start.kind != "raw" and not options.answer_start
    )
