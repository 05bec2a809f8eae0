"""The prefill GEMM with AMX, which multiplies only bytes. It gives the same bits as `prefill_avx512`.

Each 16-bit number is a signed high byte and an unsigned low one, so a product is the sum of four products of bytes.
"""

from typing import Any

from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.code import CACHE_LINE, I8, VECTOR_BYTES, Code, Value, vector
from vlm_pipeline.kernels.matmul.activations import STEP, Rows, prefill_unit, write_rounding
from vlm_pipeline.kernels.matmul.prefill_avx512 import CHUNK, FETCHED_BYTES, PANELS, ROW, Avx512Prefill, InputChunk
from vlm_pipeline.kernels.matmul.weights import PANEL_ROW, in_rows

LOW, HIGH = BYTES = range(2)
INPUTS, WEIGHTS = (3, 4), (5, 6)  # Registers 0 to 2 add up the products with that many high bytes.
PLANE = CHUNK // 4 * PANEL_ROW  # the low or the high bytes of a panel's chunk
QUAD_ORDER = (0, 2, 1, 3)  # in which two pairs of weights merge with the fewest instructions


class AmxPrefill(Avx512Prefill):
    tile_tokens = amx.ROWS

    def __init__(self, module: Any) -> None:
        self._module = module
        self._round_row, self._tile = write_rounding(module, prefill_unit, _store_planes), _write_tile(module)

    def _add_chunk(self, code: Code, chunk: InputChunk) -> None:
        """One panel at a time, so that its bytes stay in the first-level cache."""
        planes, size = code.scratch(len(BYTES) * PLANE), chunk.stop - chunk.first
        for panel in PANELS:
            with chunk.each_block(panel) as (first_input, whole_numbers):
                for quad in range(chunk.format.block // 4):
                    first, second = whole_numbers(2 * quad), whole_numbers(2 * quad + 1)
                    place = in_rows(planes + first_input // 4 * PANEL_ROW, quad)
                    place.store(first & 255 | second << 8)
                    (place + PLANE).store(first.shifted_right(8, signed=False) | second & -256)
            for byte in BYTES:  # Whatever follows a row's last inputs is multiplied by zeros.
                code.clear(planes + size // 4 * PANEL_ROW + byte * PLANE, size % amx.ROW_BYTES // 4 * PANEL_ROW)
            with code.loop(0, chunk.tokens, amx.ROWS) as token:
                rows, totals = chunk.rows, in_rows(chunk.totals + token * ROW, panel)
                inputs = rows.start + rows.stride * token + chunk.first
                code.call(self._tile, inputs, rows.width, rows.stride, planes, size, totals, chunk.next_to_fetch())


def _store_planes(rows: Rows, row: Value, first_input: Value, first: Value, second: Value) -> None:
    """A row has all its low bytes, and then all its high ones."""
    octets = [each.viewed_as(vector(I8, VECTOR_BYTES)) for each in (first, second)]
    for byte in BYTES:
        order = [2 * (quad + each) + byte for quad in range(0, STEP, 4) for each in QUAD_ORDER]
        (rows.start + rows.stride * row + rows.width * byte + first_input).store(octets[0].shuffled(order, octets[1]))


def _write_tile(module: Any) -> Any:
    """Adds 16 tokens times `size` inputs of a panel to `totals`, and fetches `upcoming` weights."""
    code = Code(module, "prompt_tile", 7)
    inputs, width, stride, planes, size, totals, upcoming = code.arguments
    for register in range(3):
        amx.clear(code, register)
    with code.loop(0, size, amx.ROW_BYTES) as first:
        for line in range(0, amx.ROW_BYTES * FETCHED_BYTES, CACHE_LINE):
            (upcoming + first * FETCHED_BYTES + line).prefetch()
        for of_input in BYTES:
            amx.load(INPUTS[of_input], inputs + width * of_input + first, stride, passing=True)
            for of_weight in BYTES:
                if of_input == LOW:
                    amx.load(WEIGHTS[of_weight], planes + first * (PANEL_ROW // 4) + of_weight * PLANE)
                registers = of_input + of_weight, INPUTS[of_input], WEIGHTS[of_weight]
                amx.add_products(code, *registers, signed_rows=of_input == HIGH, signed_quads=of_weight == HIGH)
    sums = [code.scratch(amx.REGISTER_BYTES) for _ in range(3)]
    for register, place in enumerate(sums):
        amx.store(register, place)
    for token in range(amx.ROWS):
        low, middle, high = (in_rows(each, token).load(code.wide.ints) for each in sums)
        place = totals + token * ROW
        place.store(place.load(code.wide.ints) + low + (middle << 8) + (high << 16))
    return code.finish()
