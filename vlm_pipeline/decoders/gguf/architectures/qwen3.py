"""Qwen3 and the decoder of Qwen3-VL: each head's queries and keys are normalised."""

from vlm_pipeline.decoders.gguf.architectures.base import Architecture, project_out, project_qkv
from vlm_pipeline.decoders.gguf.builder import Builder
from vlm_pipeline.runtime.graph import Value


def _attention(net: Builder, x: Value, block: str) -> Value:
    return project_out(net, net.attend(project_qkv(net, x, block), norms_of=block), block)


QWEN3 = Architecture(mixer=_attention)
QWEN3_VL = Architecture(mixer=_attention, mrope="interleaved")
