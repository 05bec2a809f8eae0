"""A whole run: what is left to do, who does it, and where its rows go."""

from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, filterfalse
from pathlib import Path
from typing import Protocol

from vlm_pipeline.errors import InputError, Notice, Spelling, spell
from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.runs.state import RunSettings, task_settings
from vlm_pipeline.tasks.base import Item, Numbered, Outcome, Spool, Task


class Runner(Protocol):
    def settings(self) -> RunSettings:
        """Those of the model."""

    def run(self, task: Task, items: Iterable[Numbered]) -> Generator[Outcome, None, None]: ...


class ProgressReporter(Protocol):
    spelling: Spelling

    def begin(self, total: int, finished: int) -> None:
        """`finished` items are left as an earlier run wrote them."""

    def advance(self, outcome: Outcome) -> None: ...


def run_job(
    task: Task,
    source: Iterable[Item],
    outputs: Sequence[Output],
    runner: Runner,
    reporter: ProgressReporter,
    protected: Sequence[Path] = (),
) -> None:
    """List a resumable file first: a resumed run mends the other outputs from it. `protected` are further inputs."""
    with ExitStack() as stack:
        items = stack.enter_context(closing(Spool(source)))
        if not len(items):
            raise InputError("The input holds no records. Check the file.")
        for index, output in enumerate(outputs):
            output.check(items, [*protected, *(file for earlier in outputs[:index] for file in earlier.files)])
        first, settings = outputs[0], task_settings(task) | runner.settings()
        for output in outputs:
            stack.enter_context(output.open(task, items, settings))
            for outcome in first.kept() if output is not first else ():
                output.write(outcome)
        missing = array("q", filterfalse(first.has, range(len(items))))
        reporter.begin(len(items), len(items) - len(missing))
        todo = ((place, _settled(item, outputs)) for place, item in items.at(missing))
        for outcome in stack.enter_context(closing(_outcomes(runner, task, todo))):
            if isinstance(error := outcome.row.get("error"), Notice):
                outcome.row["error"] = spell(error, reporter.spelling)
            for output in outputs:
                output.write(outcome)
            reporter.advance(outcome)
    for output in outputs:
        output.finish()


def _settled(item: Item, outputs: Sequence[Output]) -> Item:
    for output in outputs:
        if item.result is not None:
            break
        item = output.settle(item)
    return item


def _outcomes(runner: Runner, task: Task, items: Iterator[Numbered]) -> Generator[Outcome, None, None]:
    """The model is not loaded until a task needs it."""
    for place, item in items:
        if item.result is None:
            yield from runner.run(task, chain([(place, item)], items))
            return
        yield Outcome(place, item.fields | item.result)
