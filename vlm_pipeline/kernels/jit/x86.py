"""Integer products with AVX2 and AVX-512."""

from vlm_pipeline.kernels.jit.code import I8, I32, INTS, LANES, SHORTS, VECTOR_BYTES, Value, vector
from vlm_pipeline.kernels.jit.vectors import width_of


def multiply_pairs(first: Value, second: Value) -> Value:
    """16-bit products, of which each two neighbours are added in 32 bits. VNNI also absorbs a following addition."""
    width = width_of(first)
    name = "x86.avx2.pmadd.wd" if width.lanes == LANES else "x86.avx512.pmaddw.d.512"
    return first.code.intrinsic(name, width.ints, first.viewed_as(width.shorts), second.viewed_as(width.shorts))


def multiply_bytes(unsigned: Value, signed: Value) -> Value:
    """AVX2's products of bytes, of which each two neighbours are added in 16 bits. That sum saturates."""
    octets = [operand.viewed_as(vector(I8, VECTOR_BYTES)) for operand in (unsigned, signed)]
    return unsigned.code.intrinsic("x86.avx2.pmadd.ub.sw", SHORTS, *octets)


def add_quad_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Adds four products of bytes to each lane, with VNNI."""
    width = width_of(total)
    return total.code.intrinsic(f"x86.avx512.vpdpbusd.{8 * width.bytes}", width.ints, total, unsigned, signed)


def multiply_fractions(fractions: Value, numbers: Value) -> Value:
    """16-bit products divided by 2 ** 15, and rounded."""
    name = "x86.avx2.pmul.hr.sw" if width_of(fractions).lanes == LANES else "x86.avx512.pmul.hr.sw.512"
    return fractions.code.intrinsic(name, fractions.ir.type, fractions, numbers)


def doubled(integers: Value) -> Value:
    """Each small integer as a pair of 16-bit ones."""
    width = width_of(integers)
    return integers.viewed_as(width.shorts).shuffled([lane & ~1 for lane in range(2 * width.lanes)])


def pair_at(address: Value) -> Value:
    """Two 16-bit integers, repeated across a wide vector."""
    return address.load(I32).spread_wide().viewed_as(address.code.wide.shorts)


def narrowed(first: Value, second: Value) -> Value:
    """Two vectors of 32-bit integers as one of 16-bit integers, in order."""
    packed = first.code.intrinsic("x86.avx2.packssdw", SHORTS, first, second)
    return packed.viewed_as(INTS).shuffled([0, 1, 4, 5, 2, 3, 6, 7]).viewed_as(SHORTS)
