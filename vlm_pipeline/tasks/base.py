"""The units of a run."""

import json
import pickle
import tempfile
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.errors import Notice, template_of
from vlm_pipeline.messages import Prompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.storage.atomic import writing
from vlm_pipeline.tasks.ask import stream_answer

Row = dict[str, Any]
T = TypeVar("T")

ASSESSMENTS = ("confidence", "confidences", "probabilities", "review", "logprobs", "thinking")

_DIGITS = 6
_BLOCK_BYTES = 2**16  # of tasks that are stored together
_MEMORY_BYTES = 2**20  # fewer tasks than this need no file
_ENCODER = json.JSONEncoder(ensure_ascii=False)


class Item(NamedTuple):
    fields: Row  # how its row begins
    prompt: str = ""
    images: tuple[str, ...] = ()  # absolute paths, or URLs
    result: Row | None = None  # how its row ends, if that is known without the model


Numbered = tuple[int, Item]  # with its place in the input, from 0


@dataclass(frozen=True)
class Outcome:
    place: int
    row: Row
    notes: tuple[str, ...] = ()
    is_cut: bool = False
    problems: tuple[str, ...] = ()  # why its row, though worth keeping, lacks something


class InputOrder:
    """Holds each outcome back until all those before it have come."""

    def __init__(self) -> None:
        self._early: dict[int, Outcome] = {}
        self._next = 0

    def add(self, outcome: Outcome) -> Iterator[Outcome]:
        self._early[outcome.place] = outcome
        while self._next in self._early:
            self._next += 1
            yield self._early.pop(self._next - 1)


class TaskResult(NamedTuple):
    row: Row  # how it ends
    notes: tuple[str, ...] = ()
    is_cut: bool = False
    problems: tuple[str, ...] = ()


class Requests(Protocol):
    """What a task may ask of its runner."""

    models: Models

    @property
    def pipeline(self) -> Pipeline:
        """The model that writes answers, which is loaded when it is first asked for."""
        return self.models.pipeline

    def read(self, reading: Callable[[], T]) -> T:
        """Do this on one of a few threads, so that few images are in memory at full size."""

    def collect(self, stream: Stream) -> Answer:
        """It is cancelled if the run stops."""


class Task(Protocol):
    """What is done to each task. A dataclass of option groups, so that it can be recorded and sent to workers."""

    def check(self, models: Models, item: Item) -> None:
        """An option that the model cannot follow ends the run here, and does not fail every item."""

    def perform(self, item: Item, requests: Requests) -> TaskResult:
        """Called on many threads at once."""

    def identity(self, row: Row) -> object:
        """What a row shares with the `fields` of its task, as a JSON value."""


def check_options(
    models: Models, item: Item, images: ImageOptions, prompt: Prompt, generation: GenerationOptions
) -> None:
    """Nothing is computed."""
    if item.images:
        models.pipeline.prepare(np.zeros((1, 1, 3), np.uint8), images)
    stream_answer(models, prompt, generation).close()


def assessment(answer: Answer, review_below: float | None) -> Row:
    """What a row says of its answer beside the text: those of `ASSESSMENTS` that apply."""
    row: Row = {} if answer.confidence is None else {"confidence": round(answer.confidence, _DIGITS)}
    for name, shares in (("confidences", answer.confidences), ("probabilities", answer.probabilities)):
        row |= {name: {key: round(share, _DIGITS) for key, share in shares.items()}} if shares else {}
    if review_below is not None:
        row["review"] = row.get("confidence", 0) < review_below
    if answer.logprobs:
        row["logprobs"] = [asdict(each) for each in answer.logprobs]
    return row | ({"thinking": answer.thinking} if answer.thinking else {})


def failure(error: object) -> Row:
    return {"error": Notice(" ".join(template_of(error).split()))}


def encode_row(row: Row) -> bytes:
    # Half a surrogate pair, as in the name of a misencoded file, becomes the JSON escape that stands for it.
    return _ENCODER.encode(row).encode("utf-8", "backslashreplace") + b"\n"


class Spool:
    """Tasks read once into a temporary file, so that a pipe or a huge input can be gone through several times."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        self._places, self._offsets = [0], [0]  # where each block starts, and where the last one ends
        rest, size = map(tuple, items), 1
        while block := list(islice(rest, size)):
            self._store(data := pickle.dumps(block))
            self._places.append(self._places[-1] + len(block))
            self._offsets.append(self._offsets[-1] + len(data))
            size = max(1, min(2 * size, size * _BLOCK_BYTES // len(data)))

    def __len__(self) -> int:
        return self._places[-1]

    def __iter__(self) -> Iterator[Item]:
        for number in range(len(self._places) - 1):
            yield from map(Item._make, self._block(number))

    def at(self, places: Iterable[int]) -> Iterator[Numbered]:
        """Blocks that hold none of these places are not read."""
        start = end = 0
        for place in places:
            if not start <= place < end:
                number = bisect(self._places, place) - 1
                block, (start, end) = self._block(number), self._places[number : number + 2]
            yield place, Item._make(block[place - start])

    def close(self) -> None:
        self._file.close()

    def _store(self, data: bytes) -> None:
        with writing(f"the list of items in {tempfile.gettempdir()}", "Free some space or set TMPDIR"):
            while data:
                data = data[self._file.write(data) :]

    def _block(self, number: int) -> list[tuple[Any, ...]]:
        start, end = self._offsets[number : number + 2]
        self._file.seek(start)
        block: list[tuple[Any, ...]] = pickle.loads(self._file.read(end - start))
        return block
