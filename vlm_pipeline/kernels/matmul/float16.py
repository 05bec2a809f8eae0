"""Tokens times 16-bit floats, which are widened in registers. A token's result does not depend on the others."""

from typing import Any

from gguf import GGMLQuantizationType as Type

from vlm_pipeline.kernels.jit.code import F16, F32, I16, Value, Variable, vector
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.vectors import multiply_add
from vlm_pipeline.kernels.matmul.fusion import MatMulCompute
from vlm_pipeline.kernels.matmul.packing import OUTPUTS
from vlm_pipeline.kernels.matmul.weights import AHEAD, in_rows, parts

INPUT_BYTES = 2 * OUTPUTS  # of a panel
TILE_ROWS = 6  # tokens, whose 12 sums, 2 weights and an input fit AVX2's 16 registers


def write_float16_matmul(module: Any, kind: Type) -> Any:
    task = _panel_task(module, kind)
    code = MatMulCompute(module, f"matmul_{kind.name}")
    with code.product() as x:
        code.in_parallel(task, code.panels, [x, code.width, code.tokens, code.weights, code.result, code.stride])
    return code.finish()


def _panel_task(module: Any, kind: Type) -> Any:
    code = ParallelTask(module, f"panel_{kind.name}", 6)
    floats, width, tokens, weights, output, output_stride = code.shared
    panel, output = weights + width * INPUT_BYTES * code.index, in_rows(output, code.index)
    with code.loop(0, tokens, TILE_ROWS) as first:
        for count in range(1, TILE_ROWS + 1):
            with code.when((tokens - first).at_most(TILE_ROWS).compare("==", count)):
                sources = [floats + (first + row) * width * 4 for row in range(count)]
                for row, sums in enumerate(_tile(kind, panel, sources, width)):
                    for part in parts(code):
                        in_rows(output + (first + row) * output_stride, 0, part).store(sums[part].value)
    return code.finish()


def _tile(kind: Type, panel: Value, sources: list[Value], width: Value) -> list[list[Variable]]:
    code = panel.code
    sums = [[Variable(code.value(0.0, code.wide.floats)) for _ in parts(code)] for _ in sources]
    with code.loop(0, width) as at:
        address = panel + at * INPUT_BYTES
        (address + AHEAD).prefetch()
        weights = [_widened(kind, address + part * code.wide.lanes * 2) for part in parts(code)]
        for source, totals in zip(sources, sums, strict=True):
            factor = (source + at * 4).load(F32).spread_wide()
            for weight, total in zip(weights, totals, strict=True):
                total.value = multiply_add(factor, weight, total.value)
    return sums


def _widened(kind: Type, address: Value) -> Value:
    wide = address.code.wide
    if kind == Type.F16:
        return address.load(vector(F16, wide.lanes)).to_float()
    # A BF16 is the upper half of a float.
    words = address.load(vector(I16, wide.lanes))
    zero_then_word = [at for lane in range(wide.lanes) for at in (0, wide.lanes + lane)]
    return words.like(0).shuffled(zero_then_word, words).viewed_as(wide.floats)
