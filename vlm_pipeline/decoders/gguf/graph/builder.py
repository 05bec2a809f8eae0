"""The parts that architectures build their layers from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.matmul import Target, join, matmul
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor
from vlm_pipeline.runtime.graph import Graph, Value

KV, STATE, NEXT = "kv.", "state.", "next."  # prefixes of the caches' inputs, and of their outputs
LORA_SCALE = "lora_scale"  # an input, so that one compiled graph serves every strength


class GraphBuilder(ABC):
    """Values are (batch, tokens, features), in float32."""

    def __init__(self, graph: Graph, file: GgufFile, adapter: Adapter | None, target: Target) -> None:
        self.graph = graph
        self.file = file
        self.config = DecoderConfig.of(file)
        self._adapter = adapter
        self.target = target
        self._caches = 0
        self._unused = set(file.tensors)
        if adapter:
            graph.input(LORA_SCALE, np.float32, [1])
        table = ("rotary_rows", self.config.rotary_size // 2)
        self._angles = [graph.input(name, np.float32, table) for name in ("cos", "sin")]
        self._rotary_rows = graph.input("rotary_row", np.int64, ["batch", "tokens"])

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        self._unused.discard(name)
        return self.file.tensor(name, *shape)

    def check_all_used(self, prefix: str) -> None:
        """A tensor that was left out, such as a scale or an extra norm, would make the answers silently wrong."""
        if unused := [name for name in self._unused if name.startswith(prefix)]:
            raise ModelError(
                f"{self.file.path}: tensor {min(unused)!r:.80} has no place in {self.file.architecture} as vlm "
                "runs it. Use a standard conversion of the model."
            )

    def stored_as(self, joined: str, layers: dict[str, int]) -> dict[str, int]:
        """These linear layers, or the one that stands for them if the converter has joined them."""
        return {joined: sum(layers.values())} if f"{joined}.weight" in self.file.tensors else layers

    def norm(self, x: Value, name: str, width: int | None = None) -> Value:
        """RMS normalisation of the last axis."""
        weight = self.tensor(f"{name}.weight", width or self.config.width).floats()
        return self.graph.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=self.config.epsilon)

    def linear(
        self,
        x: Value,
        inputs: int,
        outputs: dict[str, int],
        *,
        norm: str | None = None,
        swiglu: bool = False,
        residual: Value | None = None,
    ) -> Value:
        """The named layers of these sizes, joined on the last axis: one matmul where their types agree.

        `x` first passes the named `norm`, or else `swiglu`.
        """
        weights = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        y = self._product(x, weights, norm, swiglu, residual)
        if not any(f"{name}.bias" in self.file.tensors for name in outputs):
            return y
        return self.graph.op("Add", y, np.concatenate([self._bias(name, size) for name, size in outputs.items()]))

    def split(self, x: Value, sizes: Sequence[int]) -> list[Value]:
        return self.graph.node("Split", [x, list(sizes)], len(sizes), axis=-1)

    @abstractmethod
    def attend(self, qkv: Value, *, interleaved: bool = False, norms_of: str | None = None) -> Value:
        """Rotate the joined queries, keys and values, append to the cache in place and attend.

        With `norms_of`, that layer's weights first normalise each head's query and key.
        """

    @abstractmethod
    def state(self, *dimensions: int) -> Value:
        """A recurrent state of fixed size for each sequence, zero at first. Pair with `next_state`."""

    @abstractmethod
    def next_state(self, state: Value, value: Value, *dimensions: int) -> None: ...

    def add_feed_forward(self, x: Value, block: str, norm: str) -> Value:
        width, inner = self.config.width, self.tensor(f"{block}.ffn_up.weight", None, None).shape[0]
        both = self.linear(x, width, {f"{block}.ffn_gate": inner, f"{block}.ffn_up": inner}, norm=f"{block}.{norm}")
        return self.linear(both, inner, {f"{block}.ffn_down": width}, swiglu=True, residual=x)

    def _product(
        self, x: Value, weights: list[Tensor], norm: str | None, swiglu: bool, residual: Value | None
    ) -> Value:
        x = self.norm(x, norm) if norm else self._swiglu(x, weights[0].shape[1]) if swiglu else x
        if self._adapter and self._is_adapted(weights):
            y = join(self.graph, [self._adapted(x, weight, self._adapter) for weight in weights])
        else:
            y = self._matmul(x, weights)
        return self.graph.op("Add", residual, y) if residual else y

    def _is_adapted(self, weights: list[Tensor]) -> bool:
        return self._adapter is not None and any(map(self._adapter.covers, weights))

    def _swiglu(self, both: Value, inner: int) -> Value:
        gate, up = self.split(both, [inner, inner])
        return self.graph.op("Mul", self.graph.contrib("QuickGelu", gate, alpha=1.0), up)

    def _matmul(self, x: Value, weights: Sequence[Tensor]) -> Value:
        return matmul(self.graph, x, weights, self.target)

    def _heads_apart(self, qkv: Value, norms_of: str | None) -> list[Value]:
        """Queries, keys and values."""
        config = self.config
        sizes = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
        *parts, values = self.split(qkv, sizes)
        if norms_of:
            parts = [self._head_norm(x, f"{norms_of}.attn_{kind}_norm") for x, kind in zip(parts, "qk", strict=True)]
        return [*parts, values]

    def _head_norm(self, x: Value, name: str) -> Value:
        heads = self.graph.op("Reshape", x, [0, 0, -1, self.config.head_size])
        return self.graph.op("Reshape", self.norm(heads, name, self.config.head_size), [0, 0, -1])

    def _cache(self, prefix: str, dimensions: Sequence[int | str], dtype: type = np.float32) -> Value:
        self._caches += 1
        return self.graph.input(f"{prefix}{self._caches}", dtype, dimensions)

    def _bias(self, name: str, size: int) -> np.typing.NDArray[np.float32]:
        present = f"{name}.bias" in self.file.tensors
        return self.tensor(f"{name}.bias", size).floats() if present else np.zeros(size, np.float32)

    def _adapted(self, x: Value, weight: Tensor, adapter: Adapter) -> Value:
        y = self._matmul(x, [weight])
        if not adapter.covers(weight):
            return y
        down, up = adapter.factors(weight)
        low_rank = self.graph.op("Mul", self.graph.op("MatMul", x, down), LORA_SCALE)
        return self.graph.op("Add", y, self.graph.op("MatMul", low_rank, up))
