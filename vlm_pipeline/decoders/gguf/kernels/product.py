"""Tokens times block-quantised weights. `prompts` has the kernel for many tokens.

In the two here, a block's integer products are exact and the blocks are added in the same order. So a token's
result does not depend on how many others, or how many threads, there are.
"""

from collections.abc import Iterable
from typing import Any

from vlm_pipeline.decoders.gguf.blocks import Format
from vlm_pipeline.decoders.gguf.kernels import strassen
from vlm_pipeline.decoders.gguf.kernels.activations import Rows, row_bytes, write_rounding
from vlm_pipeline.decoders.gguf.kernels.operators import PROMPT_TOKENS
from vlm_pipeline.decoders.gguf.kernels.panels import OUTPUTS, TOGETHER
from vlm_pipeline.decoders.gguf.kernels.prompts import Factors, write_input_factors, write_prompt_product
from vlm_pipeline.decoders.gguf.kernels.tiles import PREFETCHED, TILE_ROWS, widen, widened_bytes, write_tile
from vlm_pipeline.decoders.gguf.kernels.weights import HALVES, PANEL_ROW, each_block, group_at, in_rows
from vlm_pipeline.runtime.native.avx2 import multiply_add, multiply_pairs, pair_at
from vlm_pipeline.runtime.native.code import F32, FLOATS, INTS, Variable
from vlm_pipeline.runtime.native.context import Compute, Task

CHUNK = 512  # inputs whose widened weights stay in the first-level cache
SHARED = 7  # values that both kinds of task are given


def write_products(module: Any, formats: Iterable[Format]) -> list[Any]:
    """Each takes (batch, tokens, inputs) floats, (panels, bytes) weights and their rows' units."""
    shared = write_rounding(module), write_input_factors(module), strassen.write_tile(module)
    return [_product(module, format, *shared) for format in formats]


def _product(module: Any, format: Format, round_row: Any, input_factors: Any, strassen_tile: Any) -> Any:
    one_token, few_tokens = _one_token(module, format), _few_tokens(module, format)
    prompt = write_prompt_product(module, format, strassen_tile)
    code = Compute(module, f"product_{format.name}")
    x, weights, units = code.input(0, 3), code.input(1, 2), code.input(2, 0)
    (batch, length, width), (panels, panel_bytes) = x.shape, weights.shape
    tokens, output_stride = batch * length, panels * PANEL_ROW
    output = code.output(0, [batch, length, panels * OUTPUTS])
    with code.when(tokens.compare("<", PROMPT_TOKENS)), code.working_space(tokens * row_bytes(width)) as rows:
        code.in_parallel(round_row, tokens, [x.data, rows, width])
        shared = [rows, width, tokens, weights.data, panel_bytes, output, output_stride]
        with code.when(tokens.compare("==", 1)):
            code.in_parallel(one_token, panels, shared)
        with code.when(tokens.compare(">", 1)):
            code.in_parallel(few_tokens, panels, shared)
    factors = Factors(code.value(0), width, tokens)
    with code.when(tokens.compare(">=", PROMPT_TOKENS)), code.working_space(factors.size) as start:
        code.in_parallel(input_factors, factors.couples, [x.data, start, width, tokens])
        shared = [weights.data, panel_bytes, units.data, output, output_stride, start, width, tokens]
        code.in_parallel(prompt, panels // TOGETHER, shared)
    return code.finish()


def _one_token(module: Any, format: Format) -> Any:
    """Memory sets the pace, so codes go straight from it to the multipliers."""
    code = Task(module, f"one_token_{format.name}", SHARED)
    start, width, _, weights, panel_bytes, output, _ = code.shared
    rows = Rows(start, width)
    totals = [Variable(code.value(0.0, FLOATS)) for _ in HALVES]
    with each_block(format, weights + panel_bytes * code.index, code.value(0), width) as block:
        block.prefetch_ahead()
        sums = [code.value(0, INTS) for _ in HALVES]
        for pair in range(format.block // 2):
            inputs = pair_at(rows.codes(0, block.first_input) + pair * 4)
            sums = [sums[half] + multiply_pairs(block.codes(pair, half), inputs) for half in HALVES]
        for half, total in enumerate(totals):
            total.value = multiply_add(sums[half].to_float(), block.scales(half), total.value)
            if format.has_minimum:
                summed = rows.sums(0, block.first_input).load(F32).spread()
                total.value = multiply_add(summed, block.minima(half), total.value)
    for half, total in enumerate(totals):
        in_rows(output, code.index, half).store(total.value * rows.scale(0).load(FLOATS))
    return code.finish()


def _few_tokens(module: Any, format: Format) -> Any:
    """Each chunk of the panel is widened once for all tokens."""
    tiles = {count: write_tile(module, format, count) for count in range(1, TILE_ROWS + 1)}
    code = Task(module, f"few_tokens_{format.name}", SHARED)
    start, width, tokens, weights, panel_bytes, output, output_stride = code.shared
    rows, panel = Rows(start, width), weights + panel_bytes * code.index
    widened = code.scratch(CHUNK // format.block * widened_bytes(format))
    totals = code.scratch(PROMPT_TOKENS * PANEL_ROW)
    code.clear(totals, tokens * PANEL_ROW)
    with code.loop(0, width, CHUNK) as first:
        stop = (first + CHUNK).at_most(width)
        with each_block(format, panel, first, stop) as block:
            widen(block, widened + (block.first_input - first) // format.block * widened_bytes(format))
        following, blocks = group_at(format, panel, stop), (stop - first) // format.block
        with code.loop(0, tokens, TILE_ROWS) as row:
            inputs = (rows.codes(row, first), rows.sums(row, first), rows.stride)
            upcoming = (following + row // TILE_ROWS * (CHUNK * PREFETCHED)).only_if(row.compare("<=", TILE_ROWS))
            for size, tile in tiles.items():
                with code.when((tokens - row).at_most(TILE_ROWS).compare("==", size)):
                    code.call(tile, *inputs, widened, blocks, in_rows(totals, row), upcoming)
    with code.loop(0, tokens) as row:
        for half in HALVES:
            total = in_rows(totals, row, half).load(FLOATS) * rows.scale(row).load(FLOATS)
            in_rows(output + row * output_stride, code.index, half).store(total)
    return code.finish()
