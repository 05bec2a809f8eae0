"""A program that runs a kernel of each kind beside NumPy, and prints their largest relative error.

It takes the machine code on its standard input.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from vlm_pipeline.gguf_format.blocks import FORMATS, unpack
from vlm_pipeline.gguf_format.reader import Tensor
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.jit.operators import Operator, operator_library
from vlm_pipeline.kernels.matmul import packing
from vlm_pipeline.kernels.operators import (
    ATTENTIONS,
    MATMULS,
    OPERATORS,
    PREFILL_TOKENS,
    VISION_ATTENTION,
    VISION_FEED_FORWARD,
    Prologue,
)
from vlm_pipeline.kernels.processor import enable_amx
from vlm_pipeline.kernels.vision.packing import Int8Weights, pack_feed_forward
from vlm_pipeline.runtime.gpu import reference_attention
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import OperatorLibrary, open_session

DOMAIN, WIDTH, TOKENS = "vlm.check", 64, PREFILL_TOKENS + 8
Case = tuple[Operator, list[Any], NDArray[Any]]  # its inputs, and the first output that it should give


def _cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal((rows, WIDTH), np.float32) for rows in (TOKENS, WIDTH))
    one, few, many = x[None, :1], x[None, :7], x[None]
    prologues: list[tuple[list[float], NDArray[Any], NDArray[Any]]] = [
        ([Prologue.NONE], one, one),
        ([Prologue.RMS_NORM, 1, *[2] * WIDTH], few, 2 * few / np.sqrt(1 + (few * few).mean(axis=2, keepdims=True))),
        ([Prologue.SWIGLU], np.dstack([many, -many]), -many * many / (1 + np.exp(-many))),
    ]
    for kind in (Type.Q8_0, Type.Q4_0):
        raw, format = quants.quantize(weights, kind), FORMATS[kind]
        groups = unpack(Tensor("", kind, weights.shape, Path(), 0), raw)
        packed: list[Any] = [packing.pack(format, groups, WIDTH), packing.units(format, groups, WIDTH)]
        for prologue, given, prepared in prologues:
            expected = given[..., :WIDTH] + prepared @ quants.dequantize(raw, kind).T
            yield MATMULS[format], [given, np.array(prologue, np.float32), given[..., :WIDTH].copy(), *packed], expected

    parts = random.standard_normal((3, TOKENS, 1, WIDTH), np.float32)
    joined, ones = np.concatenate(parts, axis=2)[:, 0], np.ones((TOKENS, WIDTH // 2), np.float32)
    for tokens in (3, TOKENS):
        caches = [np.zeros((1, 1, TOKENS, WIDTH), np.float16) for _ in "kv"]
        settings = [np.array([tokens - 1], np.int32), ones, 0 * ones, np.ones((2, WIDTH), np.float32), 0 * ones[0]]
        expected = reference_attention(*parts[:, :tokens], causal=True)
        yield ATTENTIONS[Element.FLOAT16], [joined[None, :tokens], *caches, *settings], expected[None]
    yield VISION_ATTENTION, [joined, np.empty((1, 0), np.float32)], reference_attention(*parts, causal=False)

    codes = random.integers(-32, 33, (WIDTH, WIDTH), np.int8)
    layer = Int8Weights(codes, np.full(WIDTH, 0.004, np.float32), np.zeros(WIDTH, np.float32))
    inner, norm = x @ codes * 0.004, np.array([[1] * WIDTH, [0] * WIDTH], np.float32)
    inputs = [x, norm, np.array([0, 0, 1, 1.7, 0, 0], np.float32), pack_feed_forward(layer, [layer]), norm[0]]
    yield VISION_FEED_FORWARD, inputs, x + (inner / (1 + np.exp(-1.7 * inner))) @ codes * 0.004


def _error(library: OperatorLibrary, path: Path, case: Case) -> float:
    operator, inputs, expected = case
    with Graph(path, single_file=True) as graph:
        names = [graph.input(f"input{at}", array.dtype, array.shape) for at, array in enumerate(inputs)]
        result = graph.node(operator.name, names, len(operator.outputs), domain=DOMAIN)[0]
        graph.output(result, "result", expected.shape)
    (result,) = open_session(path, threads=2, operators=library).run(None, dict(zip(names, inputs, strict=True)))
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


if __name__ == "__main__":
    enable_amx()
    operators = operator_library(sys.stdin.buffer.read(), DOMAIN, OPERATORS)
    with TemporaryDirectory() as folder:
        print(f"\n{np.max([_error(operators, Path(folder, 'check.onnx'), case) for case in _cases()])}")
