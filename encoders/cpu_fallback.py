"""Moves an encoder to the CPU when its GPU fails, at loading or on an image."""

from collections.abc import Callable, Iterator, Sequence
from threading import Event, Lock

from vlm_pipeline.encoders.base import Embeddings, Encoder
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import CLOSED, GpuMemoryError, VlmError, notify, template_of
from vlm_pipeline.images import Rgb


class CpuFallback(Encoder):
    """A lack of memory always moves it. Any other failure does only if nobody asked for the GPU."""

    def __init__(
        self, open_on_gpu: Callable[[], Encoder], open_on_cpu: Callable[[], Encoder], *, was_asked_for: bool = True
    ) -> None:
        self._open_on_cpu, self._lock, self._is_closed = open_on_cpu, Lock(), False
        self._moves_after = GpuMemoryError if was_asked_for else VlmError
        self._has_moved = False
        try:
            self._encoder = open_on_gpu()
        except self._moves_after as error:
            self._move(error)
        self.provider = self._encoder.provider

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
                    if self._has_moved or not isinstance(error, self._moves_after):
                        raise
                    self._move(error)
                    encoder.close()
        return self._encoder.encode_all(views, norm, cancel)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._encoder.close()

    def _move(self, error: VlmError) -> None:
        self._encoder = self._open_on_cpu()  # a fault of the model's own is raised here
        self.provider = self._encoder.provider
        self._has_moved = True
        if isinstance(error, GpuMemoryError):
            notify("The GPU ran out of memory. The encoder now runs on the CPU, which is slower.")
        else:
            notify(f"The encoder runs on the CPU, because it failed on the GPU: {template_of(error)}")
