"""What every output of a run provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from vlm_pipeline.runs.state import RunSettings
from vlm_pipeline.tasks.base import Item, Outcome, Spool, Task


class Output(ABC):
    """A run calls these in the order written."""

    files: Sequence[Path] = ()  # named by the user, so that no other output may write them

    def check(self, items: Spool, protected: Sequence[Path]) -> None:  # noqa: B027
        """Refuse the run before anything is written. `protected` are the inputs, and earlier outputs' files."""

    def open(self, task: Task, items: Spool, settings: RunSettings) -> AbstractContextManager[object]:
        return nullcontext()

    def has(self, place: int) -> bool:
        """Whether an earlier run left this item's row here."""
        return False

    def kept(self) -> Iterator[Outcome]:
        """Those rows, for the other outputs."""
        return iter(())

    def settle(self, item: Item) -> Item:
        """The task, whose turn has come, with its result if this output knows that without the model."""
        return item

    @abstractmethod
    def write(self, outcome: Outcome) -> None:
        """Outcomes come in any order."""

    def finish(self) -> None:  # noqa: B027
        """Every item is done, and every output closed."""
