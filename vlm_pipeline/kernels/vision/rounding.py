"""Arithmetic whose results need only 8 bits. Its vectors have 16 lanes, which LLVM splits to fit the processor."""

from collections.abc import Sequence
from functools import reduce

from vlm_pipeline.kernels.jit.code import F32, I8, I32, Value, vector
from vlm_pipeline.kernels.jit.vectors import MANTISSA_BITS, multiply_add
from vlm_pipeline.kernels.vision.packing import RUN

RUN_FLOATS, RUN_INTS, RUN_BYTES = vector(F32, RUN), vector(I32, RUN), 4 * RUN
SMALLEST_RANGE = 1e-20  # so that a constant has a step that can be divided by
_INTEGRAL = 1.5 * 2**MANTISSA_BITS  # added to a float, it leaves the nearest integer in the low bits
# Of 2 ** x within a half of zero. The relative errors are 0.002 and 0.0001.
COARSE_SERIES, FINE_SERIES = (1.000443, 0.703448, 0.238429), (0.999928, 0.693261, 0.242611, 0.055172)


def to_bytes(floats: Value, factor: Value, zero: int = 0) -> Value:
    """`floats * factor + zero`, rounded. It must fit a byte, signed or not."""
    lanes: int = floats.ir.type.count
    integers = multiply_add(floats, factor, floats.like(_INTEGRAL + zero)).viewed_as(vector(I32, lanes))
    return floats.code.emit("trunc", integers.ir, vector(I8, lanes))


def half_sums(inputs: Value) -> Value:
    """Adds up the inputs that go to the same half of a product's lane. Each lane then has one of the two sums."""
    lanes = inputs.ir.type.count
    for distance in (8, 4, 1):
        if distance < lanes:
            inputs += inputs.shuffled([lane ^ distance for lane in range(lanes)])
    return inputs


def to_quads(rows: Sequence[Value], *, signed: bool) -> Value:
    """Four vectors, rounded, as the bytes of one."""
    words = [(floats + _INTEGRAL).viewed_as(vector(I32, floats.ir.type.count)) for floats in rows]
    # The shifts push the float's own high bits out, but for the first two.
    placed: list[Value] = [(word & 255 if signed or at < 2 else word) << 8 * at for at, word in enumerate(words)]
    return reduce(Value.__or__, placed)


def power_of_two(exponents: Value, series: Sequence[float] = FINE_SERIES) -> Value:
    """For exponents within 120 of zero."""
    shifted: Value = exponents + _INTEGRAL
    fraction, power = exponents - (shifted - _INTEGRAL), exponents.like(series[-1])
    for coefficient in reversed(series[:-1]):
        power = multiply_add(power, fraction, exponents.like(coefficient))
    ints = vector(I32, exponents.ir.type.count)
    bits: Value = power.viewed_as(ints) + (shifted.viewed_as(ints) << MANTISSA_BITS)
    return bits.viewed_as(exponents.ir.type)
