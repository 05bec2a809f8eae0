"""A tiny Qwen3-VL with random weights, made without torch."""

from tests.qwen_checkpoint import QWEN3_VL_2B, write_checkpoint
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.gguf_format.writer import write_joined
from vlm_pipeline.models.convert.conversion import convert
from vlm_pipeline.runtime.progress import silent


def tiny_checkpoint(folder, width=64, seed=0):
    text = {
        "vocab_size": 288,
        "hidden_size": width,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "rope_scaling": {"mrope_section": [6, 5, 5]},
    }
    vision = {
        "depth": 4,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": width,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [1],
    }
    changes = {"text_config": text, "vision_config": vision}
    return write_checkpoint(folder, QWEN3_VL_2B | {key: QWEN3_VL_2B[key] | changes[key] for key in changes}, seed)


def tiny_pair(folder, **settings):
    """The paths of a decoder and its mmproj."""
    convert(tiny_checkpoint(folder / "checkpoint", **settings), folder, "q8_0", silent)
    return folder / "decoder.gguf", folder / "mmproj.gguf"


def copy_gguf(source, target, metadata=None, keep=lambda name: True):
    """A copy with other metadata, or only some tensors."""
    file = GgufFile(source)
    file.metadata |= metadata or {}
    file.tensors = {name: tensor for name, tensor in file.tensors.items() if keep(name)}
    write_joined(target, file)
    return target
