"""The short causal convolution before Qwen3.5's recurrence: y[t, c] = silu(sum over k of w[k, c] * x[t + k - kept, c]).

`kept` is one less than the taps, and so many earlier rows are the state. A task takes a strip of channels.
"""

from typing import Any

from vlm_pipeline.kernels.jit.code import Value, Variable
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.vectors import multiply_add, silu

STRIP_BYTES = 2048


def write_convolution(module: Any) -> Any:
    """Takes (batch, tokens, channels) floats, the state, which must be bound as its own output, and the weights."""
    task = _write_strip(module)
    code = Compute(module, "convolution")
    x, state, weights = code.input(0, 3), code.input(1, 3), code.input(2, 0)
    (batch, tokens, channels), outputs = x.shape, [code.output(0, x.shape), code.output(1, state.shape)]
    strips = (channels * 4 + (STRIP_BYTES - 1)) // STRIP_BYTES
    code.in_parallel(
        task, batch * strips, [x.data, *outputs, weights.data, tokens, state.shape[1], channels * 4, strips]
    )
    return code.finish()


def _write_strip(module: Any) -> Any:
    code = ParallelTask(module, "convolve_strip", 8)
    x, y, states, weights, tokens, kept, row_bytes, strips = code.shared
    sequence, start, wide = code.index // strips, code.index % strips * STRIP_BYTES, code.wide
    stop, state = (start + STRIP_BYTES).at_most(row_bytes), states + sequence * kept * row_bytes

    def row(index: Value) -> Value:
        """Of the state followed by the new tokens."""
        new = x + (sequence * tokens + index - kept) * row_bytes
        return (state + index * row_bytes).only_if(index.compare("<", kept), new)

    with code.loop(0, tokens) as token, code.loop(start, stop, wide.bytes) as at:
        total = Variable(code.value(0.0, wide.floats))
        with code.loop(0, kept + 1) as tap:
            weight = (weights + tap * row_bytes + at).load(wide.floats)
            total.value = multiply_add((row(token + tap) + at).load(wide.floats), weight, total.value)
        (y + (sequence * tokens + token) * row_bytes + at).store(silu(total.value))
    with code.loop(0, kept) as index, code.loop(start, stop, wide.bytes) as at:
        (state + index * row_bytes + at).store((row(tokens + index) + at).load(wide.floats))
    return code.finish()
