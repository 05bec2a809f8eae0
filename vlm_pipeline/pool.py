"""The one holder of loaded models.

A `ModelPool` loads each model once and shares it. A job takes a lease, `Models`, and gets its models from that.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Condition, Event, Thread
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import CLOSED, MemoryLimitError, VlmError
from vlm_pipeline.models.catalogue import memory_estimate
from vlm_pipeline.models.loading import SearchModelError, stored_files
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.models.text_reader import find_text_reader, is_switched_off
from vlm_pipeline.options.model import SEARCH_MODEL, ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runtime.progress import Progress, terminal_progress
from vlm_pipeline.runtime.sessions import return_free_memory
from vlm_pipeline.runtime.worker import installed_memory

if TYPE_CHECKING:
    from vlm_pipeline.ocr.reader import TextReader

T = TypeVar("T")
_Key = tuple[Literal["pipeline", "embedder", "text reader"], Hashable]  # the kind of model, and its options
Loader = Callable[[ModelOptions, Progress], Pipeline]

GIB = 1 << 30
TEXT_READER_BYTES = 300 << 20  # while it reads a page
_DEFAULT_MEMORY_SHARE = 0.5  # of the machine's
_CANCEL_CHECK_SECONDS = 0.1
_BATCH_WITHOUT_DECODER = 4


def memory_needed(options: ModelOptions) -> int:
    """Return about how many bytes a model takes while it works. Weights that are not downloaded yet count as none."""
    return memory_estimate(sum(file.stat().st_size for file in stored_files(options)))


def memory_limit_for(options: ModelOptions, gibibytes: float | None) -> int:
    """Return a server's limit in bytes. By default it is half of the machine's memory, or what its own model needs."""
    if gibibytes is not None:
        return max(round(gibibytes * GIB), 1)
    return max(round(_DEFAULT_MEMORY_SHARE * _usable_memory()), memory_needed(options) + _reader_bytes())


def _usable_memory() -> int:
    """Return the machine's memory, or a container's share of it."""
    with suppress(OSError, ValueError):  # There is no such file, or it says "max".
        return min(installed_memory(), int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return installed_memory()


def _reader_bytes() -> int:
    return 0 if is_switched_off() else TEXT_READER_BYTES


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


@dataclass(eq=False)
class _Wish:
    """A job's wait for its turn, or for room."""

    lease: "Models"
    key: _Key
    size: int


class ModelPool:
    """Loads each model on first need and keeps it until the pool is closed. Safe to share between threads.

    With a limit, idle models are unloaded to make room, the least recently used first, and never one that is in use.
    Jobs wait for room in the order in which they came. New jobs for a loaded model wait behind them, or steady
    traffic would keep that model in use for ever.

    A job gets `MemoryLimitError` if its model exceeds the memory limit, or if it needs a further model while every
    job that could free some memory is waiting too. `max_models` gives way in that case.

    Args:
        memory_limit: The most bytes that models may take, by `memory_needed`. The text reader's are set aside.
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
        self._ever_loaded: set[_Key] = set()
        self._queue: list[_Wish] = []  # the earliest first
        self._changed = Condition()
        self._is_closed = False

    def lease(self, options: ModelOptions, cancel: Event | None = None) -> "Models":
        """Begin a job. Setting `cancel` ends its wait for a model with `CancelledError`, and the loading goes on."""
        return Models(options, self, cancel)

    def loading_for(self, lease: "Models") -> Status | None:
        """Say how far the model of any kind that a job waits for has got, or return None if it waits for none."""
        with self._changed:
            if any(wish.lease is lease for wish in self._queue):
                return Status("Waiting for room for this model")
            loading = (entry for entry in self._entries.values() if not entry.model.done())
            return next((entry.status for entry in loading if lease in entry.leases), None)

    def loaded(self) -> set[Hashable]:
        """Return the options of each model that is loaded now."""
        with self._changed:
            return {options for (_, options), entry in self._counted().items() if entry.model.done()}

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
        wish = _Wish(lease, key, size() if self._memory_limit else 0)
        with self._changed:
            self._queue.append(wish)
            try:
                self._wait(lambda: self._may_go_on(wish), lease.cancel)
            finally:
                self._queue.remove(wish)
                self._changed.notify_all()
            is_new = key not in self._entries
            entry = self._entries.pop(key, None) or _Entry(wish.size)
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

    def _may_go_on(self, wish: _Wish) -> bool:
        entry = self._entries.get(wish.key)
        if wish.key[0] == "text reader" or (entry and not entry.model.done()):  # all who wait share one loading
            return True
        if entry is None and wish.key not in self._ever_loaded and self._exceeds_memory(wish.size):
            raise self._no_room(wish.size)
        holders = {lease for each in self._counted().values() for lease in each.leases}
        is_holder = wish.lease in holders
        # A job that holds a model goes first, since the others may be waiting for it to finish.
        if not is_holder and (wish is not self._queue[0] or any(each.lease in holders for each in self._queue)):
            return False
        if entry or self._make_room(wish.size, 1):
            return True
        stuck = {each.lease for each in self._queue if each.key[0] != "text reader" and each.key not in self._entries}
        if not is_holder or not holders <= stuck:
            return False
        if self._exceeds_memory(wish.size + self._loaded_bytes()):
            raise self._no_room(wish.size + self._loaded_bytes())
        return True

    def _no_room(self, size: int) -> MemoryLimitError:
        needed, limit = (size + _reader_bytes()) / GIB, (self._memory_limit or 0) / GIB
        return MemoryLimitError(
            f"This takes about {needed:.2f} GiB of memory for models, and the limit is {limit:.2f} GiB. "
            "Use a smaller model, or raise [[memory_limit]]."
        )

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
            self._ever_loaded.add(key)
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
        for key in list(self._counted()):
            if self._entries[key].is_idle and not self._fits(size, count):
                _unload(self._entries.pop(key).model.result())
                return_free_memory()
        return self._fits(size, count)

    def _counted(self) -> dict[_Key, _Entry]:
        """Return the models that may be unloaded. The text reader stays, since most jobs need it."""
        return {key: entry for key, entry in self._entries.items() if key[0] != "text reader"}

    def _fits(self, size: int, count: int) -> bool:
        count += len(self._counted())
        # A model that proves too large only once it is downloaded may still be used, but alone.
        return count <= 1 or (
            count <= (self._max_models or count) and not self._exceeds_memory(size + self._loaded_bytes())
        )

    def _loaded_bytes(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def _exceeds_memory(self, size: int) -> bool:
        return self._memory_limit is not None and size + _reader_bytes() > self._memory_limit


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
        models = cls(ModelOptions(model=pipeline.name))
        models._get(("pipeline", models.options), lambda _: pipeline, lambda: 0)
        return models

    @property
    def pipeline(self) -> Pipeline:
        """The model that writes answers."""
        if self._failure:  # or each item of a run would wait for the same download to fail
            raise self._failure.with_traceback(None)
        load, size = partial(self._pool._load_pipeline, self.options), partial(memory_needed, self.options)
        try:
            return self._get(("pipeline", self.options), load, size)
        except VlmError as error:
            self._failure = error
            raise

    def embedder(self, name: str = SEARCH_MODEL) -> Embedder:
        """Return a search model, which runs on the same threads and device as the job's own model."""
        options = self.options if name == self.options.model else self.options.for_search(name)
        return self._get(("embedder", options), partial(Embedder.load, options), partial(memory_needed, options))

    @property
    def text_reader(self) -> "TextReader | None":
        """The text reader, or None if it is switched off or cannot be had. The user is told once how to get it."""
        if is_switched_off():
            return None
        threads = self.options.threads
        load = partial(find_text_reader, threads)
        reader = self._get(("text reader", threads), load, lambda: 0)
        if reader is None and stored_reader.location().is_dir():  # It was pulled while a server went without it.
            return self._get(("text reader", (threads, "pulled since")), load, lambda: 0)
        return reader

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
