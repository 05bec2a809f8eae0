"""A GGUF file to an ONNX graph, cached on disk."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from vlm_pipeline import __version__
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.decoders.gguf.graph.builder import GraphBuilder
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.matmul import Target
from vlm_pipeline.gguf_format.blocks import HALF_TYPES
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.library import own_kernels, source_digest
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.storage.cache import derived, derived_root, digest

GRAPH_VERSION = 3  # raise when the graph changes, so that cached ones are rebuilt
GRAPH = "decoder.onnx"
HEAD = "head/"


def layer_scope(layer: int) -> str:
    return f"blk.{layer}/"


def compile_decoder(
    file: GgufFile, adapter: Adapter | None = None, progress: Progress = silent, *, for_gpu: bool = False
) -> Path:
    def build(folder: Path) -> None:
        with Graph(folder / GRAPH) as graph:
            _build(GraphBuilder(graph, file, adapter, target), progress)
        if adapter:
            adapter.check_all_applied()

    architecture_of(file)
    target = _target(file, for_gpu)
    name = f"decoder-{target.value}" + (f"-{digest(adapter.file.path.resolve())}" if adapter else "")
    kernels = (ort.__version__, target == Target.OWN and source_digest())
    key = digest(GRAPH_VERSION, __version__, kernels, file.identity, adapter and adapter.file.identity)
    return derived(derived_root(file.path) / name, key, build) / GRAPH


def _target(file: GgufFile, for_gpu: bool) -> Target:
    if not for_gpu:
        return Target.OWN if own_kernels().library else Target.PORTABLE
    # Only 16-bit floats compile differently for a GPU; other files share the portable graph.
    return Target.GPU if any(tensor.type in HALF_TYPES for tensor in file.tensors.values()) else Target.PORTABLE


def _build(net: GraphBuilder, progress: Progress) -> None:
    graph, config, architecture = net.graph, net.config, architecture_of(net.file)
    x = graph.input("rows", np.float32, ["batch", "tokens", config.row_width])
    wanted = graph.input("wanted", np.int64, ["kept"])
    graph.scope = layer_scope(0)
    x, *deepstack = net.split(x, [config.width] * (1 + config.deepstack)) if config.deepstack else [x]
    for layer in range(config.layers):
        progress("Compiling the decoder", layer / config.layers)
        block, graph.scope = f"blk.{layer}", layer_scope(layer)
        x = graph.op("Add", x, architecture.mixer(net, net.norm(x, f"{block}.attn_norm"), block))
        if layer == config.layers - 1:
            # Tokens no longer mix, so the rest is only computed where logits are wanted.
            x, *deepstack = [graph.op("Gather", value, wanted, axis=1) for value in (x, *deepstack[:1])]
        x = graph.op("Add", x, net.feed_forward(net.norm(x, f"{block}.{architecture.feed_forward_norm}"), block))
        if deepstack:
            x = graph.op("Add", x, deepstack.pop(0))
        net.check_all_used(f"{block}.")
    graph.scope = HEAD
    hidden = net.norm(x, "output_norm")
    head = "output" if "output.weight" in net.file.tensors else "token_embd"
    vocabulary = net.file.tensor("token_embd.weight", None, config.width).shape[0]
    graph.output(net.linear(hidden, config.width, {head: vocabulary}), "logits", ["batch", "kept", vocabulary])
    net.check_all_used("output")
    graph.output(graph.op("Identity", hidden), "hidden", ["batch", "kept", config.width])
