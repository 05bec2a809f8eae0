"""Where attention finds its heads, and how a step's new ones are normalised, rotated and stored."""

from dataclasses import dataclass, fields
from typing import Any

from vlm_pipeline.kernels.jit.abi import Element
from vlm_pipeline.kernels.jit.code import F16, F32, FLOATS, I32, LANES, VECTOR_BYTES, Operand, Value, Variable, vector
from vlm_pipeline.kernels.jit.context import ParallelTask
from vlm_pipeline.kernels.jit.vectors import folded, multiply_add, square_root
from vlm_pipeline.kernels.operators import MAX_HEAD_SIZE

STORED_TOKENS = 32  # by one task: a page or more of each cache
LARGEST_HALF = 65504.0
EPSILON, NORMALISES, INTERLEAVED = range(3)  # the operator's settings


@dataclass(frozen=True)
class Step:
    """What every task is given. Heads are counted within a group, which shares one key and one value."""

    qkv: Value
    queries: Value  # rotated and scaled, in the output's layout
    keys: Value
    values: Value
    output: Value
    last_positions: Value
    cos: Value
    sin: Value
    norms: Value
    settings: Value
    tokens: Value
    groups: Value
    heads: Value
    head_bytes: Value
    context: Value
    angle_bytes: Value
    parts: Value  # tasks for each group of each sequence

    def shared(self) -> list[Value]:
        return [getattr(self, field.name) for field in fields(self)]

    def setting(self, index: int) -> Value:
        return (self.settings + 4 * index).load(F32)


class GroupTask(ParallelTask):
    """A part of the work of one group of one sequence."""

    def __init__(self, module: Any, name: str, cache: Element) -> None:
        super().__init__(module, f"{name}_{cache.name}", len(fields(Step)))
        self.step = step = Step(*self.shared)
        self.part, whole = self.index % step.parts, self.index // step.parts
        self.sequence, self.group = whole // step.groups, whole % step.groups
        self.first_position = (step.last_positions + self.sequence * 4).load(I32).to_word() + 1 - step.tokens
        self._halved = int(cache == Element.FLOAT16)
        self._first_row = whole * step.context

    def row(self, token: Operand) -> Value:
        return self.sequence * self.step.tokens + token

    def cached(self, cache: Value, position: Operand) -> Value:
        return cache + self.in_cache((self._first_row + position) * self.step.head_bytes)

    def in_cache(self, float_bytes: Value) -> Value:
        return float_bytes.shifted_right(self._halved, signed=False)

    def load_cached(self, head: Value, at: Value, lanes: int = LANES) -> Value:
        """As floats, in whose bytes `at` counts."""
        stored = (head + self.in_cache(at)).load(vector(F16 if self._halved else F32, lanes))
        return stored.to_float() if self._halved else stored

    def store_cached(self, head: Value, source: Value) -> None:
        with self.loop(0, self.step.head_bytes, VECTOR_BYTES) as at:
            values = (source + at).load(FLOATS)
            if self._halved:
                bounded = values.like(-LARGEST_HALF).at_least(values.like(LARGEST_HALF).at_most(values))
                values = self.emit("fptrunc", bounded.ir, vector(F16))
            (head + self.in_cache(at)).store(values)

    def head(self, tensor: Value, token: Operand, head: Value) -> Value:
        """In the queries or the output."""
        step = self.step
        return tensor + ((self.row(token) * step.groups + self.group) * step.heads + head) * step.head_bytes


def write_storing(module: Any, cache: Element) -> Any:
    code = GroupTask(module, "store_heads", cache)
    step, first = code.step, code.part * STORED_TOKENS
    query_heads = step.groups * step.heads
    scale = square_root((code.value(4.0, F32) / step.head_bytes.to_float()).spread())
    with code.loop(first, (first + STORED_TOKENS).at_most(step.tokens)) as token:
        row, position = code.row(token), code.first_position + token
        source = step.qkv + row * (query_heads + step.groups * 2) * step.head_bytes
        with code.loop(0, step.heads) as head:
            query = source + (code.group * step.heads + head) * step.head_bytes
            _rotate(step, row, _normalised(step, query, step.norms, scale), code.head(step.queries, token, head))
        key = source + (query_heads + code.group) * step.head_bytes
        normalised = _normalised(step, key, step.norms + step.head_bytes, scale.like(1.0))
        _rotate(step, row, normalised, rotated := code.scratch(4 * MAX_HEAD_SIZE))
        code.store_cached(code.cached(step.keys, position), rotated)
        code.store_cached(code.cached(step.values, position), key + step.groups * step.head_bytes)
    return code.finish()


def _normalised(step: Step, head: Value, weights: Value, scale: Value) -> Value:
    """The address of a scaled copy."""
    code = head.code
    factor, copy = Variable(scale), code.scratch(4 * MAX_HEAD_SIZE)
    with code.when(step.setting(NORMALISES).compare(">", 0.0)):
        squares = Variable(code.value(0.0, FLOATS))
        with code.loop(0, step.head_bytes, VECTOR_BYTES) as at:
            values = (head + at).load(FLOATS)
            squares.value = multiply_add(values, values, squares.value)
        mean = folded(squares.value, Value.__add__) / (step.head_bytes // 4).to_float().spread()
        factor.value /= square_root(mean + step.setting(EPSILON).spread())
    with code.loop(0, step.head_bytes, VECTOR_BYTES) as at:
        (copy + at).store((head + at).load(FLOATS) * factor.value * (weights + at).load(FLOATS))
    return copy


def _rotate(step: Step, row: Value, head: Value, target: Value) -> None:
    """Interleaved pairs come out as two halves too. Queries and keys alike, so their products are the same."""
    interleaved = step.setting(INTERLEAVED).compare(">", 0.0)
    with head.code.loop(0, step.angle_bytes, VECTOR_BYTES) as at:
        low, high = ((head + at * 2 + offset).load(FLOATS) for offset in (0, VECTOR_BYTES))
        x, y = (
            low.shuffled(range(parity, 2 * LANES, 2), high).only_if(interleaved, (half + at).load(FLOATS))
            for parity, half in enumerate((head, head + step.angle_bytes))
        )
        cos, sin = ((table + row * step.angle_bytes + at).load(FLOATS) for table in (step.cos, step.sin))
        (target + at).store(x * cos - y * sin)
        (target + step.angle_bytes + at).store(x * sin + y * cos)
    with head.code.loop(step.angle_bytes * 2, step.head_bytes, VECTOR_BYTES) as at:
        (target + at).store((head + at).load(FLOATS))
