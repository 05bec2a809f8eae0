"""Encoder layers for a GPU. Inside a block they compute in `dtype`; norms and the residual stream stay in float32."""

from collections.abc import Sequence

import numpy as np

from vlm_pipeline.encoders.vision_tower.layers import Layers, Rotary
from vlm_pipeline.encoders.vision_tower.portable import plain_attention
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm
from vlm_pipeline.runtime.graph import Graph, Value


class GpuLayers(Layers):
    def __init__(self, graph: Graph, dtype: type, has_fused_attention: bool) -> None:
        super().__init__(graph)
        self._dtype, self._has_fused_attention = dtype, has_fused_attention

    def normed_linear(self, x: Value, norm: Norm, layer: Linear) -> Value:
        return self._product(self._narrowed(self.norm(x, norm)), layer)

    def linear(self, x: Value, layer: Linear) -> Value:
        """It ends a block's half."""
        product = self._product(x, layer)
        return product if self._dtype == np.float32 else self.graph.cast(product, np.float32)

    def rotate(self, x: Value, rotary: Rotary, width: int, heads: int) -> Value:
        return super().rotate(x, Rotary(self._narrowed(rotary.cos), self._narrowed(rotary.sin)), width, heads)

    def mix(self, parts: Sequence[Value], width: int, heads: int, mask: Value | None = None) -> Value:
        if self._has_fused_attention and not mask:  # windows are small, and the WebGPU plug-in takes no mask
            return super().mix(parts, width, heads)
        return plain_attention(self.graph, parts, width, heads, mask, self._dtype)

    def _product(self, x: Value, layer: Linear) -> Value:
        product = self.graph.op("MatMul", x, layer.weight.T.astype(self._dtype))
        return self.graph.op("Add", product, layer.bias.astype(self._dtype))

    def _narrowed(self, x: Value) -> Value:
        return x if self._dtype == np.float32 else self.graph.cast(x, self._dtype)
