"""Layers for the CPU, whose caches have a slot for each sequence."""

import numpy as np
from gguf import GGMLQuantizationType as Type

from vlm_pipeline.decoders.gguf.graph.builder import KV, NEXT, STATE, GraphBuilder
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.matmul import FLOAT_TYPES, Target, fused_matmul
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.library import domain
from vlm_pipeline.kernels.operators import ATTENTIONS, MAX_HEAD_SIZE, PROLOGUE_MULTIPLE, Prologue
from vlm_pipeline.runtime.graph import CONTRIB, Graph, Operand, Value


class CpuBuilder(GraphBuilder):
    def __init__(self, graph: Graph, file: GgufFile, adapter: Adapter | None, target: Target) -> None:
        super().__init__(graph, file, adapter, target)
        self._own_attention_fits = target == Target.OWN and self.config.head_size <= MAX_HEAD_SIZE
        # Beside the rounding of quantised weights, that of 16-bit keys and values is slight.
        is_quantised = any(tensor.type not in FLOAT_TYPES for tensor in file.tensors.values())
        self._kv_type = np.float16 if self._own_attention_fits and is_quantised else np.float32
        self._last_positions = graph.input("last_positions", np.int32, ["batch"])
        self._longest = graph.input("longest", np.int32, [1])

    def attend(self, qkv: Value, *, interleaved: bool = False, norms_of: str | None = None) -> Value:
        dimensions: list[int | str] = ["batch", self.config.kv_heads, "context", self.config.head_size]
        caches = [self._cache(KV, dimensions, self._kv_type) for _ in "kv"]
        attention = self._own_attention if self._own_attention_fits else self._attention
        attended, *updated = attention(qkv, caches, norms_of, interleaved)
        for cache, value in zip(caches, updated, strict=True):
            self.graph.output(value, NEXT + cache, dimensions, self._kv_type)
        return attended

    def state(self, *dimensions: int) -> Value:
        return self._cache(STATE, ["batch", *dimensions])

    def next_state(self, state: Value, value: Value, *dimensions: int) -> None:
        self.graph.output(value, NEXT + state, ["batch", *dimensions])

    def _product(
        self, x: Value, weights: list[Tensor], norm: str | None, swiglu: bool, residual: Value | None
    ) -> Value:
        inputs = weights[0].shape[1]
        is_own = self.target == Target.OWN and all(each.type != Type.F32 for each in weights)
        if not is_own or inputs % PROLOGUE_MULTIPLE or self._is_adapted(weights):
            return super()._product(x, weights, norm, swiglu, residual)
        prologue: list[float] = [Prologue.SWIGLU if swiglu else Prologue.NONE]
        if norm:
            prologue = [Prologue.RMS_NORM, self.config.epsilon, *self.tensor(f"{norm}.weight", inputs).floats()]
        return fused_matmul(self.graph, x, weights, prologue, residual)

    def _attention(self, qkv: Value, caches: list[Value], norms_of: str | None, interleaved: bool) -> list[Value]:
        parts = self._heads_apart(qkv, norms_of) if norms_of else [qkv, "", ""]
        return self.graph.node(
            "GroupQueryAttention",
            [*parts, *caches, self._last_positions, self._longest, *self._angles, self._rotary_rows],
            3,
            domain=CONTRIB,
            num_heads=self.config.heads,
            kv_num_heads=self.config.kv_heads,
            do_rotary=1,
            rotary_interleaved=int(interleaved),
        )

    def _own_attention(self, qkv: Value, caches: list[Value], norms_of: str | None, interleaved: bool) -> list[Value]:
        weights = np.ones((2, self.config.head_size), np.float32)
        if norms_of:
            weights[:] = [self.tensor(f"{norms_of}.attn_{kind}_norm.weight", len(weights[0])).floats() for kind in "qk"]
        settings = np.array([self.config.epsilon, bool(norms_of), interleaved], np.float32)
        inputs: list[Operand] = [qkv, *caches, self._last_positions, *self._angles, weights, settings]
        operator = ATTENTIONS[Element.FLOAT16 if self._kv_type == np.float16 else Element.FLOAT32]
        return self.graph.node(operator.name, inputs, 3, domain=domain())
