"""Keeps in float32 the layers that int8 would spoil, for encoders whose int8 answers nobody has checked."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from vlm_pipeline.encoders.vision_tower.calibration import report
from vlm_pipeline.encoders.vision_tower.layers import Layers, Rotary, Windows
from vlm_pipeline.encoders.vision_tower.weights import Linear, TransformerBlock
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.runtime.graph import Value

MAX_ERROR = 0.08  # just above the verified encoders, which are at 0.066 and 0.075
FALLBACK_SHARES = (0.125, 0.25, 0.5)  # of the layers, worst first; after these, all of them


class MixedLayers(Layers):
    """Quantised, but for the layers named in `kept`."""

    def __init__(self, quantised: Layers, kept: Collection[str] = ()) -> None:
        super().__init__(quantised.graph)
        self._quantised, self._plain, self._kept = quantised, Layers(quantised.graph), kept

    def add_attention(
        self,
        x: Value,
        block: TransformerBlock,
        heads: int,
        rotary: Rotary | None = None,
        windows: Windows | None = None,
    ) -> Value:
        return self._choose(block.qkv, lambda layers: layers.add_attention(x, block, heads, rotary, windows))

    def add_feed_forward(self, x: Value, block: TransformerBlock, *, tanh: bool) -> Value:
        return self._choose(block.down, lambda layers: layers.add_feed_forward(x, block, tanh=tanh))

    def add_gated_feed_forward(self, x: Value, block: TransformerBlock) -> Value:
        return self._choose(block.down, lambda layers: layers.add_gated_feed_forward(x, block))

    def projector(self, x: Value, layer: Linear) -> Value:
        return self._choose(layer, lambda layers: layers.projector(x, layer))

    def _choose(self, layer: Linear, apply: Callable[[Layers], Value]) -> Value:
        return apply(self._plain if layer.name in self._kept else self._quantised)


class ComparingLayers(MixedLayers):
    """Runs in float32, and adds an output for each layer: how far its quantised form is off on the same input."""

    def _choose(self, layer: Linear, apply: Callable[[Layers], Value]) -> Value:
        op, plain = self.graph.op, apply(self._plain)
        miss, size = (op("ReduceL2", x, [1]) for x in (op("Sub", apply(self._quantised), plain), plain))
        return report(self.graph, op("ReduceMean", op("Div", miss, op("Add", size, 1e-12))), layer.name, plain)


def embedding_error(rows: Floats, reference: Floats, width: int) -> float:
    """The mean distance of a token from its float32 self, as a share of its length. Of deepstack parts, the worst."""
    miss, size = (np.linalg.norm(x.reshape(len(x), -1, width), axis=2) for x in (rows - reference, reference))
    error = float((miss / (size + 1e-12)).mean(axis=0).max())
    return error if math.isfinite(error) else math.inf


def fallbacks(worst_first: Sequence[str]) -> Iterator[Sequence[str]]:
    """Ever more layers to keep in float32. A few steps only, since each compiles the encoder again."""
    for count in sorted({math.ceil(share * len(worst_first)) for share in FALLBACK_SHARES}):
        yield worst_first[:count]
