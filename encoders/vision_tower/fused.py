"""Encoder layers in 8-bit arithmetic, from vlm's own kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vlm_pipeline.encoders.vision_tower.quantised import GELU_FLOOR, QuantisedLayers
from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, TransformerBlock
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.kernels.jit.operators import Operator
from vlm_pipeline.kernels.library import domain
from vlm_pipeline.kernels.operators import MAX_VISION_HEAD_SIZE, VISION_ATTENTION, VISION_FEED_FORWARD, VISION_LINEAR
from vlm_pipeline.kernels.vision.packing import (
    INNER_CHUNK,
    PANEL_COLUMNS,
    QUAD,
    SPAN,
    TILE_ROWS,
    WEIGHT_LENGTH,
    pack_feed_forward,
    pack_linear,
)
from vlm_pipeline.runtime.graph import Operand, Value

# GELU is x * sigmoid(x * (a + b * x**2 + c * x**4)): exactly for the tanh form, and within 0.00003 for the other.
TANH_GELU, EXACT_GELU = (1.5957691, 0.0713548, 0.0), (1.5950158, 0.0740113, -0.000703)


def fits_kernels(width: int, heads: int) -> bool:
    return (
        heads > 0
        and not width % PANEL_COLUMNS
        and not width % (heads * TILE_ROWS)
        and width <= heads * MAX_VISION_HEAD_SIZE
    )


class FusedLayers(QuantisedLayers):
    def normed_linear(self, x: Value, norm: Norm, layer: Linear) -> Value:
        return self._linear(x, norm, layer, np.zeros((1, len(layer.bias)), np.float32))

    def add_linear(self, residual: Value, x: Value, layer: Linear) -> Value:
        return self._linear(x, None, layer, residual)

    def projector(self, x: Value, layer: Linear) -> Value:
        if any(size % PANEL_COLUMNS for size in layer.weight.shape):
            return super().projector(x, layer)
        return self._linear(x, None, layer, np.zeros((1, len(layer.bias)), np.float32))

    def add_feed_forward(self, x: Value, block: TransformerBlock, *, tanh: bool) -> Value:
        return self.add_perceptron(x, block.feed_forward_norm, block.up, block.down, tanh=tanh)

    def add_perceptron(self, x: Value, norm: Norm | None, up: Linear, down: Linear, *, tanh: bool) -> Value:
        """x + down(gelu(up(norm(x)))), in one operator."""
        (centre, scale), seen = self._smoothing(up), self._ranges[down.name]
        # A token has few large inner features, so half as much smoothing as elsewhere serves best.
        spans = (seen.high - seen.low).clip(GELU_FLOOR)
        inner_scale = (spans / np.linalg.norm(down.weight, axis=0).clip(1e-5)) ** 0.25
        down, mean = replace(down, weight=down.weight * inner_scale), seen.mean / inner_scale
        chunks = [
            self._quantised(
                replace(down, weight=down.weight[:, at : at + INNER_CHUNK], bias=down.bias * (at == 0)),
                mean[at : at + INNER_CHUNK],
            )
            for at in range(0, len(mean), INNER_CHUNK)
        ]
        weights = pack_feed_forward(self._smoothed(up, centre, scale), chunks)
        operands = _norm_operands(norm, centre, scale, TANH_GELU if tanh else EXACT_GELU)
        return self._own(VISION_FEED_FORWARD, x, *operands, weights, inner_scale)

    def attend(self, joined: Value, qkv: Linear, heads: int) -> Value:
        return self._own(VISION_ATTENTION, joined, _count(heads))

    def mix(self, parts: Sequence[Value], width: int, heads: int, mask: Value | None = None) -> Value:
        if mask:  # windows are small
            return super().mix(parts, width, heads, mask)
        joined = self.graph.op("Squeeze", self.graph.op("Concat", *parts, axis=-1), [0])
        return self.graph.op("Unsqueeze", self._own(VISION_ATTENTION, joined, _count(heads)), [0])

    def _linear(self, x: Value, norm: Norm | None, layer: Linear, addend: Operand) -> Value:
        centre, scale = self._smoothing(layer)
        weights = pack_linear(self._smoothed(layer, centre, scale))
        return self._own(VISION_LINEAR, x, *_norm_operands(norm, centre, scale), weights, addend)

    def _saturating_steps(self, weight: Floats) -> Floats:
        half_of = np.arange(SPAN) % QUAD // 2
        squares = np.square(weight).reshape(-1, SPAN) @ np.eye(2, dtype=np.float32)[half_of]
        longest = np.sqrt(squares.reshape(len(weight), -1).max(axis=1))
        return np.asarray(np.maximum(longest / WEIGHT_LENGTH, super()._saturating_steps(weight)))

    def _own(self, operator: Operator, *operands: Operand) -> Value:
        return self.graph.op(operator.name, *operands, domain=domain())


def _norm_operands(norm: Norm | None, centre: Floats, scale: Floats, gelu: Sequence[float] = ()) -> list[Floats]:
    """Its weights and biases, and the settings. Without a norm, the inputs are only smoothed."""
    smooth = (norm or Norm(np.ones_like(scale), np.zeros_like(scale), 1)).giving(centre, scale)
    settings = [norm is not None and not norm.rms, norm is not None, smooth.epsilon, *gelu]
    return [np.array([smooth.weight, smooth.bias], np.float32), np.array(settings, np.float32)]


def _count(number: int) -> Floats:
    """The operators read their sizes from shapes."""
    return np.empty((number, 0), np.float32)
