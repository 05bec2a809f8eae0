"""What `vlm inspect` tells about a decoder."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx

from vlm_pipeline.decoders.gguf.engine import GgufEngine
from vlm_pipeline.decoders.gguf.execution.scheduler import PREFILL_CHUNK
from vlm_pipeline.kernels.library import own_kernels


def describe(engine: GgufEngine) -> dict[str, Any]:
    file, runner, kv = engine.file, engine.runner, engine.runner.kv
    types = Counter(tensor.type.name for tensor in file.tensors.values())
    return {
        "path": str(file.path),
        "architecture": file.architecture,
        "tensors": ", ".join(f"{count} {name}" for name, count in types.most_common()),
        "vocabulary": engine.tokenizer.size,
        **asdict(engine.config),
        "context": engine.context_length,
        "batch_size": engine.batch_size,
        "provider": runner.provider,
        "kernels": own_kernels().description if runner.cpu else "none, as every layer is on the GPU",
        "gpu_layers": runner.gpu_layers,
        **({"gpu_attention": str(runner.gpu.attention)} if runner.gpu else {}),
        "file_bytes": file.nbytes,
        "weights_pool_bytes": sum(stage.graph.with_suffix(".data").stat().st_size for stage in runner.stages),
        "activations_pool_bytes": _activation_bytes(engine),
        "kv_per_token_bytes": kv.token_bytes,
        "state_per_sequence_bytes": kv.state_bytes,
        "kv_pool_in_use_bytes": kv.used_bytes,
        "kv_pool_limit_bytes": (kv.token_bytes * engine.context_length + kv.state_bytes) * engine.batch_size,
        "prefix_cache_limit_bytes": engine.scheduler.prefixes.capacity,
    }


def _activation_bytes(engine: GgufEngine) -> int:
    """An estimate of the largest step: a prefill chunk's feed-forward values, and a full batch's logits."""
    inner = engine.file.tensor("blk.0.ffn_up.weight").shape[0]
    return 4 * (PREFILL_CHUNK * (4 * inner + 3 * engine.config.width) + 2 * engine.batch_size * engine.tokenizer.size)


def to_dot(engine: GgufEngine) -> str:
    """A graph for each processor in use."""
    return "\n".join(_dot_of(stage.graph) for stage in engine.runner.stages)


def _dot_of(graph_path: Path) -> str:
    graph = onnx.load(graph_path, load_external_data=False).graph
    makers = {each.name: each.name for each in graph.input}
    makers |= {value: node.name for node in graph.node for value in node.output}
    edges = [(makers[value], node.name) for node in graph.node for value in node.input if value and value in makers]
    edges += [(makers[each.name], each.name) for each in graph.output]
    lines = [f"  {json.dumps(source)} -> {json.dumps(target)};" for source, target in dict.fromkeys(edges)]
    return "\n".join(["digraph decoder {", "  node [shape=box];", *lines, "}"])
