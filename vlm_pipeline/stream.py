"""An answer as it is being written."""

from collections.abc import Generator
from threading import Event
from typing import Self

from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.errors import VlmError


class Stream:
    """An iterator of chunks. Any thread may close it, which cancels the work behind it."""

    def __init__(self, chunks: Generator[Chunk, None, None], cancel: Event) -> None:
        self.answer: Answer | None = None  # set with the last chunk
        self._chunks = chunks
        self._cancel = cancel

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        chunk = next(self._chunks)
        self.answer = chunk.answer
        return chunk

    def close(self) -> None:
        """Cancel without waiting. A reader gets a last chunk whose finish reason is `cancelled`."""
        self._cancel.set()

    def collect(self) -> Answer:
        """Read to the end."""
        with self:
            for _ in self:
                pass
        if self.answer is None:
            raise VlmError("This stream ended in an error and has no answer. Ask again.")
        return self.answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
