"""The progress bar, remarks and summary of a run over many items."""

import sys
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from vlm_pipeline.errors import Spelling, as_flag
from vlm_pipeline.ui.cli.console import say

if TYPE_CHECKING:
    from vlm_pipeline.tasks.base import Outcome

MAX_SHOWN_ERRORS = 20
MAX_SHOWN_NOTES = 20
LOG_SECONDS = 30.0  # between lines of progress, where there is no terminal to draw a bar on


class BatchProgress:
    def __init__(self, prints_rows: bool) -> None:
        self.failed = self.incomplete = 0
        self.spelling: Spelling = as_flag
        self._total: int | None = None
        self._earlier = self._answered = self._cut = self._doubtful = 0
        self._notes: set[str] = set()
        self._started = self._logged = monotonic()
        self._draws = sys.stderr.isatty() and not (prints_rows and sys.stdout.isatty())
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._bar_task = self._bar.add_task("")

    def begin(self, total: int, finished: int) -> None:
        self._total, self._earlier, self._started = total, finished, monotonic()
        if finished:
            say(f"Resuming: {finished:,} of {total:,} are already done.")
        self._bar.update(self._bar_task, total=total, completed=finished)
        if self._draws:
            self._bar.start()

    def advance(self, outcome: "Outcome") -> None:
        if "error" in outcome.row:
            self._count_failure(outcome)
        elif outcome.row.get("kept") is True and "output" not in outcome.row:
            self._earlier += 1
        else:
            self._answered += 1
            self._cut += outcome.is_cut
            self._count_problems(outcome)
            self._doubtful += outcome.row.get("output_review", outcome.row.get("review")) is True
        for note in outcome.notes:
            if note not in self._notes and len(self._notes) < MAX_SHOWN_NOTES:
                self._notes.add(note)
                say(note)
        if self._draws:
            self._bar.update(self._bar_task, completed=self._done, description=self._pace())
        elif monotonic() - self._logged > LOG_SECONDS:
            self._logged = monotonic()
            say(f"{self._done:,}/{self._total:,} {self._pace()}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._total is None:
            return
        if self._draws:
            self._bar.stop()
        counts = {"already done": self._earlier, "failed": self.failed, "left": self._total - self._done}
        counts["stopped by the token limit or for repeating"] = self._cut
        counts["not read whole"] = self.incomplete
        counts["marked for review"] = self._doubtful
        others = "".join(f", {count:,} {label}" for label, count in counts.items() if count)
        say(f"{self._answered:,} done in {_clock(monotonic() - self._started)} ({self._rate:.2f}/s){others}.")

    @property
    def _done(self) -> int:
        return self._earlier + self._answered + self.failed

    @property
    def _rate(self) -> float:
        return self._answered / max(monotonic() - self._started, 1e-9)

    def _pace(self) -> str:
        if not self._answered:
            return ""
        return f"{self._rate:.2f}/s, {_clock(((self._total or 0) - self._done) / self._rate)} left"

    def _count_failure(self, outcome: "Outcome") -> None:
        self.failed += 1
        if self.failed <= MAX_SHOWN_ERRORS:
            _say_of(outcome, f"failed: {outcome.row['error']}")
        elif self.failed == MAX_SHOWN_ERRORS + 1:
            say("Further failures are only counted.")

    def _count_problems(self, outcome: "Outcome") -> None:
        self.incomplete += bool(outcome.problems)
        if outcome.problems and self.incomplete <= MAX_SHOWN_ERRORS:
            _say_of(outcome, f"was not read whole: {' '.join(outcome.problems)}")


def _say_of(outcome: "Outcome", remark: str) -> None:
    page = f", page {outcome.row['page']}," if "page" in outcome.row and "path" in outcome.row else ""
    text = f"{outcome.row.get('path') or f'Item {outcome.place + 1}'}{page} {remark}"
    say("".join(each if each.isprintable() else "?" for each in text))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
