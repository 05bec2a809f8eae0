"""One answer in the making: logits in, tokens and text out."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.answers import FinishReason
from vlm_pipeline.decoders.detokenizer import LoopDetector, TextStream
from vlm_pipeline.decoders.gguf.sampling.choices import ChoiceScorer
from vlm_pipeline.decoders.gguf.sampling.sampler import REPEAT_WINDOW, Logits, Sampler, likeliest
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import IncompleteAnswerError, InputError
from vlm_pipeline.options.generation import GenerationOptions

if TYPE_CHECKING:
    from vlm_pipeline.decoders.gguf.sampling.json_schema import JsonConstraint


class Completion:
    """Call `accept` once per step, until `finish_reason` is set."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: GenerationOptions,
        prompt_tokens: NDArray[np.int32],
        room: int,
        *,
        raw: bool = False,
    ) -> None:
        """`room` is the free context. A `raw` answer continues its prompt, so it keeps its leading space."""
        _check_compatible(options)
        self.finish_reason: FinishReason | None = None
        self.token_count = 0  # the end token included
        self.probability: float | None = None
        self._tokenizer, self._options = tokenizer, options
        self._limit = min(room, options.max_new_tokens)
        self._text = TextStream(options.stop, strip_leading=not raw)
        self._loops = LoopDetector()
        self._scorer = ChoiceScorer(tokenizer, options.choices, self._limit) if options.choices else None
        recent = prompt_tokens[-REPEAT_WINDOW:]
        self._sampler = Sampler(options, () if self._scorer else recent[recent >= 0].tolist())
        self._json: JsonConstraint | None = None
        if options.schema is not None:
            from vlm_pipeline.decoders.gguf.sampling import json_schema  # llguidance is slow to import

            self._json = json_schema.JsonConstraint(tokenizer, options.schema)

    @property
    def starts_over(self) -> bool:
        """Whether the next step must be the prompt's last again."""
        return self.finish_reason is None and self._scorer is not None and self._scorer.starts_over

    def accept(self, logits: Logits) -> tuple[int, str]:
        """The token chosen, and the text that can now be shown. May change `logits`."""
        logits = logits[: self._tokenizer.size]  # output matrices are often padded
        if self._scorer:
            return self._score(self._scorer, logits)
        self.token_count += 1
        token, text = self._write(logits)
        if self.finish_reason is None and self.token_count >= self._limit:
            self.finish_reason = "length"
        if self.finish_reason is not None:
            text += self._text.flush()
        return token, text

    def _score(self, scorer: ChoiceScorer, logits: Logits) -> tuple[int, str]:
        token = scorer.count(logits)
        self.token_count = scorer.steps
        if scorer.cut_off:
            self.finish_reason = "length"
        if not scorer.decided:
            return token, ""
        with np.errstate(divide="ignore"):
            winner = self._sampler.choose(np.log(scorer.shares).astype(np.float32))
        self.finish_reason, self.probability = "stop", min(float(scorer.shares[winner]), 1.0)
        return token, self._options.choices[winner]

    def _write(self, logits: Logits) -> tuple[int, str]:
        if self._json:
            likeliest(logits)  # masking would hide a NaN
            self._json.restrict(logits)
        token = self._sampler.choose(logits)
        ends = token in self._tokenizer.end_tokens
        hidden = self._options.skip_special_token or self._json is not None
        piece = b"" if hidden and (ends or self._tokenizer.is_control(token)) else self._tokenizer.piece(token)
        text = self._text.push(piece)
        if ends:
            self.finish_reason = "stop"
        elif self._json:
            self._follow(self._json, token)
        elif self._text.stopped:
            self.finish_reason = "stop"
        elif self._loops.push(piece):
            self.finish_reason = "repetition"
        return token, text

    def _follow(self, json: "JsonConstraint", token: int) -> None:
        """Loops are not looked for: a schema may call for repetition, or end it with a bound."""
        if self._text.stopped:
            raise IncompleteAnswerError(
                "A stop string cut the JSON answer short. Remove [[stop]]; the schema ends the answer."
            )
        json.advance(token)
        if json.complete:
            self.finish_reason = "stop"


def _check_compatible(options: GenerationOptions) -> None:
    if options.enable_thinking and (options.schema is not None or options.choices):
        raise InputError("[[schema]] and [[choices]] leave no room for thoughts. Remove [[enable_thinking]].")
    if any(stop in choice for stop in options.stop for choice in options.choices):
        raise InputError("A stop string would cut one of the choices short. Remove [[stop]].")
