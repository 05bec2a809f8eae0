"""Causal grouped-query attention in float32, over a cache of 32-bit or 16-bit floats that it appends to in place.

Online softmax, as in FlashAttention: keys come a block at a time, and the sums are rescaled when a score is higher.
"""

from dataclasses import replace
from typing import Any

from vlm_pipeline.kernels.attention_heads import STORED_TOKENS, GroupTask, Step, write_storing
from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.jit.code import CACHE_LINE, F32, FLOATS, LANES, VECTOR_BYTES, Code, Value, Variable, shared
from vlm_pipeline.kernels.jit.context import Compute
from vlm_pipeline.kernels.jit.vectors import exponential, folded, lane_numbers, multiply_add, sums_of_each
from vlm_pipeline.kernels.operators import MAX_HEAD_SIZE, PREFILL_TOKENS

HIDDEN = -1e30  # the score of a key that a query may not see
KEY_BLOCK = 128
VECTORS, TILE_ROWS = 3, 4  # 12 sums, 3 vectors of queries and a factor fill AVX2's registers


def write_attention(module: Any, cache_type: Element) -> Any:
    """Takes the joined queries, keys and values, both caches, each sequence's last position, each token's cosines and
    sines, the weights of the queries' and keys' norms, and the settings. Each cache must be bound as its own output."""
    store, one_token, many_tokens = (write(module, cache_type) for write in (write_storing, _one_token, _many_tokens))
    code = Compute(module, f"attention_{cache_type.name}")
    qkv, cache, cos = code.input(0, 3), code.input(1, 4), code.input(4, 2)
    (batch, tokens, width), (_, groups, context, head_size) = qkv.shape, cache.shape
    query_width = width - groups * head_size * 2
    heads = query_width // (groups * head_size)
    output = code.output(0, [batch, tokens, query_width])
    keys, values = (code.output(index, cache.shape) for index in (1, 2))
    last_positions, sin, norms, settings = (code.input(index, 0).data for index in (3, 5, 6, 7))
    with code.working_space(batch * tokens * query_width * 4) as queries:
        addresses = (qkv.data, queries, keys, values, output, last_positions, cos.data, sin, norms, settings)
        step = Step(*addresses, tokens, groups, heads, head_size * 4, context, cos.shape[1] * 4, parts=heads)

        def run(task: Any, parts: Value) -> None:
            code.in_parallel(task, batch * groups * parts, replace(step, parts=parts).shared())

        run(store, (tokens + (STORED_TOKENS - 1)) // STORED_TOKENS)
        with code.when(tokens.compare("<", PREFILL_TOKENS)):
            run(one_token, tokens * heads)
        with code.when(tokens.compare(">=", PREFILL_TOKENS)):
            together = VECTORS * code.wide.lanes
            run(many_tokens, (tokens * heads + (together - 1)) // together)
    return code.finish()


def _one_token(module: Any, cache_type: Element) -> Any:
    """A task for each head of each token. Lanes run along the head, so eight keys' products are summed across them."""
    code = GroupTask(module, "attend_one_token", cache_type)
    step, wide = code.step, code.wide
    token, head = code.part // step.heads, code.part % step.heads
    last = code.first_position + token
    query, output = (code.head(tensor, token, head) for tensor in (step.queries, step.output))
    scores, zero = code.scratch(4 * KEY_BLOCK), code.value(0.0, FLOATS)
    highest, total = Variable(zero.like(HIDDEN)), Variable(zero)

    def eight(cache: Value, first: Value) -> list[Value]:
        """Meanwhile, the same eight of the next block are fetched."""
        with code.loop(
            code.cached(cache, first + KEY_BLOCK), code.cached(cache, first + KEY_BLOCK + LANES), CACHE_LINE
        ) as line:
            line.prefetch()
        start, stride = code.cached(cache, first), code.in_cache(step.head_bytes)
        return [start + (last - first).at_most(index) * stride for index in range(LANES)]

    code.clear(output, step.head_bytes)
    with code.loop(0, last + 1, KEY_BLOCK) as first:
        count, before = (last + 1 - first).at_most(KEY_BLOCK), highest.value
        with code.loop(0, count, LANES) as key:
            keys, sums = eight(step.keys, first + key), [Variable(code.value(0.0, wide.floats)) for _ in range(LANES)]
            with code.loop(0, step.head_bytes, wide.bytes) as at:
                part = (query + at).load(wide.floats)
                for address, each in zip(keys, sums, strict=True):
                    each.value = multiply_add(code.load_cached(address, at, wide.lanes), part, each.value)
            seen = lane_numbers(code).compare("<", (count - key).to_float().spread())
            score = sums_of_each([each.value for each in sums]).only_if(seen, HIDDEN)
            (scores + key * 4).store(score)
            highest.value = score.at_least(highest.value)
        highest.value = folded(highest.value, Value.at_least)
        kept = exponential(before - highest.value)
        total.value *= kept
        _scale(output, step.head_bytes, [kept])
        with code.loop(0, count, LANES) as key:
            weights = exponential((scores + key * 4).load(FLOATS) - highest.value)
            total.value += weights
            values = [(at, weights.shuffled([i] * wide.lanes)) for i, at in enumerate(eight(step.values, first + key))]
            with code.loop(0, step.head_bytes, wide.bytes) as at:
                mixed = (output + at).load(wide.floats)
                for address, weight in values:
                    mixed = multiply_add(code.load_cached(address, at, wide.lanes), weight, mixed)
                (output + at).store(mixed)
    _scale(output, step.head_bytes, [zero.like(1.0) / folded(total.value, Value.__add__)])
    return code.finish()


def _many_tokens(module: Any, cache_type: Element) -> Any:
    """A task for a run of a group's queries. Each has a lane, so nothing is summed across lanes."""
    tile = _tile(module)
    code = GroupTask(module, "attend_many_tokens", cache_type)
    step, (row_bytes, offsets) = code.step, _query_row(code)
    width = row_bytes // 4
    first_query, size = code.part * width, step.head_bytes // 4
    count = (step.tokens * step.heads - first_query).at_most(width)
    queries, mixed = (code.scratch(MAX_HEAD_SIZE * row_bytes) for _ in range(2))
    scores, positions = code.scratch(KEY_BLOCK * row_bytes), code.scratch(row_bytes)
    floats = code.scratch(max(TILE_ROWS * MAX_HEAD_SIZE, KEY_BLOCK * LANES) * 4)  # the part of the cache in use
    with code.loop(0, width) as lane:
        query = first_query + lane.at_most(count - 1)  # spare lanes repeat the last
        source = code.head(step.queries, query // step.heads, query % step.heads)
        (positions + lane * 4).store((code.first_position + query // step.heads).to_float())
        with code.loop(0, size) as at:
            (queries + at * row_bytes + lane * 4).store((source + at * 4).load(F32))

    code.clear(mixed, size * row_bytes)
    highest, totals = ([Variable(code.value(start, code.wide.floats)) for _ in offsets] for start in (HIDDEN, 0.0))
    stop = code.first_position + (first_query + count - 1) // step.heads + 1
    with code.loop(0, stop, KEY_BLOCK) as first:
        keys = (stop - first).at_most(KEY_BLOCK)
        # The last tile may read up to three keys too far. The cache's length is a multiple of its rows.
        with code.loop(0, keys, TILE_ROWS) as key:
            code.clear(scores + key * row_bytes, TILE_ROWS * row_bytes)
            with code.loop(0, step.head_bytes * TILE_ROWS, VECTOR_BYTES) as at:
                (floats + at).store(code.load_cached(code.cached(step.keys, first + key), at))
            code.call(tile, floats, step.head_bytes, 4, queries, size, scores + key * row_bytes)
        kept = [
            _weigh(scores + at, first, keys, (positions + at).load(code.wide.floats), *running)
            for at, *running in zip(offsets, highest, totals, strict=True)
        ]
        _scale(mixed, size * row_bytes, kept)
        with code.loop(0, size, LANES) as at:
            with code.loop(0, keys) as key:
                (floats + key * VECTOR_BYTES).store(code.load_cached(code.cached(step.values, first + key), at * 4))
            for row in range(0, LANES, TILE_ROWS):
                code.call(tile, floats + 4 * row, 4, VECTOR_BYTES, scores, keys, mixed + (at + row) * row_bytes)
    _scale(mixed, size * row_bytes, [total.value.like(1.0) / total.value for total in totals])

    with code.loop(0, count) as lane:
        target = code.head(step.output, (first_query + lane) // step.heads, (first_query + lane) % step.heads)
        with code.loop(0, size) as at:
            (target + at * 4).store((mixed + at * row_bytes + lane * 4).load(F32))
    return code.finish()


def _weigh(scores: Value, first: Value, keys: Value, positions: Value, highest: Variable, total: Variable) -> Value:
    """Turns a vector of queries' scores into weights. Returns the factor for what was summed before them."""
    code, before, (row_bytes, _) = scores.code, highest.value, _query_row(scores.code)
    with code.loop(0, keys) as key:
        seen = positions.compare(">=", (first + key).to_float().spread_wide())
        score = (scores + key * row_bytes).load(code.wide.floats).only_if(seen, HIDDEN)
        (scores + key * row_bytes).store(score)
        highest.value = score.at_least(highest.value)
    kept = exponential(before - highest.value)
    total.value *= kept
    with code.loop(0, keys) as key:
        weight = exponential((scores + key * row_bytes).load(code.wide.floats) - highest.value)
        (scores + key * row_bytes).store(weight)
        total.value += weight
    return kept


@shared
def _tile(module: Any) -> Any:
    """Adds a few rows of a matrix, of any strides, times `count` rows of lanes to as many rows of `target`."""
    code = Code(module, "attention_tile", 6)
    matrix, row_stride, stride, lanes, count, target = code.arguments
    row_bytes, offsets = _query_row(code)
    places = [[target + (row * row_bytes + at) for at in offsets] for row in range(TILE_ROWS)]
    sums = [[Variable(place.load(code.wide.floats)) for place in row] for row in places]
    with code.loop(0, count) as index:
        vectors = [(lanes + index * row_bytes + at).load(code.wide.floats) for at in offsets]
        for row, row_sums in enumerate(sums):
            factor = (matrix + index * stride + row_stride * row).load(F32).spread_wide()
            for vector, each in zip(vectors, row_sums, strict=True):
                each.value = multiply_add(factor, vector, each.value)
    for row_places, row_sums in zip(places, sums, strict=True):
        for place, each in zip(row_places, row_sums, strict=True):
            place.store(each.value)
    return code.finish()


def _scale(start: Value, size: Value, factors: list[Value]) -> None:
    """Multiplies vectors in place by the factors in turn."""
    kind = factors[0].ir.type
    step = 4 * kind.count
    with start.code.loop(start, start + size, len(factors) * step) as run:
        for index, factor in enumerate(factors):
            (run + index * step).store((run + index * step).load(kind) * factor)


def _query_row(code: Code) -> tuple[int, range]:
    """The bytes of a float for each of a task's queries, and where each vector of them starts."""
    return VECTORS * code.wide.bytes, range(0, VECTORS * code.wide.bytes, code.wide.bytes)
