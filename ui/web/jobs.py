"""Slow work runs in a thread of its own, so that it goes on whatever becomes of the browser."""

import hashlib
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Event, Thread

from vlm_pipeline.answers import Stream
from vlm_pipeline.decoders.asker import Asker, Strategy
from vlm_pipeline.images.reading import ImageSource, Page
from vlm_pipeline.messages import Prompt, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import ModelPool, Models, Status
from vlm_pipeline.ui.web.wording import explain


class BackgroundJob:
    """Starts at once, or when the job `after` has finished. Stopping it stops that one too."""

    def __init__(self, work: "Callable[[BackgroundJob], None]", after: "BackgroundJob | None" = None) -> None:
        self.cancel = Event()
        self.finished = Event()
        self.error = ""
        self.is_interrupted = False  # The server stopped it, and the visitor did not.
        self._loading: Callable[[], Status | None] = lambda: None
        self._after = after
        self._cancellers: list[Callable[[], None]] = [self.cancel.set, *([after.stop] if after else [])]
        Thread(target=self._run, args=(work,), daemon=True).start()

    @property
    def is_running(self) -> bool:
        return not self.finished.is_set()

    @property
    def loading(self) -> str:
        """What holds the job up, such as a download, in words. It is empty if nothing does."""
        if self.cancel.is_set():
            return "Stopping…"
        after = self._after
        if after:
            return after.loading
        status = self._loading()
        if status is None:
            return ""
        return f"{status.stage}…" if status.done is None else f"{status.stage}: {status.done:.0%}"

    def lease(self, pool: ModelPool, options: ModelOptions, salt: str) -> Models:
        """Return models that stop with this job, and share cached images only with leases of the same salt."""
        models = _PrivateModels(options, pool, self, salt)
        self._loading = lambda: pool.loading_for(models)
        return models

    def on_stop(self, cancel: Callable[[], None]) -> None:
        self._cancellers.append(cancel)
        if self.cancel.is_set():
            cancel()

    def stop(self) -> None:
        for cancel in self._cancellers if self.is_running else ():
            cancel()

    def _run(self, work: "Callable[[BackgroundJob], None]") -> None:
        try:
            if self._after:
                self._after.finished.wait()
                self._after = None
            work(self)
        except CancelledError:
            pass
        except Exception as error:
            self.error = explain(error)
        finally:
            self._cancellers = []  # A stream would keep its model in memory.
            self.finished.set()


class _PrivateModels(Models):
    def __init__(self, options: ModelOptions, pool: ModelPool, job: BackgroundJob, salt: str) -> None:
        super().__init__(options, pool, job.cancel)
        self._job, self._salt = job, salt.encode()

    @property
    def pipeline(self) -> Pipeline:
        return _PrivatePipeline(super().pipeline, self._job, self._salt)


class _PrivatePipeline(Pipeline):
    """Shares no cached image with other visitors, because a quick answer would give theirs away."""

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
