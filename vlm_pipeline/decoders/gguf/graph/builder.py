"""The parts that architectures build their layers from."""

from collections.abc import Sequence

import numpy as np

from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.matmul import FLOAT_TYPES, Target, join, matmul
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.library import domain
from vlm_pipeline.kernels.operators import ATTENTIONS, MAX_HEAD_SIZE, SWIGLU, SWIGLU_MULTIPLE
from vlm_pipeline.runtime.graph import CONTRIB, Graph, Operand, Value

HOST = "host/"  # scope of the nodes that touch the caches, which live in main memory
KV, STATE, NEXT = "kv.", "state.", "next."  # prefixes of the caches' inputs, and of their outputs
LORA_SCALE = "lora_scale"  # an input, so that one compiled graph serves every strength


class GraphBuilder:
    """Values are (batch, tokens, features)."""

    def __init__(self, graph: Graph, file: GgufFile, adapter: Adapter | None, target: Target) -> None:
        self.graph = graph
        self.file = file
        self.config = DecoderConfig.of(file)
        self._adapter = adapter
        self._target = target
        self._caches = 0
        self.has_own_kernels = target == Target.OWN
        self._own_attention_fits = self.has_own_kernels and self.config.head_size <= MAX_HEAD_SIZE
        # Beside the rounding of quantised weights, that of 16-bit keys and values is slight.
        is_quantised = any(tensor.type not in FLOAT_TYPES for tensor in file.tensors.values())
        self._kv_type = np.float16 if self._own_attention_fits and is_quantised else np.float32
        self._unused = set(file.tensors)
        if adapter:
            graph.input(LORA_SCALE, np.float32, [1])
        table = ("rotary_rows", self.config.rotary_size // 2)
        self._attention_inputs = [
            graph.input("last_positions", np.int32, ["batch"]),
            graph.input("longest", np.int32, [1]),
            graph.input("cos", np.float32, table),
            graph.input("sin", np.float32, table),
            graph.input("rotary_row", np.int64, ["batch", "tokens"]),
        ]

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

    def linear(self, x: Value, inputs: int, outputs: dict[str, int]) -> Value:
        """The named layers of these sizes, joined on the last axis: one matmul where their types agree."""
        weights = [self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        if self._adapter and any(map(self._adapter.covers, weights)):
            y = join(self.graph, [self._adapted(x, weight, self._adapter) for weight in weights])
        else:
            y = matmul(self.graph, x, weights, self._target)
        if not any(f"{name}.bias" in self.file.tensors for name in outputs):
            return y
        return self.graph.op("Add", y, np.concatenate([self._bias(name, size) for name, size in outputs.items()]))

    def split(self, x: Value, sizes: Sequence[int]) -> list[Value]:
        return self.graph.node("Split", [x, list(sizes)], len(sizes), axis=-1)

    def attend(self, qkv: Value, *, interleaved: bool = False, norms_of: str | None = None) -> Value:
        """Rotate the joined queries, keys and values, append to the cache in place and attend.

        With `norms_of`, that layer's weights first normalise each head's query and key.
        """
        config = self.config
        dimensions: list[int | str] = ["batch", config.kv_heads, "context", config.head_size]
        caches = [self._cache(KV, dimensions, self._kv_type) for _ in "kv"]
        norms = [f"{norms_of}.attn_{kind}_norm" for kind in "qk"] if norms_of else []
        attention = self._own_attention if self._own_attention_fits else self._attention
        attended, *updated = attention(qkv, caches, norms, interleaved)
        for cache, value in zip(caches, updated, strict=True):
            self.graph.output(value, NEXT + cache, dimensions, self._kv_type)
        return attended

    def state(self, *dimensions: int) -> Value:
        """A recurrent state of fixed size for each sequence, zero at first. Pair with `next_state`."""
        return self._cache(STATE, ["batch", *dimensions])

    def next_state(self, state: Value, value: Value, *dimensions: int) -> None:
        self.graph.output(value, NEXT + state, ["batch", *dimensions])

    def feed_forward(self, x: Value, block: str) -> Value:
        width, inner = self.config.width, self.tensor(f"{block}.ffn_up.weight", None, None).shape[0]
        both = self.linear(x, width, {f"{block}.ffn_gate": inner, f"{block}.ffn_up": inner})
        if self.has_own_kernels and inner % SWIGLU_MULTIPLE == 0:
            gated = self.graph.op(SWIGLU.name, both, domain=domain())
        else:
            gate, up = self.split(both, [inner, inner])
            gated = self.graph.op("Mul", self.graph.contrib("QuickGelu", gate, alpha=1.0), up)
        return self.linear(gated, inner, {f"{block}.ffn_down": width})

    def _attention(self, qkv: Value, caches: list[Value], norms: list[str], interleaved: bool) -> list[Value]:
        config = self.config
        parts: list[Value | None] = [qkv, None, None]
        if norms:
            sizes = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
            queries, keys, values = self.split(qkv, sizes)
            parts = [*map(self._head_norm, (queries, keys), norms), values]
        with self.graph.scoped(HOST):
            return self.graph.node(
                "GroupQueryAttention",
                [*parts, *caches, *self._attention_inputs],
                3,
                domain=CONTRIB,
                num_heads=config.heads,
                kv_num_heads=config.kv_heads,
                do_rotary=1,
                rotary_interleaved=int(interleaved),
            )

    def _own_attention(self, qkv: Value, caches: list[Value], norms: list[str], interleaved: bool) -> list[Value]:
        size, (last_positions, _, cos, sin, _) = self.config.head_size, self._attention_inputs
        weights = [self.tensor(f"{name}.weight", size).floats() for name in norms] or [np.ones(size, np.float32)] * 2
        settings = np.array([self.config.epsilon, bool(norms), interleaved], np.float32)
        inputs: list[Operand] = [qkv, *caches, last_positions, cos, sin, np.stack(weights), settings]
        operator = ATTENTIONS[Element.FLOAT16 if self._kv_type == np.float16 else Element.FLOAT32]
        return self.graph.node(operator.name, inputs, 3, domain=domain())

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
        y = matmul(self.graph, x, [weight], self._target)
        if not adapter.covers(weight):
            return y
        down, up = adapter.factors(weight)
        low_rank = self.graph.op("Mul", self.graph.op("MatMul", x, down), LORA_SCALE)
        return self.graph.op("Add", y, self.graph.op("MatMul", low_rank, up))
