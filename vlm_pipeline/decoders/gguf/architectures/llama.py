"""Llama and its kin, SmolLM among them."""

from vlm_pipeline.decoders.gguf.architectures.base import Architecture, project_out, project_qkv
from vlm_pipeline.decoders.gguf.builder import Builder
from vlm_pipeline.runtime.graph import Value


def _attention(net: Builder, x: Value, block: str) -> Value:
    # GGUF stores this architecture's queries and keys with each rotated pair side by side.
    return project_out(net, net.attend(project_qkv(net, x, block), interleaved=True), block)


LLAMA = Architecture(mixer=_attention)
