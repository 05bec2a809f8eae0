"""Runs a task in this process, with enough items in flight to fill the decoder's batch."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import Event, Lock

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.errors import ModelError, VlmError
from vlm_pipeline.images.isolation import ReadingThreads
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.items import Numbered, Outcome
from vlm_pipeline.runs.settings import RunSettings, named_model_settings
from vlm_pipeline.tasks.base import Item, Requests, T, Task, failure

READERS = 2  # So at most this many full-size images are in memory.
ORDER_SECONDS = 1.0  # The longest that an item waits for the one before it to ask the model.


@dataclass(frozen=True)
class LocalExecutor:
    """Runs a task on models that the caller holds.

    Args:
        models: The caller's lease, which stays open.
        at_once: The most items in flight. By default, enough to fill the decoder's batch.
        readers: The threads that read images, if they are shared with other runs.
        on_answer: Is called with each answer of the model, on any thread.
        raises: An item's error ends the run, and does not become its row.
    """

    models: Models
    at_once: int | None = None
    readers: ReadingThreads | None = None
    on_answer: Callable[[Answer], None] | None = None
    raises: bool = False

    def settings(self, task: Task) -> RunSettings:
        return named_model_settings(self.models.options)

    def run(
        self, task: Task, items: Iterable[Numbered], stop: Future[None] | None = None
    ) -> Generator[Outcome, None, None]:
        """Yield each item's result as it finishes. Closing the generator cancels what is in flight."""
        running: set[Future[Outcome]] = set()
        pool: _RequestPool | None = None
        try:
            for place, item in items:
                if item.result is not None:
                    yield Outcome(place, item.result)
                    continue
                if pool is None:
                    task.check(self.models, item)  # This loads the models, which know their batch size.
                    pool = _RequestPool(self, task)
                    if stop:
                        stop.add_done_callback(pool.interrupt)
                running.add(pool.start(place, item))
                yield from _finished(running, block=len(running) == pool.size)
            while running:
                yield from _finished(running, block=True)
        finally:
            if pool:
                pool.close()


def _finished(running: set[Future[Outcome]], block: bool) -> Iterator[Outcome]:
    for future in wait(running, None if block else 0, FIRST_COMPLETED).done:
        running.remove(future)
        yield future.result()


class _RequestPool(Requests):
    """A thread for each item in flight, and a few that read images for them."""

    def __init__(self, executor: LocalExecutor, task: Task) -> None:
        self.models = executor.models
        self.size = executor.at_once or self.models.batch_size + READERS
        self._executor, self._task = executor, task
        self._requests = ThreadPoolExecutor(self.size, "vlm-ask")
        self._readers = executor.readers or ReadingThreads(READERS, "vlm-read")
        self._streams: set[Stream] = set()
        self._stopped = False
        self._lock = Lock()
        self._last_has_asked: Event | None = None

    def start(self, place: int, item: Item) -> Future[Outcome]:
        requests = _InOrder(self, self._last_has_asked)
        self._last_has_asked = requests.has_asked
        return self._requests.submit(self._attempt, place, item, requests)

    def interrupt(self, _: object = None) -> None:
        """Make every item in flight end soon. Any thread may call this."""
        with self._lock:
            self._stopped = True
            for stream in self._streams:
                stream.close()
        if self._readers is not self._executor.readers:
            self._readers.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self.interrupt()
        self._requests.shutdown(cancel_futures=True)

    def read(self, reading: Callable[[], T]) -> T:
        return self._readers.submit(reading).result()

    def collect(self, stream: Stream) -> Answer:
        with self._lock:
            self._streams.add(stream)
            if self._stopped:
                stream.close()
        try:
            answer = stream.collect()
        finally:
            with self._lock:
                self._streams.remove(stream)
        if self._executor.on_answer:
            self._executor.on_answer(answer)
        return answer

    def _attempt(self, place: int, item: Item, requests: "_InOrder") -> Outcome:
        try:
            return Outcome(place, *self._task.perform(item, requests))
        except Exception as error:  # An overnight run must outlive whatever one file provokes.
            # After a ModelError, every other item would fail in the same way.
            if isinstance(error, ModelError) or (self._executor.raises and not self._stopped):
                raise
            return Outcome(place, failure(error if isinstance(error, VlmError) else f"{type(error).__name__}: {error}"))
        finally:
            requests.has_asked.set()


class _InOrder(Requests):
    """One item's requests. Rows are written in order, so an item that was overtaken would hold back all later rows."""

    def __init__(self, shared: Requests, previous_has_asked: Event | None) -> None:
        self.models, self.has_asked = shared.models, Event()
        self._shared, self._previous_has_asked = shared, previous_has_asked

    def read(self, reading: Callable[[], T]) -> T:
        return self._shared.read(reading)

    def collect(self, stream: Stream) -> Answer:
        if self._previous_has_asked and not self.has_asked.is_set():
            self._previous_has_asked.wait(ORDER_SECONDS)
        self.has_asked.set()
        return self._shared.collect(stream)
