"""The units of a run."""

import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import Notice, template_of
from vlm_pipeline.messages import Prompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.pipeline import Pipeline

Row = dict[str, Any]


class Task(NamedTuple):
    fields: Row  # how its row begins
    prompt: str = ""
    images: tuple[str, ...] = ()  # absolute paths, or URLs
    result: Row | None = None  # how its row ends, if that is known without the model


Numbered = tuple[int, Task]  # with its place in the input, from 0


@dataclass(frozen=True)
class Outcome:
    place: int
    row: Row
    notes: tuple[str, ...] = ()
    is_cut: bool = False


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


class Workload(Protocol):
    """What is done to each task. A dataclass of option groups, so that it can be recorded and sent to workers."""

    @property
    def image_options(self) -> ImageOptions: ...

    @property
    def generation(self) -> GenerationOptions: ...

    def prompt(self, pipeline: Pipeline, task: Task) -> Prompt:
        """Read the task's images and put them in a prompt."""

    def result(self, answer: Answer) -> Row: ...

    def identity(self, row: Row) -> object:
        """What a row shares with the `fields` of its task, as a JSON value."""


def failure(error: object) -> Row:
    return {"error": Notice(" ".join(template_of(error).split()))}


def encode_row(row: Row) -> bytes:
    # Half a surrogate pair, as in the name of a misencoded file, becomes the JSON escape that stands for it.
    return json.dumps(row, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"


class Spool:
    """Tasks read once into a temporary file, so that a pipe or a huge input can be gone through several times."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0
        for task in tasks:
            pickle.dump(tuple(task), self._file)
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Task]:
        """One pass at a time."""
        self._file.seek(0)
        return (Task(*pickle.load(self._file)) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()
