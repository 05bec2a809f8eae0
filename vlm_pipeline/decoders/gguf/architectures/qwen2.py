"""Qwen2 and Qwen2.5, and the decoders of their vision models."""

from vlm_pipeline.decoders.gguf.architectures.base import Architecture, project_out, project_qkv
from vlm_pipeline.decoders.gguf.builder import Builder
from vlm_pipeline.runtime.graph import Value


def _attention(net: Builder, x: Value, block: str) -> Value:
    return project_out(net, net.attend(project_qkv(net, x, block)), block)


QWEN2 = Architecture(mixer=_attention)
QWEN2_VL = Architecture(mixer=_attention, mrope="sections")
