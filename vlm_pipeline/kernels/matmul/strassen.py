"""The integer arithmetic of `prefill_avx2`, which is exact: sums may wrap around on the way, but no result does.

Strassen's scheme gets a product of 2 x 2 halves from seven products, not eight. The halves are the two tokens of a
couple, the first and last eight of every sixteen inputs, and two panels.

Each of the seven uses Winograd's inner product. For inputs a, b and their weights v, w:

    a * v + b * w = (a + w) * (b + v) - a * b - v * w

That trades multiplications for additions, which more of a core's units can do. The two surplus terms belong to one
side each, so they are summed apart from the inner loop.
"""

from collections.abc import Sequence
from typing import Any

from vlm_pipeline.kernels.jit.code import INTS, SHORTS, Code, Value, Variable
from vlm_pipeline.kernels.jit.x86 import multiply_pairs, pair_at
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, in_rows, parts

PRODUCTS = 7
TILE_COUPLES = 4  # their 8 sums, 4 weights, 2 inputs and 2 factors fill the 16 registers
UNROLLED_PAIRS = 8

Quarters = Sequence[Sequence[Value]]


def input_factors(by_token_and_half: Quarters) -> list[Value]:
    (a, b), (c, d) = by_token_and_half
    return [a + d, c + d, a, d, a + b, c - a, b - d]


def weight_factors(by_half_and_panel: Quarters) -> list[Value]:
    (a, b), (c, d) = by_half_and_panel
    return [a + d, a, b - d, c - a, d, a + b, c + d]


def by_token_and_panel(products: Sequence[Value]) -> Quarters:
    p, q, r, s, t, u, v = products
    return [[p + s - t + v, r + t], [q + s, p - q + r + u]]


def write_tile(module: Any, couples: int) -> Any:
    """Adds a few couples' factors times `pairs` rows of the weights' to `totals`, and fetches `upcoming` weights."""
    code = Code(module, f"strassen_tile_{couples}", 6)
    inputs, stride, weights, pairs, totals, upcoming = code.arguments
    places = [(couple, part) for couple in range(couples) for part in parts(code)]
    sums = {place: Variable(in_rows(totals, *place).load(INTS)) for place in places}
    with code.loop(0, pairs, UNROLLED_PAIRS) as first:
        (upcoming + fetched_bytes(first)).prefetch()
        rows = weights + first * PANEL_ROW
        for pair in range(0, UNROLLED_PAIRS, 2):
            v, w = ([in_rows(rows, pair + step, part).load(SHORTS) for part in parts(code)] for step in (0, 1))
            for couple in range(couples):
                a, b = (pair_at(inputs + stride * couple + first * 4 + (pair + step) * 4) for step in (0, 1))
                for part in parts(code):
                    sums[couple, part].value += multiply_pairs(a + w[part], b + v[part])
    for place, total in sums.items():
        in_rows(totals, *place).store(total.value)
    return code.finish()


def fetched_bytes(pairs: Value) -> Value:
    """A cache line for each turn of the tile's loop."""
    return pairs * 8
