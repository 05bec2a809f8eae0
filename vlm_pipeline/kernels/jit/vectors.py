"""Functions of vectors that have no Python operator, on every processor. NEON takes a vector as two registers."""

import math
from collections.abc import Callable

from vlm_pipeline.kernels.jit.code import FLOATS, I16, I32, INTS, LANES, Code, Value, Vectors, vector

LARGEST_EXPONENT, MANTISSA_BITS, SERIES_DEGREE = 60.0, 23, 6
LN_2_PARTS = (355 / 512, math.log(2) - 355 / 512)  # the first is so short that its multiples are exact


def multiply_add(first: Value, second: Value, addend: Value) -> Value:
    return first.code.intrinsic(f"fma.v{width_of(first).lanes}f32", first.ir.type, first, second, addend)


def magnitude(floats: Value) -> Value:
    return floats.code.intrinsic("fabs.v8f32", FLOATS, floats)


def rounded(floats: Value) -> Value:
    code, width = floats.code, width_of(floats)
    if code.instructions.is_arm:
        return _rounded_by_halves(floats)
    if width.lanes == LANES:
        return code.intrinsic("x86.avx.cvt.ps2dq.256", INTS, floats)
    unused, every_lane, usual_rounding = code.value(0, width.ints), code.value(-1, I16), code.value(4, I32)
    return code.intrinsic("x86.avx512.mask.cvtps2dq.512", width.ints, floats, unused, every_lane, usual_rounding)


def folded(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    lanes = values.ir.type.count
    for bit in reversed(range(lanes.bit_length() - 1)):
        values = combine(values, values.shuffled([lane ^ 1 << bit for lane in range(lanes)]))
    return values


def sums_of_each(vectors: list[Value]) -> Value:
    """The sums of eight vectors, as the lanes of one."""
    if vectors[0].code.instructions.is_arm:
        while len(vectors) > 1:
            vectors = [neighbours_added(*pair) for pair in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]
    if width_of(vectors[0]).lanes > LANES:
        vectors = [each.shuffled(range(LANES)) + each.shuffled(range(LANES, 2 * LANES)) for each in vectors]
    while len(vectors) > 2:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.code.intrinsic("x86.avx.hadd.ps.256", FLOATS, first, second) for first, second in pairs]
    low, high = vectors
    return low.shuffled([0, 1, 2, 3, 8, 9, 10, 11], high) + low.shuffled([4, 5, 6, 7, 12, 13, 14, 15], high)


def neighbours_added(first: Value, second: Value) -> Value:
    """Each two lanes of one vector and then of the other."""
    even, odd = (first.shuffled(range(start, 2 * first.ir.type.count, 2), second) for start in (0, 1))
    return even + odd


def lane_numbers(code: Code) -> Value:
    return Value(code, FLOATS([float(lane) for lane in range(LANES)]))


def square_root(floats: Value) -> Value:
    return floats.code.intrinsic(f"sqrt.v{width_of(floats).lanes}f32", floats.ir.type, floats)


def exponential(floats: Value) -> Value:
    """Always finite, and zero well before its multiples would be denormal, which is slow. NaN stays NaN."""
    x = floats.like(LARGEST_EXPONENT).at_most(floats)
    doublings = rounded(x * math.log2(math.e))
    for part in LN_2_PARTS:
        x = multiply_add(doublings.to_float(), x.like(-part), x)
    series = x.like(1 / math.factorial(SERIES_DEGREE))
    for power in reversed(range(SERIES_DEGREE)):
        series = multiply_add(series, x, x.like(1 / math.factorial(power)))
    result = (series.viewed_as(doublings.ir.type) + (doublings << MANTISSA_BITS)).viewed_as(x.ir.type)
    return x.like(0.0).only_if(floats.compare("<", -LARGEST_EXPONENT), result)


def silu(floats: Value) -> Value:
    return floats / (exponential(floats * -1.0) + 1.0)


def width_of(values: Value) -> Vectors:
    kind = values.ir.type
    return Vectors(kind.count // 2 if kind.element == I16 else kind.count)


def _rounded_by_halves(floats: Value) -> Value:
    halves = (floats.shuffled(range(start, start + 4)) for start in (0, 4))
    low, high = (floats.code.intrinsic("aarch64.neon.fcvtns.v4i32.v4f32", vector(I32, 4), half) for half in halves)
    return low.shuffled(range(LANES), high)
