"""y = addend + norm(x) @ W + b, and the feed-forward y = x + gelu(norm(x) @ U + a) / s @ D + b.

A task takes some tokens through all of it. Each token is quantised to bytes as `origin + step * code`, with its own
origin and step, so that

    y[t, c] = step[t] * weight_step[c] * sum(code[t, k] * weight_code[k, c]) + origin[t] * weight_sum[c] + bias[c]

One panel of weights stays in the first-level cache while all the task's tiles pass it, and the next is being fetched.
"""

import math
from collections.abc import Callable
from typing import Any

from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.code import F32, Code, Operand, Value, Variable, shared
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.vectors import folded, multiply_add, square_root
from vlm_pipeline.kernels.vision.microkernel import unsigned_multiplier
from vlm_pipeline.kernels.vision.packing import (
    BIASES,
    CODES,
    INNER_CHUNK,
    INPUT_LENGTH,
    PANEL_COLUMNS,
    PANEL_ROW,
    RUN,
    STEPS,
    WEIGHT_SUMS,
)
from vlm_pipeline.kernels.vision.rounding import (
    RUN_BYTES,
    RUN_FLOATS,
    RUN_INTS,
    SMALLEST_RANGE,
    half_sums,
    power_of_two,
    to_bytes,
)
from vlm_pipeline.kernels.vision.tiles import Tiles, whole_runs

TASKS_TOGETHER = 4  # tasks come in multiples of this, which two or four threads share evenly
CENTRES, SCALES, EPSILON, GELU_SERIES = range(4)  # the operators' settings
GELU_REACH = 7.0  # beyond it, the gate is open or shut
RANGE_BYTES = 8  # a token's origin and step
# AVX2's codes for zero. Smoothed inputs lie evenly around it, and GELU's results mostly above it.
INPUT_ZERO, INNER_ZERO = 128, 48


class TokenTask(ParallelTask):
    """It starts with its tokens normalised and quantised."""

    def __init__(self, module: Any, name: str, own: int) -> None:
        super().__init__(module, name, 9 + own)
        x, tokens, self.width, norm, self.settings, self.weights, self.output, space, tasks, *self.own = self.shared
        height, self.most_tokens = Tiles.of(self).rows, _task_tokens(self)
        all_tiles = (tokens + (height - 1)) // height
        self.first = all_tiles * self.index // tasks * height
        self.count = (all_tiles * (self.index + 1) // tasks * height).at_most(tokens) - self.first
        self.x = x + self.first * self.width * 4
        self.tiles, self.ranges = space + self.index * _space(self.width), self.scratch(self.most_tokens * RANGE_BYTES)
        self.spare = self.tiles + whole_runs(self.width) * self.most_tokens
        quantise = _write_quantising(module, INPUT_ZERO)
        with self.loop(0, self.count) as token:
            source = self.x + token * self.width * 4
            self.call(_write_norm(module), source, self.width, norm, self.settings, self.spare)
            self.call(quantise, self.spare, self.width, token, self.tiles, self.ranges)


def write_linear(module: Any) -> Any:
    """Takes (tokens, inputs) floats, the norm's weights and biases, the settings, (panels, bytes) weights and the
    addend, which has a row for each token or one for all."""
    task = TokenTask(module, "linear_tokens", 3)
    panels, addend, addend_stride = task.own
    stride, rows = panels * PANEL_ROW, (task.tiles, task.ranges, task.spare, task.count, task.width, task.settings)
    result = (task.output + task.first * stride, stride, addend + task.first * addend_stride, addend_stride)
    task.call(_write_multiply(module, _add, INPUT_ZERO), *rows, task.weights, panels, *result)

    code = Compute(module, "vision_linear")
    panels, added = code.input(3, 1).shape[0], code.input(4, 1)
    addend_stride = (panels * PANEL_ROW).only_if(added.shape[0].compare(">", 1))
    return _run(code, task, panels * PANEL_COLUMNS, [panels, added.data, addend_stride])


def write_feed_forward(module: Any) -> Any:
    """Takes the same but for the addend. In its place are the inner features' scales, `s`."""
    task = TokenTask(module, "feed_forward_tokens", 2)
    (inner_width, scales), width = task.own, task.width
    inner, tiles = task.scratch(task.most_tokens * INNER_CHUNK * 4), task.scratch(task.most_tokens * INNER_CHUNK)
    ranges, output = task.scratch(task.most_tokens * RANGE_BYTES), task.output + task.first * width * 4
    expand, contract = _write_multiply(module, _gelu, INPUT_ZERO), _write_multiply(module, _add, INNER_ZERO)
    weights, addend = Variable(task.weights), Variable(task.x)
    with task.loop(0, inner_width, INNER_CHUNK) as first:
        size = (inner_width - first).at_most(INNER_CHUNK)
        rows = (task.tiles, task.ranges, task.spare, task.count, width, task.settings)
        result = (inner, size * 4, scales + first * 4, task.value(0))
        weights.value = task.call(expand, *rows, weights.value, size // PANEL_COLUMNS, *result)
        with task.loop(0, task.count) as token:
            task.call(_write_quantising(module, INNER_ZERO), inner + token * size * 4, size, token, tiles, ranges)
        rows = (tiles, ranges, inner, task.count, size, task.settings)
        result = (output, width * 4, addend.value, width * 4)
        weights.value = task.call(contract, *rows, weights.value, width // PANEL_COLUMNS, *result)
        addend.value = output

    code = Compute(module, "vision_feed_forward")
    given = code.input(4, 1)
    return _run(code, task, code.input(0, 2).shape[1], [given.shape[0], given.data])


def _run(code: Compute, task: TokenTask, outputs: Value, own: list[Value]) -> Any:
    x, (norm, settings, weights) = code.input(0, 2), (code.input(index, 0).data for index in (1, 2, 3))
    (tokens, width), group, height = x.shape, TASKS_TOGETHER * task.most_tokens, Tiles.of(code).rows
    tasks = ((tokens + (group - 1)) // group * TASKS_TOGETHER).at_most((tokens + (height - 1)) // height)
    output = code.output(0, [tokens, outputs])
    with code.working_space(tasks * _space(width)) as space:
        code.in_parallel(
            task.finish(), tasks, [x.data, tokens, width, norm, settings, weights, output, space, tasks, *own]
        )
    return code.finish()


def _task_tokens(code: Code) -> int:
    """Each task reads all the weights, and AMX would wait for them with fewer tokens."""
    return 128 if code.instructions.has_amx else 64


def _space(width: Value) -> Value:
    """A task's tiles, and four spare bytes for each input."""
    return whole_runs(width) * (_task_tokens(width.code) + 4)


def _setting(settings: Value, index: Operand) -> Value:
    return (settings + index * 4).load(F32).spread(RUN)


@shared
def _write_norm(module: Any) -> Any:
    """LayerNorm, RMSNorm, or with neither setting only the weights and biases."""
    code = Code(module, "norm_token", 5)
    source, width, norm, settings, target = code.arguments
    total, squares = (Variable(code.value(0.0, RUN_FLOATS)) for _ in range(2))
    size, count = width * 4, width.to_float().spread(RUN)
    with code.loop(0, size, RUN_BYTES) as at:
        total.value += (source + at).load(RUN_FLOATS)
    mean = folded(total.value, Value.__add__) / count * _setting(settings, CENTRES)
    with code.loop(0, size, RUN_BYTES) as at:
        centred = (source + at).load(RUN_FLOATS) - mean
        squares.value = multiply_add(centred, centred, squares.value)
    deviation = square_root(folded(squares.value, Value.__add__) / count + _setting(settings, EPSILON))
    factor = (count.like(1.0) / deviation).only_if(_setting(settings, SCALES).compare(">", 0.0), 1.0)
    with code.loop(0, size, RUN_BYTES) as at:
        (source + size + at).prefetch()
        weight, bias = ((table + at).load(RUN_FLOATS) for table in (norm, norm + size))
        (target + at).store(multiply_add(((source + at).load(RUN_FLOATS) - mean) * factor, weight, bias))
    return code.finish()


@shared
def _write_quantising(module: Any, avx2_zero: int) -> Any:
    code = Code(module, f"quantise_token_{avx2_zero}", 5)
    source, width, token, tiles, ranges = code.arguments
    lowest, highest = (Variable(source.load(RUN_FLOATS)) for _ in range(2))
    squares = Variable(code.value(0.0, RUN_FLOATS))
    with code.loop(0, width * 4, 2 * RUN_BYTES) as at:
        first, second = ((source + at + offset).load(RUN_FLOATS) for offset in (0, RUN_BYTES))
        lowest.value, highest.value = (
            first.at_most(second).at_most(lowest.value),
            first.at_least(second).at_least(highest.value),
        )
        if code.instructions.saturates:
            squares.value = half_sums(multiply_add(first, first, second * second)).at_least(squares.value)
    low, high = folded(lowest.value, Value.at_most), folded(highest.value, Value.at_least)
    if code.instructions.saturates:
        # The product takes the zero off the codes again, so the origin is zero too.
        zero, base, origin = avx2_zero, low.like(0.0), low.like(0.0)
        step = (high * (1 / (255 - zero))).at_least(low * (-1 / zero)).at_least(SMALLEST_RANGE)
        step = (square_root(folded(squares.value, Value.at_least)) * (1 / INPUT_LENGTH)).at_least(step)
    else:
        zero, base = -128 if code.instructions.is_arm else 0, low
        step = low.like(SMALLEST_RANGE).at_least(high - low) * (1 / 255)
        origin = low - step * float(zero) if zero else low
    for place, value in enumerate((origin, step)):
        (ranges + token * RANGE_BYTES + 4 * place).store(value.lane(0))
    layout = Tiles.of(code)
    row, factor = layout.row(tiles, token, width), step.like(1.0) / step
    with code.loop(0, width, RUN) as at:
        (row + layout.offset(at)).store(to_bytes((source + at * 4).load(RUN_FLOATS) - base, factor, zero))
    return code.finish()


def _add(y: Value, addend: Value, _: Value) -> Value:
    return y + addend


def _gelu(y: Value, scales: Value, settings: Value) -> Value:
    """y * sigmoid(y * (a + b * y**2 + c * y**4)): both the exact GELU and the tanh one, by their coefficients."""
    x = y.at_most(GELU_REACH).at_least(-GELU_REACH)
    a, b, c = (_setting(settings, GELU_SERIES + power) for power in range(3))
    slope = multiply_add(multiply_add(c, x * x, b), x * x, a)
    return y / multiply_add(power_of_two(x * -math.log2(math.e) * slope), scales, scales)


@shared
def _write_multiply(module: Any, finish: Callable[[Value, Value, Value], Value], avx2_zero: int) -> Any:
    """`finish` takes a result, the floats at its place in `extra`, and the settings. Returns the end of the weights."""
    code = Code(module, f"multiply{finish.__name__}_{avx2_zero}", 12)
    tiles, ranges, spare, count, width, settings, weights, panels, target, stride, extra, extra_stride = code.arguments
    height, panel_bytes = Tiles.of(code).rows, width * PANEL_COLUMNS + CODES
    sums = code.scratch(height * PANEL_ROW)
    with amx.configured(code), code.loop(0, panels) as number:
        panel, column = weights + number * panel_bytes, number * PANEL_ROW
        multiply = unsigned_multiplier(module, panel + CODES, width, avx2_zero, spare)
        with code.loop(0, count, height) as first:
            upcoming = panel + panel_bytes + first * width * PANEL_COLUMNS // _task_tokens(code)
            rows = (count - first).at_most(height)
            with code.loop(first, first + rows) as token:
                for half in range(0, PANEL_ROW, RUN_BYTES):
                    (target + token * stride + column + half).prefetch()
            multiply(tiles + first * whole_runs(width), sums, upcoming)
            with code.loop(0, rows) as row:
                token = first + row
                origin, step = (_setting(ranges + token * RANGE_BYTES, place) for place in range(2))
                for half in range(0, PANEL_ROW, RUN_BYTES):
                    steps, weight_sums, biases = (
                        (panel + (part + half)).load(RUN_FLOATS) for part in (STEPS, WEIGHT_SUMS, BIASES)
                    )
                    whole = (sums + row * PANEL_ROW + half).load(RUN_INTS).to_float()
                    y = multiply_add(whole, steps * step, multiply_add(origin, weight_sums, biases))
                    extras = (extra + token * extra_stride + column + half).load(RUN_FLOATS)
                    (target + token * stride + column + half).store(finish(y, extras, settings))
    return code.finish(weights + panels * panel_bytes)
