"""A run: one task done to many items, with its results saved and exported as they come."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

from vlm_pipeline.errors import InputError, Notice, Spelling, notify, spell
from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.items import InputOrder, Items, Numbered, Outcome, Spool, stamp_of
from vlm_pipeline.runs.settings import RunSettings
from vlm_pipeline.runs.state import RunState
from vlm_pipeline.runs.store import Store
from vlm_pipeline.tasks.base import Item, Row, Task, failure


class Executor(Protocol):
    """Where a task's models run."""

    def settings(self, task: Task) -> RunSettings:
        """Return the model's settings."""

    def run(self, task: Task, items: Iterable[Numbered], stop: Future[None]) -> Generator[Outcome, None, None]:
        """Yield an outcome for each item, in any order. It may end early once `stop` is done."""


@dataclass
class RunProgress:
    """Counts of a run's items. Any thread may read them."""

    total: int = 0
    earlier: int = 0  # They were done before this run began.
    answered: int = 0
    failed: int = 0

    @property
    def left(self) -> int:
        return self.total - self.earlier - self.answered - self.failed


class Run:
    """Does a task to each item that is not done yet. Nothing happens until it is iterated over, which it is once.

    Args:
        task: What is done to each item.
        items: What it is done to. `runs.inputs` lists them.
        executor: Where the models run.
        exporters: What gets the rows. The first that has a store lends it to the run.
        store: A store of the caller's, which stays open. With no store at all, nothing is saved or resumed.
        overwrite: Start over. Exporters keep a copy of what a person wrote.
        protected: Files that no exporter may write, beside the items' own.
    """

    def __init__(
        self,
        task: Task,
        items: Iterable[Item],
        executor: Executor,
        exporters: Sequence[Exporter] = (),
        *,
        store: Store | None = None,
        overwrite: bool = False,
        protected: Sequence[Path] = (),
    ) -> None:
        self.progress = RunProgress()
        self.on_start: Callable[[RunProgress], None] = lambda _: None  # Called once the progress has its total.
        self.spelling: Spelling | None = None  # How errors and notes in rows name options. By default, as `Notice`s.
        self._task, self._source, self._executor, self._exporters = task, items, executor, exporters
        self._store, self._overwrite, self._protected = store, overwrite, protected
        self._stop: Future[None] = Future()
        self._state: RunState | None = None
        self._started: dict[int, tuple[Item, int, bool]] = {}  # For each item in flight: its stamp, and if it is kept.
        self._held: list[Outcome] = []

    def __iter__(self) -> Generator[Outcome, None, None]:
        """Yield each new outcome once it is saved and exported. Closing the iterator cancels the rest."""
        return self._outcomes(with_stored=False)

    def rows(self) -> Generator[Row, None, None]:
        """Yield every item's row in input order, those of earlier runs too. Closing the iterator cancels the rest."""
        order = InputOrder()
        with closing(self._outcomes(with_stored=True)) as outcomes:
            for outcome in outcomes:
                yield from order.add(outcome)

    def cancel(self) -> None:
        """End the iteration soon, from any thread. What is finished stays saved."""
        self._stop.cancel()

    @property
    def is_cancelled(self) -> bool:
        return self._stop.cancelled()

    def _outcomes(self, with_stored: bool) -> Generator[Outcome, None, None]:
        with suppress(CancelledError):
            with ExitStack() as stack:
                items = self._open(stack)
                state = self._state
                done = bytes(state.done if state else len(items))
                self.progress.total, self.progress.earlier = len(items), done.count(1)
                self.on_start(self.progress)
                followers = [exporter for exporter in self._exporters if exporter.wants_stored_rows]
                for outcome in state.stored_outcomes() if state and (followers or with_stored) else ():
                    for exporter in followers:
                        exporter.write(outcome)
                    if with_stored:
                        yield outcome
                for outcome in stack.enter_context(closing(self._execute(self._left(items, done)))):
                    if self.is_cancelled:
                        break
                    yield self._finished(outcome)
                if self.is_cancelled:
                    raise CancelledError
                if state:
                    self._start_over(state)
                    state.finish()
            for exporter in self._exporters:
                exporter.finish()

    def _open(self, stack: ExitStack) -> Items:
        items: Items = stack.enter_context(closing(Spool(self._source))) if self._exporters else list(self._source)
        if self._exporters and not len(items):
            raise InputError("The input holds no records. Check the file.")
        protected = list(self._protected)
        for exporter in self._exporters:
            exporter.check(items, protected)
            protected += exporter.files
        owner = next((exporter for exporter in self._exporters if exporter.has_store), None)
        if owner is None and self._store is None:
            return items
        settings = self._executor.settings(self._task).with_task(self._task)
        for exporter in self._exporters:
            if exporter.has_store:
                exporter.store = stack.enter_context(closing(exporter.open_store()))
                if exporter.store.was_damaged:
                    notify(f"{exporter.store.path} was damaged, so the run does without what it held.")
        store = owner.store if owner else self._store
        assert store
        identity = (owner and owner.identity) or self._task.identity
        self._state = state = RunState(self._task, items, store, settings, identity, self._overwrite)
        if owner:
            owner.restore(state)
        state.plan()
        for exporter in self._exporters:
            stack.enter_context(exporter.open(state))
        state.present_again()
        return items

    def _left(self, items: Items, done: bytes) -> Iterator[Numbered]:
        """Yield the items to do. A file is stamped before its first page is read, so that any later change shows."""
        files, stamp = None, 0
        place = -1
        while (place := done.find(0, place + 1)) >= 0 and not self.is_cancelled:
            item = items[place]
            paths = [each for each in item.images if isinstance(each, str)]
            if paths != files:
                files, stamp = paths, stamp_of(paths)
            results = (exporter.known_result(item) for exporter in self._exporters)
            known = None if item.result else next(filter(None, results), None)
            self._started[place] = item, stamp, known is not None and "error" not in known
            yield place, item._replace(result=known) if known else item

    def _execute(self, items: Iterator[Numbered]) -> Generator[Outcome, None, None]:
        """No executor is started until an item needs it."""
        for place, item in items:
            if item.result is None:
                yield from self._executor.run(self._task, chain([(place, item)], items), self._stop)
                return
            yield Outcome(place, item.result)

    def _finished(self, outcome: Outcome) -> Outcome:
        """Make the item's row from an executor's outcome, which holds only the result. Save and export it."""
        item, stamp, is_kept = self._started.pop(outcome.place)
        result, notes = outcome.row, tuple(map(self._spelt, outcome.notes))
        if "error" not in result and stamp_of(item.images) != stamp:
            result, is_kept = failure("The file changed while it was being read. Run the same command again."), False
        if isinstance(result.get("error"), Notice):
            result = result | {"error": self._spelt(result["error"])}
        if notes:
            result = result | {"output_notes" if "notes" in item.fields else "notes": list(notes)}
        is_answer = not is_kept and "error" not in result
        outcome = outcome._replace(row=item.fields | result, notes=notes, is_kept=is_kept)
        state = self._state
        if state and state.is_starting_over and not is_answer:
            self._held.append(outcome)  # A bad option must not cost the results that an overwrite was to replace.
        else:
            if state:
                self._start_over(state)
            outcome = self._export(outcome, item.fields, result, stamp if is_answer else None)
        self.progress.earlier += is_kept
        self.progress.failed += "error" in outcome.row
        self.progress.answered += not is_kept and "error" not in outcome.row
        return outcome

    def _spelt(self, message: str) -> str:
        return spell(message, self.spelling) if self.spelling else Notice(message)

    def _start_over(self, state: RunState) -> None:
        if state.is_starting_over:
            for exporter in self._exporters:
                exporter.before_overwrite(is_fruitless=len(self._held) == len(state.items))
            state.start_over()
            for outcome in self._held:
                self._export(outcome, state.items[outcome.place].fields, outcome.row, None)

    def _export(self, outcome: Outcome, fields: Row, result: Row, stamp: int | None) -> Outcome:
        """A row that has no stamp is not the model's answer."""
        if self._state and (stamp is not None or self._state.keeps_failures):
            outcome = outcome._replace(row=self._state.save(outcome.place, fields, result, stamp))
        elif stamp is not None:
            outcome = outcome._replace(row=fields | self._task.present(result))
        for exporter in self._exporters:
            exporter.write(outcome)
        return outcome
