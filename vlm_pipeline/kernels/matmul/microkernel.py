"""The GEMM microkernel for a small batch: a few of them times weights that have been widened to 16 bits."""

from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, F32, Code, Value, shared
from vlm_pipeline.kernels.jit.vectors import multiply_add
from vlm_pipeline.kernels.jit.x86 import multiply_pairs, pair_at
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, WeightBlock, in_rows, parts

TILE_ROWS = 6  # their 12 sums, 2 weights, an input and a product fill AVX2's 16 registers
PREFETCHED = 9  # bytes for each input of a tile: two tiles cover as many inputs of the widest format
# A widened block has these rows, and then one for each pair of inputs.
SCALES, MINIMA, PAIRS = range(3)


def widened_bytes(block_size: int) -> int:
    return (PAIRS + block_size // 2) * PANEL_ROW


def widen(block: WeightBlock, target: Value) -> None:
    for part in parts(target.code):
        for pair in range(block.format.block // 2):
            in_rows(target, PAIRS + pair, part).store(block.codes(pair, part))
        in_rows(target, SCALES, part).store(block.scales(part))
        if block.format.has_minimum:
            in_rows(target, MINIMA, part).store(block.minima(part))


@shared
def write_tile(module: Any, block_size: int, has_minimum: bool, count: int) -> Any:
    """Adds `count` tokens times a run of widened blocks to `totals`, and meanwhile fetches any `upcoming` weights."""
    code = Code(module, f"tile_{count}_{block_size}_{has_minimum}", 7)
    first_codes, first_sums, stride, widened, blocks, totals, upcoming = code.arguments
    with code.loop(0, blocks) as index:
        with code.when(upcoming.compare("!=", 0)):
            for line in range(0, block_size * PREFETCHED, CACHE_LINE):
                (upcoming + index * (block_size * PREFETCHED) + line).prefetch()
        block = widened + index * widened_bytes(block_size)
        inputs = [first_codes + index * (2 * block_size) + stride * row for row in range(count)]
        sums = _integer_products(block, block_size // 2, inputs)
        for part in parts(code):
            scales = in_rows(block, SCALES, part).load(code.wide.floats)
            for row in range(count):
                total = multiply_add(
                    sums[row][part].to_float(), scales, in_rows(totals, row, part).load(code.wide.floats)
                )
                if has_minimum:
                    minima = in_rows(block, MINIMA, part).load(code.wide.floats)
                    total = multiply_add((first_sums + index * 4 + stride * row).load(F32).spread_wide(), minima, total)
                in_rows(totals, row, part).store(total)
    return code.finish()


def _integer_products(block: Value, pairs: int, inputs: list[Value]) -> list[list[Value]]:
    code = block.code
    sums = [[code.value(0, code.wide.ints) for _ in parts(code)] for _ in inputs]
    for pair in range(pairs):
        weights = [in_rows(block, PAIRS + pair, part).load(code.wide.shorts) for part in parts(code)]
        for row, codes in enumerate(inputs):
            both = pair_at(codes + pair * 4)
            for part in parts(code):
                sums[row][part] += multiply_pairs(weights[part], both)
    return sums
