"""Moves an encoder to the CPU when its GPU runs out of memory, at loading or on an image."""

import logging
from collections.abc import Callable, Iterator, Sequence
from threading import Event, Lock

from vlm_pipeline.encoders.base import Embeddings, Encoder
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import CLOSED, GpuMemoryError, VlmError
from vlm_pipeline.images import Rgb

log = logging.getLogger("vlm")


class CpuFallback(Encoder):
    def __init__(self, open_on_gpu: Callable[[], Encoder], open_on_cpu: Callable[[], Encoder]) -> None:
        self._open_on_cpu, self._lock, self._is_closed = open_on_cpu, Lock(), False
        try:
            self._encoder = open_on_gpu()
        except GpuMemoryError:
            self._encoder = self._fall_back()

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        return next(self.encode_all([rgb], norm, Event()))

    def encode_all(self, views: Sequence[Rgb], norm: Preset, cancel: Event) -> Iterator[Embeddings]:
        encoder = self._encoder
        try:
            return iter(list(encoder.encode_all(views, norm, cancel)))
        except VlmError as error:
            with self._lock:
                if self._is_closed:
                    raise VlmError(CLOSED) from None
                if self._encoder is encoder:  # or another caller has moved it, and closed this one
                    if not isinstance(error, GpuMemoryError):
                        raise
                    self._encoder = self._fall_back()
                    encoder.close()
        return self._encoder.encode_all(views, norm, cancel)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._encoder.close()

    def _fall_back(self) -> Encoder:
        log.warning("The GPU ran out of memory. The encoder now runs on the CPU, which is slower.")
        return self._open_on_cpu()
