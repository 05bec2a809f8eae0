"""The models that visitors share, loaded on demand and only a few at a time."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Condition, Event, Thread

from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.index import Index
from vlm_pipeline.models.catalogue import CATALOGUE
from vlm_pipeline.models.resolver import alias_of
from vlm_pipeline.models.store import checkpoints
from vlm_pipeline.models.store.combinations import saved_names
from vlm_pipeline.models.store.manifest import Manifest
from vlm_pipeline.options.model import PLACEMENT, READING_MODEL, SEARCH_MODEL, ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runtime.progress import Progress

MAX_LOADED_MODELS = 2
_CANCEL_CHECK_SECONDS = 0.1
# These describe the machine, so they hold for every model. The rest describe the start-up model alone.
_MACHINE_OPTIONS = (*PLACEMENT, "max_context_len")

Loader = Callable[[ModelOptions, Progress], Pipeline]


@dataclass(frozen=True)
class Status:
    stage: str
    done: float | None = None  # the share, if the stage reports one


@dataclass
class _LoadedModel:
    pipeline: Future[Pipeline] = field(default_factory=Future)
    status: Status = Status("Loading the model")
    users: int = 0


class ModelHost:
    """A model is closed only to make room for another, and never while it is in use."""

    def __init__(self, startup: ModelOptions, load: Loader = Pipeline.load, index: Index | None = None) -> None:
        self.default, self.index = startup.model, index
        machine = {name: value for name, value in startup.changed().items() if name in _MACHINE_OPTIONS}
        self._options = {
            name: ModelOptions(model=name, **machine) for name in (self.default, *_known_names(), READING_MODEL)
        }
        self._options[self.default] = startup
        self._load = load
        self._slots: OrderedDict[str, _LoadedModel] = OrderedDict()  # the least recently used first
        self._changed = Condition()

    @property
    def names(self) -> list[str]:
        """Those that answer questions."""
        return [name for name in self._options if name != READING_MODEL or name == self.default]

    def status(self, name: str) -> Status | None:
        """What the model is waiting for, or None once it is loaded."""
        if (slot := self._slots.get(name)) is None:
            is_full = len(self._slots) >= MAX_LOADED_MODELS
            return Status("Waiting for room for this model" if is_full else "Loading the model")
        return None if slot.pipeline.done() else slot.status

    @contextmanager
    def use(self, name: str, cancel: Event) -> Iterator[Pipeline]:
        """Wait for the model. Setting `cancel` ends the wait with `CancelledError`, and the loading goes on."""
        if name not in self._options:
            raise InputError("This page does not offer that model. Choose one from the list.")
        with self._changed:
            self._wait(lambda: name in self._slots or self._make_room(), cancel)
            if name not in self._slots:
                self._slots[name] = _LoadedModel()
                Thread(target=self._fill, args=(name, self._slots[name]), daemon=True).start()
            self._slots.move_to_end(name)
            slot = self._slots[name]
            slot.users += 1
        try:
            with self._changed:
                self._wait(slot.pipeline.done, cancel)
            yield slot.pipeline.result()
        finally:
            with self._changed:
                slot.users -= 1
                self._changed.notify_all()

    def load(self, name: str, cancel: Event) -> None:
        with self.use(name, cancel):
            pass

    def close(self) -> None:
        if self.index:
            self.index.close()
        with self._changed:
            for name in [name for name, slot in self._slots.items() if slot.pipeline.done()]:
                self._slots.pop(name).pipeline.result().close()

    def _wait(self, condition: Callable[[], bool], cancel: Event) -> None:
        while not cancel.is_set():
            if self._changed.wait_for(condition, _CANCEL_CHECK_SECONDS):
                return
        raise CancelledError

    def _make_room(self) -> bool:
        idle = [name for name, slot in self._slots.items() if slot.pipeline.done() and not slot.users]
        if len(self._slots) >= MAX_LOADED_MODELS and idle:
            self._slots.pop(idle[0]).pipeline.result().close()
        return len(self._slots) < MAX_LOADED_MODELS

    def _fill(self, name: str, slot: _LoadedModel) -> None:
        def report(stage: str, done: float) -> None:
            slot.status = Status(stage, done)

        try:
            slot.pipeline.set_result(self._load(self._options[name], report))
        except Exception as error:
            with self._changed:
                del self._slots[name]  # so that the next use tries again
                slot.pipeline.set_exception(error)
        with self._changed:
            self._changed.notify_all()


def _known_names() -> Iterator[str]:
    # A visitor may start a download, but only of a small model.
    yield from (alias for alias, listing in CATALOGUE.items() if alias.startswith("smolvlm") and listing.has_run)
    yield from saved_names()
    for folder in checkpoints.stored():
        with suppress(ModelError):  # `vlm list` reports damaged ones
            if (name := alias_of(Manifest.read(folder).source)) != SEARCH_MODEL:
                yield name
