"""A whole run: what is left to do, who does it, and where its rows go."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Protocol

from vlm_pipeline.batch.outputs.journal import Journal
from vlm_pipeline.batch.outputs.report import MAX_REPORT_ROWS, check_report, write_report
from vlm_pipeline.batch.outputs.row_file import OutputFile
from vlm_pipeline.batch.outputs.sidecars import Sidecars, check_sidecars
from vlm_pipeline.batch.outputs.tables import TABLE_WRITERS
from vlm_pipeline.batch.runners.local import in_order
from vlm_pipeline.batch.settings import RunSettings, workload_settings
from vlm_pipeline.batch.tasks import Numbered, Outcome, Row, Spool, Task, Workload, encode_row
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.storage.paths import same_file


class Runner(Protocol):
    """A model, and the processes that run it."""

    def settings(self) -> RunSettings: ...

    def run(self, work: Workload, tasks: Iterable[Numbered]) -> Generator[Outcome, None, None]:
        """One outcome for each task, in any order."""


class ProgressReporter(Protocol):
    def note(self, text: str) -> None: ...

    def begin(self, total: int, finished: int) -> None:
        """`finished` items are left as an earlier run wrote them."""

    def advance(self, outcome: Outcome) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Targets:
    """With neither a file nor sidecars, rows go to stdout."""

    file: Path | None = None
    sidecars: bool = False
    report: Path | None = None
    overwrite: bool = False
    protected: tuple[Path, ...] = ()  # inputs other than images

    @property
    def resumable_file(self) -> Path | None:
        return None if str(self.file) in ("-", "/dev/stdout") else self.file

    @property
    def prints(self) -> bool:
        return self.resumable_file is None and (self.file is not None or not self.sidecars)


def run_job(
    work: Workload, source: Iterable[Task], targets: Targets, runner: Runner, reporter: ProgressReporter
) -> None:
    with ExitStack() as stack:
        tasks = stack.enter_context(closing(Spool(source)))
        _check(targets, tasks)
        sidecars, journal = _open(stack, work, tasks, targets, runner, reporter)
        reporter.begin(len(tasks), sum(map(journal.has, range(len(tasks)))) if journal else 0)
        todo = (
            (place, sidecars.settle(task) if sidecars else task)
            for place, task in enumerate(tasks)
            if not (journal and journal.has(place))
        )
        outcomes = stack.enter_context(closing(_outcomes(runner, work, todo)))
        saved = _saved(outcomes, sidecars, journal, reporter.advance)
        first_rows = _drain(saved if journal else in_order(saved), targets)
    if targets.report:
        write_report(targets.report, journal.rows() if journal else first_rows, len(tasks))
    if sidecars and sidecars.unwritten:
        raise VlmError(f"Sidecars that could not be written: {sidecars.unwritten:,}. Mend that and run again.")


def _check(targets: Targets, tasks: Spool) -> None:
    if not len(tasks):
        raise InputError("The input holds no records. Check the file.")
    if targets.report:
        check_report(targets.report, targets.overwrite)
    if file := targets.resumable_file:
        _check_file(file, chain(targets.protected, (image for task in tasks for image in task.images)))
        if targets.report and file.resolve() == targets.report.resolve():
            raise InputError(f"{file} is both the output and the report. Give two files.")
    if targets.sidecars:
        check_sidecars(tasks, [*targets.protected, *([file] if file else [])])


def _check_file(file: Path, inputs: Iterable[str | Path]) -> None:
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not a regular file. Name one, or leave out --output-file to print the rows.")
    if file.exists() and any(same_file(file, each) for each in inputs):
        raise InputError(f"{file} is an input of this run. Choose another --output-file.")
    if file.suffix.lower() == ".parquet" and find_spec("pyarrow") is None:
        raise InputError("Parquet needs pyarrow. Install this package's `parquet` extra, or write .jsonl or .csv.")


def _open(
    stack: ExitStack, work: Workload, tasks: Spool, targets: Targets, runner: Runner, reporter: ProgressReporter
) -> tuple[Sidecars | None, Journal | None]:
    sidecars = journal = None
    settings = workload_settings(work) | runner.settings()
    if file := targets.resumable_file:
        if file.suffix.lower() not in (".jsonl", ".ndjson", *TABLE_WRITERS):
            reporter.note(f"{file} is written as JSON Lines. The other formats are .csv and .parquet.")
        journal = stack.enter_context(OutputFile(file, targets.overwrite, reporter.note).open(work, tasks, settings))
    if targets.sidecars:
        sidecars = Sidecars(tasks, targets.overwrite, reporter.note)
        stack.enter_context(sidecars.open(settings))
        for row in journal.rows() if journal else ():
            sidecars.write(row)
    return sidecars, journal


def _outcomes(runner: Runner, work: Workload, tasks: Iterator[Numbered]) -> Generator[Outcome, None, None]:
    """The model is not loaded until a task needs it."""
    for place, task in tasks:
        if task.result is None:
            yield from runner.run(work, chain([(place, task)], tasks))
            return
        yield Outcome(place, task.fields | task.result)


def _saved(
    outcomes: Iterable[Outcome], sidecars: Sidecars | None, journal: Journal | None, show: Callable[[Outcome], None]
) -> Iterator[Outcome]:
    for outcome in outcomes:
        # The row first: a resumed run makes a missing sidecar from it.
        if journal:
            journal.add(outcome)
        if sidecars:
            sidecars.write(outcome.row)
        show(outcome)
        yield outcome


def _drain(outcomes: Iterable[Outcome], targets: Targets) -> list[Row]:
    """Print the rows if they go nowhere else, and return as many as a report shows."""
    first_rows: list[Row] = []
    for outcome in outcomes:
        if targets.prints:
            sys.stdout.buffer.write(encode_row(outcome.row))
            sys.stdout.buffer.flush()
        if targets.report and len(first_rows) < MAX_REPORT_ROWS:
            first_rows.append(outcome.row)
    return first_rows
