"""A GGUF file's layers to an ONNX graph, cached on disk. A model that is split has one for each processor."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

from vlm_pipeline import __version__
from vlm_pipeline.decoders.gguf.config import DecoderConfig
from vlm_pipeline.decoders.gguf.graph.architectures import architecture_of
from vlm_pipeline.decoders.gguf.graph.builder import GraphBuilder
from vlm_pipeline.decoders.gguf.graph.cpu_builder import CpuBuilder
from vlm_pipeline.decoders.gguf.graph.gpu_builder import GpuBuilder
from vlm_pipeline.decoders.gguf.graph.lora import Adapter
from vlm_pipeline.decoders.gguf.graph.matmul import Target, join
from vlm_pipeline.decoders.gguf.graph.paged_attention import PagedAttention, PlainAttention
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.library import own_kernels, source_digest
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.progress import Progress, silent
from vlm_pipeline.storage.cache import derived, derived_root, digest, discard_oldest

GRAPH_VERSION = 6  # raise when the graph changes, so that cached ones are rebuilt
GRAPH = "decoder.onnx"
KEPT_PARTS = 4  # free memory varies, and with it the split
ROWS, ROWS_LEFT = "rows", "rows_left"  # the input, and the output of a graph that stops before the last layer


def compile_decoder(
    file: GgufFile, adapter: Adapter | None = None, progress: Progress = silent, *, stop: int | None = None
) -> Path:
    """For the CPU: all layers, or those before `stop`."""
    target = Target.OWN if own_kernels().library else Target.PORTABLE
    layers, kernels = range(stop or DecoderConfig.of(file).layers), target == Target.OWN and source_digest()
    return _compile(
        file, adapter, layers, target.value, kernels, lambda graph: CpuBuilder(graph, file, adapter, target), progress
    )


def compile_for_gpu(
    file: GgufFile, adapter: Adapter | None, progress: Progress, first: int, target: Target, attention: PagedAttention
) -> Path:
    """The layers from `first` on, and the output head."""
    layers = range(first, DecoderConfig.of(file).layers)
    name = target.value + ("-plain" if isinstance(attention, PlainAttention) else "")

    def builder(graph: Graph) -> GraphBuilder:
        return GpuBuilder(graph, file, adapter, target, attention)

    return _compile(file, adapter, layers, name, attention.dtype, builder, progress)


def _compile(
    file: GgufFile,
    adapter: Adapter | None,
    layers: range,
    name: str,
    variant: object,
    builder: Callable[[Graph], GraphBuilder],
    progress: Progress,
) -> Path:
    def build(folder: Path) -> None:
        with Graph(folder / GRAPH) as graph:
            _build(builder(graph), layers, progress)
        if adapter:
            adapter.check_all_applied(tuple(elsewhere))
        discard_oldest(folder.parent, "decoder-*-part-*", KEPT_PARTS)

    architecture_of(file)
    count = DecoderConfig.of(file).layers
    elsewhere = [f"blk.{layer}." for layer in range(count) if layer not in layers]
    name += f"-part-{layers.start}-{layers.stop}" if elsewhere else ""
    name += f"-{digest(adapter.file.path.resolve())}" if adapter else ""
    elsewhere += ["output."] if layers.stop < count else []
    sources = (file.identity, adapter and adapter.file.identity)
    key = digest(GRAPH_VERSION, __version__, ort.__version__, variant, layers, sources)
    return derived(derived_root(file.path) / f"decoder-{name}", key, build) / GRAPH


def _build(net: GraphBuilder, layers: range, progress: Progress) -> None:
    graph, config, architecture = net.graph, net.config, architecture_of(net.file)
    parts = 1 + max(config.deepstack - layers.start, 0)
    x = graph.input(ROWS, np.float32, ["batch", "tokens", parts * config.width])
    wanted = graph.input("wanted", np.int64, ["kept"])
    graph.scope = f"blk.{layers.start}/"
    x, *deepstack = net.split(x, [config.width] * parts) if parts > 1 else [x]
    for layer in layers:
        progress("Compiling the decoder", layer / config.layers)
        block, graph.scope = f"blk.{layer}", f"blk.{layer}/"
        x = architecture.mixer(net, x, block)
        if layer == config.layers - 1:
            # Tokens no longer mix, so the rest is only computed where logits are wanted.
            x, *deepstack = [graph.op("Gather", value, wanted, axis=1) for value in (x, *deepstack[:1])]
        x = net.add_feed_forward(x, block, architecture.feed_forward_norm)
        if deepstack:
            x = graph.op("Add", x, deepstack.pop(0))
        net.check_all_used(f"{block}.")
    if layers.stop < config.layers:
        graph.output(join(graph, [x, *deepstack]), ROWS_LEFT, ["batch", "tokens", (1 + len(deepstack)) * config.width])
        return
    graph.scope = "head/"
    hidden = net.norm(x, "output_norm")
    head = "output" if "output.weight" in net.file.tensors else "token_embd"
    vocabulary = net.file.tensor("token_embd.weight", None, config.width).shape[0]
    graph.output(net.linear(hidden, config.width, {head: vocabulary}), "logits", ["batch", "kept", vocabulary])
    net.check_all_used("output")
    graph.output(graph.op("Identity", hidden), "hidden", ["batch", "kept", config.width])
