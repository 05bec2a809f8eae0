"""Measures what each linear layer receives, channel by channel, on sample images."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.encoders.vision_tower.weights import Linear
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.runtime.graph import Graph, Value
from vlm_pipeline.runtime.sessions import Session

SMALLEST_REACH = 1e-3


@dataclass(frozen=True)
class Range:
    low: Floats
    high: Floats
    mean: Floats

    def reach(self, centre: Floats) -> Floats:
        """How far each channel strays from `centre`."""
        return np.asarray(np.maximum(self.high - centre, centre - self.low).clip(SMALLEST_REACH), np.float32)


def output_of(layer: Linear) -> str:
    return f"{layer.name}.output"


class MeasuringLayers(Layers):
    """Adds an output for each linear layer's input, under the layer's name."""

    def linear(self, x: Value, layer: Linear) -> Value:
        return super().linear(self._measure(x, layer.name), layer)

    def projector(self, x: Value, layer: Linear) -> Value:
        return self.linear(x, layer)

    def attend(self, joined: Value, qkv: Linear, heads: int) -> Value:
        return super().attend(self._measure(joined, output_of(qkv)), qkv, heads)

    def _measure(self, x: Value, name: str) -> Value:
        rows = [self.graph.op(kind, x, [0]) for kind in ("ReduceMin", "ReduceMax", "ReduceMean")]
        return report(self.graph, self.graph.op("Concat", *rows, axis=0), name, x)


def report(graph: Graph, figures: Value, name: str, x: Value) -> Value:
    """Make a matrix of `figures` about `x` an output, and return an `x` that has to wait for them.

    Otherwise the runtime computes all figures last, and keeps every layer's activations until then.
    """
    graph.output(figures, name, [f"{name}.rows", f"{name}.columns"])
    return graph.op("Reshape", x, graph.op("Mul", graph.op("Shape", name), [0]))  # 0 keeps a dimension


def measure(session: Session, feeds: Iterable[Mapping[str, Any]]) -> dict[str, Range]:
    names = [each.name for each in session.get_outputs()][:-1]  # the last is the embeddings
    runs = [session.run(names, each) for each in feeds]
    stacks = {name: np.stack(results) for name, *results in zip(names, *runs, strict=True)}
    return {name: Range(s[:, 0].min(0), s[:, 1].max(0), s[:, 2].mean(0)) for name, s in stacks.items()}
