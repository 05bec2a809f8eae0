"""What sets one architecture apart from the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from vlm_pipeline.decoders.gguf.graph.builder import GraphBuilder
from vlm_pipeline.runtime.graph import Value


@dataclass(frozen=True, kw_only=True)
class Architecture:
    # Mixes tokens, and adds that to its input. It also takes the layer's prefix, such as "blk.3".
    mixer: Callable[[GraphBuilder, Value, str], Value]
    feed_forward_norm: str = "ffn_norm"
    # How M-RoPE deals its frequencies to time, height and width.
    mrope: Literal["sections", "interleaved"] | None = None


def attention(net: GraphBuilder, x: Value, block: str, *, interleaved: bool = False, qk_norm: bool = False) -> Value:
    attended = net.attend(project_qkv(net, x, block), interleaved=interleaved, norms_of=block if qk_norm else None)
    return project_out(net, attended, block, x)


def project_qkv(net: GraphBuilder, x: Value, block: str, query_size: int | None = None) -> Value:
    """Queries, keys and values of the normalised input, joined on the last axis."""
    config = net.config
    queries, keys = query_size or config.heads * config.head_size, config.kv_heads * config.head_size
    layers = {f"{block}.attn_q": queries, f"{block}.attn_k": keys, f"{block}.attn_v": keys}
    return net.linear(x, config.width, net.stored_as(f"{block}.attn_qkv", layers), norm=f"{block}.attn_norm")


def project_out(net: GraphBuilder, attended: Value, block: str, residual: Value) -> Value:
    inputs = net.config.heads * net.config.head_size
    return net.linear(attended, inputs, {f"{block}.attn_output": net.config.width}, residual=residual)
