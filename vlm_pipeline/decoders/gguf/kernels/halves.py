"""Tokens times 16-bit floats, which are widened in registers. A token's result does not depend on the others."""

from typing import Any

from gguf import GGMLQuantizationType as Type

from vlm_pipeline.decoders.gguf.kernels.panels import OUTPUTS
from vlm_pipeline.decoders.gguf.kernels.tiles import TILE_ROWS
from vlm_pipeline.decoders.gguf.kernels.weights import AHEAD, HALVES, PANEL_ROW, in_rows
from vlm_pipeline.runtime.native.avx2 import multiply_add
from vlm_pipeline.runtime.native.code import F16, F32, FLOATS, I16, LANES, Value, Variable, vector
from vlm_pipeline.runtime.native.context import Compute, Task

INPUT_BYTES = 2 * OUTPUTS  # of a panel


def write_half_product(module: Any, kind: Type) -> Any:
    """Takes (batch, tokens, inputs) floats and (panels, bytes) weights."""
    task = _panel_task(module, kind)
    code = Compute(module, f"product_{kind.name}")
    x, weights = code.input(0, 3), code.input(1, 2)
    (batch, length, width), panels = x.shape, weights.shape[0]
    output = code.output(0, [batch, length, panels * OUTPUTS])
    code.in_parallel(task, panels, [x.data, width, batch * length, weights.data, output, panels * PANEL_ROW])
    return code.finish()


def _panel_task(module: Any, kind: Type) -> Any:
    code = Task(module, f"panel_{kind.name}", 6)
    floats, width, tokens, weights, output, output_stride = code.shared
    panel, output = weights + width * INPUT_BYTES * code.index, in_rows(output, code.index)
    with code.loop(0, tokens, TILE_ROWS) as first:
        for count in range(1, TILE_ROWS + 1):
            with code.when((tokens - first).at_most(TILE_ROWS).compare("==", count)):
                sources = [floats + (first + row) * width * 4 for row in range(count)]
                for row, sums in enumerate(_tile(kind, panel, sources, width)):
                    for half in HALVES:
                        in_rows(output + (first + row) * output_stride, 0, half).store(sums[half].value)
    return code.finish()


def _tile(kind: Type, panel: Value, sources: list[Value], width: Value) -> list[list[Variable]]:
    sums = [[Variable(panel.code.value(0.0, FLOATS)) for _ in HALVES] for _ in sources]
    with panel.code.loop(0, width) as at:
        address = panel + at * INPUT_BYTES
        (address + AHEAD).prefetch()
        weights = [_widened(kind, address + half * LANES * 2) for half in HALVES]
        for source, totals in zip(sources, sums, strict=True):
            factor = (source + at * 4).load(F32).spread()
            for weight, total in zip(weights, totals, strict=True):
                total.value = multiply_add(factor, weight, total.value)
    return sums


def _widened(kind: Type, address: Value) -> Value:
    if kind == Type.F16:
        return address.load(vector(F16)).to_float()
    # A BF16 is the upper half of a float.
    words = address.load(vector(I16))
    return words.like(0).shuffled([at for lane in range(LANES) for at in (0, LANES + lane)], words).viewed_as(FLOATS)
