"""Encoder layers in 8-bit arithmetic, from ONNX Runtime's own operators."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from vlm_pipeline.encoders.vision_tower.calibration import output_of
from vlm_pipeline.encoders.vision_tower.layers import Rotary, Windows
from vlm_pipeline.encoders.vision_tower.quantised import GELU_FLOOR, SMALLEST_STEP, QuantisedLayers
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, TransformerBlock
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.runtime.graph import Graph, Value
from vlm_pipeline.runtime.sessions import open_session
from vlm_pipeline.storage.cache import derived

GELU_ZERO = 32  # codes kept for its negative values
ZERO = np.int8(0)


class Int8Layers(QuantisedLayers):
    def linear(self, x: Value, layer: Linear) -> Value:
        centre, scale = self._smoothing(layer)
        smooth = self.graph.op("Mul", self.graph.op("Sub", x, centre), 1 / scale)
        return self._matmul(smooth, layer, centre, scale)

    def normed_linear(self, x: Value, norm: Norm, layer: Linear) -> Value:
        centre, scale = self._smoothing(layer)
        return self._matmul(self.norm(x, norm.giving(centre, scale)), layer, centre, scale)

    def gelu_linear(self, x: Value, layer: Linear, *, tanh: bool) -> Value:
        """A few tokens are huge here, so each token gets its own scale."""
        op, x = self.graph.op, self.gelu(x, tanh=tanh)
        largest = op("Mul", op("ReduceMax", x, [1], keepdims=0), 1 / (255 - GELU_ZERO))
        step = op("Max", largest, GELU_FLOOR / GELU_ZERO)
        zero = np.uint8(GELU_ZERO)
        codes = op("QuantizeLinear", x, step, op("Expand", zero, op("Shape", step)), axis=0)
        weights, steps, bias = self._quantised(layer, self._ranges[layer.name].mean)
        product = self.graph.contrib("MatMulIntegerToFloat", codes, weights, 1.0, steps, zero, ZERO)
        return op("Add", op("Mul", product, op("Unsqueeze", step, [1])), bias)

    def add_attention(
        self,
        x: Value,
        block: TransformerBlock,
        heads: int,
        rotary: Rotary | None = None,
        windows: Windows | None = None,
    ) -> Value:
        # Where products saturate, keys and values would have to be unsigned, which is slower than floats.
        if self._saturates or rotary:
            return super().add_attention(x, block, heads, rotary, windows)
        return self.graph.op("Add", x, self._self_attention(x, block.attention_norm, block.qkv, block.out, heads))

    def _self_attention(self, x: Value, norm: Norm, qkv: Linear, out: Linear, heads: int) -> Value:
        seen = self._ranges[output_of(qkv)]
        out_centre, out_scale = self._smoothing(out)
        # Softmax ignores a shift of the keys, but not of the queries. The values' passes through it.
        key_centre = np.split(seen.mean, 3)[1]
        centre = np.concatenate([np.zeros_like(key_centre), key_centre, out_centre])
        query_reach, key_reach, _ = np.split(seen.reach(centre), 3)
        # Queries and keys share each channel's range evenly; then every head's keys get the same range.
        key_scale = np.sqrt(key_reach / query_reach)
        key_scale *= np.repeat((key_reach / key_scale).reshape(heads, -1).max(axis=1), len(key_scale) // heads)
        query_scale = math.sqrt(len(key_scale) / heads) / key_scale
        joined = self.normed_linear(x, norm, qkv.giving(centre, np.concatenate([query_scale, key_scale, out_scale])))
        return self._matmul(self._attend(joined, len(key_scale), heads), out, out_centre, out_scale)

    def _attend(self, joined: Value, width: int, heads: int) -> Value:
        """Head by head, so that one head's scores stay in cache from the first product to the second."""
        graph, op, sizes = self.graph, self.graph.op, [width // heads] * heads
        *queries, keys, values = graph.node("Split", [joined, [*sizes, width, width]], heads + 2, axis=1)
        # Weights too small for a byte are lost. With centred values they count as the average token's.
        average = op("ReduceMean", values, [0])
        key_codes, key_step = self._as_weights(keys)
        value_codes, value_step = self._as_weights(op("Sub", values, average))
        each_keys = graph.node("Split", [op("Transpose", key_codes), sizes], heads, axis=0)
        each_values = graph.node("Split", [value_codes, sizes], heads, axis=1)
        results = []
        for query, key, value in zip(queries, each_keys, each_values, strict=True):
            weights = op("Softmax", graph.contrib("DynamicQuantizeMatMul", query, key, key_step, ZERO), axis=1)
            step = op("Mul", op("ReduceMax", weights, [1], keepdims=0), 1 / 255)
            codes = op("QuantizeLinear", weights, step, axis=0)
            mixed = graph.contrib("MatMulIntegerToFloat", codes, value, 1.0, value_step, None, ZERO)
            results.append(op("Mul", mixed, op("Unsqueeze", step, [1])))
        return op("Add", op("Concat", *results, axis=1), average)

    def _as_weights(self, x: Value) -> tuple[Value, Value]:
        """Codes and step of an activation that is a product's second operand."""
        op = self.graph.op
        step = op("Max", op("Mul", op("ReduceMax", op("Abs", x), keepdims=0), 1 / 127), SMALLEST_STEP)
        return op("QuantizeLinear", x, step, ZERO), step

    def _matmul(self, smooth: Value, layer: Linear, centre: Floats, scale: Floats) -> Value:
        weights, steps, bias = self._smoothed(layer, centre, scale)
        return self.graph.contrib("DynamicQuantizeMatMul", smooth, weights, steps, ZERO, bias)


PROBE_SIZE = 64


@cache
def signed_products_are_exact(scratch: Path) -> bool:
    """x86 without VNNI adds pairs of products in 16 bits, which saturates. Asking the kernel beats CPU flags."""

    def build(folder: Path) -> None:
        with Graph(folder / "probe.onnx", single_file=True) as graph:
            codes = graph.input("codes", np.uint8, [PROBE_SIZE, PROBE_SIZE])
            product = graph.contrib(
                "MatMulIntegerToFloat", codes, np.full((PROBE_SIZE, PROBE_SIZE), 127, np.int8), 1.0, 1.0
            )
            graph.output(product, "product", [PROBE_SIZE, PROBE_SIZE])

    session = open_session(derived(scratch / "probe", "1", build) / "probe.onnx", threads=1)
    (product,) = session.run(None, {"codes": np.full((PROBE_SIZE, PROBE_SIZE), 255, np.uint8)})
    return bool(np.all(product == 255 * 127 * PROBE_SIZE))
