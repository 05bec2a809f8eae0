"""SwiGLU: the SiLU of a row's first half, times its second."""

from typing import Any

from vlm_pipeline.kernels.jit.code import FLOATS, VECTOR_BYTES
from vlm_pipeline.kernels.jit.context import Compute, ParallelTask
from vlm_pipeline.kernels.jit.vectors import silu


def write_swiglu(module: Any) -> Any:
    """Takes (batch, tokens, 2 * inner) floats, where `inner` is a whole number of vectors."""
    task = ParallelTask(module, "gate_row", 3)
    source, target, half_bytes = task.shared
    gates = source + half_bytes * 2 * task.index
    with task.loop(0, half_bytes, VECTOR_BYTES) as at:
        gate, up = (gates + at).load(FLOATS), (gates + half_bytes + at).load(FLOATS)
        (target + half_bytes * task.index + at).store(silu(gate) * up)

    code = Compute(module, "gate")
    both = code.input(0, 3)
    batch, tokens, width = both.shape
    code.in_parallel(task.finish(), batch * tokens, [both.data, code.output(0, [batch, tokens, width // 2]), width * 2])
    return code.finish()
