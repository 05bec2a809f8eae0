"""One call of a tool: its work on a thread, its progress, and its cancellation."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from threading import Event
from typing import TypeVar

from mcp.server.mcpserver.exceptions import ToolError

from vlm_pipeline.errors import VlmError, as_flag, as_keyword, spell
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool, Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.run import Run, RunProgress
from vlm_pipeline.tasks.base import Item, Row, Task

REPORT_SECONDS = 1.0
CALLS_AT_ONCE = 4  # Further ones wait.
_ARGUMENTS = {"choices", "date_order", "detail", "keywords", "like", "limit", "pages", "prompt", "schema", "style"}
_ARGUMENTS |= {"max_new_tokens", "text_layer"}

T = TypeVar("T")
Report = Callable[[float, float | None, str | None], Awaitable[None]]


def as_argument(option: str, value: str | None) -> str:
    """Spell an option as a tool's argument, or else as a flag of `vlm mcp`."""
    return as_keyword(option, value) if option in _ARGUMENTS else as_flag(option, value)


class Call:
    """What a tool's work has at hand on its thread."""

    def __init__(self, pool: ModelPool) -> None:
        self.progress = RunProgress()
        self._pool = pool
        self._models: Models | None = None
        self._over: Future[None] = Future()
        self._cancel = Event()
        self.on_end(self._cancel.set)

    def on_end(self, stop: Callable[[], object]) -> None:
        """Have `stop` called once the call is answered or cancelled, or now if it is."""
        self._over.add_done_callback(lambda _: stop())

    def end(self) -> None:
        self._over.cancel()

    def lease(self, options: ModelOptions) -> Models:
        self._models = self._pool.lease(options, self._cancel)
        return self._models

    def report(self, number: int) -> tuple[float, float | None, str]:
        """Return the progress, total and message. The protocol wants progress to rise even during one long item."""
        counts = self.progress
        done = counts.total - counts.left
        loading = self._pool.loading_for(self._models) if self._models else None
        if loading:
            message = loading.stage if loading.done is None else f"{loading.stage}: {loading.done:.0%}"
        else:
            message = f"{done} of {counts.total} done" if counts.total else "Working"
        return done + number / (number + 1), counts.total if counts.left else None, message

    def rows(self, options: ModelOptions, task: Task, items: Sequence[Item]) -> list[Row]:
        """Do a task to each item. If it fails on all, so does the call."""
        with self.lease(options) as models:
            run = Run(task, items, LocalExecutor(models))
            run.spelling = as_argument
            self.progress = run.progress
            self.on_end(run.cancel)
            rows = list(run.rows())
        if rows and all("error" in row for row in rows):
            raise VlmError(rows[0]["error"])
        return rows


class CallRunner:
    """Runs calls on threads, with models that stay loaded between them."""

    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._threads = ThreadPoolExecutor(CALLS_AT_ONCE, "vlm-call")

    async def run(self, report: Report, work: Callable[[Call], T]) -> T:
        """Return what `work` returns. Cancelling this cancels the work."""
        call = Call(self._pool)
        result = asyncio.wrap_future(self._threads.submit(work, call))
        try:
            for number in count(1):
                if (await asyncio.wait([result], timeout=REPORT_SECONDS))[0]:
                    break
                await report(*call.report(number))
            return result.result()
        except VlmError as error:
            raise ToolError(spell(error, as_argument)) from None
        finally:
            result.cancel()
            call.end()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
