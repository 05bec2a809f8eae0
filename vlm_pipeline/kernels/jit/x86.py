"""Vector instructions and functions that have no Python operator."""

import math
from collections.abc import Callable

from vlm_pipeline.kernels.jit.code import FLOATS, I8, I16, I32, INTS, LANES, SHORTS, Code, Value, Vectors, vector

LARGEST_EXPONENT, MANTISSA_BITS, SERIES_DEGREE = 60.0, 23, 6
LN_2_PARTS = (355 / 512, math.log(2) - 355 / 512)  # the first is so short that its multiples are exact


def multiply_add(first: Value, second: Value, addend: Value) -> Value:
    return first.code.intrinsic(f"fma.v{_width(first).lanes}f32", first.ir.type, first, second, addend)


def multiply_pairs(first: Value, second: Value) -> Value:
    """16-bit products, of which each two neighbours are added in 32 bits. VNNI also absorbs a following addition."""
    width = _width(first)
    name = "x86.avx2.pmadd.wd" if width.lanes == LANES else "x86.avx512.pmaddw.d.512"
    return first.code.intrinsic(name, width.ints, first.viewed_as(width.shorts), second.viewed_as(width.shorts))


def add_quad_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds four products of bytes to each lane. Without VNNI, each two neighbours' must fit 16 bits together."""
    code, width = total.code, _width(total)
    if code.function.module.instructions.has_vnni:
        return code.intrinsic(f"x86.avx512.vpdpbusd.{8 * width.bytes}", width.ints, total, unsigned, signed)
    octets = (each.viewed_as(vector(I8, width.bytes)) for each in (unsigned, signed))
    pairs = code.intrinsic("x86.avx2.pmadd.ub.sw", width.shorts, *octets)
    return total + multiply_pairs(pairs, pairs.like(1))


def multiply_fractions(fractions: Value, numbers: Value) -> Value:
    """16-bit products divided by 2 ** 15, and rounded."""
    name = "x86.avx2.pmul.hr.sw" if _width(fractions).lanes == LANES else "x86.avx512.pmul.hr.sw.512"
    return fractions.code.intrinsic(name, fractions.ir.type, fractions, numbers)


def doubled(integers: Value) -> Value:
    """Each small integer as a pair of 16-bit ones."""
    width = _width(integers)
    return integers.viewed_as(width.shorts).shuffled([lane & ~1 for lane in range(2 * width.lanes)])


def pair_at(address: Value) -> Value:
    """Two 16-bit integers, repeated across a wide vector."""
    return address.load(I32).spread_wide().viewed_as(address.code.wide.shorts)


def magnitude(floats: Value) -> Value:
    return floats.code.intrinsic("fabs.v8f32", FLOATS, floats)


def rounded(floats: Value) -> Value:
    code, width = floats.code, _width(floats)
    if width.lanes == LANES:
        return code.intrinsic("x86.avx.cvt.ps2dq.256", INTS, floats)
    unused, every_lane, usual_rounding = code.value(0, width.ints), code.value(-1, I16), code.value(4, I32)
    return code.intrinsic("x86.avx512.mask.cvtps2dq.512", width.ints, floats, unused, every_lane, usual_rounding)


def narrowed(first: Value, second: Value) -> Value:
    """Two vectors of 32-bit integers as one of 16-bit integers, in order."""
    packed = first.code.intrinsic("x86.avx2.packssdw", SHORTS, first, second)
    return packed.viewed_as(INTS).shuffled([0, 1, 4, 5, 2, 3, 6, 7]).viewed_as(SHORTS)


def folded(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    lanes = values.ir.type.count
    for bit in reversed(range(lanes.bit_length() - 1)):
        values = combine(values, values.shuffled([lane ^ 1 << bit for lane in range(lanes)]))
    return values


def sums_of_each(vectors: list[Value]) -> Value:
    """The sums of eight vectors, as the lanes of one."""
    if _width(vectors[0]).lanes > LANES:
        vectors = [each.shuffled(range(LANES)) + each.shuffled(range(LANES, 2 * LANES)) for each in vectors]
    while len(vectors) > 2:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.code.intrinsic("x86.avx.hadd.ps.256", FLOATS, first, second) for first, second in pairs]
    low, high = vectors
    return low.shuffled([0, 1, 2, 3, 8, 9, 10, 11], high) + low.shuffled([4, 5, 6, 7, 12, 13, 14, 15], high)


def lane_numbers(code: Code) -> Value:
    return Value(code, FLOATS([float(lane) for lane in range(LANES)]))


def square_root(floats: Value) -> Value:
    return floats.code.intrinsic(f"sqrt.v{_width(floats).lanes}f32", floats.ir.type, floats)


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


def _width(values: Value) -> Vectors:
    kind = values.ir.type
    return Vectors(kind.count // 2 if kind.element == I16 else kind.count)
