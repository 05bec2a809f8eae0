"""Runs tasks on one loaded model, with enough of them in flight to fill the decoder's batch."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import chain
from threading import Lock

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.errors import ModelError, VlmError
from vlm_pipeline.images.isolation import ReadingThreads
from vlm_pipeline.pool import Models
from vlm_pipeline.tasks.base import InputOrder, Item, Numbered, Outcome, Requests, Row, T, Task, failure

READERS = 2  # so at most this many full-size images are in memory


def run_local(models: Models, task: Task, items: Iterable[Numbered]) -> Generator[Outcome, None, None]:
    """Outcomes as they finish. Closing the generator cancels what is in flight."""
    running: set[Future[Outcome]] = set()
    pool: _RequestPool | None = None
    try:
        for place, item in items:
            if item.result is not None:
                yield Outcome(place, item.fields | item.result)
                continue
            if pool is None:
                task.check(models, item)  # this loads the models, which know their batch size
                pool = _RequestPool(models, task, models.batch_size + READERS)
            running.add(pool.start(place, item))
            yield from _finished(running, block=len(running) == pool.size)
        while running:
            yield from _finished(running, block=True)
    finally:
        if pool:
            pool.stop()


def rows_in_order(models: Models, task: Task, items: Iterable[Item]) -> Generator[Row, None, None]:
    with closing(run_local(models, task, enumerate(items))) as outcomes:
        for outcome in chain.from_iterable(map(InputOrder().add, outcomes)):
            yield outcome.row | ({"notes": list(outcome.notes)} if outcome.notes else {})


def _finished(running: set[Future[Outcome]], block: bool) -> Iterator[Outcome]:
    for future in wait(running, None if block else 0, FIRST_COMPLETED).done:
        running.remove(future)
        yield future.result()


class _RequestPool(Requests):
    """A thread for each request in flight, and a few that read images for them."""

    def __init__(self, models: Models, task: Task, size: int) -> None:
        self.models = models
        self.size = size
        self._task = task
        self._requests = ThreadPoolExecutor(size, "vlm-ask")
        self._readers = ReadingThreads(READERS, "vlm-read")
        self._streams: set[Stream] = set()
        self._stopped = False
        self._lock = Lock()

    def start(self, place: int, item: Item) -> Future[Outcome]:
        return self._requests.submit(self._attempt, place, item)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for stream in self._streams:
                stream.close()
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._requests.shutdown(cancel_futures=True)

    def _attempt(self, place: int, item: Item) -> Outcome:
        try:
            result = self._task.perform(item, self)
            return Outcome(place, item.fields | result.row, result.notes, result.is_cut, result.problems)
        except ModelError:
            raise  # every other task would fail in the same way
        except VlmError as error:
            return Outcome(place, item.fields | failure(error))
        except Exception as error:  # an overnight run must outlive whatever one file provokes
            return Outcome(place, item.fields | failure(f"{type(error).__name__}: {error}"))

    def read(self, reading: Callable[[], T]) -> T:
        return self._readers.submit(reading).result()

    def collect(self, stream: Stream) -> Answer:
        with self._lock:
            self._streams.add(stream)
            if self._stopped:
                stream.close()
        try:
            return stream.collect()
        finally:
            with self._lock:
                self._streams.remove(stream)
