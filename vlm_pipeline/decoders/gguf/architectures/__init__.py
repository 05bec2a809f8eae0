"""The architectures that the engine runs, by their names in GGUF."""

from vlm_pipeline.decoders.gguf.architectures import llama, qwen2, qwen3, qwen35
from vlm_pipeline.decoders.gguf.architectures.base import Architecture
from vlm_pipeline.decoders.gguf.file import GgufFile
from vlm_pipeline.errors import ModelError

ARCHITECTURES = {
    "llama": llama.LLAMA,
    "qwen2": qwen2.QWEN2,
    "qwen2vl": qwen2.QWEN2_VL,
    "qwen3": qwen3.QWEN3,
    "qwen3vl": qwen3.QWEN3_VL,
    "qwen35": qwen35.QWEN35,
}


def architecture_of(file: GgufFile) -> Architecture:
    if file.architecture == "clip":
        raise ModelError(f"{file.path} is an mmproj. Pass it as --vision-encoder, and the decoder as --model.")
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r:.60}, which is not supported. "
            f"Use one of: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture]
