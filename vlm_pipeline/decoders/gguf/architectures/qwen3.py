"""Qwen3 and the decoder of Qwen3-VL: each head's queries and keys are normalised."""

from vlm_pipeline.decoders.gguf.architectures.base import Architecture, project_out, project_qkv
from vlm_pipeline.decoders.gguf.builder import Builder
from vlm_pipeline.runtime.graph import Value


def _attention(net: Builder, x: Value, block: str) -> Value:
    sizes = [heads * net.shape.head_size for heads in (net.shape.heads, net.shape.kv_heads, net.shape.kv_heads)]
    queries, keys, values = net.split(project_qkv(net, x, block), sizes)
    queries = net.head_norm(queries, f"{block}.attn_q_norm")
    keys = net.head_norm(keys, f"{block}.attn_k_norm")
    return project_out(net, net.attend([queries, keys, values]), block)


QWEN3 = Architecture(mixer=_attention)
QWEN3_VL = Architecture(mixer=_attention, mrope="interleaved")
