"""Quantises a head's keys and values into tiles, by their ranges in this very image.

Softmax ignores a shift of the keys, so they are centred. Queries and keys then share each channel's range evenly, as
in SmoothQuant. Values are centred on their mean, so a weight too small for a byte counts as the average token's.
"""

import math
from collections.abc import Callable
from typing import Any

from vlm_pipeline.kernels.jit.code import CACHE_LINE, FLOATS, LANES, VECTOR_BYTES, Operand, Value, Variable
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.vectors import folded, magnitude, multiply_add, square_root
from vlm_pipeline.kernels.operators import MAX_VISION_HEAD_SIZE
from vlm_pipeline.kernels.vision.packing import ATTENTION_LENGTH, KEY_LENGTH, QUAD, SPAN, VALUE_LENGTH
from vlm_pipeline.kernels.vision.rounding import SMALLEST_RANGE, half_sums, to_bytes, to_quads
from vlm_pipeline.kernels.vision.tiles import Tiles, whole_runs

QUERIES, KEYS, VALUES = range(3)
TABLE_BYTES = 4 * MAX_VISION_HEAD_SIZE  # a float for each channel
TOKENS_AHEAD = 8


class HeadTask(ParallelTask):
    """A part of the work on one head."""

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name, 7)
        self._joined, self.tokens, self.heads, self.size, space, self.output, parts = self.shared
        self.head, self.part = self.index // parts, self.index % parts
        self.tiles = Tiles.of(self)
        # Keys and weights are unsigned on x86. The largest weight leaves a margin, as the series may overshoot.
        self.key_zero, self.largest_weight = (0, 126) if self.instructions.is_arm else (127, 253)
        self.reach = self.value_reach = 127
        if self.instructions.saturates:
            # Two neighbours' products are added in 16 bits, so both operands give up some of their range.
            self.reach = self.key_zero = 90
            self.value_reach = 32767 // (2 * ATTENTION_LENGTH)
        self.query_factors = space + self.head * head_space(self.tokens, self.size)
        self.value_steps, self.value_means = self.query_factors + TABLE_BYTES, self.query_factors + 2 * TABLE_BYTES
        self.key_tiles = self.query_factors + 3 * TABLE_BYTES  # a row for each token
        self.value_tiles = self.key_tiles + whole_runs(self.tokens) * whole_runs(self.size)  # a row for each channel

    def source(self, kind: int, token: Value) -> Value:
        return self._joined + ((token * 3 + kind) * self.heads + self.head) * self.size * 4

    def prefetch(self, kind: int, token: Value) -> None:
        with self.loop(0, self.size * 4, CACHE_LINE) as at:
            (self.source(kind, token + TOKENS_AHEAD) + at).prefetch()


def span_squares(size: Value, floats_at: Callable[[Value], Value]) -> Value:
    """The greatest squared lengths among the parts of a head that AVX2 adds up in 16 bits."""
    code = size.code
    greatest = Variable(code.value(0.0, FLOATS))
    with code.loop(0, size, SPAN) as first:
        squares = Variable(code.value(0.0, FLOATS))
        with code.loop(first * 4, (first + SPAN).at_most(size) * 4, VECTOR_BYTES) as at:
            floats = floats_at(at)
            squares.value = multiply_add(floats, floats, squares.value)
        greatest.value = half_sums(squares.value).at_least(greatest.value)
    return greatest.value


def longest_over_tokens(tokens: Value, zero: Value, floats_of: Callable[[Value], Value]) -> Value:
    """For each lane, the greatest length among the tokens that AVX2 adds up in 16 bits."""
    code, greatest = tokens.code, Variable(zero)
    with code.loop(0, tokens, SPAN) as start:
        halves = [Variable(zero) for _ in range(2)]
        with code.loop(start, (start + SPAN).at_most(tokens), QUAD) as first:
            for each in range(QUAD):
                floats = floats_of(first + each)
                halves[each // 2].value = multiply_add(floats, floats, halves[each // 2].value)
        greatest.value = halves[0].value.at_least(halves[1].value).at_least(greatest.value)
    return square_root(greatest.value)


def head_space(tokens: Value, size: Value) -> Value:
    return whole_runs(tokens) * whole_runs(size) * 2 + 3 * TABLE_BYTES


def write_packing(module: Any) -> Any:
    code = HeadTask(module, "pack_head")
    _pack_keys(code)
    _pack_values(code)
    return code.finish()


def _floats(table: Value, at: Operand) -> Value:
    return (table + at).load(FLOATS)


def _measure(code: HeadTask, kind: int) -> tuple[Value, Value, Value]:
    """Tables of each channel's lowest value, its highest, and their sum."""
    lows, highs, sums = (code.scratch(TABLE_BYTES) for _ in range(3))
    with code.loop(0, code.size * 4, VECTOR_BYTES) as at:
        for table, start in ((lows, math.inf), (highs, -math.inf), (sums, 0.0)):
            (table + at).store(code.value(start, FLOATS))
    with code.loop(0, code.tokens) as token:
        code.prefetch(kind, token)
        source = code.source(kind, token)
        with code.loop(0, code.size * 4, VECTOR_BYTES) as at:
            for table, combine in ((lows, Value.at_most), (highs, Value.at_least), (sums, Value.__add__)):
                (table + at).store(combine(_floats(source, at), _floats(table, at)))
    return lows, highs, sums


def _pack_keys(code: HeadTask) -> None:
    (query_lows, query_highs, _), (lows, highs, _) = _measure(code, QUERIES), _measure(code, KEYS)
    centres, factors = code.scratch(TABLE_BYTES), code.scratch(TABLE_BYTES)
    widest = Variable(code.value(0.0, FLOATS))
    with code.loop(0, code.size * 4, VECTOR_BYTES) as at:
        low, high = _floats(lows, at), _floats(highs, at)
        query_reach = magnitude(_floats(query_lows, at)).at_least(magnitude(_floats(query_highs, at)))
        key_reach = ((high - low) * 0.5).at_least(SMALLEST_RANGE)
        balance = square_root(key_reach) / square_root(query_reach.at_least(SMALLEST_RANGE))
        widest.value = widest.value.at_least(key_reach / balance)
        (centres + at).store((low + high) * 0.5)
        (factors + at).store(balance)
    step = folded(widest.value, Value.at_least) * (1 / code.reach)
    if code.instructions.saturates:
        step = (_longest_keys(code, centres, factors) * (1 / KEY_LENGTH)).at_least(step)
    to_exponent = step.like(math.log2(math.e)) / square_root(code.size.to_float().spread())
    with code.loop(0, code.size * 4, VECTOR_BYTES) as at:
        steps = _floats(factors, at) * step
        (code.query_factors + at).store(steps * to_exponent)
        (factors + at).store(steps.like(1.0) / steps)
    with code.loop(0, code.tokens) as token:
        code.prefetch(KEYS, token)
        row = code.tiles.row(code.key_tiles, token, code.size)
        source = code.source(KEYS, token)
        with code.loop(0, code.size, LANES) as channel:
            centred = _floats(source, channel * 4) - _floats(centres, channel * 4)
            codes = to_bytes(centred, _floats(factors, channel * 4), code.key_zero)
            (row + code.tiles.offset(channel)).store(codes)


def _longest_keys(code: HeadTask, centres: Value, balances: Value) -> Value:
    squares = Variable(code.value(0.0, FLOATS))
    with code.loop(0, code.tokens) as token:
        code.prefetch(KEYS, token)
        key = code.source(KEYS, token)
        own = span_squares(code.size, lambda at: (_floats(key, at) - _floats(centres, at)) / _floats(balances, at))
        squares.value = own.at_least(squares.value)
    return square_root(folded(squares.value, Value.at_least))


def _longest_values(code: HeadTask, at: Value, mean: Value) -> Value:
    """The last quad repeats the last token, as it does in the tiles."""

    def centred(token: Value) -> Value:
        return _floats(code.source(VALUES, token.at_most(code.tokens - 1)), at) - mean

    return longest_over_tokens(code.tokens, mean.like(0.0), centred)


def _pack_values(code: HeadTask) -> None:
    (lows, highs, sums), factors = _measure(code, VALUES), code.scratch(TABLE_BYTES)
    with code.loop(0, code.size * 4, VECTOR_BYTES) as at:
        mean = _floats(sums, at) / code.tokens.to_float().spread()
        reach = (_floats(highs, at) - mean).at_least(mean - _floats(lows, at)).at_least(SMALLEST_RANGE)
        step = reach * (1 / code.value_reach)
        if code.instructions.saturates:
            step = (_longest_values(code, at, mean) * (1 / VALUE_LENGTH)).at_least(step)
        (code.value_means + at).store(mean)
        (code.value_steps + at).store(step)
        (factors + at).store(step.like(1.0) / step)
    with code.loop(0, code.tokens, QUAD) as first:
        sources = [code.source(VALUES, (first + each).at_most(code.tokens - 1)) for each in range(QUAD)]
        for each in range(QUAD):
            code.prefetch(VALUES, first + each)
        with code.loop(0, code.size, LANES) as channel:
            mean, factor = _floats(code.value_means, channel * 4), _floats(factors, channel * 4)
            quads = to_quads([(_floats(source, channel * 4) - mean) * factor for source in sources], signed=True)
            run = code.tiles.row(code.value_tiles, channel, code.tokens) + code.tiles.offset(first)
            for row in range(LANES):
                (run + row * code.tiles.run).store(quads.lane(row))
