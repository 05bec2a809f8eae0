"""Matrix multiplication with GGUF weights, which stay in their stored precision."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import groupby

import numpy as np
from gguf import GGMLQuantizationType as Type

from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.blocks import HALF_TYPES, Bytes, format_of, stacked, unpack
from vlm_pipeline.gguf_format.reader import Tensor
from vlm_pipeline.kernels.library import domain
from vlm_pipeline.kernels.matmul import packing
from vlm_pipeline.kernels.operators import FLOAT16_MATMULS, MATMULS, Prologue
from vlm_pipeline.runtime.graph import Graph, Operand, Value


@dataclass(frozen=True)
class Blocks:
    """weight = scale * (code - 2 ** (bits - 1)) + offset."""

    codes: Bytes  # (rows, blocks, block size), one code a byte
    bits: int
    scales: Floats  # (rows, blocks)
    offsets: Floats | None = None  # (rows, blocks)

    def packed(self) -> Bytes:
        return self.codes if self.bits == 8 else stacked(self.codes[..., 0::2], self.codes[..., 1::2])

    def widened(self) -> "Blocks":
        """Join neighbouring blocks if they share their scales, as vlm's own Q8_0 does: it runs faster."""
        rows, count, size = self.codes.shape
        if self.offsets is not None or count % 2 or not np.array_equal(self.scales[:, 0::2], self.scales[:, 1::2]):
            return self
        return replace(self, codes=self.codes.reshape(rows, -1, 2 * size), scales=self.scales[:, 0::2])


def repack(tensor: Tensor, raw: Bytes) -> Blocks:
    """`raw` is some of the tensor's rows. The operator has 4 and 8 bits, so 5 and 6 become 8."""
    format, groups = format_of(tensor), unpack(tensor, raw)
    scales, centres = groups.block_scales().reshape(len(raw), -1), groups.block_centres(format)
    bits = 4 if format.bits == 4 else 8
    # Centred codes keep the activations' rounding error small.
    codes = groups.codes + np.uint8((1 << (bits - 1)) - (1 << (format.bits - 1)))
    offsets = None if centres is None else centres.reshape(scales.shape)
    return Blocks(codes.reshape(*scales.shape, -1), bits, scales, offsets)


FLOAT_TYPES = (Type.F32, *HALF_TYPES)
# A larger matrix is cut by rows, which bounds what compiling and loading hold at once.
PIECE_WEIGHTS = 26 << 20  # a 2B model's feed-forward stays whole, and every Vulkan device can bind it in float32
# The portable graph widens 16-bit weights at every step; small pieces stay in cache meanwhile.
HALF_PIECE_WEIGHTS = 1 << 19
INT8_ACTIVATIONS = 4


class Target(Enum):
    """Whose kernels a graph is written for."""

    OWN = "own"  # vlm's, which take the same graph with every instruction set
    PORTABLE = "portable"  # ONNX Runtime's, on any CPU
    GPU = "gpu"
    HALF_GPU = "gpu-fp16"  # its products take and give 16-bit floats

    @property
    def is_gpu(self) -> bool:
        return self in (Target.GPU, Target.HALF_GPU)

    @property
    def dtype(self) -> type:
        return np.float16 if self == Target.HALF_GPU else np.float32


def matmul(graph: Graph, x: Value, tensors: Sequence[Tensor], target: Target) -> Value:
    """x (B, S, inputs) times each (outputs, inputs) tensor, joined on the last axis."""
    return join(graph, [_matmul(graph, x, like, raw, target) for like, raw in _pieces(tensors, target)])


def fused_matmul(
    graph: Graph, x: Value, tensors: Sequence[Tensor], prologue: Sequence[float], residual: Value | None
) -> Value:
    """The same within vlm's own operators, with their prologue and a residual. None of the tensors is F32."""
    rows, products = sum(tensor.shape[0] for tensor in tensors), []
    for like, raw in _pieces(tensors, Target.OWN):
        if len(raw) == rows and not rows % (packing.TOGETHER * packing.OUTPUTS):  # its output has the residual's shape
            return _packed_matmul(graph, x, like, raw, prologue, residual)
        products.append(_packed_matmul(graph, x, like, raw, prologue))
    return graph.op("Add", residual, join(graph, products)) if residual else join(graph, products)


def gpu_bytes(tensor: Tensor, target: Target) -> int:
    """What a tensor takes once it has been compiled for a GPU."""
    float_bytes = np.dtype(target.dtype).itemsize
    if tensor.type in FLOAT_TYPES:
        return float_bytes * math.prod(tensor.shape)
    row = repack(tensor, tensor.raw(0, 1))
    floats = row.scales.size * (1 if row.offsets is None else 2)
    return math.prod(tensor.shape[:-1]) * (row.packed().nbytes + float_bytes * floats)


def join(graph: Graph, values: Sequence[Value]) -> Value:
    return values[0] if len(values) == 1 else graph.op("Concat", *values, axis=-1)


def _pieces(tensors: Sequence[Tensor], target: Target) -> Iterator[tuple[Tensor, Bytes]]:
    for _, run in groupby(tensors, key=lambda tensor: tensor.type):
        yield from _pieces_of_one_type(list(run), target)


def _pieces_of_one_type(tensors: list[Tensor], target: Target) -> Iterator[tuple[Tensor, Bytes]]:
    like = tensors[0]
    limit = HALF_PIECE_WEIGHTS if like.type in HALF_TYPES and target == Target.PORTABLE else PIECE_WEIGHTS
    step = max(limit // like.shape[1] // 64, 1) * 64
    if sum(tensor.shape[0] for tensor in tensors) <= step:
        yield like, np.concatenate([tensor.raw() for tensor in tensors])
        return
    for tensor in tensors:
        for start in range(0, tensor.shape[0], step):
            yield tensor, tensor.raw(start, start + step)


def _matmul(graph: Graph, x: Value, like: Tensor, raw: Bytes, target: Target) -> Value:
    if like.type != Type.F32 and target == Target.OWN:
        return _packed_matmul(graph, x, like, raw)
    if like.type not in FLOAT_TYPES:
        return _nbits_matmul(graph, x, repack(like, raw).widened(), target)
    if like.type == Type.F32 or target.is_gpu:
        return graph.op("MatMul", x, like.dequantise(raw).T.astype(target.dtype))
    import ml_dtypes  # slow to import, and only compiling needs it

    weights = raw.view(np.float16 if like.type == Type.F16 else ml_dtypes.bfloat16)
    return graph.contrib("FusedMatMul", x, graph.cast(weights, np.float32), transB=1)


def _packed_matmul(
    graph: Graph,
    x: Value,
    like: Tensor,
    raw: Bytes,
    prologue: Sequence[float] = (Prologue.NONE,),
    residual: Value | None = None,
) -> Value:
    rows = len(raw)
    inputs: list[Operand] = [x, np.array(prologue, np.float32), residual or np.empty(0, np.float32)]
    if like.type in HALF_TYPES:
        weights = packing.pack_halves(raw)
        product = graph.op(FLOAT16_MATMULS[like.type].name, *inputs, weights, domain=domain())
    else:
        format, groups = format_of(like), unpack(like, raw)
        weights = packing.pack(format, groups, rows)
        product = graph.op(MATMULS[format].name, *inputs, weights, packing.units(format, groups, rows), domain=domain())
    return graph.op("Slice", product, [0], [rows], [-1]) if rows < len(weights) * packing.OUTPUTS else product


def _nbits_matmul(graph: Graph, x: Value, blocks: Blocks, target: Target = Target.PORTABLE) -> Value:
    rows, count, size = blocks.codes.shape
    shape = {"K": count * size, "N": rows, "bits": blocks.bits, "block_size": size}
    shape["accuracy_level"] = 0 if target.is_gpu else INT8_ACTIVATIONS
    product = graph.contrib("MatMulNBits", x, blocks.packed(), blocks.scales.astype(target.dtype), **shape)
    if blocks.offsets is None:
        return product
    # The operator's own fractional zero points leave its fast kernel. A block's offset only meets
    # the sum of that block's inputs, so a second, small product is exact.
    sums = graph.op("ReduceSum", graph.op("Reshape", x, [0, 0, count, size]), [-1], keepdims=0)
    return graph.op("Add", product, graph.op("MatMul", sums, blocks.offsets.T.astype(target.dtype)))
