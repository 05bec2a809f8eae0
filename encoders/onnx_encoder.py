"""Runs an encoder graph that vlm compiled."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.base import Embeddings, Encoder
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import CLOSED, VlmError
from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.cores import core_count, on_fast_cores
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.fair_lock import CPU_LOCK, GPU_LOCK, FairLock
from vlm_pipeline.runtime.sessions import OperatorLibrary, Session, open_session, return_free_memory, runtime_errors

# Normalised (3, H, W) pixels to the graph's inputs.
Feeds = Callable[[NDArray[np.float32]], dict[str, NDArray[Any]]]
# Views at once, each with a share of the threads, which then wait less for each other. Each needs working memory.
LANES = 2


@dataclass(eq=False)
class _Job:
    rgb: Rgb
    norm: Preset
    cancel: Event
    rows: Future[Embeddings] | None = None


class OnnxEncoder(Encoder):
    """Views that wait at the same time run side by side, whether they are one caller's or several callers'."""

    def __init__(
        self, graph: Path, provider: str, threads: int | None, feeds: Feeds, operators: OperatorLibrary | None = None
    ) -> None:
        """vlm's own `operators` keep all threads busy with one view, and so need no lanes."""
        threads = threads or core_count()
        self.provider, self._processor = provider, CPU_LOCK if provider == CPU else GPU_LOCK
        with nullcontext() if provider == CPU else GPU_LOCK:
            self._session = open_session(graph, provider, threads, operators=operators)
        self._lanes = LANES if provider == CPU and threads % LANES == 0 and not operators else 1
        self._graph, self._graph_stamp, self._lane_threads = graph, _stamp(graph), threads // LANES
        self._lane_session: Session = None
        self._feeds = feeds
        self._waiting: list[_Job] = []
        self._turn = FairLock()  # only one caller queues for the processor, so the decoder has it between two

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        return next(self.encode_all([rgb], norm, Event()))

    def encode_all(self, views: Sequence[Rgb], norm: Preset, cancel: Event) -> Iterator[Embeddings]:
        if self.provider != CPU:  # the GPU is free while a view is normalised
            for rgb in takewhile(lambda _: not cancel.is_set(), views):
                inputs = self._feeds(norm.normalise(rgb))
                with GPU_LOCK:
                    rows = self._run_graph(self._session, inputs)
                if not np.isfinite(rows).all():
                    raise VlmError("The encoder overflowed on this image. Use [[precision=fp32]].")
                yield rows
            return
        for start in range(0, len(views), self._lanes):
            jobs = [_Job(rgb, norm, cancel) for rgb in views[start : start + self._lanes]]
            self._waiting.extend(jobs)
            try:
                with self._turn.unless(cancel), CPU_LOCK.unless(cancel):
                    if cancel.is_set():
                        return
                    with on_fast_cores():
                        self._run_waiting(jobs)
            finally:
                for job in jobs:
                    self._waiting.remove(job)
            yield from (job.rows.result() for job in jobs if job.rows)

    def close(self) -> None:
        with self._processor:
            self._session = self._lane_session = None
        return_free_memory()

    def _run_waiting(self, jobs: list[_Job]) -> None:
        """Run those of `jobs` that no earlier turn has, and fill any free lane with another caller's."""
        if not (own := [job for job in jobs if job.rows is None]):
            return
        if self._session is None:
            raise VlmError(CLOSED)
        others = [job for job in self._waiting.copy() if not (job.rows or job in own or job.cancel.is_set())]
        group, session = [*own, *others][: self._lanes], self._session
        if len(group) > 1:
            session = self._lane_session = self._lane_session or self._open_lane_session()
        with ThreadPoolExecutor(len(group)) as pool:
            for job in group:
                job.rows = pool.submit(self._run, session, job.norm, job.rgb)

    def _open_lane_session(self) -> Session:
        """If the graph was removed or rebuilt since loading, the lanes share the session that is open."""
        if _stamp(self._graph) != self._graph_stamp:
            return self._session
        return open_session(self._graph, threads=self._lane_threads)

    def _run(self, session: Session, norm: Preset, rgb: Rgb) -> Embeddings:
        return self._run_graph(session, self._feeds(norm.normalise(rgb)))

    def _run_graph(self, session: Session, inputs: dict[str, NDArray[Any]]) -> Embeddings:
        if session is None:
            raise VlmError(CLOSED)
        with runtime_errors("encoding an image", self.provider):
            rows: Embeddings = session.run(None, inputs)[0]
        # The copy hands the runtime's buffer back, so that cached rows do not pin its arena.
        return rows.copy()


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
