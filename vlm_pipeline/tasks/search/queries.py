"""The photos that best match some words, or another photo."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, NotRequired

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.errors import InputError, notify
from vlm_pipeline.images.reading import ImageSource, read_page
from vlm_pipeline.models.text_reader import is_switched_off
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import Session, open_session
from vlm_pipeline.storage.cache import derived
from vlm_pipeline.storage.paths import as_text, vlm_home
from vlm_pipeline.tasks.search import words
from vlm_pipeline.tasks.search.index_file import IndexFile

DEFAULT_LIMIT = 10
ENOUGH_PIXELS = 160_000  # for the search model's view, which has a third of that
WORDS_WEIGHT = 0.12  # about what separates a good match's similarity from an unrelated photo's
MENTION_WEIGHT = 0.03  # It takes the place of that for printed words, when some photo shows what was asked for.
SIGN_CHARACTERS = 200  # A picture with more print than this is a document.
# What counts as a match: SigLIP2's similarity to a text or to a picture, or this share of the query's words.
GOOD_FOR_TEXT, GOOD_FOR_PICTURE, GOOD_SHARE = 0.085, 0.75, 0.6
DOCUMENT_MARGIN = 0.035  # SigLIP2 finds any name or number that much more like a document than like a photo.
CLEAR_MARGIN = 0.01  # Among many photos, some are a good match for any name by chance, but few by this much more.
LIKE_WEIGHT = 0.2  # Beside a text. Pictures are far more like each other than like text.
_LEADERS = 10
_SPARE = 200  # candidates beyond the limit, since the first pass rounds the query
_BLOCK_ROWS = 4096

Match = Literal["print", "caption", "picture"]


class SearchHit(TypedDict):
    """A photo or page that matches a search."""

    path: str
    score: float  # higher is better
    matched: list[Match]  # empty if it is only among the closest
    excerpt: NotRequired[str]  # the printed words or the caption around what matched
    page: NotRequired[int]  # of a document, from 1
    start: NotRequired[float]  # of a moment of a video, in seconds
    end: NotRequired[float]
    text: NotRequired[str]  # its captions and keywords
    missing: NotRequired[bool]  # present if the file is no longer there


class SearchReply(TypedDict):
    """The best hits first. One with an empty `matched` is no good match, but only among the closest."""

    hits: list[SearchHit]
    notes: list[str]


@dataclass(frozen=True)
class _Vectors:
    version: int
    ids: NDArray[np.int64]
    files: NDArray[np.int64]
    steps: Embeddings
    codes: NDArray[np.int8]  # (blocks, width, rows of a block): the layout that the runtime multiplies fastest

    def exact(self, rows: NDArray[np.intp], query: Embeddings) -> Embeddings:
        codes = self.codes[rows // _BLOCK_ROWS, :, rows % _BLOCK_ROWS]
        return np.asarray((codes @ query) * self.steps[rows])


class Searcher:
    """Keeps the vectors in memory, a byte for each number, until the file changes.

    With `accepts`, it searches only the files whose paths that accepted when the vectors were loaded.
    """

    def __init__(self, file: IndexFile, accepts: Callable[[str], bool] | None = None) -> None:
        self.file = file
        self._accepts = accepts
        self._vectors: _Vectors | None = None
        self._session: Session = None
        self._has_searched = False

    def search(self, embedder: Embedder, text: str, like: ImageSource | None, limit: int) -> list[SearchHit]:
        if not isinstance(text, str) or not (text.strip() or like is not None):
            raise InputError("There is nothing to search for. Give some words, or a picture with [[like]].")
        if not isinstance(limit, int) or limit < 1:
            raise InputError(f"[[limit]] cannot be {limit!r}. Give a whole number from 1.")
        queries = [embedder.embed_text(text)] if text.strip() else []
        like_weight = LIKE_WEIGHT if queries else 1
        if like is not None:
            queries.append(like_weight * embedder.embed_image(read_page(like, 1, ENOUGH_PIXELS)))
        good = (GOOD_FOR_TEXT if text.strip() else 0) + (GOOD_FOR_PICTURE * like_weight if like is not None else 0)
        with self.file.transaction() as sql:
            return list(islice(self._hits(sql, np.sum(queries, axis=0), words.phrases_of(text), good, limit), limit))

    def _hits(
        self, sql: sqlite3.Connection, query: Embeddings, phrases: list[str], good: float, limit: int
    ) -> Iterator[SearchHit]:
        """At least `limit` hits if there are so many, best first. A similarity of `good` counts as a match."""
        vectors = self._current(sql)
        count = len(vectors.ids)
        if not count:
            return
        captioned = _spread(words.shares(sql, "words", phrases, count), vectors.files)
        printed = _spread(words.shares(sql, "print", phrases, count), vectors.ids)
        rough = self._rough(vectors, query)
        # Whoever asks for a dog wants its photos before the pages that mention one, and those before other photos.
        # A number is never meant as a thing to see.
        may_be_a_thing = printed.any() and not any(map(str.isdigit, "".join(phrases)))
        is_pictured = may_be_a_thing and _is_pictured(sql, vectors, rough, good + CLEAR_MARGIN)
        print_weight = MENTION_WEIGHT if is_pictured else WORDS_WEIGHT
        bonus = np.maximum(WORDS_WEIGHT * captioned**2, print_weight * printed**2)
        floor = np.where(np.maximum(captioned, printed) >= GOOD_SHARE, np.float32(good), np.float32(-np.inf))
        rows = np.argpartition(-np.maximum(rough + bonus, floor), min(limit + _SPARE, count - 1))[: limit + _SPARE]
        similarities = vectors.exact(rows, query)
        # A document's lead is taken off, or any of them would come before the one that has the words.
        if phrases:
            similarities -= [DOCUMENT_MARGIN * _is_document(sql, vector) for vector in vectors.ids[rows].tolist()]
        scores = np.maximum(similarities + bonus[rows], floor[rows])
        for at in np.lexsort((-similarities, -scores)):
            row, vector = rows[at], int(vectors.ids[rows[at]])
            evidence: dict[Match, bool] = {
                "print": printed[row] >= GOOD_SHARE,
                "caption": captioned[row] >= GOOD_SHARE,
                "picture": similarities[at] >= good,
            }
            yield _hit(sql, vector, float(scores[at]), [kind for kind, holds in evidence.items() if holds], phrases)

    def _current(self, sql: sqlite3.Connection) -> _Vectors:
        sql.execute("SELECT 1 FROM settings").fetchall()  # takes the snapshot that the version is of
        (version,) = sql.execute("PRAGMA data_version").fetchone()
        if self._vectors is None or self._vectors.version != version:
            self._vectors = None  # first, or both would be in memory
            is_first, self._has_searched = not self._has_searched, True
            self._vectors = _load(sql, version, self._accepts)
            (unread,) = sql.execute("SELECT count(DISTINCT file) FROM vectors WHERE print_state < 2").fetchone()
            if unread and is_first and not is_switched_off():
                notify(
                    f"Files whose printed words are not in the index yet: {unread:,}. Run `vlm index` on them again."
                )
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


def _load(sql: sqlite3.Connection, version: int, accepts: Callable[[str], bool] | None) -> _Vectors:
    chosen = "vectors"
    if accepts:
        sql.create_function("accepts", 1, lambda path: accepts(os.fsdecode(path)))
        chosen += " WHERE file IN (SELECT id FROM files WHERE accepts(path))"
    (count,) = sql.execute(f"SELECT count(*) FROM {chosen}").fetchone()
    (width,) = sql.execute("SELECT length(codes) FROM vectors").fetchone() or (0,)
    codes = np.zeros((-(-count // _BLOCK_ROWS), width, _BLOCK_ROWS), np.int8)
    ids, files, steps = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.float32)
    cursor = sql.execute(f"SELECT id, file, step, codes FROM {chosen}")
    for block, rows in enumerate(iter(lambda: cursor.fetchmany(_BLOCK_ROWS), [])):
        place = slice(block * _BLOCK_ROWS, block * _BLOCK_ROWS + len(rows))
        ids[place], files[place], steps[place], blobs = zip(*rows, strict=True)
        codes[block, :, : len(rows)] = np.frombuffer(b"".join(blobs), np.int8).reshape(len(rows), width).T
    return _Vectors(version, ids, files, steps, codes)


def _spread(shares: dict[int, float], keys: NDArray[np.int64]) -> Embeddings:
    """The share of each key, which is 0 for most."""
    if not shares:
        return np.zeros(len(keys), np.float32)
    by_key = np.zeros(max(keys.max(), *shares) + 1, np.float32)
    by_key[list(shares)] = list(shares.values())
    return by_key[keys]


def _is_pictured(sql: sqlite3.Connection, vectors: _Vectors, similarities: Embeddings, good: float) -> bool:
    """Whether one of the best pictures is a good match and no document."""
    best = np.argpartition(-similarities, min(_LEADERS, len(similarities) - 1))[:_LEADERS]
    return any(similarities[row] >= good and not _is_document(sql, int(vectors.ids[row])) for row in best)


def _is_document(sql: sqlite3.Connection, vector: int) -> bool:
    query = "SELECT 1 FROM print WHERE rowid = ? AND length(text) > ?"
    return sql.execute(query, (vector, SIGN_CHARACTERS)).fetchone() is not None


def _hit(sql: sqlite3.Connection, vector: int, score: float, matched: list[Match], phrases: list[str]) -> SearchHit:
    file, name, page, start, end, own, given = sql.execute(
        "SELECT file, path, page, start, end, own, given FROM vectors JOIN files ON files.id = file "
        "LEFT JOIN words ON words.rowid = file WHERE vectors.id = ?",
        (vector,),
    ).fetchone()
    path = os.fsdecode(name)
    hit = SearchHit(path=as_text(path), score=round(score, 4), matched=matched)
    if page:
        hit["page"] = page
    if start is not None:
        hit["start"], hit["end"] = start, end
    if "print" in matched:
        hit["excerpt"] = words.excerpt(sql, "print", phrases, vector)
    elif "caption" in matched:
        hit["excerpt"] = words.excerpt(sql, "words", phrases, file)
    if own or given:
        hit["text"] = words.as_shown("\n".join(filter(None, (own, given))))
    if not os.path.exists(path):  # noqa: PTH110
        hit["missing"] = True
    return hit
