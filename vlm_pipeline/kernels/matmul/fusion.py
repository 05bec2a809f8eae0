"""What every matmul operator does around its product: y = residual + prologue(x) @ W.

The prologue is nothing, RMSNorm, or SwiGLU: the SiLU of a row's first half, times its second. As operators of their
own, these and the addition would take the runtime longer to start than to run. A task takes one token, by vectors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlm_pipeline.kernels.jit.code import F32, FLOATS, VECTOR_BYTES, Value, Variable, shared
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.vectors import folded, multiply_add, silu, square_root
from vlm_pipeline.kernels.matmul.packing import OUTPUTS
from vlm_pipeline.kernels.operators import Prologue

KIND, EPSILON, NORM_WEIGHTS = 0, 4, 8  # bytes into the prologue


class MatMulCompute(Compute):
    """Takes (batch, tokens, inputs) floats, the prologue, the residual (or no rows) and (panels, bytes) weights."""

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        self._module, self._x, self._prologue = module, self.input(0, 3), self.input(1, 0).data
        self._residual, weights = self.input(2, 1), self.input(3, 2)
        self.weights, (self.panels, self.panel_bytes) = weights.data, weights.shape
        (batch, length, given), outputs = self._x.shape, self.panels * OUTPUTS
        self.tokens, self.width = batch * length, (given // 2).only_if(self._has(Prologue.SWIGLU), given)
        self.result, self.stride = self.output(0, [batch, length, outputs]), outputs * 4

    @contextmanager
    def product(self) -> Iterator[Value]:
        """The address of the floats that are to be multiplied into `result`."""
        is_plain, size = self._has(Prologue.NONE), self.width * 4
        with self.working_space(self.value(VECTOR_BYTES).only_if(is_plain, self.tokens * size)) as prepared:
            for kind, write in ((Prologue.RMS_NORM, _write_norm), (Prologue.SWIGLU, _write_swiglu)):
                with self.when(self._has(kind)):
                    self.in_parallel(write(self._module), self.tokens, [self._x.data, prepared, size, self._prologue])
            yield self._x.data.only_if(is_plain, prepared)
        with self.when(self._residual.shape[0].compare(">", 0)):
            add = _write_addition(self._module)
            self.in_parallel(add, self.tokens, [self._residual.data, self.result, self.stride])

    def _has(self, kind: Prologue) -> Value:
        return (self._prologue + KIND).load(F32).compare("==", float(kind))


@shared
def _write_norm(module: Any) -> Any:
    code = ParallelTask(module, "rms_norm_token", 4)
    sources, targets, size, prologue = code.shared
    source, squares = sources + size * code.index, Variable(code.value(0.0, FLOATS))
    with code.loop(0, size, VECTOR_BYTES) as at:
        x = (source + at).load(FLOATS)
        squares.value = multiply_add(x, x, squares.value)
    mean = folded(squares.value, Value.__add__) / (size // 4).to_float().spread()
    factor = mean.like(1.0) / square_root(mean + (prologue + EPSILON).load(F32).spread())
    with code.loop(0, size, VECTOR_BYTES) as at:
        weight = (prologue + NORM_WEIGHTS + at).load(FLOATS)
        (targets + size * code.index + at).store((source + at).load(FLOATS) * factor * weight)
    return code.finish()


@shared
def _write_swiglu(module: Any) -> Any:
    code = ParallelTask(module, "swiglu_token", 3)
    sources, targets, size = code.shared
    gates = sources + size * 2 * code.index
    with code.loop(0, size, VECTOR_BYTES) as at:
        gate, up = (gates + at).load(FLOATS), (gates + size + at).load(FLOATS)
        (targets + size * code.index + at).store(silu(gate) * up)
    return code.finish()


@shared
def _write_addition(module: Any) -> Any:
    code = ParallelTask(module, "add_token", 3)
    residuals, results, size = code.shared
    with code.loop(size * code.index, size * (code.index + 1), VECTOR_BYTES) as at:
        (results + at).store((results + at).load(FLOATS) + (residuals + at).load(FLOATS))
    return code.finish()
