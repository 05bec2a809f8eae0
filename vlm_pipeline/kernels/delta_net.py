"""The gated delta rule of Qwen3.5's linear attention. For each token, with unit-length keys k and queries q:

    S = decay * S + outer(k, beta * (v - decay * k @ S))        y = q @ S / sqrt(key size)

A head's state lies as [value size / 16][key size][16]. One such strip stays in the first-level cache for all tokens.
"""

from functools import reduce
from typing import Any

from vlm_pipeline.kernels.jit.code import F32, Value, Variable, vector
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.vectors import folded, multiply_add, square_root
from vlm_pipeline.kernels.operators import DELTA_STRIP

STRIP, STRIP_BYTES = vector(F32, DELTA_STRIP), 4 * DELTA_STRIP
SUMS = 4  # that are kept apart, so that no addition waits for the last
EPSILON = 1e-6


def write_delta_net(module: Any) -> Any:
    """Takes (batch, tokens, width) joined queries, keys and values, the state, which must be bound as its own output,
    and each head's decay and beta. Value head i goes with key head i % key heads, as in GGUF."""
    task = _write_head(module)
    code = Compute(module, "delta_net")
    qkv, state = code.input(0, 3), code.input(1, 4)
    (batch, tokens, width), (_, heads, value_size, key_size) = qkv.shape, state.shape
    outputs = [code.output(0, [batch, tokens, heads * value_size]), code.output(1, state.shape)]
    gates = [code.input(index, 0).data for index in (2, 3)]
    code.in_parallel(task, batch * heads, [qkv.data, *outputs, *gates, tokens, width, heads, value_size, key_size])
    return code.finish()


def _write_head(module: Any) -> Any:
    code = ParallelTask(module, "delta_net_head", 10)
    qkv, output, states, decays, betas, tokens, width, heads, value_size, key_size = code.shared
    sequence, head, key_width = code.index // heads, code.index % heads, (width - heads * value_size) // 2
    with code.loop(0, value_size, DELTA_STRIP) as first, code.loop(sequence * tokens, (sequence + 1) * tokens) as row:
        state = states + (code.index * value_size + first) * key_size * 4
        query = qkv + (row * width + head * key_size % key_width) * 4
        key, value = query + key_width * 4, qkv + (row * width + key_width * 2 + head * value_size + first) * 4
        decay, beta = (_spread(table + (row * heads + head) * 4) for table in (decays, betas))
        key_length = _length(key, key_size)
        recalled, answered = ([Variable(code.value(0.0, STRIP)) for _ in range(SUMS)] for _ in range(2))
        with code.loop(0, key_size, SUMS) as at:
            for each, total in enumerate(recalled):
                kept = (state + at * STRIP_BYTES + each * STRIP_BYTES).load(STRIP)
                total.value = multiply_add(_spread(key + at * 4 + 4 * each), kept, total.value)
        change = (value.load(STRIP) - _total(recalled) * decay / key_length) * beta / key_length
        with code.loop(0, key_size, SUMS) as at:
            for each, total in enumerate(answered):
                place = state + at * STRIP_BYTES + each * STRIP_BYTES
                place.store(kept := multiply_add(_spread(key + at * 4 + 4 * each), change, place.load(STRIP) * decay))
                total.value = multiply_add(_spread(query + at * 4 + 4 * each), kept, total.value)
        scale = _length(query, key_size) * square_root(key_size.to_float().spread(DELTA_STRIP))
        (output + ((row * heads + head) * value_size + first) * 4).store(_total(answered) / scale)
    return code.finish()


def _spread(address: Value) -> Value:
    return address.load(F32).spread(DELTA_STRIP)


def _total(sums: list[Variable]) -> Value:
    return reduce(Value.__add__, [each.value for each in sums])


def _length(floats: Value, size: Value) -> Value:
    squares = Variable(floats.code.value(0.0, STRIP))
    with floats.code.loop(floats, floats + size * 4, STRIP_BYTES) as at:
        squares.value = multiply_add(at.load(STRIP), at.load(STRIP), squares.value)
    return square_root(folded(squares.value, Value.__add__) + EPSILON)
