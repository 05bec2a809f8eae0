"""How a layer's weights become 8-bit codes, whichever operators then multiply by them.

A few channels of a vision transformer are far larger than the rest, and plain quantisation rounds the rest
away. So, as in SmoothQuant, each channel is first centred and scaled by its measured range, and the neighbouring
weights absorb the change. Activations are still quantised dynamically, so an unusual image is never clipped.
"""

from collections.abc import Mapping

import numpy as np

from vlm_pipeline.encoders.vision_tower.calibration import Range
from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.weights import Linear
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.kernels.vision.packing import Int8Weights
from vlm_pipeline.runtime.graph import Graph

SMALLEST_STEP = 1e-20
GELU_FLOOR = 0.17  # GELU is never below minus this


class QuantisedLayers(Layers):
    def __init__(self, graph: Graph, ranges: Mapping[str, Range], saturates: bool) -> None:
        """A CPU that `saturates` adds neighbouring products in 16 bits."""
        super().__init__(graph)
        self._ranges = ranges
        self._saturates = saturates

    def _smoothing(self, layer: Linear) -> tuple[Floats, Floats]:
        """A centre and scale for each input that share its rounding error evenly with its weights."""
        seen = self._ranges[layer.name]
        centre = ((seen.low + seen.high) / 2).astype(np.float32)
        return centre, np.sqrt(seen.reach(centre) / np.maximum(np.linalg.norm(layer.weight, axis=0), 1e-5))

    def _smoothed(self, layer: Linear, centre: Floats, scale: Floats) -> Int8Weights:
        return self._quantised(layer.taking(centre, scale), (self._ranges[layer.name].mean - centre) / scale)

    def _quantised(self, layer: Linear, mean_input: Floats) -> Int8Weights:
        """The bias cancels the rounding's average effect."""
        steps = np.abs(layer.weight).max(axis=1).clip(SMALLEST_STEP) / 127
        if self._saturates:
            steps = np.maximum(steps, self._saturating_steps(layer.weight))
        codes = np.rint(layer.weight / steps[:, None])
        bias = layer.bias + (layer.weight - codes * steps[:, None]) @ mean_input
        return Int8Weights(codes.T.astype(np.int8), steps, bias)

    def _saturating_steps(self, weight: Floats) -> Floats:
        """For each output, the finest step at which no 16-bit sum overflows.

        255 * 128 fits in 16 bits, so two neighbours' codes may add up to 128. It costs a third of a bit.
        """
        return np.asarray(np.abs(weight[:, :-1:2] + weight[:, 1::2]).max(axis=1, initial=0) / 127)
