"""Matrix multiplication with block-quantised weights on x86, for decoding. Prefill has its own modules.

A block's integer products are exact, and the blocks are always added in the same order. So a token's result does not
depend on how many others, or how many threads, there are.
"""

from collections.abc import Iterable
from typing import Any

from vlm_pipeline.gguf_format.blocks import Format
from vlm_pipeline.kernels.jit.code import F32, Code, Value
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.instruction_sets import AVX2, AVX512
from vlm_pipeline.kernels.jit.vectors import multiply_add
from vlm_pipeline.kernels.jit.x86 import multiply_pairs, pair_at
from vlm_pipeline.kernels.matmul.activations import Rows, finest_unit, row_bytes, write_rounding
from vlm_pipeline.kernels.matmul.fusion import MatMulCompute
from vlm_pipeline.kernels.matmul.packing import TOGETHER
from vlm_pipeline.kernels.matmul.prefill_amx import AmxPrefill
from vlm_pipeline.kernels.matmul.prefill_avx2 import Avx2Prefill
from vlm_pipeline.kernels.matmul.prefill_avx512 import Avx512Prefill
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, WeightBlock, each_block, in_rows, parts
from vlm_pipeline.kernels.operators import PREFILL_TOKENS

STREAMS = 4  # A core reads memory much faster from several places at once than from one.
# Prefetching leads by this many bytes in each. Zen 4 decodes a fifth slower if it fetches into the nearest cache.
NEAR_LEAD, FAR_LEAD = 768, 2048
# The tokens of a tile share the unpacking of its weights. Taller tiles would run out of registers.
HEIGHTS = {AVX2.lanes: (4, 3, 2, 1), AVX512.lanes: (12, 6, 4, 3, 2, 1)}
TOKEN_TOTALS = STREAMS * PANEL_ROW  # bytes


def write_matmuls(module: Any, formats: Iterable[Format]) -> list[Any]:
    """Each one's last input is the units of the weights' rows."""
    round_row = write_rounding(module, finest_unit)
    wide = AmxPrefill if module.instructions.has_amx else Avx512Prefill
    prefill = Avx2Prefill(module) if module.instructions.lanes == AVX2.lanes else wide(module)
    return [_matmul(module, format, round_row, prefill) for format in formats]


def _matmul(module: Any, format: Format, round_row: Any, prefill: Avx2Prefill | Avx512Prefill) -> Any:
    decoding_task, prefill_task = _decoding_task(module, format), prefill.write_task(format)
    code = MatMulCompute(module, f"matmul_{format.name}")
    tokens, width, units = code.tokens, code.width, code.input(4, 0)
    with code.product() as x:
        with code.when(tokens.compare("<", PREFILL_TOKENS)), code.working_space(tokens * row_bytes(width)) as rows:
            code.in_parallel(round_row, tokens, [x, rows, width])
            tasks = (code.panels + (STREAMS - 1)) // STREAMS
            shared = [rows, width, tokens, code.weights, code.panels, code.panel_bytes, code.result, code.stride, tasks]
            code.in_parallel(decoding_task, tasks, shared)
        with code.when(tokens.compare(">=", PREFILL_TOKENS)), prefill.inputs(code, x, width, tokens) as start:
            shared = [code.weights, code.panel_bytes, units.data, code.result, code.stride, start, width, tokens]
            code.in_parallel(prefill_task, code.panels // TOGETHER, shared)
    return code.finish()


def _decoding_task(module: Any, format: Format) -> Any:
    """A task for up to `STREAMS` panels. They lie far apart, and the next task goes on where each of them ends."""
    tiles = {height: _write_tile(module, format, height) for height in HEIGHTS[module.instructions.lanes]}
    code = ParallelTask(module, f"decode_{format.name}", 9)
    start, width, tokens, weights, panels, panel_bytes, output, output_stride, tasks = code.shared
    rows, streams = Rows(start, width), (panels - code.index + tasks - 1) // tasks
    totals = code.scratch(PREFILL_TOKENS * TOKEN_TOTALS)
    code.clear(totals, tokens * TOKEN_TOTALS)
    with each_block(format, weights + panel_bytes * code.index, code.value(0), width) as block:
        done = code.value(0)
        for height, tile in tiles.items():
            stop = done + (tokens - done) // height * height
            with code.loop(done, stop, height) as row:
                inputs = rows.codes(row, block.first_input), rows.sums(row, block.first_input), rows.stride
                blocks = block.group, block.index, panel_bytes * tasks, streams
                code.call(tile, *inputs, *blocks, totals + row * TOKEN_TOTALS)
            done = stop
    with code.loop(0, tokens) as row, code.loop(0, streams) as stream:
        for part in parts(code):
            total = in_rows(totals + row * TOKEN_TOTALS, stream, part).load(code.wide.floats) * rows.wide_scale(row)
            in_rows(output + row * output_stride, code.index + stream * tasks, part).store(total)
    return code.finish()


def _write_tile(module: Any, format: Format, height: int) -> Any:
    """Adds `height` tokens times one block of each stream to `totals`."""
    code = Code(module, f"tile_{height}_{format.name}", 8)
    first_codes, first_sums, stride, group, index, stream_bytes, streams, totals = code.arguments
    nearest = module.instructions != AVX512
    with code.loop(0, streams) as stream:
        block = WeightBlock(format, group + stream * stream_bytes, index if format.blocks > 1 else index.like(0), index)
        block.prefetch_ahead(NEAR_LEAD if nearest else FAR_LEAD, nearest=nearest)
        sums = _integer_products(block, [first_codes + stride * row for row in range(height)])
        for part in parts(code):
            scales = block.scales(part)
            for row in range(height):
                place = in_rows(totals, stream) + (row * TOKEN_TOTALS + part * code.wide.bytes)
                total = multiply_add(sums[row][part].to_float(), scales, place.load(code.wide.floats))
                if format.has_minimum:
                    total = multiply_add((first_sums + stride * row).load(F32).spread_wide(), block.minima(part), total)
                place.store(total)
    return code.finish()


def _integer_products(block: WeightBlock, inputs: list[Value]) -> list[list[Value]]:
    code = block.group.code
    sums = [[code.value(0, code.wide.ints) for _ in parts(code)] for _ in inputs]
    for pair in range(block.format.block // 2):
        weights = [block.codes(pair, part) for part in parts(code)]
        for row, codes in enumerate(inputs):
            both = pair_at(codes + pair * 4)
            for part in parts(code):
                sums[row][part] += multiply_pairs(weights[part], both)
    return sums
