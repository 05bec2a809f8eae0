"""The inner loop for several tokens: a few of them times weights that have been widened to 16 bits."""

from typing import Any

from vlm_pipeline.decoders.gguf.blocks import Format
from vlm_pipeline.decoders.gguf.kernels.weights import HALVES, PANEL_ROW, Block, in_rows
from vlm_pipeline.runtime.native.avx2 import multiply_add, multiply_pairs, pair_at
from vlm_pipeline.runtime.native.code import (
    CACHE_LINE,
    F32,
    FLOATS,
    INTS,
    SHORTS,
    Code,
    Value,
)

TILE_ROWS = 6  # their 12 sums, 2 weights, an input and a product fill the 16 registers
PREFETCHED = 9  # bytes for each input of a tile: two tiles cover as many inputs of the widest format
# A widened block has these rows, and then one for each pair of inputs.
SCALES, MINIMA, PAIRS = range(3)


def widened_bytes(format: Format) -> int:
    return (PAIRS + format.block // 2) * PANEL_ROW


def widen(block: Block, target: Value) -> None:
    for half in HALVES:
        for pair in range(block.format.block // 2):
            in_rows(target, PAIRS + pair, half).store(block.codes(pair, half))
        in_rows(target, SCALES, half).store(block.scales(half))
        if block.format.has_minimum:
            in_rows(target, MINIMA, half).store(block.minima(half))


def write_tile(module: Any, format: Format, count: int) -> Any:
    """Adds `count` tokens times a run of widened blocks to `totals`, and meanwhile fetches any `upcoming` weights."""
    if (name := f"tile_{count}_{format.block}_{format.has_minimum}") in module.globals:
        return module.globals[name]
    code = Code(module, name, 7)
    first_codes, first_sums, stride, widened, blocks, totals, upcoming = code.arguments
    with code.loop(0, blocks) as index:
        with code.when(upcoming.compare("!=", 0)):
            for line in range(0, format.block * PREFETCHED, CACHE_LINE):
                (upcoming + index * (format.block * PREFETCHED) + line).prefetch()
        block = widened + index * widened_bytes(format)
        inputs = [first_codes + index * (2 * format.block) + stride * row for row in range(count)]
        sums = _integer_products(block, format.block // 2, inputs)
        for half in HALVES:
            scales = in_rows(block, SCALES, half).load(FLOATS)
            for row in range(count):
                total = multiply_add(sums[row][half].to_float(), scales, in_rows(totals, row, half).load(FLOATS))
                if format.has_minimum:
                    minima = in_rows(block, MINIMA, half).load(FLOATS)
                    total = multiply_add((first_sums + index * 4 + stride * row).load(F32).spread(), minima, total)
                in_rows(totals, row, half).store(total)
    return code.finish()


def _integer_products(block: Value, pairs: int, inputs: list[Value]) -> list[list[Value]]:
    sums = [[block.code.value(0, INTS) for _ in HALVES] for _ in inputs]
    for pair in range(pairs):
        weights = [in_rows(block, PAIRS + pair, half).load(SHORTS) for half in HALVES]
        for row, codes in enumerate(inputs):
            both = pair_at(codes + pair * 4)
            for half in HALVES:
                sums[row][half] += multiply_pairs(weights[half], both)
    return sums
