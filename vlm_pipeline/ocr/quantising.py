"""Rewrites the recogniser's graph so that vlm's 8-bit kernels do most of its arithmetic.

Most of the time goes to pairs of 1x1 convolutions with a GELU between them. With a row for each pixel, such a pair is
a transformer's feed-forward layer, for which there is a kernel. So is there for the product with the dictionary.

Exporters spell the same graph in many ways. ONNX Runtime's optimiser first brings it to one form, and layers are then
found by their operators and shapes, never by name. Whatever is not recognised stays in float32.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from vlm_pipeline.encoders.vision_tower.calibration import Range
from vlm_pipeline.encoders.vision_tower.fused import FusedLayers
from vlm_pipeline.encoders.vision_tower.weights import Linear
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.kernels.vision.packing import PANEL_COLUMNS
from vlm_pipeline.runtime.graph import Graph, Value
from vlm_pipeline.runtime.sessions import FATAL_ONLY

MIN_CLASSES = 1000  # Only the product with the dictionary is this wide.
IMPOSSIBLE = -1e4  # The logit of a class that is only padding.


@dataclass(frozen=True)
class _Perceptron:
    """down(gelu(up(x))) at each pixel, perhaps added to x. A layer is named after the value that it takes."""

    up: Linear
    down: Linear
    is_residual: bool
    output: str


@dataclass(frozen=True)
class _Classifier:
    """The product that gives each frame's logits."""

    layer: Linear
    is_transposed: bool  # Its input has the features before the frames.
    output: str


def quantise(source: Path, target: Path, samples: Iterable[Floats], *, saturates: bool) -> None:
    """Write the 8-bit form of `source`. The `samples` are inputs that show each channel's range."""
    model = _optimised(source)
    structure = _Structure(model.graph)
    perceptrons, classifiers = list(structure.perceptrons()), list(structure.classifiers())
    channel_axes = {layer.name: 1 for each in perceptrons for layer in (each.up, each.down)}
    channel_axes |= {each.layer.name: 1 if each.is_transposed else 2 for each in classifiers}
    ranges = _measure(model, channel_axes, samples)
    opset = next(each.version for each in model.opset_import if not each.domain)
    with Graph(target, opset=opset, single_file=True) as graph:
        copier = _Copier(graph, FusedLayers(graph, ranges, saturates), structure)
        found: list[_Perceptron | _Classifier] = [*perceptrons, *classifiers]
        copier.copy(model.graph, {each.output: each for each in found})


def _settings(level: Any) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = level
    return settings


def _optimised(source: Path) -> onnx.ModelProto:
    """The graph with its constants folded and its activations fused, in a form that suits any processor."""
    with TemporaryDirectory() as folder:
        settings = _settings(ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
        settings.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        ort.InferenceSession(source, settings, ["CPUExecutionProvider"])
        return onnx.load(settings.optimized_model_filepath)


def _measure(model: onnx.ModelProto, channel_axes: dict[str, int], samples: Iterable[Floats]) -> dict[str, Range]:
    """The range of each channel of these values, and of the zeros that will pad them."""
    measuring = onnx.ModelProto()
    measuring.CopyFrom(model)
    measuring.graph.output.extend(onnx.ValueInfoProto(name=name) for name in channel_axes)
    settings = _settings(ort.GraphOptimizationLevel.ORT_DISABLE_ALL)
    session = ort.InferenceSession(measuring.SerializeToString(), settings, ["CPUExecutionProvider"])
    figures: dict[str, list[Floats]] = {name: [] for name in channel_axes}
    for sample in samples:
        values = session.run(list(channel_axes), {model.graph.input[0].name: sample})
        for (name, axis), value in zip(channel_axes.items(), values, strict=True):
            channels = np.moveaxis(value, axis, 0).reshape(value.shape[axis], -1)
            figures[name].append(np.array([channels.min(1), channels.max(1), channels.mean(1)]))
    ranges = {}
    for name, each in figures.items():
        lows, highs, means = np.stack(each, 1)
        ranges[name] = Range(_padded(lows.min(0)), _padded(highs.max(0)), _padded(means.mean(0)))
    return ranges


def _padded(array: Floats, value: float = 0) -> Floats:
    """With every side a whole number of the kernels' panels."""
    return np.pad(array, [(0, -size % PANEL_COLUMNS) for size in array.shape], constant_values=value)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


class _Structure:
    """Finds the layers that have a kernel."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.constants: dict[str, NDArray[Any]] = {
            each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer
        }
        self.producers = {name: node for node in graph.node for name in node.output}
        self._nodes = list(graph.node)

    def perceptrons(self) -> Iterator[_Perceptron]:
        for node in self._nodes:
            down = self._pointwise(node)
            gelu = self.producers.get(down.name) if down else None
            if not down or not gelu or gelu.op_type != "Gelu" or _attributes(gelu).get("approximate") == b"tanh":
                continue
            up = self._pointwise(self.producers.get(gelu.input[0]))
            if not up or any(size % PANEL_COLUMNS for size in (*up.weight.shape, len(down.bias))):
                continue
            addition = next((each for each in self._additions(node.output[0]) if up.name in each.input), None)
            yield _Perceptron(up, down, addition is not None, (addition or node).output[0])

    def classifiers(self) -> Iterator[_Classifier]:
        for node in self._nodes:
            if node.op_type not in ("MatMul", "FusedMatMul") or node.input[1] not in self.constants:
                continue
            weight, settings = self.constants[node.input[1]], _attributes(node)
            is_transposed = bool(settings.pop("transA", 0))
            is_plain = settings.pop("alpha", 1) == 1 and not any(settings.values())
            if not is_plain or weight.ndim != 2 or weight.shape[1] < MIN_CLASSES:
                continue
            for addition in self._additions(node.output[0]):
                for bias in (self.constants[name] for name in addition.input if name in self.constants):
                    yield _Classifier(Linear(node.input[0], weight.T, bias.ravel()), is_transposed, addition.output[0])

    def _additions(self, name: str) -> list[onnx.NodeProto]:
        return [node for node in self._nodes if node.op_type == "Add" and name in node.input]

    def _pointwise(self, node: onnx.NodeProto | None) -> Linear | None:
        """A plain 1x1 convolution, as a linear layer."""
        if not node or node.op_type != "Conv" or not all(name in self.constants for name in node.input[1:]):
            return None
        settings = _attributes(node)
        weight, *bias = (self.constants[name] for name in node.input[1:])
        is_dense = settings.get("group", 1) == 1 and set(settings.get("strides", [1])) == {1}
        if weight.shape[2:] != (1, 1) or not is_dense or any(settings.get("pads", [])):
            return None
        return Linear(node.input[0], weight[:, :, 0, 0], bias[0] if bias else np.zeros(len(weight), np.float32))


def _needed(graph: onnx.GraphProto, replaced: dict[str, _Perceptron | _Classifier]) -> list[onnx.NodeProto]:
    """The nodes that the output still depends on, in order."""
    wanted, nodes = {graph.output[0].name}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            nodes.append(node)
            match replaced.get(node.output[0]):
                case _Perceptron(up=layer) | _Classifier(layer=layer):
                    wanted.add(layer.name)
                case None:
                    wanted.update(filter(None, node.input))
    return nodes[::-1]


class _Copier:
    """Writes what the output depends on, with kernels in place of the layers that were found."""

    def __init__(self, graph: Graph, layers: FusedLayers, structure: _Structure) -> None:
        self._graph = graph
        self._layers = layers
        self._structure = structure
        self._copies: dict[str, Value] = {"": ""}

    def copy(self, source: onnx.GraphProto, replaced: dict[str, _Perceptron | _Classifier]) -> None:
        self._copies[source.input[0].name] = self._graph.input("pixels", np.float32, [1, 3, "height", "width"])
        for node in _needed(source, replaced):
            match replaced.get(node.output[0]):
                case _Perceptron() as found:
                    outputs = [self._perceptron(found)]
                case _Classifier() as found:
                    outputs = [self._classifier(found)]
                case None:
                    operands = [self._structure.constants.get(name, self._copies.get(name)) for name in node.input]
                    wanted = [bool(name) for name in node.output]
                    outputs = self._graph.node(node.op_type, operands, wanted, domain=node.domain, **_attributes(node))
            self._copies.update(zip(filter(None, node.output), outputs, strict=True))
        [output] = source.output
        shape = [f"size{axis}" for axis in range(len(output.type.tensor_type.shape.dim))]
        self._graph.output(self._copies[output.name], "probabilities", shape)

    def _perceptron(self, found: _Perceptron) -> Value:
        op, up, down = self._graph.op, found.up, found.down
        pixels = op("Transpose", self._copies[up.name], perm=[0, 2, 3, 1])
        rows = op("Reshape", pixels, [-1, up.weight.shape[1]])
        if found.is_residual:
            rows = self._layers.add_perceptron(rows, None, up, down, tanh=False)
        else:
            rows = self._layers.projector(self._graph.contrib("Gelu", self._layers.projector(rows, up)), down)
        shape = op("Concat", op("Slice", op("Shape", pixels), [0], [3]), [len(down.bias)], axis=0)
        return op("Transpose", op("Reshape", rows, shape), perm=[0, 3, 1, 2])

    def _classifier(self, found: _Classifier) -> Value:
        op, frames = self._graph.op, self._copies[found.layer.name]
        layer = Linear(found.layer.name, _padded(found.layer.weight), _padded(found.layer.bias, IMPOSSIBLE))
        if found.is_transposed:
            frames = op("Transpose", frames, perm=[0, 2, 1])
        features = found.layer.weight.shape[1]
        rows = op("Pad", op("Reshape", frames, [-1, features]), [0, 0, 0, -features % PANEL_COLUMNS])
        return op("Reshape", self._layers.projector(rows, layer), [1, -1, len(layer.bias)])
