"""Vector instructions and functions that have no Python operator."""

import math
from collections.abc import Callable

from vlm_pipeline.runtime.native.code import FLOATS, I32, INTS, LANES, SHORTS, Code, Value

LARGEST_EXPONENT, MANTISSA_BITS, SERIES_DEGREE = 60.0, 23, 6
LN_2_PARTS = (355 / 512, math.log(2) - 355 / 512)  # the first is so short that its multiples are exact


def multiply_add(first: Value, second: Value, addend: Value) -> Value:
    return first.code.intrinsic("fma.v8f32", FLOATS, first, second, addend)


def multiply_pairs(first: Value, second: Value) -> Value:
    """Sixteen 16-bit products, of which each two neighbours are added in 32 bits."""
    return first.code.intrinsic("x86.avx2.pmadd.wd", INTS, first.viewed_as(SHORTS), second.viewed_as(SHORTS))


def multiply_fractions(fractions: Value, numbers: Value) -> Value:
    """16-bit products divided by 2 ** 15, and rounded."""
    return fractions.code.intrinsic("x86.avx2.pmul.hr.sw", SHORTS, fractions, numbers)


def doubled(integers: Value) -> Value:
    """Each of eight small integers as a pair of 16-bit ones."""
    return integers.viewed_as(SHORTS).shuffled([lane & ~1 for lane in range(2 * LANES)])


def pair_at(address: Value) -> Value:
    """Two 16-bit integers, repeated."""
    return address.load(I32).spread().viewed_as(SHORTS)


def magnitude(floats: Value) -> Value:
    return floats.code.intrinsic("fabs.v8f32", FLOATS, floats)


def rounded(floats: Value) -> Value:
    return floats.code.intrinsic("x86.avx.cvt.ps2dq.256", INTS, floats)


def narrowed(first: Value, second: Value) -> Value:
    """Two vectors of 32-bit integers as one of 16-bit integers, in order."""
    packed = first.code.intrinsic("x86.avx2.packssdw", SHORTS, first, second)
    return packed.viewed_as(INTS).shuffled([0, 1, 4, 5, 2, 3, 6, 7]).viewed_as(SHORTS)


def folded(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    for distance in (4, 2, 1):
        values = combine(values, values.shuffled([lane ^ distance for lane in range(LANES)]))
    return values


def sums_of_each(vectors: list[Value]) -> Value:
    """The sums of eight vectors, as the lanes of one."""
    while len(vectors) > 2:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.code.intrinsic("x86.avx.hadd.ps.256", FLOATS, first, second) for first, second in pairs]
    low, high = vectors
    return low.shuffled([0, 1, 2, 3, 8, 9, 10, 11], high) + low.shuffled([4, 5, 6, 7, 12, 13, 14, 15], high)


def lane_numbers(code: Code) -> Value:
    return Value(code, FLOATS([float(lane) for lane in range(LANES)]))


def square_root(floats: Value) -> Value:
    return floats.code.intrinsic("sqrt.v8f32", FLOATS, floats)


def exponential(floats: Value) -> Value:
    """Always finite, and zero well before its multiples would be denormal, which is slow. NaN stays NaN."""
    x = floats.like(LARGEST_EXPONENT).at_most(floats)
    doublings = rounded(x * math.log2(math.e))
    for part in LN_2_PARTS:
        x = multiply_add(doublings.to_float(), x.like(-part), x)
    series = x.like(1 / math.factorial(SERIES_DEGREE))
    for power in reversed(range(SERIES_DEGREE)):
        series = multiply_add(series, x, x.like(1 / math.factorial(power)))
    result = (series.viewed_as(INTS) + (doublings << MANTISSA_BITS)).viewed_as(FLOATS)
    return x.like(0.0).only_if(floats.compare("<", -LARGEST_EXPONENT), result)
