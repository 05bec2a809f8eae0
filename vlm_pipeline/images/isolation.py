"""Runs decoders in worker processes, so that a file which crashes or hangs one costs a single `ImageError`.

A worker has one file at a time, and is kept for the next. Functions must be defined at the top of a module.
Their arguments, results and errors are pickled.
"""

import atexit
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from vlm_pipeline.images.sources import unreadable
from vlm_pipeline.runtime.worker import Limits, WorkerCrashedError, WorkerLostError, WorkerProcess
from vlm_pipeline.runtime.worker_loop import allow, is_worker

P = ParamSpec("P")
T = TypeVar("T")

LIMITS = Limits(seconds=20, memory=2 << 30, stalled_seconds=120)
_MAX_IDLE_WORKERS = 4
_MAX_IDLE_MEMORY = 512 << 20
_FIRST_IMPORT = "vlm_pipeline.images.reading"

# No lock guards these: each change is one step, and the garbage collector may close a stream at any time.
_workers: set[WorkerProcess] = set()
_idle: deque[WorkerProcess] = deque()
_thread = threading.local()


def isolated(name: str, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """The result of a function that reads the file which errors call `name`."""
    result: T
    (result,) = isolated_stream(name, _once, function, arguments, keywords)
    return result


def isolated_stream(
    name: str, function: Callable[..., Generator[T, None, None]], /, *arguments: object
) -> Generator[T, None, None]:
    """The items of a generator function. Each is made when it is asked for, and has a time limit of its own."""
    if is_worker():
        yield from function(*arguments)
        return
    try:
        worker, kind, value = _begin(pickle.dumps((function, arguments), 5))
        with _killed_on_failure(worker):
            while kind == "item":
                try:
                    yield value
                except GeneratorExit:
                    _end_early(worker)
                    return
                worker.tell(True)
                kind, value = worker.reply()
    except WorkerLostError as error:
        raise unreadable(name, f"its decoder {error}. Export it again, or in another format.") from None
    _release(worker)
    if kind == "error":
        raise value


def allow_pixels(count: int) -> None:
    """Give the running job the time and memory that a picture of this size needs."""
    allow("pixels", 0.5 * count / 1e6, 48 * count)


def allow_file(size: int) -> None:
    """Give the running job the time and memory that a file of this many bytes needs."""
    allow("file", 0.5 * size / 2**20, 4 * size)


def start_worker() -> None:
    """Have a worker start while the caller does something else, such as load a model."""
    if not _idle:
        _idle.append(_new_worker())


class ReadingThreads(ThreadPoolExecutor):
    """Threads for reading files. Unlike other pools, shutting it down also ends the decoding that is under way."""

    def __init__(self, count: int, name: str) -> None:
        self._stopped = threading.Event()
        super().__init__(count, name, setattr, (_thread, "stopped", self._stopped))

    def interrupt(self) -> None:
        """From now on, whatever waits for a worker raises `CancelledError`."""
        self._stopped.set()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self.interrupt()
        super().shutdown(wait, cancel_futures=cancel_futures)


def _once(function: Callable[..., T], arguments: Any, keywords: Any) -> Generator[T, None, None]:
    yield function(*arguments, **keywords)


def _begin(job: bytes) -> tuple[WorkerProcess, str, Any]:
    """A worker and its first reply. An earlier file may have spoilt a used worker, so its crash blames nobody."""
    worker = _take_worker()
    while True:
        try:
            with _killed_on_failure(worker):
                worker.start(job, LIMITS, _raise_if_stopped)
                return worker, *worker.reply()
        except WorkerCrashedError:
            if worker.jobs == 1:
                raise
        worker = _new_worker()


def _end_early(worker: WorkerProcess) -> None:
    if not worker.alive:  # as when a stream is still open at exit
        _kill(worker)
        return
    try:
        worker.tell(False)
        worker.reply()
    except (WorkerLostError, CancelledError):
        _kill(worker)
    else:
        _release(worker)


def _raise_if_stopped() -> None:
    if hasattr(_thread, "stopped") and _thread.stopped.is_set():
        raise CancelledError


@contextmanager
def _killed_on_failure(worker: WorkerProcess) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _kill(worker)
        raise


def _take_worker() -> WorkerProcess:
    with suppress(IndexError):
        while True:
            worker = _idle.pop()
            if worker.alive:
                return worker
            _kill(worker)
    return _new_worker()


def _new_worker() -> WorkerProcess:
    worker = WorkerProcess(_FIRST_IMPORT)
    _workers.add(worker)
    return worker


def _release(worker: WorkerProcess) -> None:
    if len(_idle) < _MAX_IDLE_WORKERS and worker.memory < _MAX_IDLE_MEMORY:
        _idle.append(worker)
    else:
        _kill(worker)


def _kill(worker: WorkerProcess) -> None:
    worker.kill()
    _workers.discard(worker)


@atexit.register
def _kill_all() -> None:
    for worker in list(_workers):
        _kill(worker)


def _disown_all() -> None:
    for worker in _workers:
        worker.disown()
    _workers.clear()
    _idle.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
