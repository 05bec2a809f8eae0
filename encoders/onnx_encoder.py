"""Runs an encoder graph that vlm compiled."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.base import Embeddings, Encoder, Rgb
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import CLOSED, VlmError
from vlm_pipeline.runtime.devices import CPU, core_count
from vlm_pipeline.runtime.sessions import Session, open_session, return_free_memory, runtime_errors
from vlm_pipeline.runtime.turns import CPU_TURNS

# Normalised (3, H, W) pixels to the graph's inputs.
Feeds = Callable[[NDArray[np.float32]], dict[str, NDArray[Any]]]
# Views at once, each with a share of the threads, which then wait less for each other. Each needs working memory.
LANES = 2


class OnnxEncoder(Encoder):
    def __init__(self, graph: Path, provider: str, threads: int | None, feeds: Feeds) -> None:
        threads = threads or core_count()
        self._session = open_session(graph, provider, threads)
        self._lanes = LANES if provider == CPU and threads % LANES == 0 else 1
        self._open_lane_session = partial(open_session, graph, threads=threads // LANES)
        self._lane_session: Session = None
        self._feeds = feeds

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        with CPU_TURNS:
            return self._run(self._session, norm, rgb)

    def encode_all(self, views: Sequence[Rgb], norm: Preset) -> Iterator[Embeddings]:
        if self._session is None:
            raise VlmError(CLOSED)
        for start in range(0, len(views), self._lanes):
            group = views[start : start + self._lanes]
            if len(group) == self._lanes > 1:
                yield from self._side_by_side(group, norm)
            else:
                yield from super().encode_all(group, norm)

    def close(self) -> None:
        self._session = self._lane_session = None
        return_free_memory()

    def _side_by_side(self, views: Sequence[Rgb], norm: Preset) -> list[Embeddings]:
        with CPU_TURNS, ThreadPoolExecutor(len(views)) as pool:
            self._lane_session = self._lane_session or self._open_lane_session()
            return list(pool.map(partial(self._run, self._lane_session, norm), views))

    def _run(self, session: Session, norm: Preset, rgb: Rgb) -> Embeddings:
        inputs = self._feeds(norm.normalise(rgb))
        with runtime_errors("encoding an image"):
            rows: Embeddings = session.run(None, inputs)[0]
        # The copy hands the runtime's buffer back, so that cached rows do not pin its arena.
        return rows.copy()
