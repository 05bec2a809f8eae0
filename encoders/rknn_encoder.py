"""A vision encoder on Rockchip's NPU, through rknn-toolkit-lite2.

It runs in a child process: the package rewrites Python's logging levels when imported, prints to
stdout, and can crash.
"""

from pathlib import Path
from threading import Lock

from vlm_pipeline.encoders.base import Embeddings, Encoder
from vlm_pipeline.encoders.exported_encoder import join_outputs
from vlm_pipeline.encoders.normalise import Preset
from vlm_pipeline.errors import CLOSED, InputError, ModelError, VlmError
from vlm_pipeline.images import Rgb
from vlm_pipeline.runtime.board import detect_chip
from vlm_pipeline.runtime.child import Child


class RknnEncoder(Encoder):
    """Takes raw bytes, since conversion builds the normalisation `built_in` into the file."""

    def __init__(self, path: Path, built_in: Preset) -> None:
        self._path, self._built_in = path, built_in
        self._lock = Lock()
        self._closed = False
        self._child = self._start()

    def encode(self, rgb: Rgb, norm: Preset) -> Embeddings:
        if norm != self._built_in:
            raise InputError(
                f"{self._path.name} has its normalisation built in, so [[norm]] and [[norm_mean]] cannot "
                "apply. Leave them out, or use the .onnx encoder."
            )
        with self._lock:
            if self._closed:
                raise VlmError(CLOSED)
            if not self._child.alive:
                self._child.close()
                self._child = self._start()
            rows: Embeddings = self._child.call("encode", rgb)
        return rows

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._child.close()

    def _start(self) -> Child:
        return Child("The RKNN encoder", _Npu, self._path)


class _Npu:
    """The child's side. The package returns failures rather than raising them."""

    def __init__(self, path: Path) -> None:
        try:
            from rknnlite.api import RKNNLite
        except ImportError as error:
            raise ModelError(
                f"An .rknn encoder needs rknn-toolkit-lite2 ({error}). On a Rockchip board, install "
                "vlm-pipeline[rknn]; elsewhere, use the .onnx encoder."
            ) from error
        self._path = path
        self._lite = RKNNLite()
        chip = detect_chip()
        every_core = (1 << chip.npu_cores) - 1 if chip and chip.npu_cores > 1 else 0  # 0 is automatic
        if self._lite.load_rknn(str(path)) != 0 or self._lite.init_runtime(core_mask=every_core) != 0:
            raise ModelError(
                f"The NPU could not load {path}. Check that it was converted for this chip and that "
                "librknnrt.so is in /usr/lib, or run `vlm doctor`."
            )

    def encode(self, rgb: Rgb) -> Embeddings:
        outputs = self._lite.inference(inputs=[rgb[None].copy()], data_type="uint8", data_format="nhwc")
        if not outputs:
            raise ModelError(
                f"{self._path.name} failed on a {rgb.shape[0]}x{rgb.shape[1]} image. "
                "Give the size it was converted at with [[encoder_input_shape]]."
            )
        # The NPU may pad a shape with trailing axes of 1.
        return join_outputs([output.squeeze() for output in outputs], self._path)

    def close(self) -> None:
        self._lite.release()
