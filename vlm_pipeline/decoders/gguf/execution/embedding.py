"""Looks up token embeddings in the GGUF file itself."""

import weakref
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import CLOSED, VlmError
from vlm_pipeline.gguf_format.reader import Tensor


class EmbeddingTable:
    """Rows are read and not mapped: a map would grow resident, and crash if the file shrank. Safe to share."""

    def __init__(self, tensor: Tensor) -> None:
        tensor.dequantise(tensor.raw(0, 1))  # refuse an unknown type now
        self._tensor = tensor
        self._source = tensor.path.open("rb", buffering=0)
        self._lock = Lock()
        self._close = weakref.finalize(self, self._source.close)

    def close(self) -> None:
        with self._lock:
            self._close()

    def __len__(self) -> int:
        return self._tensor.shape[0]

    def rows(self, tokens: list[int]) -> NDArray[np.float32]:
        size, raw = self._tensor.row_bytes, bytearray()
        with self._lock:
            if self._source.closed:
                raise VlmError(CLOSED)
            for token in tokens:
                self._source.seek(self._tensor.offset + token * size)
                raw += self._source.read(size)
        if len(raw) != len(tokens) * size:
            raise VlmError(f"{self._tensor.path} was cut off while in use. Restore it and load the model again.")
        return self._tensor.dequantise(np.frombuffer(raw, np.uint8).reshape(-1, size))
