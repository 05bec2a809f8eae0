"""Encoder layers in float32. Values are (tokens, features)."""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.typing import DTypeLike

from vlm_pipeline.encoders.vision_tower.weights import Linear, Norm, TransformerBlock
from vlm_pipeline.runtime.graph import Graph, Value


@dataclass(frozen=True)
class Rotary:
    """(tokens, head size / 2) tables that turn the two halves of a head against each other."""

    cos: Value
    sin: Value


@dataclass(frozen=True, kw_only=True)
class Windows:
    members: Value  # (windows, size) tokens, filled up with any
    mask: Value  # (windows, size): 0 for the filling
    places: Value  # (tokens,): where each is in the flattened `members`


class Layers:
    """A family builds its encoder from these; subclasses measure them, quantise them or avoid fused operators."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        """One of the family's `feeds`."""
        return self.graph.input(name, dtype, shape)

    def norm(self, x: Value, norm: Norm) -> Value:
        if not norm.rms:
            return self.graph.op("LayerNormalization", x, norm.weight, norm.bias, axis=-1, epsilon=norm.epsilon)
        x = self.rms_norm(x, norm)
        return self.graph.op("Add", x, norm.bias) if norm.bias.any() else x

    def rms_norm(self, x: Value, norm: Norm) -> Value:
        return self.graph.op("SimplifiedLayerNormalization", x, norm.weight, axis=-1, epsilon=norm.epsilon)

    def split(self, x: Value, layer: Linear, parts: int) -> list[Value]:
        """The output of a joined `layer`, in equal parts."""
        return self.graph.node("Split", [x, [len(layer.bias) // parts] * parts], parts, axis=-1)

    def silu(self, x: Value) -> Value:
        return self.graph.contrib("QuickGelu", x, alpha=1.0)

    def exact(self, x: Value, layer: Linear) -> Value:
        """A linear layer that is never quantised."""
        return self.graph.op("Add", self.graph.op("MatMul", x, layer.weight.T), layer.bias)

    def linear(self, x: Value, layer: Linear) -> Value:
        return self.exact(x, layer)

    def projector(self, x: Value, layer: Linear) -> Value:
        """A late layer, whose error no block magnifies. It is quantised only where each token has its own scale."""
        return self.exact(x, layer)

    def normed_linear(self, x: Value, norm: Norm, layer: Linear) -> Value:
        return self.linear(self.norm(x, norm), layer)

    def gelu(self, x: Value, *, tanh: bool) -> Value:
        return self.graph.contrib("FastGelu" if tanh else "Gelu", x)

    def gelu_linear(self, x: Value, layer: Linear, *, tanh: bool) -> Value:
        return self.linear(self.gelu(x, tanh=tanh), layer)

    def block(self, x: Value, block: TransformerBlock, heads: int, *, tanh: bool) -> Value:
        """A plain vision transformer's: attention, then a GELU feed-forward."""
        return self.add_feed_forward(self.add_attention(x, block, heads), block, tanh=tanh)

    def add_attention(
        self,
        x: Value,
        block: TransformerBlock,
        heads: int,
        rotary: Rotary | None = None,
        windows: Windows | None = None,
    ) -> Value:
        qkv, joined = block.qkv, self.normed_linear(x, block.attention_norm, block.qkv)
        mixed = self.attend_rotated(joined, qkv, heads, rotary, windows) if rotary else self.attend(joined, qkv, heads)
        return self.add_linear(x, mixed, block.out)

    def add_feed_forward(self, x: Value, block: TransformerBlock, *, tanh: bool) -> Value:
        inner = self.normed_linear(x, block.feed_forward_norm, block.up)
        return self.graph.op("Add", x, self.gelu_linear(inner, block.down, tanh=tanh))

    def add_gated_feed_forward(self, x: Value, block: TransformerBlock) -> Value:
        gate, up = self.split(self.normed_linear(x, block.feed_forward_norm, block.up), block.up, 2)
        return self.add_linear(x, self.graph.op("Mul", self.silu(gate), up), block.down)

    def add_linear(self, residual: Value, x: Value, layer: Linear) -> Value:
        return self.graph.op("Add", residual, self.linear(x, layer))

    def attend(self, joined: Value, qkv: Linear, heads: int) -> Value:
        """Every token to every other. `joined` is the output of `qkv`."""
        parts = self.split(self.graph.op("Unsqueeze", joined, [0]), qkv, 3)
        return self.graph.op("Squeeze", self.mix(parts, len(qkv.bias) // 3, heads), [0])

    def attend_rotated(
        self, joined: Value, qkv: Linear, heads: int, rotary: Rotary, windows: Windows | None = None
    ) -> Value:
        """Like `attend`, with rotary positions, and perhaps only within windows."""
        op, width = self.graph.op, len(qkv.bias) // 3
        *turning, values = self.split(op("Unsqueeze", joined, [0]), qkv, 3)
        parts = [*(self.rotate(part, rotary, width, heads) for part in turning), values]
        if windows is None:
            return op("Squeeze", self.mix(parts, width, heads), [0])
        parts = [op("Gather", op("Squeeze", part, [0]), windows.members) for part in parts]
        return op("Gather", op("Reshape", self.mix(parts, width, heads, windows.mask), [-1, width]), windows.places)

    def rotate(self, x: Value, rotary: Rotary, width: int, heads: int) -> Value:
        """Of (1, tokens, width)."""
        return self.graph.contrib("RotaryEmbedding", x, [0], rotary.cos, rotary.sin)

    def mix(self, parts: Sequence[Value], width: int, heads: int, mask: Value | None = None) -> Value:
        """Attention on (groups, tokens, width) queries, keys and values."""
        masking = [None, mask] if mask else []
        return self.graph.contrib("MultiHeadAttention", *parts, *masking, num_heads=heads)
