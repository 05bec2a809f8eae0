"""The progress bar, remarks and summary of a run over many items."""

import sys
from collections import Counter
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING

from vlm_pipeline.errors import as_flag
from vlm_pipeline.runs.items import Outcome
from vlm_pipeline.runs.rows import place_of
from vlm_pipeline.runs.run import Run, RunProgress
from vlm_pipeline.ui.cli.console import say

if TYPE_CHECKING:
    from rich.progress import Progress

MAX_SHOWN_ERRORS = 20
MAX_SHOWN_NOTES = 20
LOG_SECONDS = 30.0  # Between lines of progress, where there is no terminal to draw a bar on.


class BatchProgress:
    """Shows a run on stderr. If it `prints_rows` to the terminal, there is no bar."""

    def __init__(self, prints_rows: bool) -> None:
        self.counts = RunProgress()
        self.incomplete = self._cut = self._doubtful = 0
        self._notes: Counter[str] = Counter()
        self._started = self._logged = monotonic()
        self._draws = sys.stderr.isatty() and not (prints_rows and sys.stdout.isatty())
        self._bar: Progress | None = None

    def follow(self, run: Run) -> None:
        """Iterate over the run to its end, and sum it up even if it is stopped."""
        run.spelling, run.on_start = as_flag, self._begin
        outcomes = iter(run)
        try:
            for outcome in outcomes:
                self._advance(outcome)
        finally:
            outcomes.close()
            if self.counts.total:
                self._sum_up()

    def _begin(self, counts: RunProgress) -> None:
        self.counts, self._started = counts, monotonic()
        if counts.earlier:
            say(f"Resuming: {counts.earlier:,} of {counts.total:,} are already done.")
        if self._draws:
            from rich.console import Console  # It is slow to import, and a log does without.
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar_task = self._bar.add_task("", total=counts.total, completed=counts.earlier)
            self._bar.start()

    def _advance(self, outcome: Outcome) -> None:
        row, counts = outcome.row, self.counts
        self._cut += outcome.is_cut
        self.incomplete += bool(outcome.problems)
        self._doubtful += "error" not in row and row.get("output_review", row.get("review")) is True
        if "error" in row and counts.failed <= MAX_SHOWN_ERRORS:
            _say_of(outcome, f" failed: {row['error']}")
        elif "error" in row and counts.failed == MAX_SHOWN_ERRORS + 1:
            say("Further failures are only counted.")
        if outcome.problems and self.incomplete <= MAX_SHOWN_ERRORS:
            _say_of(outcome, f" was not read whole: {' '.join(outcome.problems)}")
        for note in outcome.notes:
            is_new = note not in self._notes and len(self._notes) < MAX_SHOWN_NOTES
            if is_new:
                _say_of(outcome, f": {note}")
            if is_new or note in self._notes:
                self._notes[note] += 1
        if self._bar:
            self._bar.update(self._bar_task, completed=counts.total - counts.left, description=self._pace())
        elif monotonic() - self._logged > LOG_SECONDS:
            self._logged = monotonic()
            say(f"{counts.total - counts.left:,}/{counts.total:,} {self._pace()}")

    def _sum_up(self) -> None:
        if self._bar:
            self._bar.stop()
        for note, count in self._notes.items():
            if count > 1:
                say(f"{count:,} rows have this note: {note}")
        counts = {
            "already done": self.counts.earlier,
            "failed": self.counts.failed,
            "left": self.counts.left,
            "stopped by the token limit or for repeating": self._cut,
            "not read whole": self.incomplete,
            "marked for review": self._doubtful,
        }
        others = "".join(f", {count:,} {label}" for label, count in counts.items() if count)
        say(f"{self.counts.answered:,} done in {_clock(monotonic() - self._started)} ({self._rate:.2f}/s){others}.")

    @property
    def _rate(self) -> float:
        return self.counts.answered / max(monotonic() - self._started, 1e-9)

    def _pace(self) -> str:
        return f"{self._rate:.2f}/s, {_clock(self.counts.left / self._rate)} left" if self.counts.answered else ""


def _say_of(outcome: Outcome, remark: str) -> None:
    """Say something of an item, after its name."""
    row = outcome.row
    place = place_of(row) if "path" in row else ""
    page = f"{place}{',' * remark.startswith(' ')}" if place else ""
    text = f"{row.get('path') or f'Item {outcome.place + 1}'}{page}{remark}"
    say("".join(each if each.isprintable() else "?" for each in text))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
