"""softmax(Q K' / sqrt(size)) V between all tokens, in 8-bit integers.

A task takes 32 queries of one head as the columns of a panel, so nothing is summed across lanes. Keys come a block at
a time, as in FlashAttention. A block's weights are bytes relative to its own highest score, and that keeps the small
weights of a block that is far from the best key.
"""

import math
from functools import reduce
from typing import Any

from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.code import F32, FLOATS, I32, LANES, VECTOR_BYTES, Value, Variable, vector
from vlm_pipeline.kernels.jit.context import Compute
from vlm_pipeline.kernels.jit.vectors import folded, magnitude, multiply_add, square_root
from vlm_pipeline.kernels.operators import MAX_VISION_HEAD_SIZE
from vlm_pipeline.kernels.vision.attention_heads import (
    QUERIES,
    TABLE_BYTES,
    TOKENS_AHEAD,
    HeadTask,
    head_space,
    longest_over_tokens,
    span_squares,
    write_packing,
)
from vlm_pipeline.kernels.vision.microkernel import signed_multiplier, unsigned_multiplier
from vlm_pipeline.kernels.vision.packing import (
    ATTENTION_LENGTH,
    PANEL_COLUMNS,
    PANEL_ROW,
    QUAD,
    QUERY_LENGTH,
    RUN,
)
from vlm_pipeline.kernels.vision.rounding import (
    COARSE_SERIES,
    RUN_BYTES,
    RUN_FLOATS,
    RUN_INTS,
    power_of_two,
    to_bytes,
    to_quads,
)
from vlm_pipeline.kernels.vision.tiles import whole_runs

KEY_BLOCK = 128
HIDDEN = -(1 << 30)  # the score of the keys that fill up the last run. No step is so small that they count
LOWEST_EXPONENT = -40.0
HALVES = range(0, PANEL_ROW, RUN_BYTES)


def write_vision_attention(module: Any) -> Any:
    """Takes (tokens, 3 * width) queries, keys and values, and an empty tensor with a row for each head."""
    pack, attend = write_packing(module), _write_queries(module)
    code = Compute(module, "vision_attention")
    joined, heads = code.input(0, 2), code.input(1, 1).shape[0]
    tokens, width = joined.shape[0], joined.shape[1] // 3
    output, size = code.output(0, [tokens, width]), width // heads
    with code.working_space(heads * head_space(tokens, size)) as space:
        for task, parts in ((pack, code.value(1)), (attend, (tokens + (PANEL_COLUMNS - 1)) // PANEL_COLUMNS)):
            code.in_parallel(task, heads * parts, [joined.data, tokens, heads, size, space, output, parts])
    return code.finish()


def _write_queries(module: Any) -> Any:
    code = HeadTask(module, "attend_queries")
    first_query, size, height = code.part * PANEL_COLUMNS, code.size, code.tiles.rows
    count = (code.tokens - first_query).at_most(PANEL_COLUMNS)
    queries, steps = _query_panel(code, first_query, count)
    score = unsigned_multiplier(module, queries, whole_runs(size), code.key_zero, code.scratch(TABLE_BYTES))
    scores, weights = code.scratch(KEY_BLOCK * PANEL_ROW), code.scratch(KEY_BLOCK * PANEL_COLUMNS)
    sums, mixed = code.scratch(height * PANEL_ROW), code.scratch(MAX_VISION_HEAD_SIZE * PANEL_ROW)
    code.clear(mixed, size * PANEL_ROW)
    highest = [Variable(code.value(HIDDEN, RUN_INTS)) for _ in HALVES]
    totals = [Variable(code.value(0.0, RUN_FLOATS)) for _ in HALVES]
    with amx.configured(code), code.loop(0, code.tokens, KEY_BLOCK) as first:
        keys = (code.tokens - first).at_most(KEY_BLOCK)
        with code.loop(0, keys, height) as key:
            tile = code.key_tiles + (first + key) * whole_runs(size)
            score(tile, scores + key * PANEL_ROW, tile + 1024)
        with code.loop(keys * PANEL_ROW, whole_runs(keys) * PANEL_ROW, RUN_BYTES) as at:
            (scores + at).store(code.value(HIDDEN, RUN_INTS))
        shares = [
            _weigh(code, scores + half, whole_runs(keys), (steps + half).load(RUN_FLOATS), weights + half, *running)
            for half, *running in zip(HALVES, highest, totals, strict=True)
        ]
        mix = signed_multiplier(module, weights, whole_runs(keys))
        with code.loop(0, size, height) as channel:
            tile = code.value_tiles + channel * whole_runs(code.tokens) + first * height
            mix(tile, sums, tile)
            for row in range(height):
                for half, (old, new) in zip(HALVES, shares, strict=True):
                    place, whole = (
                        mixed + channel * PANEL_ROW + (row * PANEL_ROW + half),
                        sums + (row * PANEL_ROW + half),
                    )
                    place.store(multiply_add(whole.load(RUN_INTS).to_float(), new, place.load(RUN_FLOATS) * old))
    _store(code, mixed, [total.value.like(1.0) / total.value for total in totals], first_query, count)
    return code.finish()


def _query_panel(code: HeadTask, first: Value, count: Value) -> tuple[Value, Value]:
    """And each query's step, which turns its whole scores into exponents of two. Spare columns repeat the last."""
    panel, steps = code.scratch(MAX_VISION_HEAD_SIZE * PANEL_COLUMNS), code.scratch(PANEL_ROW)
    code.clear(panel + code.size * PANEL_COLUMNS, (whole_runs(code.size) - code.size) * PANEL_COLUMNS)
    with code.loop(0, PANEL_COLUMNS) as column:
        code.prefetch(QUERIES, first + column + (PANEL_COLUMNS - TOKENS_AHEAD))  # for the next task
        source, largest = code.source(QUERIES, first + column.at_most(count - 1)), Variable(code.value(0.0, FLOATS))

        def query_at(at: Value) -> Value:
            return (source + at).load(FLOATS) * (code.query_factors + at).load(FLOATS)

        with code.loop(0, code.size * 4, VECTOR_BYTES) as at:
            largest.value = largest.value.at_least(magnitude(query_at(at)))
        step = (folded(largest.value, Value.at_least) * (1 / code.reach)).at_least(LOWEST_EXPONENT / HIDDEN)
        if code.instructions.saturates:
            longest = square_root(folded(span_squares(code.size, query_at), Value.at_least))
            step = (longest * (1 / QUERY_LENGTH)).at_least(step)
        (steps + column * 4).store(step.lane(0))
        factor = step.like(1.0) / step
        with code.loop(0, code.size, LANES) as channel:
            quads = to_bytes(query_at(channel * 4), factor).viewed_as(vector(I32, LANES // QUAD))
            for quad in range(LANES // QUAD):
                (panel + channel * PANEL_COLUMNS + column * QUAD + quad * PANEL_ROW).store(quads.lane(quad))
    return panel, steps


def _weigh(
    code: HeadTask, scores: Value, keys: Value, step: Value, weights: Value, highest: Variable, total: Variable
) -> tuple[Value, Value]:
    """Half a panel of scores to weights. Returns the factors for what was summed before, and for this block."""

    def quad_at(key: Value) -> list[Value]:
        return [(scores + key * PANEL_ROW + each * PANEL_ROW).load(RUN_INTS) for each in range(QUAD)]

    def exponent(whole: Value, top: Value, offset: float = 0.0) -> Value:
        return multiply_add((whole - top).to_float(), step, step.like(offset)).at_least(LOWEST_EXPONENT)

    best, summed = Variable(code.value(HIDDEN, RUN_INTS)), Variable(step.like(0.0))
    with code.loop(0, keys, QUAD) as key:
        best.value = reduce(Value.at_least, [*quad_at(key), best.value])
    top, offset = best.value, math.log2(code.largest_weight)
    with code.loop(0, keys, QUAD) as key:
        powers = [power_of_two(exponent(each, top, offset), COARSE_SERIES) for each in quad_at(key)]
        summed.value += reduce(Value.__add__, powers)
        if code.instructions.saturates:
            for each, power in enumerate(powers):
                (scores + key * PANEL_ROW + each * PANEL_ROW).store(power)
        else:
            (weights + key * PANEL_COLUMNS).store(to_quads(powers, signed=False))
    before, highest.value = highest.value, top.at_least(highest.value)
    old, new = (power_of_two(exponent(each, highest.value)) for each in (before, top))
    total.value = multiply_add(summed.value, new, total.value * old)
    return old, new / _shorten(scores, keys, weights) if code.instructions.saturates else new


def _shorten(floats: Value, keys: Value, weights: Value) -> Value:
    """Rounds half a panel of weights, scaled so that AVX2's sums fit 16 bits. Returns each query's scale."""
    code = floats.code

    def weights_of(key: Value) -> Value:
        return (floats + key * PANEL_ROW).load(RUN_FLOATS)

    longest = longest_over_tokens(keys, code.value(0.0, RUN_FLOATS), weights_of)
    scale = longest.like(float(ATTENTION_LENGTH)) / longest
    with code.loop(0, keys, QUAD) as key:
        quad = [weights_of(key + each) * scale for each in range(QUAD)]
        (weights + key * PANEL_COLUMNS).store(to_quads(quad, signed=False))
    return scale


def _store(code: HeadTask, mixed: Value, factors: list[Value], first: Value, count: Value) -> None:
    with code.loop(0, code.size) as channel:
        step, mean = ((table + channel * 4).load(F32).spread(RUN) for table in (code.value_steps, code.value_means))
        for half, factor in zip(HALVES, factors, strict=True):
            place = mixed + channel * PANEL_ROW + half
            place.store(multiply_add(place.load(RUN_FLOATS) * factor, step, mean))
    with code.loop(0, count) as column:
        target = code.output + ((first + column) * code.heads + code.head) * code.size * 4
        with code.loop(0, code.size, LANES) as channel:
            for each in range(LANES):
                (target + channel * 4 + 4 * each).store(
                    (mixed + channel * PANEL_ROW + column * 4 + each * PANEL_ROW).load(F32)
                )
