"""Layers for a GPU, whose caches are pools that a step indexes by tables.

Products and attention run in 16 bits where the device can. All else is float32, because the residual stream of
several models comes close to the largest 16-bit float.
"""

from collections.abc import Sequence

import numpy as np

from vlm_pipeline.decoders.gguf.graph.builder import KV, NEXT, STATE, GraphBuilder
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.matmul import Target
from vlm_pipeline.decoders.gguf.graph.paged_attention import PagedAttention
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor
from vlm_pipeline.runtime.graph import Graph, Value

STATE_SOURCES, STATE_TARGETS = "sources", "targets"
HEADROOM = 16.0  # by which the feed-forward's last product is scaled down, as it makes those large values


class GpuBuilder(GraphBuilder):
    def __init__(
        self, graph: Graph, file: GgufFile, adapter: Adapter | None, target: Target, attention: PagedAttention
    ) -> None:
        super().__init__(graph, file, adapter, target)
        self._attention = attention
        self._pools: dict[Value, Value] = {}  # of each state
        attention.declare(graph)
        graph.input(STATE_SOURCES, np.int64, ["batch"])
        graph.input(STATE_TARGETS, np.int64, ["batch", 1])

    def split(self, x: Value, sizes: Sequence[int]) -> list[Value]:
        """By slices: CUDA's Split sends its sizes to the device at every run."""
        ends = np.cumsum(sizes).tolist()
        return [self.graph.op("Slice", x, [end - size], [end], [-1]) for size, end in zip(sizes, ends, strict=True)]

    def attend(self, qkv: Value, *, interleaved: bool = False, norms_of: str | None = None) -> Value:
        config, attention = self.config, self._attention
        queries, keys, values = self._heads_apart(qkv, norms_of)
        turned = self._rotate(queries, config.heads, interleaved), self._rotate(keys, config.kv_heads, interleaved)
        parts = [self._cast(part, np.float32, attention.dtype) for part in (*turned, values)]
        pools = [self._cache(KV, attention.pool_shape, attention.dtype) for _ in "kv"]
        return self._cast(attention.attend(self.graph, parts, pools), attention.dtype, np.float32)

    def state(self, *dimensions: int) -> Value:
        pool = self._cache(STATE, ["states", *dimensions])
        self._pools[state := self.graph.op("Gather", pool, STATE_SOURCES)] = pool
        return state

    def next_state(self, state: Value, value: Value, *dimensions: int) -> None:
        pool = self._pools[state]
        self.graph.output(self.graph.op("ScatterND", pool, STATE_TARGETS, value), NEXT + pool, ["states", *dimensions])

    def _matmul(self, x: Value, weights: Sequence[Tensor]) -> Value:
        op, dtype = self.graph.op, self.target.dtype
        is_scaled = dtype == np.float16 and ".ffn_down." in weights[0].name
        narrow = self._cast(op("Mul", x, 1 / HEADROOM) if is_scaled else x, np.float32, dtype)
        product = self._cast(super()._matmul(narrow, weights), dtype, np.float32)
        return op("Mul", product, HEADROOM) if is_scaled else product

    def _rotate(self, x: Value, heads: int, interleaved: bool) -> Value:
        sizes = {"num_heads": heads, "rotary_embedding_dim": self.config.rotary_size}
        return self.graph.contrib(
            "RotaryEmbedding", x, self._rotary_rows, *self._angles, interleaved=int(interleaved), **sizes
        )

    def _cast(self, x: Value, source: type, target: type) -> Value:
        return x if source == target else self.graph.cast(x, target)
