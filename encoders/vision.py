"""An image processor and an encoder together, with a cache of recent embeddings."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import CancelledError
from threading import Event, Lock
from weakref import WeakValueDictionary

import numpy as np

from vlm_pipeline.encoders.base import Embeddings, Encoder, ImageProcessor, Views
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import ModelError
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.blank import Blank, find_blank
from vlm_pipeline.options.image import Detail

CACHE_BYTES = 32 << 20


def fingerprint(views: Views, norm: Preset) -> bytes:
    digest = hashlib.sha256(repr((norm, [view.shape for view in views.pixels], views.layout)).encode())
    for view in views.pixels:
        digest.update(np.ascontiguousarray(view).data)
    return digest.digest()


class Vision:
    """The cache belongs to one encoder, so its keys need only cover pixels and preprocessing."""

    def __init__(self, processor: ImageProcessor, encoder: Encoder, cache_bytes: int = CACHE_BYTES) -> None:
        self.processor = processor
        self.encoder = encoder
        self.auto_detail: Detail = "auto"  # what that option means for this model
        self._cache: OrderedDict[bytes, Embeddings] = OrderedDict()
        self._free_bytes = cache_bytes
        self._lock = Lock()
        self._turns: WeakValueDictionary[bytes, Lock] = WeakValueDictionary()

    def find_blank(self, rgb: Rgb) -> Blank | None:
        """Describe a frame that has nothing in it for a model to see."""
        return find_blank(rgb)

    def embed(self, views: Views, norm: Preset, key: bytes, cancel: Event) -> Embeddings:
        """All rows of an image. Raises `CancelledError` if `cancel` was set first."""
        with self._lock:
            turn = self._turns.setdefault(key, Lock())
        # Requests that show the same image at the same time wait for the first one's rows.
        while not turn.acquire(timeout=0.05):
            if cancel.is_set():
                raise CancelledError
        try:
            return self._embed(views, norm, key, cancel)
        finally:
            turn.release()

    def _embed(self, views: Views, norm: Preset, key: bytes, cancel: Event) -> Embeddings:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        rows = np.concatenate(self._encode(views.pixels, norm, cancel))
        if len(rows) != views.tokens:
            raise ModelError(
                f"The encoder gave {len(rows)} tokens where this family expects {views.tokens}. "
                "Check [[family]] and the encoder's input size."
            )
        self._remember(key, rows)
        return rows

    def _encode(self, views: Sequence[Rgb], norm: Preset, cancel: Event) -> list[Embeddings]:
        """A view of one colour, such as a tile of blank paper, is encoded once and remembered."""
        keys = [_blank_key(view, norm) or at for at, view in enumerate(views)]
        with self._lock:
            known: dict[bytes | int, Embeddings] = {
                key: self._cache[key] for key in keys if isinstance(key, bytes) and key in self._cache
            }
        missing = {key: view for key, view in zip(keys, views, strict=True) if key not in known}
        parts = list(self.encoder.encode_all(list(missing.values()), norm, cancel))
        if len(parts) < len(missing):
            raise CancelledError
        for key, rows in zip(missing, parts, strict=True):
            known[key] = rows
            if isinstance(key, bytes):
                self._remember(key, rows)
        return [known[key] for key in keys]

    def _remember(self, key: bytes, rows: Embeddings) -> None:
        rows.flags.writeable = False
        with self._lock:
            if key not in self._cache:
                self._cache[key] = rows
                self._free_bytes -= rows.nbytes
            while self._free_bytes < 0:
                self._free_bytes += self._cache.popitem(last=False)[1].nbytes


def _blank_key(view: Rgb, norm: Preset) -> bytes | None:
    is_blank = (view[0] == view[0, 0]).all() and (view == view[0]).all()
    return repr((view.shape, view[0, 0].tolist(), norm)).encode() if is_blank else None
