"""Matrix multiplication with block-quantised weights on ARM, whose fast products are of bytes.

    y[t, c] = sum over blocks of step[t] * scale[c] * sum(code[t, k] * weight_code[k, c]) + total[t] * minimum[c]

A token is rounded to bytes with a step for each 32 inputs. Its row holds the codes, in the order in which `packing`
leaves a lane's weights, and then each step and the total of those inputs. Tiles of up to 8 rows by 8 outputs add the
blocks in the same order, so a token's result does not depend on how many others there are.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

from vlm_pipeline.gguf_format.blocks import Format
from vlm_pipeline.kernels.jit.code import F32, FLOATS, I8, LANES, Code, Operand, Value, Variable, shared, vector
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.neon import BYTES, REGISTER, products_for
from vlm_pipeline.kernels.jit.vectors import folded, magnitude, multiply_add, rounded
from vlm_pipeline.kernels.matmul.activations import SMALLEST_RANGE, STEP
from vlm_pipeline.kernels.matmul.fusion import MatMulCompute
from vlm_pipeline.kernels.matmul.packing import WORD_BYTES, Offsets
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, WeightBlock, each_block, in_rows, parts

CHUNK = 1024  # inputs whose unpacked weights stay in the first-level cache
HEIGHTS = (8, 4, 2, 1)
FACTOR_BYTES = 8  # a step and a total
SCALES, MINIMA, QUADS = range(3)  # the rows of an unpacked block
SHARED = 7
# Of each eight inputs: as the bytes of two lanes, and as one lane's low nibbles and then its high ones.
BYTE_ORDER, NIBBLE_ORDER = (0, 2, 1, 3, 4, 6, 5, 7), (0, 4, 1, 5, 2, 6, 3, 7)


def write_neon_matmuls(module: Any, formats: Iterable[Format]) -> list[Any]:
    return [_matmul(module, format) for format in formats]


def _matmul(module: Any, format: Format) -> Any:
    round_row = _write_rounding(module, NIBBLE_ORDER if format.bits == 4 else BYTE_ORDER)
    one_token, many_tokens = _one_token(module, format), _many_tokens(module, format)
    code = MatMulCompute(module, f"matmul_{format.name}")
    tokens, width = code.tokens, code.width
    with code.product() as x, code.working_space(tokens * _row_bytes(width)) as rows:
        code.in_parallel(round_row, tokens, [x, rows, width])
        given = [rows, width, tokens, code.weights, code.panel_bytes, code.result, code.stride]
        with code.when(tokens.compare("==", 1)):
            code.in_parallel(one_token, code.panels, given)
        with code.when(tokens.compare(">", 1)):
            code.in_parallel(many_tokens, code.panels, given)
    return code.finish()


def _row_bytes(width: Value) -> Value:
    return width + width // STEP * FACTOR_BYTES


def _factors_at(row: Value, width: Value, first_input: Value) -> Value:
    return row + width + first_input // STEP * FACTOR_BYTES


@shared
def _write_rounding(module: Any, order: tuple[int, ...]) -> Any:
    code = ParallelTask(module, f"round_row_{order[1]}", 3)
    floats, rows, width = code.shared
    source, row = floats + width * 4 * code.index, rows + _row_bytes(width) * code.index
    with code.loop(0, width, STEP) as at:
        values = [(source + (at + lane) * 4).load(FLOATS) for lane in range(0, STEP, LANES)]
        largest = folded(reduce(Value.at_least, map(magnitude, values)), Value.at_least).at_least(SMALLEST_RANGE)
        poison = folded(reduce(Value.__add__, values), Value.__add__) * 0.0  # not a number if an input is not
        codes = [rounded(each * (largest.like(127.0) / largest)) for each in values]
        for index, each in enumerate(codes):
            (row + at + index * LANES).store(code.emit("trunc", each.ir, vector(I8)).shuffled(order))
        step = (largest * (1 / 127) + poison).lane(0)
        total = folded(reduce(Value.__add__, codes), Value.__add__).lane(0).to_float() * step
        _factors_at(row, width, at).store(step)
        (_factors_at(row, width, at) + 4).store(total)
    return code.finish()


def _quad(block: WeightBlock, quad: int, part: int) -> list[Value]:
    """Four inputs' codes for eight outputs, as two registers."""
    format, both = block.format, vector(I8, 2 * REGISTER)
    words = (
        block.group + block.index * Offsets.of(format).block_bytes + (Offsets.of(format).codes + part * 2 * REGISTER)
    )
    if format.bits == 8:
        codes = (words + quad * WORD_BYTES).load(both)
    elif format.bits == 4:
        nibbles = (words + quad // 2 * WORD_BYTES).load(both) << (0 if quad % 2 else 4)
        codes = nibbles.shifted_right(4, signed=not format.has_minimum)
    else:
        codes = (block.codes(2 * quad, part) & 255 | block.codes(2 * quad + 1, part) << 8).viewed_as(both)
    return [codes.shuffled(range(start, start + REGISTER)) for start in (0, REGISTER)]


def _block_sums(rows: Sequence[Value], size: int, quad_at: Callable[[int], list[Value]]) -> list[Value]:
    """Of each row's `size` codes with eight outputs, as floats."""
    code = rows[0].code
    products = products_for(code, len(rows))(code, len(rows), 2)
    for start in range(0, size, REGISTER):
        products.add([(row + start).load(BYTES) for row in rows], [quad_at(start // 4 + each) for each in range(4)])
    return [low.shuffled(range(LANES), high).to_float() for low, high in products.totals()]


def _added(total: Value, sums: Value, factors: Value, scales: Value, minima: Value | None) -> Value:
    total = multiply_add(sums, scales * factors.load(F32).spread(), total)
    return total if minima is None else multiply_add((factors + 4).load(F32).spread(), minima, total)


def _one_token(module: Any, format: Format) -> Any:
    """Memory sets the pace, so codes go straight from it to the multipliers."""
    code = ParallelTask(module, f"one_token_{format.name}", SHARED)
    row, width, _, weights, panel_bytes, output, _ = code.shared
    totals = [Variable(code.value(0.0, FLOATS)) for _ in parts(code)]
    with each_block(format, weights + panel_bytes * code.index, code.value(0), width) as block:
        block.prefetch_ahead()
        for part, total in enumerate(totals):
            (sums,) = _block_sums([row + block.first_input], format.block, partial(_quad, block, part=part))
            minima = block.minima(part) if format.has_minimum else None
            factors = _factors_at(row, width, block.first_input)
            total.value = _added(total.value, sums, factors, block.scales(part), minima)
    for part, total in enumerate(totals):
        in_rows(output, code.index, part).store(total.value)
    return code.finish()


def _many_tokens(module: Any, format: Format) -> Any:
    """Each chunk of the panel is unpacked once for all tokens."""
    tiles = {height: _write_tile(module, format.block, format.has_minimum, height) for height in HEIGHTS}
    code = ParallelTask(module, f"many_tokens_{format.name}", SHARED)
    rows, width, tokens, weights, panel_bytes, output, stride = code.shared
    unpacked, output = code.scratch(CHUNK // format.block * _block_bytes(format.block)), in_rows(output, code.index)
    with code.loop(0, tokens) as token:
        code.clear(output + token * stride, PANEL_ROW)
    with code.loop(0, width, CHUNK) as first:
        stop = (first + CHUNK).at_most(width)
        with each_block(format, weights + panel_bytes * code.index, first, stop) as block:
            block.prefetch_ahead()
            _unpack(block, unpacked + (block.first_input - first) // format.block * _block_bytes(format.block))
        done = code.value(0)
        for height, tile in tiles.items():
            with code.loop(done, done := tokens & -height, height) as token:
                row = rows + token * _row_bytes(width)
                code.call(tile, row, width, first, stop, unpacked, output + token * stride, stride)
    return code.finish()


def _block_bytes(size: int) -> int:
    return (QUADS + size // 4) * PANEL_ROW


def _unpack(block: WeightBlock, target: Value) -> None:
    for part in parts(target.code):
        for quad in range(block.format.block // 4):
            for index, register in enumerate(_quad(block, quad, part)):
                (in_rows(target, QUADS + quad, part) + index * REGISTER).store(register)
        in_rows(target, SCALES, part).store(block.scales(part))
        if block.format.has_minimum:
            in_rows(target, MINIMA, part).store(block.minima(part))


def _unpacked_quad(block: Value, part: int, quad: Operand) -> list[Value]:
    return [(in_rows(block, QUADS, part) + quad * PANEL_ROW + start).load(BYTES) for start in (0, REGISTER)]


@shared
def _write_tile(module: Any, size: int, has_minimum: bool, height: int) -> Any:
    """Adds `height` rows times the unpacked blocks of some inputs to the output."""
    code = Code(module, f"tile_{height}_{size}_{has_minimum}", 7)
    first_row, width, first, stop, unpacked, output, stride = code.arguments
    together = min(height, products_for(code, height).height)
    for top, part in product(range(0, height, together), parts(code)):
        rows = [first_row + _row_bytes(width) * row for row in range(top, top + together)]
        with code.loop(first, stop, size) as at:
            block = unpacked + (at - first) // size * _block_bytes(size)
            sums = _block_sums([row + at for row in rows], size, partial(_unpacked_quad, block, part))
            scales = in_rows(block, SCALES, part).load(FLOATS)
            minima = in_rows(block, MINIMA, part).load(FLOATS) if has_minimum else None
            for index, (row, each) in enumerate(zip(rows, sums, strict=True), top):
                place = in_rows(output + stride * index, 0, part)
                place.store(_added(place.load(FLOATS), each, _factors_at(row, width, at), scales, minima))
    return code.finish()
