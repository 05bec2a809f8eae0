"""Chooses the fastest attention that a GPU computes correctly for a model's head sizes."""

from functools import cache, partial
from typing import Any

import numpy as np

from vlm_pipeline.decoders.gguf.execution.gpu_pool import GpuPool
from vlm_pipeline.decoders.gguf.graph.paged_attention import (
    PAGE,
    FusedAttention,
    PagedAttention,
    PlainAttention,
    TokenwiseAttention,
)
from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime.fair_lock import GPU_LOCK
from vlm_pipeline.runtime.gpu import (
    CHECKED_TOKENS,
    agrees,
    has_float16,
    nodes_on_cpu,
    open_small_graph,
    passes,
    reference_attention,
)
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import runtime_errors

KINDS: tuple[type[PagedAttention], ...] = (FusedAttention, TokenwiseAttention, PlainAttention)
POOLS = ("keys", "values")


@cache
def checked_attention(provider: str, heads: int, kv_heads: int, head_size: int) -> PagedAttention:
    dtype = np.float16 if has_float16(provider) else np.float32
    for kind in KINDS:
        if passes(partial(_is_right, provider, attention := kind(heads, kv_heads, head_size, dtype))):
            return attention
    raise VlmError(f"{provider} gets attention wrong here. Update the GPU's driver, or use [[device=cpu]].")


def _is_right(provider: str, attention: PagedAttention) -> bool:
    """A prompt, and then one more token."""
    counts, random = (attention.heads, attention.kv_heads, attention.kv_heads), np.random.default_rng(0)
    shapes = [(CHECKED_TOKENS + 1, count, attention.head_size) for count in counts]
    parts: list[Any] = [random.standard_normal(shape).astype(attention.dtype) for shape in shapes]

    def build(graph: Graph) -> None:
        attention.declare(graph)
        inputs = [
            graph.input(name, attention.dtype, ["batch", "tokens", part[0].size])
            for name, part in zip("qkv", parts, strict=True)
        ]
        pools = [graph.input(name, attention.dtype, attention.pool_shape) for name in POOLS]
        shape: list[int | str] = ["batch", "tokens", parts[0][0].size]
        graph.output(attention.attend(graph, inputs, pools), "attended", shape, attention.dtype)

    session, expected = open_small_graph(provider, build), reference_attention(*parts, causal=True)
    pool = GpuPool(provider, dict.fromkeys(POOLS, (PAGE, attention.kv_heads, attention.head_size)), attention.dtype, 2)
    for start, stop in ((0, CHECKED_TOKENS), (CHECKED_TOKENS, CHECKED_TOKENS + 1)):
        feeds = attention.feeds(np.array([[1]], np.int32), np.array([start], np.int32), stop - start)
        feeds |= {name: part[start:stop].reshape(1, stop - start, -1) for name, part in zip("qkv", parts, strict=True)}
        with GPU_LOCK, runtime_errors("checking the GPU", provider):
            binding = session.io_binding()
            for name, array in feeds.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("attended")
            pool.bind(binding)
            session.run_with_iobinding(binding)
            if not agrees(binding.get_outputs()[0].numpy()[0], expected[start:stop]):
                return False
    return not nodes_on_cpu(session)
