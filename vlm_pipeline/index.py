"""The Python interface to a search index."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock
from typing import Self

from vlm_pipeline.errors import VlmError, notify
from vlm_pipeline.images.reading import ImageSource
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool, Models
from vlm_pipeline.runs.export.index import IndexCounts, update_index
from vlm_pipeline.runs.inputs.paths import Paths
from vlm_pipeline.runs.run import Run
from vlm_pipeline.runs.settings import model_settings
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.tasks.search.index_file import IndexFile, index_path
from vlm_pipeline.tasks.search.queries import DEFAULT_LIMIT, Searcher, SearchHit


class Index:
    """A search index, which the first `update` creates. Safe to share between threads.

    Args:
        file: Where the index is kept. The default is that of `vlm index`, in the model store's folder.
        model: The search model. The default is the index's own, or "siglip2" for a new one.
        threads: The CPU threads that the model runs on.
    """

    def __init__(
        self, file: str | os.PathLike[str] | None = None, *, model: str | None = None, threads: int | None = None
    ) -> None:
        self._path = index_path(file)
        self._model, self._placement = model, ModelOptions(threads=threads)
        self._pool = ModelPool()
        self._reader = IndexReader(self._path, self._placement, model)

    def update(
        self,
        paths: Paths,
        *,
        captions: Sequence[str | os.PathLike[str]] = (),
        prune: bool = False,
        videos: bool = False,
    ) -> IndexCounts:
        """Index what is new or changed, and forget what was deleted.

        Args:
            paths: Pictures, PDFs, videos, folders, globs and lists of them. An index holds files, and no arrays.
            captions: JSONL files of `vlm caption`, whose captions and keywords are then searched too.
            prune: Whether to forget even the files whose drive or whole folder is away.
            videos: Whether to take the videos inside folders too. Each scene is then a result of its own.

        Returns:
            How many files there were of each kind. A kind with none is left out.
        """
        return update_index(
            self._path,
            paths,
            _warn_of_failures,
            self._placement,
            self._model,
            self._pool,
            captions=[captions] if isinstance(captions, str | os.PathLike) else captions,
            prune=prune,
            videos=videos,
        )

    def search(self, text: str = "", *, like: ImageSource | None = None, limit: int = DEFAULT_LIMIT) -> list[SearchHit]:
        """Find the indexed photos and pages that match best.

        Args:
            text: What to look for, in any major language.
            like: An image to find others like: a path, URL, bytes, PIL image or array.
            limit: The most results to return.

        Returns:
            The rows of `vlm search`, best first. Those with an empty `matched` are only the closest.
        """
        with self._pool.lease(self._reader.model_options()) as models:
            return self._reader.search(models, text, like, limit)

    def close(self) -> None:
        """Close the file and free the model. A later call opens them again."""
        self._reader.close()
        pool, self._pool = self._pool, ModelPool()
        pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class IndexReader:
    """Searches an index with the models of the caller's pool. The file is opened on first use. Safe to share.

    Args:
        path: The index's file.
        placement: The threads and device that the search model runs on.
        model: The search model. The default is the index's own.
        accepts: Says of a path whether it may be found. By default all may.
    """

    def __init__(
        self,
        path: Path,
        placement: ModelOptions,
        model: str | None = None,
        accepts: Callable[[str], bool] | None = None,
    ) -> None:
        self._path, self._placement, self._model, self._accepts = path, placement, model, accepts
        self._searcher: Searcher | None = None
        self._lock = Lock()

    def model_options(self) -> ModelOptions:
        """Return the options with which to lease the models for `search`."""
        return self._opened().file.model_options(self._placement, self._model)

    def search(self, models: Models, text: str, like: ImageSource | None, limit: int) -> list[SearchHit]:
        """Return the best hits first."""
        return self._opened().search(models.embedder(models.options.model), text, like, limit)

    def close(self) -> None:
        """Close the file. A later call opens it again."""
        with self._lock:
            if self._searcher:
                self._searcher.file.close()
            self._searcher = None

    def _opened(self) -> Searcher:
        with self._lock:
            self._searcher = self._searcher or self._open()
            return self._searcher

    def _open(self) -> Searcher:
        file = IndexFile(self._path)
        try:
            with terminal_progress() as progress:
                settings = model_settings(file.model_options(self._placement, self._model), progress)
            file.check_weights(settings.values["model"])
        except VlmError:
            file.close()
            raise
        return Searcher(file, self._accepts)


def _warn_of_failures(run: Run) -> None:
    for outcome in run:
        if "error" in outcome.row:
            notify(outcome.row["error"])
