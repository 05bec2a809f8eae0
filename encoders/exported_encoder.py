"""A vision encoder in an ONNX file, as Rockchip's scripts and `vlm export` write them."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.base import Embeddings, Encoder
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import ModelError
from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.fair_lock import GPU_LOCK

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_GRID = "grid_thw"
_PIXEL_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def join_outputs(outputs: Sequence[NDArray[Any]], path: Path) -> Embeddings:
    """K outputs of (T, D), with any leading axes of 1 -> (T, K * D), in graph order."""
    shapes = [output.shape for output in outputs]
    if len({shape[-2:] for shape in shapes}) != 1 or any(
        len(shape) < 2 or any(size != 1 for size in shape[:-2]) for shape in shapes
    ):
        raise ModelError(
            f"{path.name} gives outputs of shapes {shapes}, not rows of embeddings. "
            "Export the encoder with its projector and a batch of one."
        )
    rows = np.concatenate([output.reshape(output.shape[-2:]) for output in outputs], axis=1, dtype=np.float32)
    if not np.isfinite(rows).all():
        raise ModelError(f"{path.name} gave values that are not finite. Use an fp32 .onnx export of it.")
    return rows


class ExportedEncoder(Encoder):
    """Takes normalised float NCHW pixels. `patch` is the side of a patch, which `grid_thw` counts."""

    def __init__(self, session: "InferenceSession", path: Path, patch: int | None) -> None:
        self._session, self._path, self._patch = session, path, patch
        self._is_on_gpu = len(session.get_providers()) > 1
        inputs = {each.name: each for each in session.get_inputs()}
        self._has_grid = inputs.pop(_GRID, None) is not None
        pixels = next(iter(inputs.values()), None)
        if (
            pixels is None
            or len(inputs) > 1
            or pixels.type not in _PIXEL_TYPES
            or len(pixels.shape) != 4
            or _fixed(pixels.shape[0]) not in (1, None)
            or _fixed(pixels.shape[1]) not in (3, None)
        ):
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in session.get_inputs())
            raise ModelError(
                f"{path.name} takes {found}, not one float [1, 3, H, W] image and an optional {_GRID}. "
                "Export it with Rockchip's script or `vlm export`."
            )
        if self._has_grid and patch is None:
            raise ModelError(f"{path.name} takes {_GRID}, as Qwen's encoders do. Name its Qwen [[family]].")
        self._pixels = pixels
        height, width = map(_fixed, pixels.shape[2:])
        self.size = (height, width) if height and width else None  # None if the file leaves it open
        declared = session.get_outputs()[0].shape
        self.tokens = _fixed(declared[-2]) if len(declared) >= 2 else None

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        height, width = rgb.shape[:2]
        if self.size not in (None, (height, width)):
            raise ModelError(
                f"{self._path.name} takes images of {self.size}, not {(height, width)}. "
                "Give its [[family]], so that images are fitted to it."
            )
        feeds: dict[str, NDArray[Any]] = {
            self._pixels.name: norm.normalise(rgb)[None].astype(_PIXEL_TYPES[self._pixels.type], copy=False)
        }
        if self._has_grid and self._patch:
            feeds[_GRID] = np.array([[1, height // self._patch, width // self._patch]], np.int64)
        try:
            with GPU_LOCK if self._is_on_gpu else nullcontext():
                outputs = self._session.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ModelError(
                f"{self._path.name} failed on a {height}x{width} image. Give the size it was exported at "
                f"with [[encoder_input_shape]]. ONNX Runtime said: {' '.join(str(error).split())}"
            ) from error
        return join_outputs(outputs, self._path)

    def close(self) -> None:
        """ONNX Runtime frees a session with its last reference."""


def _fixed(dimension: object) -> int | None:
    return dimension if isinstance(dimension, int) and dimension > 0 else None
