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


class QuantisedLayers(Layers):
    def __init__(self, graph: Graph, ranges: Mapping[str, Range], saturates: bool) -> None:
        """A CPU that `saturates` adds each two neighbouring products in 16 bits."""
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
        reach = np.abs(layer.weight).max(axis=1)
        if self._saturates:
            # 255 * 128 fits in 16 bits, so two neighbours' codes may add up to 128. It costs a third of a bit.
            pairs = layer.weight[:, :-1:2] + layer.weight[:, 1::2]
            reach = np.maximum(reach, np.abs(pairs).max(axis=1, initial=0))
        steps = np.maximum(reach, SMALLEST_STEP) / 127
        codes = np.rint(layer.weight / steps[:, None])
        bias = layer.bias + (layer.weight - codes * steps[:, None]) @ mean_input
        return Int8Weights(codes.T.astype(np.int8), steps, bias)
