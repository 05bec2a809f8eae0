"""An mmproj to an ONNX encoder, cached on disk."""

import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime as ort

from vlm_pipeline import __version__
from vlm_pipeline.encoders.base import Encoder
from vlm_pipeline.encoders.vision_tower.base import VisionTower
from vlm_pipeline.encoders.vision_tower.calibration import MeasuringLayers, measure
from vlm_pipeline.encoders.vision_tower.fallback import (
    MAX_ERROR,
    ComparingLayers,
    MixedLayers,
    embedding_error,
    fallbacks,
)
from vlm_pipeline.encoders.vision_tower.fused import FusedLayers, fits_kernels
from vlm_pipeline.encoders.vision_tower.gpu import GpuLayers
from vlm_pipeline.encoders.vision_tower.int8 import Int8Layers, signed_products_are_exact
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.portable import PORTABLE_OPSET, PortableLayers
from vlm_pipeline.errors import ModelError, VlmError, notify
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.kernels.library import own_kernels, source_digest
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import Precision
from vlm_pipeline.runtime.fair_lock import GPU_LOCK
from vlm_pipeline.runtime.gpu import GPUS, has_float16, has_fused_attention
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.probe import require_match
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.runtime.sessions import OperatorLibrary, Session, open_session, return_free_memory, runtime_errors
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.cache import derived, derived_root, digest

GRAPH_VERSION = 4  # raise when a graph changes, so that cached ones are rebuilt
GRAPH, TRIAL, CHECK = "encoder.onnx", "trial.onnx", "check.json"
EMBEDDINGS = "embeddings"
CALIBRATION_IMAGES = ("astronaut.png", "chart.png", "coffee.png", "receipt.png", "rocket.jpg")
CHECK_IMAGES = ("chelsea.png", "text.png")
SINGLE_FILE_BYTES = 1800 << 20  # an ONNX file holds under 2 GiB
# Fingerprints of the encoders that are known to pass the check, and so are spared it.
VERIFIED = {"f5f61b35532d4926": "SmolVLM-256M-Instruct", "8e0193fe225afe38": "SmolVLM-500M-Instruct"}

Judge = Callable[[Path], bool]  # whether the model answers well with the graph at this path


def compile_encoder(tower: VisionTower, precision: Precision, progress: Progress, judge: Judge | None = None) -> Path:
    root = derived_root(tower.file.path)
    operators = encoder_operators(tower, precision)
    saturates = precision == "int8" and (own_kernels().saturates if operators else not signed_products_are_exact(root))

    def build(folder: Path) -> None:
        if precision == "int8":
            _Quantiser(tower, folder, saturates, operators, progress).write(judge)
        else:
            progress("Compiling the encoder", 0)
            with Graph(folder / GRAPH) as graph:
                _build(tower, Layers(graph))
        return_free_memory()

    key = digest(GRAPH_VERSION, __version__, ort.__version__, tower.file.identity, operators and source_digest())
    # Machines of every kind may share a store.
    name = f"encoder-{precision}{'-own' if operators else ''}{'-saturating' if saturates else ''}{_merging(tower)}"
    return derived(root / name, key, build) / GRAPH


def compile_for_gpu(tower: VisionTower, precision: Precision, provider: str, progress: Progress) -> Path:
    """Where fp16 would overflow or stray, which is checked once on the GPU itself, the graph is in float32."""
    head_size = tower.setting("embedding_length") // max(tower.setting("attention.head_count"), 1)
    kinds = (np.float16, np.float32) if precision == "fp16" and has_float16(provider) else (np.float32,)
    is_fused = all(has_fused_attention(provider, head_size, dtype) for dtype in kinds)

    def write(path: Path, dtype: type) -> Path:
        progress("Compiling the encoder", 0)
        with Graph(path) as graph:
            _build(tower, GpuLayers(graph, dtype, is_fused))
        return path

    def embed(path: Path) -> list[Floats]:
        with GPU_LOCK, runtime_errors(f"checking {tower.file.path}", provider):
            session = open_session(path, provider)
            return [
                session.run(None, feeds)[0] for feeds in _feeds(tower, CHECK_IMAGES, "Checking the encoder", progress)
            ]

    def build(folder: Path) -> None:
        write(folder / GRAPH, kinds[0])
        if len(kinds) > 1 and tower.fingerprint not in VERIFIED:
            pairs = zip(embed(folder / GRAPH), embed(write(folder / TRIAL, np.float32)), strict=True)
            error = max(embedding_error(*pair, tower.setting("projection_dim")) for pair in pairs)
            _remove_trial(folder)
            if error > MAX_ERROR:
                notify(f"{tower.file.path} is not accurate in fp16, so it runs in fp32, which is slower.")
                write(folder / GRAPH, np.float32)
        return_free_memory()

    name = f"encoder-{GPUS[provider]}-{np.dtype(kinds[0]).name}{'' if is_fused else '-plain'}{_merging(tower)}"
    key = digest(GRAPH_VERSION, __version__, ort.__version__, tower.file.identity)
    return derived(derived_root(tower.file.path) / name, key, build) / GRAPH


def compare_with_cpu(tower: VisionTower, encoder: Encoder, graph: Path, progress: Progress) -> None:
    """Raise unless `encoder`, which runs `graph` on a GPU, is as close to the CPU's float32 as int8 has to be."""

    def measure() -> float:
        progress("Comparing the GPU with the CPU", 0)
        views = [tower.view(read_image(SAMPLES / name), ImageOptions(detail="low")).pixels[0] for name in CHECK_IMAGES]
        found = [encoder.encode(view, tower.norm) for view in views]
        # Beside the graph, since the temporary folder may be small.
        parent = graph.parents[1] if os.access(graph.parents[1], os.W_OK) else None
        with runtime_errors(f"checking {tower.file.path}"), TemporaryDirectory(prefix=".", dir=parent) as folder:
            with Graph(Path(folder, TRIAL)) as trial:
                _build(tower, Layers(trial))
            session = open_session(Path(folder, TRIAL), one_off=True)
            expected = [session.run(None, tower.feeds(tower.norm.normalise(view)))[0] for view in views]
            del session  # Windows cannot remove a mapped file
        pairs = zip(found, expected, strict=True)
        return max(embedding_error(*pair, tower.setting("projection_dim")) for pair in pairs)

    variant = GRAPH_VERSION, tower.file.identity, graph.parent.name
    require_match(tower.file.path, "encoder", encoder.provider, variant, measure, MAX_ERROR)


def encoder_operators(tower: VisionTower, precision: Precision) -> OperatorLibrary | None:
    """The library that this graph's session needs, if it uses vlm's own kernels."""
    fits = fits_kernels(tower.setting("embedding_length"), tower.setting("attention.head_count"))
    return own_kernels().library if precision == "int8" and fits else None


def write_portable(tower: VisionTower, target: Path) -> None:
    feeds = tower.feeds(np.zeros((3, tower.export_side, tower.export_side), np.float32))
    size = 4 * sum(np.prod(tensor.shape) for tensor in tower.file.tensors.values())
    with Graph(target, opset=PORTABLE_OPSET, single_file=bool(size <= SINGLE_FILE_BYTES)) as graph:
        _build(tower, PortableLayers(graph, feeds))


def _build(tower: VisionTower, layers: Layers) -> None:
    try:
        layers.graph.output(tower.build(layers), EMBEDDINGS, [tower.view_tokens or "rows", tower.row_width])
    except (ValueError, ZeroDivisionError) as error:
        if isinstance(error, VlmError):
            raise
        raise ModelError(f"{tower.file.path} is inconsistent: {error}. Convert or download it again.") from error


class _Quantiser:
    """Calibrates on some samples and, unless the encoder is verified, checks the result on others."""

    def __init__(
        self, tower: VisionTower, folder: Path, saturates: bool, operators: OperatorLibrary | None, progress: Progress
    ) -> None:
        self._tower, self._folder, self._saturates, self._progress = tower, folder, saturates, progress
        self._operators, self._layers = operators, FusedLayers if operators else Int8Layers
        with Graph(folder / TRIAL) as graph:
            _build(tower, MeasuringLayers(graph))
        checks = () if tower.fingerprint in VERIFIED else CHECK_IMAGES
        with self._session(TRIAL) as session:
            self._ranges = measure(session, self._feeds(CALIBRATION_IMAGES, "Calibrating the encoder"))
            self._references = self._embed(session, checks)

    def write(self, judge: Judge | None) -> None:
        def passes(error: float) -> bool:
            """Some encoders move far in directions that their decoder ignores, so right answers overrule the error."""
            return error <= MAX_ERROR or bool(math.isfinite(error) and judge and judge(self._folder / GRAPH))

        kept: Sequence[str] = ()
        if not passes(error := self._attempt(kept)):
            worst_first = self._rank()
            for kept in (*fallbacks(worst_first), worst_first):
                if passes(error := self._attempt(kept)):
                    break
            else:
                raise ModelError(f"{self._tower.file.path} gives values that are not finite. Convert it again.")
        if self._references:
            record = json.dumps({"error": round(error, 4), "float32_layers": list(kept)}, indent=2)
            (self._folder / CHECK).write_text(record, encoding="utf-8")

    def _attempt(self, kept: Sequence[str]) -> float:
        """Write the graph with these layers in float32, and return its error."""
        self._progress(f"Compiling the encoder{f' with {len(kept)} layers in fp32' if kept else ''}", 0)
        with Graph(self._folder / GRAPH) as graph:
            _build(self._tower, MixedLayers(self._layers(graph, self._ranges, self._saturates), kept))
        if not self._references:
            return 0
        with self._session(GRAPH) as session:
            pairs = zip(self._embed(session, CHECK_IMAGES), self._references, strict=True)
        return max(embedding_error(*pair, self._tower.setting("projection_dim")) for pair in pairs)

    def _rank(self) -> list[str]:
        with Graph(self._folder / TRIAL) as graph:
            _build(self._tower, ComparingLayers(self._layers(graph, self._ranges, self._saturates)))
        with self._session(TRIAL) as session:
            names = [each.name for each in session.get_outputs() if each.name != EMBEDDINGS]
            runs = [session.run(names, feeds) for feeds in self._feeds(CHECK_IMAGES, "Finding layers that need fp32")]
        errors = np.nan_to_num(np.max(runs, axis=0).ravel(), nan=np.inf)
        return [names[index] for index in np.argsort(-errors)]

    def _embed(self, session: Session, images: Sequence[str]) -> list[Floats]:
        return [session.run([EMBEDDINGS], feeds)[0] for feeds in self._feeds(images, "Checking the encoder")]

    def _feeds(self, images: Sequence[str], stage: str) -> Iterator[dict[str, Any]]:
        return _feeds(self._tower, images, stage, self._progress)

    @contextmanager
    def _session(self, name: str) -> Iterator[Session]:
        return_free_memory()
        with runtime_errors(f"calibrating {self._tower.file.path}"):
            session = open_session(self._folder / name, one_off=True, operators=self._operators)
            yield weakref.proxy(session)
            del session  # unmaps the weights, though the caller's name for it lives on
        _remove_trial(self._folder)


def _feeds(tower: VisionTower, images: Sequence[str], stage: str, progress: Progress) -> Iterator[dict[str, Any]]:
    for index, name in enumerate(images):
        progress(stage, index / len(images))
        views = tower.view(read_image(SAMPLES / name), ImageOptions(detail="low"))
        yield tower.feeds(tower.norm.normalise(views.pixels[0]))


def _merging(tower: VisionTower) -> str:
    return "-merging" if tower.merges_blank else ""


def _remove_trial(folder: Path) -> None:
    for path in folder.glob(f"{Path(TRIAL).stem}.*"):
        path.unlink()
