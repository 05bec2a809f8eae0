"""Tokens from the runtime to an answer, with the limits that the runtime does not keep itself."""

import json
import re
from time import perf_counter

from vlm_pipeline.answers import Answer, Chunk, FinishReason, Timings
from vlm_pipeline.decoders.detokenizer import END_THINK, LoopDetector, TextStream, ThoughtSplitter
from vlm_pipeline.decoders.rkllm.values import Performance, Sampling, Token
from vlm_pipeline.errors import IncompleteAnswerError, InputError, VlmError
from vlm_pipeline.options.generation import GenerationOptions

DEFAULT_TOP_K = 40  # the runtime documents no value that means every token
QUOTED_CHARACTERS = 200
_LACKING = ("sampling", "beams", "answer_start", "logprobs", "draft")
_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


def sampling_for(options: GenerationOptions) -> Sampling:
    penalties = options.repeat_penalty, options.frequency_penalty, options.presence_penalty
    greedy = options.temperature == 0
    return Sampling(
        top_k=1 if greedy else options.top_k or DEFAULT_TOP_K,
        top_p=1.0 if greedy else options.top_p,
        temperature=1.0 if greedy else options.temperature,
        repeat_penalty=penalties[0],
        frequency_penalty=penalties[1],
        presence_penalty=penalties[2],
        mirostat=0 if greedy else options.mirostat,
        mirostat_tau=options.mirostat_tau,
        mirostat_eta=options.mirostat_eta,
    )


def unmet(options: GenerationOptions) -> list[str]:
    """A note for each option that this runtime cannot apply as asked."""
    notes = {
        "[[seed]] was not applied: the RKLLM runtime has no seed.": options.seed is not None,
        **{f"[[{name}]] was not applied: the RKLLM runtime lacks it.": name in options.changed() for name in _LACKING},
        "[[min_p]] was not applied: the RKLLM runtime has no such filter.": options.min_p > 0,
        f"[[top_k=0]] became {DEFAULT_TOP_K}: the RKLLM runtime needs a limit.": (
            options.temperature > 0 and not options.top_k
        ),
        "The RKLLM runtime cannot enforce a schema or choices, so the answer was checked afterwards.": (
            options.is_constrained
        ),
    }
    return [note for note, applies in notes.items() if applies]


class Reply:
    def __init__(
        self, options: GenerationOptions, limit: int, prompt_tokens: int, raw: bool, thinking: bool = False
    ) -> None:
        self.text = ""
        self.tokens = 0
        self.limit = limit
        self.prompt_tokens = prompt_tokens  # an estimate, until the runtime reports its own count
        self.cached_tokens = 0
        self.cut: FinishReason | None = None  # why the run must be aborted
        self.is_verbatim = False  # the model ended it, and the caller gets what the runtime holds
        self.notes = unmet(options)
        self._options = options
        self._stream = TextStream(options.stop, not raw, None if raw else ThoughtSplitter(thinking))
        self._loops = LoopDetector()
        self._times = [perf_counter()]  # of the start, then of each token

    def begin(self) -> None:
        self._times = [perf_counter()]

    def push(self, token: Token) -> Chunk:
        """What can be shown now. A structured answer is held back until it has been checked."""
        if self.cut is None and self.tokens >= self.limit and token.id >= 0:
            self.cut = "length"
        if self.cut:
            return Chunk("")
        self.tokens += token.id >= 0
        self._times.append(perf_counter())
        piece = token.text.encode()
        text = self._stream.push(piece)
        self.text += text
        if self._stream.stopped:
            self.cut = "stop"
        elif self._loops.push(piece):
            self.cut = "repetition"
        return Chunk("" if self._options.is_constrained else text, thinking=self._stream.new_thought())

    def finish(self, performance: Performance | None) -> tuple[str, Answer]:
        """The text not yet shown, and the answer."""
        rest = self._stream.flush()
        self.text += rest
        if performance and performance.prefill_tokens > 0:
            self.prompt_tokens = self.cached_tokens + performance.prefill_tokens
        generated = max(self.tokens, performance.generate_tokens if performance else 0)
        reason = self.cut or ("length" if generated >= self.limit else "stop")
        self.is_verbatim = reason == "stop" and not self.cut and not self._options.is_constrained
        if self._options.is_constrained and reason == "stop":
            self.text = rest = _conform(self.text, self._options)
        return rest, self.answer(self.text, reason)

    def answer(self, text: str, reason: FinishReason) -> Answer:
        started, first = self._times[0], self._times[:2][-1]
        return Answer(
            text=text,
            finish_reason=reason,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.tokens,
            cached_tokens=self.cached_tokens,
            timings=Timings(prefill=first - started, decode=self._times[-1] - first),
            notes=tuple(self.notes),
            thinking=self._stream.thoughts.thought if self._stream.thoughts else "",
        )


def _conform(text: str, options: GenerationOptions) -> str:
    """The choice or the JSON that the text holds."""
    text = text.rpartition(END_THINK)[2].strip()
    if options.regex is not None:
        if re.fullmatch(options.regex, text):
            return text
        raise _misfit(text, "does not match the regular expression")
    if options.choices:
        bare = text.strip(" .!\"'*").casefold()
        alike = (choice for choice in options.choices if choice.casefold() in (bare, text.casefold()))
        if chosen := (text if text in options.choices else next(alike, None)):
            return chosen
        raise _misfit(text, "is not one of the choices")

    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    text = fenced[1] if (fenced := _FENCE.fullmatch(text)) else text
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN and Infinity
        jsonschema.validate(value, options.schema, registry=Registry())  # an empty registry fetches nothing
    except (jsonschema.SchemaError, Unresolvable) as error:
        raise InputError(f"The schema cannot be used: {str(error).splitlines()[0]}. Correct it.") from error
    except ValueError as error:
        raise _misfit(text, "is not JSON") from error
    except jsonschema.ValidationError as error:
        raise _misfit(text, f"does not fit the schema ({error.message[:QUOTED_CHARACTERS]})") from error
    return text


def _misfit(text: str, problem: str) -> VlmError:
    return IncompleteAnswerError(
        f"The answer {text[:QUOTED_CHARACTERS]!r} {problem}, and the RKLLM runtime cannot enforce a format. "
        "Describe the format in the prompt, or use a GGUF model."
    )
