"""A whole run: what is left to do, who does it, and where its rows go."""

from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, filterfalse
from pathlib import Path
from typing import Protocol

from vlm_pipeline.errors import InputError, Notice, Spelling, spell
from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.runs.state import RunSettings, workload_settings
from vlm_pipeline.tasks.base import Numbered, Outcome, Spool, Task, Workload


class Runner(Protocol):
    def settings(self) -> RunSettings:
        """Those of the model."""

    def run(self, work: Workload, tasks: Iterable[Numbered]) -> Generator[Outcome, None, None]: ...


class ProgressReporter(Protocol):
    spelling: Spelling

    def begin(self, total: int, finished: int) -> None:
        """`finished` items are left as an earlier run wrote them."""

    def advance(self, outcome: Outcome) -> None: ...


def run_job(
    work: Workload,
    source: Iterable[Task],
    outputs: Sequence[Output],
    runner: Runner,
    reporter: ProgressReporter,
    protected: Sequence[Path] = (),
) -> None:
    """List a resumable file first: a resumed run mends the other outputs from it. `protected` are further inputs."""
    with ExitStack() as stack:
        tasks = stack.enter_context(closing(Spool(source)))
        if not len(tasks):
            raise InputError("The input holds no records. Check the file.")
        for index, output in enumerate(outputs):
            output.check(tasks, [*protected, *(file for earlier in outputs[:index] for file in earlier.files)])
        first, settings = outputs[0], workload_settings(work) | runner.settings()
        for output in outputs:
            stack.enter_context(output.open(work, tasks, settings))
            for outcome in first.kept() if output is not first else ():
                output.write(outcome)
        missing = array("q", filterfalse(first.has, range(len(tasks))))
        reporter.begin(len(tasks), len(tasks) - len(missing))
        todo = ((place, _settled(task, outputs)) for place, task in tasks.at(missing))
        for outcome in stack.enter_context(closing(_outcomes(runner, work, todo))):
            if isinstance(error := outcome.row.get("error"), Notice):
                outcome.row["error"] = spell(error, reporter.spelling)
            for output in outputs:
                output.write(outcome)
            reporter.advance(outcome)
    for output in outputs:
        output.finish()


def _settled(task: Task, outputs: Sequence[Output]) -> Task:
    for output in outputs:
        if task.result is not None:
            break
        task = output.settle(task)
    return task


def _outcomes(runner: Runner, work: Workload, tasks: Iterator[Numbered]) -> Generator[Outcome, None, None]:
    """The model is not loaded until a task needs it."""
    for place, task in tasks:
        if task.result is None:
            yield from runner.run(work, chain([(place, task)], tasks))
            return
        yield Outcome(place, task.fields | task.result)
