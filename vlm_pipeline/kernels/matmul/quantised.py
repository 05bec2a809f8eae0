"""Matrix multiplication with block-quantised weights on x86, for decoding. Prefill has its own modules.

In both kernels here, a block's integer products are exact and the blocks are added in the same order. So a token's
result does not depend on how many others, or how many threads, there are.
"""

from collections.abc import Iterable
from typing import Any

from vlm_pipeline.gguf_format.blocks import Format
from vlm_pipeline.kernels.jit.code import F32, Variable
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.instruction_sets import AVX2
from vlm_pipeline.kernels.jit.vectors import multiply_add
from vlm_pipeline.kernels.jit.x86 import multiply_pairs, pair_at
from vlm_pipeline.kernels.matmul import prefill_avx2, prefill_avx512
from vlm_pipeline.kernels.matmul.activations import Rows, finest_unit, row_bytes, write_rounding
from vlm_pipeline.kernels.matmul.fusion import MatMulCompute
from vlm_pipeline.kernels.matmul.microkernel import PREFETCHED, TILE_ROWS, widen, widened_bytes, write_tile
from vlm_pipeline.kernels.matmul.packing import TOGETHER
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, each_block, group_at, in_rows, parts
from vlm_pipeline.kernels.operators import PREFILL_TOKENS

CHUNK = 512  # inputs whose widened weights stay in the first-level cache
SHARED = 7  # values that both kinds of task are given


def write_matmuls(module: Any, formats: Iterable[Format]) -> list[Any]:
    """Each one's last input is the units of the weights' rows."""
    round_row = write_rounding(module, finest_unit)
    prefill = (
        prefill_avx2.Avx2Prefill(module)
        if module.instructions.lanes == AVX2.lanes
        else prefill_avx512.Avx512Prefill(module)
    )
    return [_matmul(module, format, round_row, prefill) for format in formats]


def _matmul(
    module: Any, format: Format, round_row: Any, prefill: prefill_avx2.Avx2Prefill | prefill_avx512.Avx512Prefill
) -> Any:
    one_token, few_tokens = _one_token(module, format), _few_tokens(module, format)
    prefill_task = prefill.write_task(format)
    code = MatMulCompute(module, f"matmul_{format.name}")
    tokens, width, units = code.tokens, code.width, code.input(4, 0)
    with code.product() as x:
        with code.when(tokens.compare("<", PREFILL_TOKENS)), code.working_space(tokens * row_bytes(width)) as rows:
            code.in_parallel(round_row, tokens, [x, rows, width])
            shared = [rows, width, tokens, code.weights, code.panel_bytes, code.result, code.stride]
            with code.when(tokens.compare("==", 1)):
                code.in_parallel(one_token, code.panels, shared)
            with code.when(tokens.compare(">", 1)):
                code.in_parallel(few_tokens, code.panels, shared)
        with code.when(tokens.compare(">=", PREFILL_TOKENS)), prefill.inputs(code, x, width, tokens) as start:
            shared = [code.weights, code.panel_bytes, units.data, code.result, code.stride, start, width, tokens]
            code.in_parallel(prefill_task, code.panels // TOGETHER, shared)
    return code.finish()


def _one_token(module: Any, format: Format) -> Any:
    """Memory sets the pace, so codes go straight from it to the multipliers."""
    code = ParallelTask(module, f"one_token_{format.name}", SHARED)
    start, width, _, weights, panel_bytes, output, _ = code.shared
    rows = Rows(start, width)
    totals = [Variable(code.value(0.0, code.wide.floats)) for _ in parts(code)]
    with each_block(format, weights + panel_bytes * code.index, code.value(0), width) as block:
        block.prefetch_ahead()
        sums = [code.value(0, code.wide.ints) for _ in parts(code)]
        for pair in range(format.block // 2):
            inputs = pair_at(rows.codes(0, block.first_input) + pair * 4)
            sums = [sums[part] + multiply_pairs(block.codes(pair, part), inputs) for part in parts(code)]
        for part, total in enumerate(totals):
            total.value = multiply_add(sums[part].to_float(), block.scales(part), total.value)
            if format.has_minimum:
                summed = rows.sums(0, block.first_input).load(F32).spread_wide()
                total.value = multiply_add(summed, block.minima(part), total.value)
    for part, total in enumerate(totals):
        in_rows(output, code.index, part).store(total.value * rows.wide_scale(0))
    return code.finish()


def _few_tokens(module: Any, format: Format) -> Any:
    """Each chunk of the panel is widened once for all tokens."""
    tiles = {count: write_tile(module, format.block, format.has_minimum, count) for count in range(1, TILE_ROWS + 1)}
    code = ParallelTask(module, f"few_tokens_{format.name}", SHARED)
    start, width, tokens, weights, panel_bytes, output, output_stride = code.shared
    rows, panel = Rows(start, width), weights + panel_bytes * code.index
    widened = code.scratch(CHUNK // format.block * widened_bytes(format.block))
    totals = code.scratch(PREFILL_TOKENS * PANEL_ROW)
    code.clear(totals, tokens * PANEL_ROW)
    with code.loop(0, width, CHUNK) as first:
        stop = (first + CHUNK).at_most(width)
        with each_block(format, panel, first, stop) as block:
            widen(block, widened + (block.first_input - first) // format.block * widened_bytes(format.block))
        following, blocks = group_at(format, panel, stop), (stop - first) // format.block
        with code.loop(0, tokens, TILE_ROWS) as row:
            inputs = (rows.codes(row, first), rows.sums(row, first), rows.stride)
            upcoming = (following + row // TILE_ROWS * (CHUNK * PREFETCHED)).only_if(row.compare("<=", TILE_ROWS))
            for size, tile in tiles.items():
                with code.when((tokens - row).at_most(TILE_ROWS).compare("==", size)):
                    code.call(tile, *inputs, widened, blocks, in_rows(totals, row), upcoming)
    with code.loop(0, tokens) as row:
        for part in parts(code):
            total = in_rows(totals, row, part).load(code.wide.floats) * rows.wide_scale(row)
            in_rows(output + row * output_stride, code.index, part).store(total)
    return code.finish()
