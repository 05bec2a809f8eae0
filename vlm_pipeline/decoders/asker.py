"""A strategy takes an `Asker`, a prompt and options, and gives chunks as a decoder does."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from threading import Event

from vlm_pipeline.answers import Answer, Chunks, Timings
from vlm_pipeline.decoders.base import Decoder
from vlm_pipeline.messages import Embed, Message, Prompt
from vlm_pipeline.options.generation import GenerationOptions


@dataclass(frozen=True)
class Asker:
    """A decoder, as one request may use it."""

    decoder: Decoder
    cancel: Event
    embed: Embed

    def start(self, prompt: Prompt, options: GenerationOptions) -> Chunks:
        """A bad request fails at the call."""
        return self.decoder.generate(prompt, options, self.cancel, self.embed)

    def ask(self, prompt: Prompt, options: GenerationOptions) -> Answer:
        return answer_of(self.start(prompt, options))


Strategy = Callable[[Asker, Prompt, GenerationOptions], Chunks]


def answer_of(chunks: Chunks) -> Answer:
    with closing(chunks):
        (answer,) = [chunk.answer for chunk in chunks if chunk.answer]
    return answer


def asking(messages: Sequence[Message], question: str) -> list[Message]:
    """With `question` in place of the text that ends the last message."""
    *earlier, last = messages
    parts = last.parts[:-1] if isinstance(last.parts[-1], str) else last.parts
    return [*earlier, replace(last, parts=(*parts, question))]


def combined(answers: Sequence[Answer], text: str, seconds: float) -> Answer:
    """Several passes over one prompt as one answer. `seconds` is what they took together."""
    first = answers[0]
    return replace(
        first,
        text=text,
        finish_reason="cancelled" if any(each.finish_reason == "cancelled" for each in answers) else "stop",
        completion_tokens=sum(each.completion_tokens for each in answers),
        timings=Timings(prefill=first.timings.prefill, decode=max(seconds - first.timings.prefill, 0)),
        notes=tuple(dict.fromkeys(note for each in answers for note in each.notes)),
        thinking="\n\n".join(filter(None, (each.thinking for each in answers))),
        probabilities={},
        confidences={},
    )
