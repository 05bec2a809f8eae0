"""The loaded model, and the bounded queue in front of it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import time
from typing import TypeVar

import numpy as np

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.isolation import ReadingThreads
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.ui.server.failures import RequestError
from vlm_pipeline.ui.server.metrics import Metrics
from vlm_pipeline.ui.server.settings import RequestDefaults, ServerOptions

MAX_REQUEST_BYTES = 64 << 20  # the body and the images that it links to
MAX_HELD_BYTES = 256 << 20  # of all requests together
RETRY_SECONDS = 5

T = TypeVar("T")


class Service:
    """The counters belong to the event loop's thread."""

    def __init__(
        self, models: Models, options: ServerOptions, image_options: ImageOptions, generation: RequestDefaults
    ) -> None:
        self.models, self.options, self.image_options, self.generation = models, options, image_options, generation
        self.model = models.named_model()
        self.name = self.model.name
        self.has_vision = self.model.vision is not None
        if self.has_vision or any(image_options.changed()):  # unusable flags fail now, not on each request
            self.model.prepare(np.zeros((64, 64, 3), np.uint8), image_options)
        decoder = None if isinstance(self.model, Embedder) else self.model.decoder
        self.thinks = decoder is not None and decoder.thinks
        self.tool_format = decoder.tool_format if decoder else None
        self.context_length = (
            self.model.text_tower.context_length
            if isinstance(self.model, Embedder)
            else self.model.decoder.context_length
        )
        self.started = time()
        self.metrics = Metrics()
        self.held_bytes = 0
        # Few images are in memory at full size, yet a file that hangs its decoder does not hold up the others.
        self.reader = ReadingThreads(2, "vlm-reader")
        # A thread for each slot: work waits at the semaphore, where it can be cancelled, and never in the pool.
        self._workers = ThreadPoolExecutor(models.batch_size, "vlm-request")
        self._slots = asyncio.Semaphore(models.batch_size)
        self._capacity = models.batch_size + options.max_queue
        self._admitted = 0

    @property
    def pipeline(self) -> Pipeline:
        """The model that writes answers. With a search model, asking for it refuses the request."""
        if isinstance(self.model, Embedder):
            raise InputError("This is a search model, which writes no answers. Start the server with another model.")
        return self.model

    @contextmanager
    def receive(self) -> Iterator["AdmittedRequest"]:
        """A request holds only its bytes until it has arrived whole, so one that stalls takes nobody's place."""
        self.refuse_if_full()
        admitted = AdmittedRequest(self)
        try:
            yield admitted
        finally:
            self.held_bytes -= admitted.held_bytes
            admitted.over.set_result(None)

    @contextmanager
    def place(self) -> Iterator[None]:
        self.refuse_if_full()
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    def refuse_if_full(self) -> None:
        if self._admitted >= self._capacity:
            raise _busy(f"The server is full, with {self._admitted} requests in hand.")

    async def run(self, work: Callable[[], Iterable[T]]) -> AsyncIterator[T]:
        """Wait for a slot, then yield what `work` yields on a thread. The slot is free once that thread is."""
        loop = asyncio.get_running_loop()
        outbox: asyncio.Queue[T | None] = asyncio.Queue()

        def produce() -> None:
            for item in work():
                with suppress(RuntimeError):  # the loop has closed, and the work is about to see that it is cancelled
                    loop.call_soon_threadsafe(outbox.put_nowait, item)

        def finish(done: "asyncio.Future[None]") -> None:
            self.metrics.running.dec()
            self._slots.release()
            done.exception()  # or asyncio logs the failure of a request that nobody waits for
            outbox.put_nowait(None)

        with self.metrics.queued.track_inprogress():
            await self._slots.acquire()
        self.metrics.running.inc()
        worker = loop.run_in_executor(self._workers, produce)
        worker.add_done_callback(finish)
        while (item := await outbox.get()) is not None:
            yield item
        worker.result()

    def close(self) -> None:
        self.reader.interrupt()
        self._workers.shutdown()
        self.reader.shutdown()


class AdmittedRequest:
    """One admitted request."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.held_bytes = 0
        self.over: Future[None] = Future()  # done once the reply is sent or the client has left; any thread may watch
        self.error_frame: Callable[[RequestError], str] | None = None  # ends a stream that has begun
        self.summary = ""  # for the log

    def hold(self, size: int) -> None:
        """Account for bytes as they arrive."""
        check_request_size(self.held_bytes + size)
        if self.service.held_bytes + size > MAX_HELD_BYTES:
            raise _busy(f"The requests in hand already take {MAX_HELD_BYTES >> 20} MiB.")
        self.held_bytes += size
        self.service.held_bytes += size

    def raise_if_over(self) -> None:
        if self.over.done():
            raise client_left()


def check_request_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        message = f"The request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB. Send smaller or fewer images."
        raise RequestError(413, "request_too_large", message)


def client_left() -> RequestError:
    return RequestError(499, "client_left", "The client left.")


def _busy(cause: str) -> RequestError:
    return RequestError(429, "server_busy", f"{cause} Try again shortly.", {"Retry-After": str(RETRY_SECONDS)})
