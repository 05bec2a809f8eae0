"""How slow set-up work reports on itself."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with a stage such as "Downloading", and the share of it that is done, from 0 to 1.
Progress = Callable[[str, float], None]


def silent(stage: str, done: float) -> None:
    """Report nothing."""


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """A line on stderr for each stage, with a running percentage if that is a terminal."""
    live = sys.stderr.isatty()
    current = ""

    def report(stage: str, done: float) -> None:
        nonlocal current
        if live:
            finished = f"\r{current}: 100%\n" if current not in ("", stage) else ""
            print(f"{finished}\r{stage}: {done:4.0%}", end="", file=sys.stderr, flush=True)
        elif stage != current:
            print(f"{stage}...", file=sys.stderr, flush=True)
        current = stage

    try:
        yield report
    finally:
        if live and current:
            print(file=sys.stderr)
