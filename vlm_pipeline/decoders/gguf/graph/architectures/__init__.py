"""The architectures that the engine runs, by their names in GGUF."""

from functools import partial

from vlm_pipeline.decoders.gguf.graph.architectures.base import Architecture, attention
from vlm_pipeline.decoders.gguf.graph.architectures.qwen35 import QWEN35
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile

ARCHITECTURES = {
    # GGUF stores this architecture's queries and keys with each rotated pair side by side.
    "llama": Architecture(mixer=partial(attention, interleaved=True)),
    "qwen2": Architecture(mixer=attention),
    "qwen2vl": Architecture(mixer=attention, mrope="sections"),
    "qwen3": Architecture(mixer=partial(attention, qk_norm=True)),
    "qwen3vl": Architecture(mixer=partial(attention, qk_norm=True), mrope="interleaved"),
    "qwen35": QWEN35,
}


def architecture_of(file: GgufFile) -> Architecture:
    if file.architecture == "clip":
        raise ModelError(f"{file.path} is an mmproj. Pass it as [[vision_encoder]], and the decoder as [[model]].")
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r:.60}, which is not supported. "
            f"Use one of: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture]
