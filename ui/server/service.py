"""The models, and the bounded queue in front of them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event
from time import time
from typing import TypeVar

from vlm_pipeline.decoders.gguf.engine import DEFAULT_BATCH_SIZE
from vlm_pipeline.images.isolation import ReadingThreads
from vlm_pipeline.index import IndexReader
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool, Models
from vlm_pipeline.ui.server.failures import RequestError
from vlm_pipeline.ui.server.metrics import Metrics
from vlm_pipeline.ui.server.models import ModelMenu
from vlm_pipeline.ui.server.settings import RequestDefaults, ServerOptions

MAX_REQUEST_BYTES = 64 << 20  # the body and the images that it links to
MAX_HELD_BYTES = 256 << 20  # of all requests together
RETRY_SECONDS = 5

T = TypeVar("T")


class _Slots:
    """The places in one model's batch. Each has a thread, so work waits at the semaphore, where it can be cancelled."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.free = asyncio.Semaphore(count)
        self.threads = ThreadPoolExecutor(count, "vlm-request")


class Service:
    """Loads the server's own model at once, and others on need. The counters belong to the event loop's thread."""

    def __init__(
        self,
        pool: ModelPool,
        model: ModelOptions,
        options: ServerOptions,
        image_options: ImageOptions,
        generation: RequestDefaults,
        index: IndexReader | None = None,
    ) -> None:
        self.pool, self.options, self.index = pool, options, index
        with pool.lease(model) as models:
            self.menu = ModelMenu(models, options.alias, image_options, generation)
            self._slots = {model: _Slots(models.batch_size)}
        self.started = time()
        self.metrics = Metrics()
        self.held_bytes = 0
        # Few images are in memory at full size, yet a file that hangs its decoder does not hold up the others.
        self.reader = ReadingThreads(2, "vlm-reader")
        self._capacity = self._slots[model].count + options.max_queue
        self._admitted = 0

    def slots(self, model: ModelOptions) -> _Slots:
        """Each model has its own, so that requests that wait for memory keep no other model's from finishing."""
        if model not in self._slots:
            self._slots[model] = _Slots(model.batch_size or DEFAULT_BATCH_SIZE)
        return self._slots[model]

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

    def close(self) -> None:
        self.reader.interrupt()
        for slots in self._slots.values():
            slots.threads.shutdown()
        self.reader.shutdown()
        if self.index:
            self.index.close()


class AdmittedRequest:
    """One admitted request."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.held_bytes = 0
        self.over: Future[None] = Future()  # done once the reply is sent or the client has left; any thread may watch
        self.error_frame: Callable[[RequestError], str] | None = None  # ends a stream that has begun
        self.summary = ""  # for the log

    async def run(self, model: ModelOptions, work: Callable[[Models], Iterable[T]]) -> AsyncIterator[T]:
        """Wait for one of a model's slots, then yield what `work` yields on a thread, with a lease on that model."""
        loop, metrics, slots = asyncio.get_running_loop(), self.service.metrics, self.service.slots(model)
        outbox: asyncio.Queue[T | None] = asyncio.Queue()
        cancel = Event()
        self.over.add_done_callback(lambda _: cancel.set())

        def produce() -> None:
            with self.service.pool.lease(model, cancel) as models:
                for item in work(models):
                    with suppress(RuntimeError):  # the loop has closed, and the work will see that it is cancelled
                        loop.call_soon_threadsafe(outbox.put_nowait, item)

        def finish(done: "asyncio.Future[None]") -> None:
            metrics.running.dec()
            slots.free.release()
            done.exception()  # or asyncio logs the failure of a request that nobody waits for
            outbox.put_nowait(None)

        with metrics.queued.track_inprogress():
            await slots.free.acquire()
        metrics.running.inc()
        worker = loop.run_in_executor(slots.threads, produce)
        worker.add_done_callback(finish)
        while (item := await outbox.get()) is not None:
            yield item
        worker.result()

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
