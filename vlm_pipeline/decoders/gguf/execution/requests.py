"""One request's passage through the scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from queue import SimpleQueue
from threading import Event
from time import perf_counter
from typing import Generic, TypeVar

from vlm_pipeline.answers import Chunk, Timings
from vlm_pipeline.decoders.base import ForwardOutput
from vlm_pipeline.decoders.gguf.execution.inputs import Inputs
from vlm_pipeline.decoders.gguf.sampling.completion import Completion
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.options.generation import MAX_BEAMS

T = TypeVar("T")


class Request(ABC, Generic[T]):
    """The scheduler's thread calls `accept` and `end`; the caller's thread reads `results`."""

    wants_every_position = False
    width = 1  # its sequences, which share the prompt

    def __init__(self, inputs: Inputs, cancel: Event) -> None:
        self.inputs = inputs
        self.cancel = cancel
        self.cached_tokens = 0
        self.failure: Exception | None = None
        self._outbox: SimpleQueue[T | BaseException | None] = SimpleQueue()
        self.rewind()

    def rewind(self) -> None:
        self.history = list(self.inputs.history or [])
        self.done = False
        self.starts_over = False  # set it to be queued again, from the prompt
        self.next_tokens = [0]  # for each sequence
        self.parents = [0]  # the sequence that each goes on from
        self.written: list[tuple[int, ...]] = [()] * MAX_BEAMS  # what each has in the cache, after the prompt
        self.next_position = int(self.inputs.positions.max()) + 1

    @abstractmethod
    def accept(self, hidden: Floats, logits: Floats, prompt_done: bool) -> None:
        """Take a step's results, a row for each kept token. Set `done`, or `next_tokens` once the prompt is done."""

    def draft(self) -> list[int]:
        """Tokens that are likely to follow the next one."""
        return []

    def end(self) -> None:
        self.done = True
        self._outbox.put(self.failure)

    def results(self) -> Iterator[T]:
        try:
            while (item := self._outbox.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                yield item
        finally:
            if not self.done:
                self.cancel.set()


class ForwardRequest(Request[Floats]):
    wants_every_position = True

    def __init__(self, inputs: Inputs, output: ForwardOutput) -> None:
        super().__init__(inputs, Event())
        self._output = output

    def accept(self, hidden: Floats, logits: Floats, prompt_done: bool) -> None:
        self._outbox.put(hidden if self._output == "hidden" else logits)
        self.done = prompt_done


class GenerationRequest(Request[Chunk]):
    def __init__(self, inputs: Inputs, completion: Completion, cancel: Event) -> None:
        super().__init__(inputs, cancel)
        self._completion = completion
        self.width = completion.width
        self._started = perf_counter()
        self._first_token_at: float | None = None
        self._first_cached_tokens = 0  # a later pass finds its own prompt in the cache

    def accept(self, hidden: Floats, logits: Floats, prompt_done: bool) -> None:
        if not prompt_done:
            return
        if self._first_token_at is None:
            self._first_token_at, self._first_cached_tokens = perf_counter(), self.cached_tokens
        completion = self._completion
        chunk = completion.accept(logits)
        self.next_tokens, self.parents = completion.next_tokens, completion.parents
        self.done, self.starts_over = completion.finish_reason is not None, completion.starts_over
        if chunk.text or chunk.thinking or chunk.logprobs:
            self._outbox.put(chunk)

    def draft(self) -> list[int]:
        return self._completion.draft()

    def end(self) -> None:
        if self.failure is None:
            now = perf_counter()
            first = self._first_token_at or now
            timings = Timings(prefill=first - self._started, decode=now - first)
            answer = replace(self._completion.answer(), timings=timings, prompt_tokens=len(self.inputs.rows))
            self._outbox.put(Chunk("", replace(answer, cached_tokens=self._first_cached_tokens)))
        super().end()
