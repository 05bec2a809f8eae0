"""What every exporter provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from vlm_pipeline.runs.items import Items, Outcome
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import Store
from vlm_pipeline.tasks.base import Item, Row


class Exporter(ABC):
    """Writes a run's rows somewhere. The run calls these methods in the order written."""

    files: Sequence[Path] = ()  # The user named these, so no other exporter may write them.
    wants_stored_rows = True  # Then `write` also gets the rows of earlier runs, before any new one.
    has_store = False
    store: Store  # The run sets it to what `open_store` returned.
    identity: Callable[[Row], object] | None = None  # What its store knows an item by, if not by the task's identity.

    def check(self, items: Items, protected: Sequence[Path]) -> None:  # noqa: B027
        """Refuse the run before anything is written. `protected` are the inputs and the other exporters' files."""

    def open_store(self) -> Store:
        """Open the store that belongs to this output. It is called only if the exporter `has_store`."""
        raise NotImplementedError

    def restore(self, state: RunState) -> None:  # noqa: B027
        """Bring edits, and the files of earlier releases, into the store. It is called if the run uses this store."""

    def open(self, state: RunState) -> AbstractContextManager[object]:
        """Return the context in which rows are written. It is called only in a run that has a store."""
        return nullcontext()

    def known_result(self, item: Item) -> Row | None:
        """Return the result of an item whose turn has come, if this output makes it needless to ask the model."""
        return None

    def before_overwrite(self, is_fruitless: bool) -> None:  # noqa: B027
        """Save what a person wrote, since the store is about to discard it. `is_fruitless` if every item has failed."""

    @abstractmethod
    def write(self, outcome: Outcome) -> None:
        """Take a row. Rows come in any order."""

    def finish(self) -> None:  # noqa: B027
        """Report on a run that has come to its end. Every store is closed."""
