"""The one holder of loaded models.

A `ModelPool` loads each model once and shares it. A job takes a lease, `Models`, and gets its models from that.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Condition, Event, Thread
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import CLOSED, VlmError
from vlm_pipeline.models.loading import SearchModelError, stored_bytes
from vlm_pipeline.models.text_reader import find_text_reader, is_switched_off
from vlm_pipeline.options.model import SEARCH_MODEL, ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runtime.progress import Progress, terminal_progress

if TYPE_CHECKING:
    from vlm_pipeline.ocr.reader import TextReader

T = TypeVar("T")
_Key = tuple[Literal["pipeline", "embedder", "text reader"], Hashable]  # the kind of model, and its options
Loader = Callable[[ModelOptions, Progress], Pipeline]

_CANCEL_CHECK_SECONDS = 0.1
_BATCH_WITHOUT_DECODER = 4


@dataclass(frozen=True)
class Status:
    """What a model that is not ready is waiting for."""

    stage: str
    done: float | None = None  # the share of the stage, if it reports one


@dataclass
class _Entry:
    size: int
    model: Future[Any] = field(default_factory=Future)
    status: Status = Status("Loading the model")
    leases: set["Models"] = field(default_factory=set)

    @property
    def is_idle(self) -> bool:
        return self.model.done() and not self.leases


class ModelPool:
    """Loads each model on first need and keeps it until the pool is closed. Safe to share between threads.

    With a limit, idle models are unloaded to make room, the least recently used first, and never one that is in use.
    A job waits until there is room for its first model. Its further models are loaded even over the limit, because
    jobs that waited for each other's models would wait for ever. A model that exceeds the limit is loaded alone.

    Args:
        memory_limit: The most bytes of weights to keep loaded, counted by the size of their files.
        max_models: The most models to keep loaded.
        load: What loads a pipeline, in place of `Pipeline.load`.
    """

    def __init__(
        self, *, memory_limit: int | None = None, max_models: int | None = None, load: Loader | None = None
    ) -> None:
        self._memory_limit = memory_limit
        self._max_models = max_models
        self._load_pipeline = load or Pipeline.load
        self._entries: dict[_Key, _Entry] = {}  # the least recently used first
        self._changed = Condition()
        self._is_closed = False

    def lease(self, options: ModelOptions, cancel: Event | None = None) -> "Models":
        """Begin a job. Setting `cancel` ends its wait for a model with `CancelledError`, and the loading goes on."""
        return Models(options, self, cancel)

    def status(self, options: ModelOptions) -> Status | None:
        """Say what a pipeline is waiting for, or return None once it is loaded."""
        with self._changed:
            entry = self._entries.get(("pipeline", options))
            if entry is None:
                return Status("Loading the model" if self._fits(0, 1) else "Waiting for room for this model")
            return None if entry.model.done() else entry.status

    def loading_for(self, lease: "Models") -> Status | None:
        """Say how far the model of any kind that a job waits for has got, or return None if it waits for none."""
        with self._changed:
            loading = (entry for entry in self._entries.values() if not entry.model.done())
            return next((entry.status for entry in loading if lease in entry.leases), None)

    def close(self) -> None:
        """Close every model. One that is still loading is closed when it has loaded."""
        with self._changed:
            self._is_closed = True
            entries, self._entries = self._entries, {}
            self._changed.notify_all()
        with ExitStack() as closing:
            for entry in entries.values():
                if entry.model.done():
                    closing.callback(_unload, entry.model.result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _acquire(self, lease: "Models", key: _Key, load: Callable[[Progress], T], size: Callable[[], int]) -> T:
        expected = size() if self._memory_limit else 0

        def may_go_on() -> bool:
            if key in self._entries or key[0] == "text reader" or self._make_room(expected, 1):
                return True
            return any(lease in entry.leases for entry in self._counted().values())

        with self._changed:
            self._wait(may_go_on, lease.cancel)
            is_new = key not in self._entries
            entry = self._entries.pop(key, None) or _Entry(expected)
            self._entries[key] = entry
            entry.leases.add(lease)
        if is_new and lease.cancel:
            Thread(target=self._fill, args=(key, entry, load, size), daemon=True).start()
        elif is_new:
            self._fill(key, entry, load, size)
        with self._changed:
            self._wait(entry.model.done, lease.cancel)
        model: T = entry.model.result()
        return model

    def _release(self, lease: "Models") -> None:
        with self._changed:
            for key, entry in list(self._entries.items()):
                if lease in entry.leases:
                    entry.leases.remove(lease)
                    self._entries[key] = self._entries.pop(key)
            self._make_room(0, 0)
            self._changed.notify_all()

    def _fill(self, key: _Key, entry: _Entry, load: Callable[[Progress], object], size: Callable[[], int]) -> None:
        try:
            with terminal_progress() as show:

                def report(stage: str, done: float) -> None:
                    entry.status = Status(stage, done)
                    show(stage, done)

                model = load(report)
        except BaseException as error:  # `_acquire` raises it in every job that waits
            with self._changed:
                self._entries.pop(key, None)  # so that the next job tries again
                entry.model.set_exception(error)
                self._changed.notify_all()
            return
        with self._changed:
            if self._is_closed:
                _unload(model)
            entry.size = size() if self._memory_limit else 0  # a first use has only now downloaded its files
            entry.model.set_result(model)
            self._make_room(0, 0)
            self._changed.notify_all()

    def _wait(self, condition: Callable[[], bool], cancel: Event | None) -> None:
        while not (cancel and cancel.is_set()):
            is_met = self._changed.wait_for(lambda: self._is_closed or condition(), _CANCEL_CHECK_SECONDS)
            if self._is_closed:
                raise VlmError(CLOSED)
            if is_met:
                return
        raise CancelledError

    def _make_room(self, size: int, count: int) -> bool:
        """Unload idle models until `count` more, of `size` bytes, would fit. Returns whether they would."""
        for key, entry in self._counted().items():
            if entry.is_idle and not self._fits(size, count):
                _unload(self._entries.pop(key).model.result())
        return self._fits(size, count)

    def _counted(self) -> dict[_Key, _Entry]:
        """Return what the limits apply to. The text reader is small, and most jobs need it."""
        return {key: entry for key, entry in self._entries.items() if key[0] != "text reader"}

    def _fits(self, size: int, count: int) -> bool:
        count += len(self._counted())
        size += sum(entry.size for entry in self._entries.values())
        return count <= 1 or (count <= (self._max_models or count) and size <= (self._memory_limit or size))


def _unload(model: object) -> None:
    if isinstance(model, Pipeline | Embedder):  # the text reader holds nothing but memory
        model.close()


class Models:
    """One job's models. Each is loaded when it is first asked for, and stays loaded until the lease is closed.

    Without a pool, the lease has one of its own, and closing the lease closes the models.
    """

    def __init__(self, options: ModelOptions, pool: ModelPool | None = None, cancel: Event | None = None) -> None:
        self.options = options
        self.cancel = cancel
        self._pool = pool or ModelPool()
        self._owns_pool = pool is None
        self._held: dict[_Key, Any] = {}
        self._failure: VlmError | None = None
        self._is_closed = False

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        """Take over a pipeline that is already loaded."""
        models = cls(ModelOptions(model=pipeline.name, threads=pipeline.threads))
        models._get(("pipeline", models.options), lambda _: pipeline, lambda: 0)
        return models

    @property
    def pipeline(self) -> Pipeline:
        """The model that writes answers. Set it to give this job alone a wrapper around the shared one."""
        if self._failure:  # or each item of a run would wait for the same download to fail
            raise self._failure.with_traceback(None)
        options = self.options
        try:
            return self._get(
                ("pipeline", options),
                lambda progress: self._pool._load_pipeline(options, progress),
                lambda: stored_bytes(options),
            )
        except VlmError as error:
            self._failure = error
            raise

    @pipeline.setter
    def pipeline(self, wrapper: Pipeline) -> None:
        self._held["pipeline", self.options] = wrapper

    def embedder(self, name: str = SEARCH_MODEL) -> Embedder:
        """Return a search model, which runs on the same threads and device as the job's own model."""
        options = self.options
        if name != options.model:
            options = ModelOptions(model=name, threads=options.threads, device=options.device)
        return self._get(
            ("embedder", options), lambda progress: Embedder.load(options, progress), lambda: stored_bytes(options)
        )

    @property
    def text_reader(self) -> "TextReader | None":
        """The text reader, or None if it is switched off or cannot be had. The user is told once how to get it."""
        if is_switched_off():
            return None
        threads = self.options.threads
        return self._get(("text reader", threads), lambda progress: find_text_reader(threads, progress), lambda: 0)

    def named_model(self) -> Pipeline | Embedder:
        """Return the model that the options name, whichever kind it is."""
        try:
            return self.pipeline
        except SearchModelError:
            return self.embedder(self.options.model)

    @property
    def batch_size(self) -> int:
        """How many items are worth working on at once. Asking loads nothing."""
        pipeline: Pipeline | None = self._held.get(("pipeline", self.options))
        return pipeline.decoder.batch_size if pipeline else self.options.batch_size or _BATCH_WITHOUT_DECODER

    def close(self) -> None:
        self._is_closed = True
        self._held = {}
        if self._owns_pool:
            self._pool.close()
        else:
            self._pool._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, key: _Key, load: Callable[[Progress], T], size: Callable[[], int]) -> T:
        held = self._held
        if self._is_closed:
            raise VlmError(CLOSED)
        if key not in held:
            held.setdefault(key, self._pool._acquire(self, key, load, size))
        model: T = held[key]
        return model
