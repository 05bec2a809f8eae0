"""Slow work runs in a thread of its own, so that it goes on whatever becomes of the browser."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Event, Thread

from vlm_pipeline.answers import Stream
from vlm_pipeline.decoders.asker import Asker, Strategy
from vlm_pipeline.errors import VlmError
from vlm_pipeline.images.reading import ImageSource, Page
from vlm_pipeline.messages import Prompt, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline


class BackgroundJob:
    def __init__(self, work: "Callable[[BackgroundJob], None]", after: "BackgroundJob | None" = None) -> None:
        self.cancel = Event()
        self.finished = Event()
        self.error: str | None = None
        self._cancellers: list[Callable[[], None]] = [self.cancel.set]
        Thread(target=self._run, args=(work, after), daemon=True).start()

    @property
    def is_running(self) -> bool:
        return not self.finished.is_set()

    def on_stop(self, cancel: Callable[[], None]) -> None:
        self._cancellers.append(cancel)
        if self.cancel.is_set():
            cancel()

    def stop(self) -> None:
        for cancel in self._cancellers if self.is_running else ():
            cancel()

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


class VisitorPipeline(Pipeline):
    """Stops with its job, and shares no cached image with other visitors: a quick answer would give theirs away."""

    def __init__(self, pipeline: Pipeline, job: BackgroundJob, salt: bytes) -> None:
        super().__init__(pipeline.name, pipeline.decoder, pipeline.vision)
        self._job, self._salt, self.embeddings = job, salt, pipeline.embeddings

    def prepare(self, source: ImageSource | Page, options: ImageOptions, started: float | None = None) -> PromptImage:
        if self._job.cancel.is_set():
            raise CancelledError
        image = super().prepare(source, options, started)
        return replace(image, key=hashlib.sha256(self._salt + image.key).digest())

    def respond(self, prompt: Prompt, options: GenerationOptions, strategy: Strategy = Asker.start) -> Stream:
        stream = super().respond(prompt, options, strategy)
        self._job.on_stop(stream.close)
        return stream


def explain(error: Exception) -> str:
    if isinstance(error, VlmError):
        return error.template
    logging.getLogger(__name__).error("A request from the page failed", exc_info=error)
    return f"Something went wrong ({type(error).__name__}). The terminal that runs vlm ui has the details."
