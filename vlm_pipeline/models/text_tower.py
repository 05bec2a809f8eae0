"""SigLIP's text tower, which turns text into vectors."""

import base64
from pathlib import Path

import numpy as np
import onnxruntime as ort

from vlm_pipeline import __version__
from vlm_pipeline.decoders.gguf.execution.embedding import EmbeddingTable
from vlm_pipeline.decoders.gguf.text.tokenizer import check_length, well_formed
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, read_blocks
from vlm_pipeline.errors import CLOSED, InputError, VlmError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.runtime.fair_lock import CPU_LOCK
from vlm_pipeline.runtime.graph import Graph, Value
from vlm_pipeline.runtime.sessions import Session, open_session, runtime_errors
from vlm_pipeline.storage.cache import derived, derived_root, digest

ARCHITECTURE = "siglip_text"
GRAPH_VERSION = 1
MAX_WINDOWS = 32
_BLOCK = 64
_PAD, _END = 0, 1


def context_of(file: GgufFile) -> int:
    """Return how many tokens the tower reads at once."""
    return file.tensor("v.position_embd.weight").shape[0]


class TextTower:
    """It is opened when text first comes, since indexing has none."""

    def __init__(self, file: GgufFile, threads: int | None) -> None:
        self._file, self._threads, self._is_closed = file, threads, False
        self._session: Session = None
        self.context_length = context_of(file)

    def encode(self, text: str) -> Floats:
        """Return a row for each of the text's tokens. Text beyond the model's window goes into further windows."""
        check_length(len(text))
        with CPU_LOCK:
            self._open()
            tokens, room = self._tokenizer.encode(well_formed(text).lower()), self.context_length - 1
            if len(tokens) > MAX_WINDOWS * room:
                raise InputError(
                    f"The text has {len(tokens)} tokens, over a search model's {MAX_WINDOWS * room}. Shorten it."
                )
            windows = [[*tokens[start : start + room], _END] for start in range(0, len(tokens) or 1, room)]
            return np.concatenate([self._encode(window).repeat(len(window), axis=0) for window in windows])

    def close(self) -> None:
        with CPU_LOCK:
            self._session, self._is_closed = None, True

    def compile(self) -> Path:
        key = digest(GRAPH_VERSION, __version__, ort.__version__, self._file.identity)
        return derived(derived_root(self._file.path) / "text-tower", key, self._build) / "text.onnx"

    def _open(self) -> None:
        if self._is_closed:
            raise VlmError(CLOSED)
        if self._session is None:
            from sentencepiece import SentencePieceProcessor

            self._tokenizer = SentencePieceProcessor(
                model_proto=base64.b64decode(self._file.get("tokenizer.model", str))
            )
            self._table = EmbeddingTable(self._file.tensor("token_embd.weight"))
            self._session = open_session(self.compile(), threads=self._threads)

    def _encode(self, tokens: list[int]) -> Floats:
        """The model was trained on padded text with no mask, and pools the last place."""
        rows = self._table.rows(tokens + [_PAD] * (self.context_length - len(tokens)))
        with runtime_errors("encoding text"):
            vector: Floats = self._session.run(None, {"rows": rows})[0]
        return vector

    def _build(self, folder: Path) -> None:
        file, positions = self._file, self._file.tensor("v.position_embd.weight").floats()
        epsilon, heads = (
            file.get("clip.vision.attention.layer_norm_epsilon", float),
            file.get("clip.vision.attention.head_count", int),
        )
        with Graph(folder / "text.onnx") as graph:
            layers = _BlockwiseLayers(graph)
            x = graph.op("Add", graph.input("rows", np.float32, positions.shape), positions)
            for block in read_blocks(file, epsilon):
                x = layers.block(x, block, heads, tanh=True)
            last = layers.norm(graph.op("Gather", x, [len(positions) - 1]), Norm.read(file, "v.post_ln", epsilon))
            head = Linear.read(file, "head")
            graph.output(layers.exact(last, head), "vector", [1, len(head.bias)])


class _BlockwiseLayers(Layers):
    """8-bit weights and activations with a scale for each block, which needs no calibration."""

    def linear(self, x: Value, layer: Linear) -> Value:
        outputs, inputs = layer.weight.shape
        if inputs % _BLOCK:
            return self.exact(x, layer)
        blocks = layer.weight.reshape(outputs, -1, _BLOCK)
        steps = np.abs(blocks).max(axis=2).clip(1e-20) / 127
        codes = (np.rint(blocks / steps[..., None]) + 128).astype(np.uint8)
        sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
        return self.graph.op("Add", self.graph.contrib("MatMulNBits", x, codes, steps, **sizes), layer.bias)
