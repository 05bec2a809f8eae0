"""A vision transformer's weights under llama.cpp's names, and the rewrites that leave their function unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.vision.packing import PANEL_COLUMNS


@dataclass(frozen=True)
class Linear:
    name: str
    weight: Floats  # (outputs, inputs)
    bias: Floats

    @classmethod
    def read(cls, file: GgufFile, *names: str) -> "Linear":
        """One layer, or several with the same input as one."""
        weights = [file.tensor(f"{name}.weight").floats() for name in names]
        biases = [_bias(file, name, len(weight)) for name, weight in zip(names, weights, strict=True)]
        weight = np.concatenate(weights)
        return cls(names[0], weight.reshape(len(weight), -1), np.concatenate(biases))

    def giving(self, centre: Floats, scale: Floats) -> "Linear":
        """The layer that gives (y - centre) / scale in place of y."""
        return replace(self, weight=self.weight / scale[:, None], bias=(self.bias - centre) / scale)

    def taking(self, centre: Floats, scale: Floats) -> "Linear":
        """The layer that takes (x - centre) / scale in place of x."""
        return replace(self, weight=self.weight * scale, bias=self.bias + self.weight @ centre)


@dataclass(frozen=True)
class Norm:
    weight: Floats
    bias: Floats
    epsilon: float
    rms: bool = False  # scales without centring

    @classmethod
    def read(cls, file: GgufFile, name: str, epsilon: float, *, rms: bool = False) -> "Norm":
        weight = file.tensor(f"{name}.weight").floats()
        return cls(weight, _bias(file, name, len(weight)), epsilon, rms)

    def giving(self, centre: Floats, scale: Floats) -> "Norm":
        return replace(self, weight=self.weight / scale, bias=(self.bias - centre) / scale)


def _bias(file: GgufFile, name: str, size: int) -> Floats:
    return file.tensor(f"{name}.bias", size).floats() if f"{name}.bias" in file.tensors else np.zeros(size, np.float32)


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
        widening, narrowing = _padded(Linear.read(file, *gate, up), _scaled(file, down, f"{block}.ls2.weight"))
        yield TransformerBlock(
            attention_norm=attention_norm,
            qkv=Linear.read(file, *(f"{block}.attn_{part}" for part in qkv)),
            out=_scaled(file, f"{block}.attn_out", f"{block}.ls1.weight"),
            feed_forward_norm=Norm.read(file, f"{block}.ln2", epsilon, rms=rms),
            up=widening,
            down=narrowing,
        )


def _padded(up: Linear, down: Linear) -> tuple[Linear, Linear]:
    """With inner features that do nothing, up to a whole number of the kernels' panels."""
    inner = down.weight.shape[1]
    if not (spare := -inner % PANEL_COLUMNS):
        return up, down
    rows = np.pad(
        np.column_stack([up.weight, up.bias]).reshape(-1, inner, up.weight.shape[1] + 1), ((0, 0), (0, spare), (0, 0))
    )
    rows = rows.reshape(-1, rows.shape[2])
    return Linear(up.name, rows[:, :-1], rows[:, -1]), replace(down, weight=np.pad(down.weight, ((0, 0), (0, spare))))


def _scaled(file: GgufFile, name: str, scale: str) -> Linear:
    """The layer, with the layer scale that follows it, if any, folded in."""
    layer = Linear.read(file, name)
    if scale not in file.tensors:
        return layer
    gain = file.tensor(scale, len(layer.bias)).floats()
    return Linear(name, layer.weight * gain[:, None], layer.bias * gain)
