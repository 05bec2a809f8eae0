"""The photos that best match some words, or another photo."""

import math
import os
import re
import sqlite3
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.reading import ImageSource, read_page
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import Session, open_session
from vlm_pipeline.storage.cache import derived
from vlm_pipeline.storage.paths import as_text, vlm_home
from vlm_pipeline.tasks.caption.tags import FUNCTION_WORDS
from vlm_pipeline.tasks.search.index_file import IndexFile

DEFAULT_LIMIT = 10
ENOUGH_PIXELS = 160_000  # for the search model's view, which has a third of that
WORDS_WEIGHT = 0.12  # about what separates a good match's similarity from an unrelated photo's
MAX_TERMS = 32
COMMON_WORD_FILES = 20_000  # a word in more files than this tells too little to be worth listing them
_SPARE = 200  # candidates beyond the limit, since the first pass rounds the query
_BLOCK_ROWS = 4096


class SearchHit(TypedDict):
    """A photo or page that matches a search."""

    path: str
    score: float  # higher is better
    page: NotRequired[int]  # of a document, from 1
    text: NotRequired[str]  # its captions and keywords
    missing: NotRequired[bool]  # present if the file is no longer there


@dataclass(frozen=True)
class _Vectors:
    version: int
    files: NDArray[np.int64]
    pages: NDArray[np.int32]
    steps: Embeddings
    codes: NDArray[np.int8]  # (blocks, width, rows of a block): the layout that the runtime multiplies fastest

    def exact(self, rows: NDArray[np.intp], query: Embeddings) -> Embeddings:
        codes = self.codes[rows // _BLOCK_ROWS, :, rows % _BLOCK_ROWS]
        return np.asarray((codes @ query) * self.steps[rows])


class Searcher:
    """Keeps the vectors in memory, a byte for each number, until the file changes."""

    def __init__(self, file: IndexFile) -> None:
        self.file = file
        self._vectors: _Vectors | None = None
        self._session: Session = None

    def search(self, embedder: Embedder, text: str, like: ImageSource | None, limit: int) -> list[SearchHit]:
        if not isinstance(text, str) or not (text.strip() or like is not None):
            raise InputError("There is nothing to search for. Give some words, or a picture with [[like]].")
        if not isinstance(limit, int) or limit < 1:
            raise InputError(f"[[limit]] cannot be {limit!r}. Give a whole number from 1.")
        queries = [embedder.embed_text(text)] if text.strip() else []
        if like is not None:
            picture = embedder.embed_image(read_page(like, 1, ENOUGH_PIXELS))
            queries.append(picture * (0.2 if queries else 1))  # pictures are far more like each other than like text
        with self.file.transaction() as sql:
            vectors, query = self._current(sql), np.sum(queries, axis=0)
            if not len(vectors.files):
                return []
            bonus = _word_scores(sql, text, vectors.files)
            rough = self._rough(vectors, query) + bonus
            rows = np.argpartition(-rough, min(limit + _SPARE, len(rough) - 1))[: limit + _SPARE]
            scores = vectors.exact(rows, query) + bonus[rows]
            return [_hit(sql, vectors, rows[at], scores[at]) for at in np.argsort(-scores, kind="stable")[:limit]]

    def _current(self, sql: sqlite3.Connection) -> _Vectors:
        sql.execute("SELECT 1 FROM settings").fetchall()  # takes the snapshot that the version is of
        (version,) = sql.execute("PRAGMA data_version").fetchone()
        if self._vectors is None or self._vectors.version != version:
            self._vectors = None  # first, or both would be in memory
            self._vectors = _load(sql, version)
        return self._vectors

    def _rough(self, vectors: _Vectors, query: Embeddings) -> Embeddings:
        """In 7 bits, since some processors add pairs of products in 16."""
        self._session = self._session or open_session(
            derived(vlm_home() / "cache" / "search", "1", _build) / "scan.onnx"
        )
        step = np.abs(query).max() / 63
        codes = (np.rint(query / step) + 64).astype(np.uint8)[None]
        (products,) = self._session.run(None, {"query": codes, "codes": vectors.codes})
        return np.asarray(products.ravel()[: len(vectors.steps)] * vectors.steps * step)


def _build(folder: Path) -> None:
    with Graph(folder / "scan.onnx", single_file=True) as graph:
        query, codes = (
            graph.input("query", np.uint8, [1, "width"]),
            graph.input("codes", np.int8, ["blocks", "width", "rows"]),
        )
        graph.output(
            graph.cast(graph.op("MatMulInteger", query, codes, np.uint8(64)), np.float32),
            "products",
            ["blocks", 1, "rows"],
        )


def _load(sql: sqlite3.Connection, version: int) -> _Vectors:
    (count,) = sql.execute("SELECT count(*) FROM vectors").fetchone()
    (width,) = sql.execute("SELECT length(codes) FROM vectors").fetchone() or (0,)
    codes = np.zeros((-(-count // _BLOCK_ROWS), width, _BLOCK_ROWS), np.int8)
    files, pages, steps = np.empty(count, np.int64), np.empty(count, np.int32), np.empty(count, np.float32)
    cursor = sql.execute("SELECT file, page, step, codes FROM vectors")
    for block, rows in enumerate(iter(lambda: cursor.fetchmany(_BLOCK_ROWS), [])):
        place = slice(block * _BLOCK_ROWS, block * _BLOCK_ROWS + len(rows))
        files[place], pages[place], steps[place], blobs = zip(*rows, strict=True)
        codes[block, :, : len(rows)] = np.frombuffer(b"".join(blobs), np.int8).reshape(len(rows), width).T
    return _Vectors(version, files, pages, steps, codes)


def _word_scores(sql: sqlite3.Connection, text: str, files: NDArray[np.int64]) -> Embeddings:
    """For each vector, by the share of the query's words that its captions and keywords hold. Rare words weigh more."""
    terms = [
        word for word in dict.fromkeys(re.findall(r"\w+(?:[.,'-]\w+)*", text.lower())) if word not in FUNCTION_WORDS
    ]
    shares, total = Counter[int](), 0.0
    for term in terms[:MAX_TERMS]:
        found = sql.execute(
            "SELECT rowid FROM words WHERE words MATCH ? LIMIT ?", (f'"{term}"', COMMON_WORD_FILES)
        ).fetchall()
        if len(found) < COMMON_WORD_FILES:
            total += (weight := math.log(1 + len(files) / (len(found) + 1)))
            shares.update({file: weight for (file,) in found})
    if not shares:
        return np.zeros(len(files), np.float32)
    by_file = np.zeros(max(files.max(), *shares) + 1, np.float32)
    by_file[list(shares)] = WORDS_WEIGHT * (np.array(list(shares.values())) / total) ** 2
    return by_file[files]


def _hit(sql: sqlite3.Connection, vectors: _Vectors, row: int, score: float) -> SearchHit:
    file, page = int(vectors.files[row]), int(vectors.pages[row])
    path = os.fsdecode(sql.execute("SELECT path FROM files WHERE id = ?", (file,)).fetchone()[0])
    words = "\n".join(
        filter(None, sql.execute("SELECT own, given FROM words WHERE rowid = ?", (file,)).fetchone() or ())
    )
    hit = SearchHit(path=as_text(path), score=round(float(score), 4))
    if page:
        hit["page"] = page
    if words:
        hit["text"] = words
    if not os.path.exists(path):  # noqa: PTH110
        hit["missing"] = True
    return hit
