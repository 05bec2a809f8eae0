"""The weights of a vision transformer's blocks, under llama.cpp's names."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm
from vlm_pipeline.gguf_format.reader import GgufFile


@dataclass(frozen=True, kw_only=True)
class TransformerBlock:
    attention_norm: Norm
    qkv: Linear
    out: Linear
    feed_forward_norm: Norm
    up: Linear  # with a gate, the gate's outputs come first
    down: Linear


def read_blocks(file: GgufFile, epsilon: float, *, rms: bool = False) -> Iterator[TransformerBlock]:
    """One at a time, so that an encoder is never in memory whole."""
    for index in range(file.get("clip.vision.block_count", int)):
        block = f"v.blk.{index}"
        attention_norm = Norm.read(file, f"{block}.ln1", epsilon, rms=rms)
        qkv = ["qkv"] if f"{block}.attn_qkv.weight" in file.tensors else ["q", "k", "v"]
        gate = [f"{block}.ffn_gate"] if f"{block}.ffn_gate.weight" in file.tensors else []
        up, down = f"{block}.ffn_up", f"{block}.ffn_down"
        if file.tensor(f"{up}.weight").shape[-1] != len(attention_norm.weight):  # swapped in early mmproj files
            up, down = down, up
        yield TransformerBlock(
            attention_norm=attention_norm,
            qkv=Linear.read(file, *(f"{block}.attn_{part}" for part in qkv)),
            out=_scaled(file, f"{block}.attn_out", f"{block}.ls1.weight"),
            feed_forward_norm=Norm.read(file, f"{block}.ln2", epsilon, rms=rms),
            up=Linear.read(file, *gate, up),
            down=_scaled(file, down, f"{block}.ls2.weight"),
        )


def _scaled(file: GgufFile, name: str, scale: str) -> Linear:
    """The layer, with the layer scale that follows it, if any, folded in."""
    layer = Linear.read(file, name)
    if scale not in file.tensors:
        return layer
    gain = file.tensor(scale, len(layer.bias)).floats()
    return Linear(name, layer.weight * gain[:, None], layer.bias * gain)
