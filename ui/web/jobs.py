"""Slow work runs in a thread of its own, so that it is cleaned up whatever becomes of the browser."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import CancelledError
from threading import Event, Lock, Thread
from time import monotonic
from typing import TypeVar

from vlm_pipeline.answers import Stream
from vlm_pipeline.errors import VlmError
from vlm_pipeline.images.reading import ImageSource
from vlm_pipeline.messages import Prompt, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline

REFRESH_SECONDS = 0.08
DOUBLE_PRESS_SECONDS = 2.0
T = TypeVar("T")


class BackgroundJob:
    def __init__(self, work: "Callable[[BackgroundJob], None]", after: "BackgroundJob | None", request: object) -> None:
        self.request = request
        self._started = monotonic()
        self.cancel = Event()
        self.finished = Event()
        self.error: str | None = None
        self._cancellers: list[Callable[[], None]] = [self.cancel.set]
        Thread(target=self._run, args=(work, after), daemon=True).start()

    @property
    def is_fresh(self) -> bool:
        return not self.error and monotonic() - self._started < DOUBLE_PRESS_SECONDS

    def on_stop(self, cancel: Callable[[], None]) -> None:
        self._cancellers.append(cancel)
        if self.cancel.is_set():
            cancel()

    def stop(self) -> None:
        for cancel in self._cancellers:
            cancel()

    async def frames(self, render: Callable[[], T]) -> AsyncIterator[T]:
        """What `render` gives, each time it changes, until the work has ended."""
        shown: T | None = None
        while True:
            is_last = self.finished.is_set()
            if (frame := render()) != shown:
                yield (shown := frame)
            if is_last:
                return
            await asyncio.sleep(REFRESH_SECONDS)

    def _run(self, work: "Callable[[BackgroundJob], None]", after: "BackgroundJob | None") -> None:
        try:
            if after:
                after.finished.wait()
            work(self)
        except CancelledError:
            pass
        except Exception as error:
            self.error = explain(error)
        finally:
            self._cancellers = [self.cancel.set]  # a stream would keep its model in memory
            self.finished.set()


class Stoppable(Pipeline):
    """Stops with its job: between two pages or frames, and within an answer."""

    def __init__(self, pipeline: Pipeline, job: BackgroundJob) -> None:
        super().__init__(pipeline.name, pipeline.decoder, pipeline.vision)
        self._job, self.embeddings = job, pipeline.embeddings

    def prepare(self, source: ImageSource, options: ImageOptions, started: float | None = None) -> PromptImage:
        if self._job.cancel.is_set():
            raise CancelledError
        return super().prepare(source, options, started)

    def respond(self, prompt: Prompt, options: GenerationOptions) -> Stream:
        stream = super().respond(prompt, options)
        self._job.on_stop(stream.close)
        return stream


class JobQueue:
    """One job at a time. A new one stops the one before, and begins when that has ended."""

    def __init__(self) -> None:
        self.job: BackgroundJob | None = None
        self._lock = Lock()

    @property
    def busy(self) -> bool:
        return self.job is not None and not self.job.finished.is_set()

    @property
    def error(self) -> str | None:
        return self.job.error if self.job else None

    def start(self, work: Callable[[BackgroundJob], None], request: object = None) -> BackgroundJob:
        """An equal `request` that follows at once is an impatient second press, and joins the first."""
        with self._lock:
            last = self.job
            if last and request and request == last.request and last.is_fresh:
                return last
            self.stop()
            self.job = BackgroundJob(work, last, request)
            return self.job

    def stop(self) -> None:
        if self.job:
            self.job.stop()


def explain(error: Exception) -> str:
    if isinstance(error, VlmError):
        return error.template
    logging.getLogger(__name__).error("A request from the page failed", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal that runs vlm ui has the details."
