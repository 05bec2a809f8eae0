"""Float32 layers from the plainest standard operators, for other tools to convert."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vlm_pipeline.encoders.vision_tower.layers import Layers, Rotary
from vlm_pipeline.encoders.vision_tower.weights import Norm
from vlm_pipeline.runtime.graph import Graph, Value

PORTABLE_OPSET = 17
MASKED_SCORE = -1e4  # fits float16


class PortableLayers(Layers):
    def __init__(self, graph: Graph, feeds: Mapping[str, NDArray[Any]]) -> None:
        """The graph takes pixels of the shape in `feeds`, and holds the other feeds as constants."""
        super().__init__(graph)
        self._feeds = feeds

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        example = self._feeds[name]
        return self.graph.input(name, dtype, example.shape) if name == "pixel" else self.graph.constant(example)

    def gelu(self, x: Value, *, tanh: bool) -> Value:
        op = self.graph.op
        if tanh:
            cubic = op("Add", x, op("Mul", op("Mul", x, op("Mul", x, x)), 0.044715))
            curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            curve = op("Erf", op("Div", x, math.sqrt(2)))
        return op("Mul", op("Mul", x, op("Add", curve, 1.0)), 0.5)

    def silu(self, x: Value) -> Value:
        return self.graph.op("Mul", x, self.graph.op("Sigmoid", x))

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        op = self.graph.op
        size = op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[-1]), float(norm.epsilon)))
        return op("Mul", op("Div", x, size), norm.weight)

    def rotate(self, x: Value, rotary: Rotary, width: int, heads: int) -> Value:
        op, half = self.graph.op, width // heads // 2
        first, second = self.graph.node("Split", [op("Reshape", x, [-1, heads, 2 * half]), [half, half]], 2, axis=-1)
        cos, sin = (op("Unsqueeze", table, [1]) for table in (rotary.cos, rotary.sin))
        turned = (
            op("Sub", op("Mul", first, cos), op("Mul", second, sin)),
            op("Add", op("Mul", second, cos), op("Mul", first, sin)),
        )
        return op("Reshape", op("Concat", *turned, axis=-1), [1, -1, width])

    def mix(self, parts: Sequence[Value], width: int, heads: int, mask: Value | None = None) -> Value:
        return plain_attention(self.graph, parts, width, heads, mask, np.float32)


def plain_attention(
    graph: Graph, parts: Sequence[Value], width: int, heads: int, mask: Value | None, dtype: type
) -> Value:
    op = graph.op
    queries, keys, values = (
        op("Transpose", op("Reshape", part, [0, 0, heads, width // heads]), perm=order)
        for part, order in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scores = op("MatMul", op("Mul", queries, np.array(math.sqrt(heads / width), dtype)), keys)
    if mask:
        penalty = op("Mul", op("Sub", np.array(1, dtype), graph.cast(mask, dtype)), np.array(MASKED_SCORE, dtype))
        scores = op("Add", scores, op("Unsqueeze", penalty, [1, 2]))
    attended = op("MatMul", op("Softmax", scores, axis=-1), values)
    return op("Reshape", op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, width])
