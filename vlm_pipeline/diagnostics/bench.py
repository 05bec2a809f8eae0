"""Measures a loaded model on this machine. No input repeats, so no cache helps."""

import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from time import perf_counter

import numpy as np

from vlm_pipeline.answers import Answer
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.messages import Message, RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.samples import SAMPLES

GENERATION = GenerationOptions(max_new_tokens=32)


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, name: str, unit: str, values: Sequence[float]) -> "Figure":
        return cls(name, unit, statistics.median(values), min(values), max(values))


class Bench:
    def __init__(self, pipeline: Pipeline, repeats: int) -> None:
        self._pipeline = pipeline
        self._repeats = range(repeats)
        self._serial = count(1)
        self._photo = read_image(SAMPLES / "chelsea.png")

    def run(self) -> Iterator[Figure]:
        self._count_on(4)  # the first run of a session allocates its buffers
        if self._pipeline.vision:
            self._describe(ImageOptions(detail="low"))
            yield from self.image(ImageOptions(detail="low"))
        yield from self.text(min(64, self._pipeline.decoder.context_length // 16))
        if (streams := min(self._pipeline.decoder.batch_size, 8)) > 1:
            yield self.streams(streams)

    def image(self, options: ImageOptions) -> Iterator[Figure]:
        answers = [self._describe(options) for _ in self._repeats]
        timings, shown = [answer.timings for answer in answers], answers[0].images[0]
        yield Figure.of(f"Encode {shown}", "s", [each.encode for each in timings])
        yield Figure.of("First token", "s", [each.read + each.encode + each.prefill for each in timings])
        totals = [each.read + each.encode + each.prefill + each.decode for each in timings]
        yield Figure.of(f"Answer of {answers[0].completion_tokens} tokens", "s", totals)

    def text(self, numbers: int) -> Iterator[Figure]:
        answers = [self._count_on(numbers) for _ in self._repeats]
        length = answers[0].prompt_tokens
        prefill = [(each.prompt_tokens - each.cached_tokens) / each.timings.prefill for each in answers]
        yield Figure.of(f"Prefill {length} tokens", "tokens/s", prefill)
        # The first token comes with the prefill.
        decode = [(each.completion_tokens - 1) / each.timings.decode for each in answers]
        yield Figure.of(f"Decode after {length} tokens", "tokens/s", decode)

    def streams(self, streams: int) -> Figure:
        def rate() -> float:
            started = perf_counter()
            with ThreadPoolExecutor(streams) as pool:
                tokens = sum(answer.completion_tokens for answer in pool.map(self._count_on, [3] * streams))
            return tokens / (perf_counter() - started)

        return Figure.of(f"{streams} streams, prefill included", "tokens/s", [rate() for _ in self._repeats])

    def _describe(self, options: ImageOptions) -> Answer:
        image = self._pipeline.prepare(np.roll(self._photo, next(self._serial), axis=1), options)
        return self._pipeline.respond(
            [Message("user", (image, "Describe this image in detail."))], GENERATION
        ).collect()

    def _count_on(self, numbers: int) -> Answer:
        """Models carry on counting, so the answer runs to its limit."""
        first = 100 + next(self._serial)
        text = "".join(f" {number}," for number in range(first, first + numbers))
        return self._pipeline.respond(RawPrompt(text), GENERATION).collect()
