"""What this processor can do at most, and the least time in which it could do a model's work.

python -m benchmarks.limits

Both limits come from loops of generated code that do nothing else. They are for x86-64.
"""

import ctypes
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from timeit import repeat

import numpy as np

from benchmarks.contenders import THREADS
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.jit import amx
from vlm_pipeline.kernels.jit.assembler import assemble
from vlm_pipeline.kernels.jit.code import CACHE_LINE, SHORTS, Code, Variable, new_module
from vlm_pipeline.kernels.jit.instruction_sets import INSTRUCTION_SETS
from vlm_pipeline.kernels.jit.operators import load_functions
from vlm_pipeline.kernels.jit.x86 import add_quad_products, multiply_bytes
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.models.loading import stored_files
from vlm_pipeline.options.model import ModelOptions

# Operations count a multiply-add as two. Both sizes of SmolVLM have this encoder.
VIEW_OPERATIONS = 12 * (2 * 1024 * 768 * (4 * 768 + 2 * 3072) + 4 * 1024 * 1024 * 768)
CHAINS = 12  # of multiplications that do not wait for each other
STREAMS, STREAM_RUN = 8, 512
PASSES = 20  # One is over before the system has given each thread a core of its own.


def _module():
    return new_module(INSTRUCTION_SETS[own_kernels().name], for_windows=False)


def _fastest_seconds(code, count, buffers):
    """Run the function on every thread, each with a buffer of its own."""
    function = code.finish()
    address = load_functions(assemble(function.module, [function]), [function])[1]
    run = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(address)
    with ThreadPoolExecutor(THREADS) as pool:
        return min(repeat(lambda: list(pool.map(lambda each: run(each.ctypes.data, count), buffers)), number=1))


@cache
def int8_peak():
    """Operations a second of the instruction that multiplies bytes. Without VNNI, its sums still have to be added."""
    code, turns = Code(_module(), "multiply", 2), 200_000_000  # Threads share a core at first.
    if code.instructions.has_amx:
        return _amx_peak(code, turns // 10)
    (start, count), wide = code.arguments, code.wide
    kind = SHORTS if code.instructions.saturates else wide.ints
    factor, *chains = (Variable((start + index * wide.bytes).load(kind)) for index in range(1 + CHAINS))
    with code.loop(0, count):
        for chain in chains:
            if code.instructions.saturates:
                chain.value = multiply_bytes(chain.value, factor.value)
            else:
                chain.value = add_quad_products(chain.value, factor.value, factor.value)
    for index, chain in enumerate(chains):
        (start + index * wide.bytes).store(chain.value)
    buffers = [np.ones((1 + CHAINS) * wide.bytes, np.uint8) for _ in range(THREADS)]
    return THREADS * turns * CHAINS * 2 * wide.bytes / _fastest_seconds(code, turns, buffers)


def _amx_peak(code, turns):
    (start, count), sums, operands = code.arguments, range(4), (4, 5)
    with amx.configured(code):
        for register in operands:
            amx.load(register, start)
        with code.loop(0, count):
            for register in sums:
                amx.add_products(code, register, *operands, signed_rows=False, signed_quads=True)
    buffers = [np.random.default_rng(0).integers(0, 256, amx.REGISTER_BYTES, np.uint8) for _ in range(THREADS)]
    return THREADS * turns * len(sums) * 2 * amx.ROWS * amx.REGISTER_BYTES / _fastest_seconds(code, turns, buffers)


@cache
def bandwidth():
    """Bytes a second that the threads read from memory, each from several places at once."""
    code, length = Code(_module(), "read", 2), 101_111 * STREAM_RUN
    start, size = code.arguments
    total = Variable(code.value(0))
    with code.loop(0, PASSES), code.loop(0, size, STREAM_RUN) as at, code.loop(0, STREAMS) as stream:
        for line in range(0, STREAM_RUN, CACHE_LINE):
            total.value += (start + stream * size + at + line).load()
    start.store(total.value)
    buffers = [np.ones(STREAMS * length, np.uint8) for _ in range(THREADS)]
    return THREADS * PASSES * STREAMS * length / _fastest_seconds(code, length, buffers)


@dataclass(frozen=True)
class DecoderWork:
    """What a stored decoder does for a token, without attention."""

    layer_operations: int
    output_operations: int
    step_bytes: int

    @classmethod
    def of(cls, model):
        tensors = GgufFile(stored_files(ModelOptions(model=model))[0]).tensors
        layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.") and len(tensor.shape) == 2]
        output = tensors.get("output.weight") or tensors["token_embd.weight"]
        size = sum(tensor.shape[0] * tensor.row_bytes for tensor in (*layers, output))
        return cls(2 * sum(math.prod(tensor.shape) for tensor in layers), 2 * math.prod(output.shape), size)

    def least_seconds(self, prompt_tokens, new_tokens, beams=1, together=1):
        """For one answer about one image, while `together` answers share each step's reading of the weights."""
        views = prompt_tokens // 64  # A view has that many tokens, and the text around them has fewer.
        reading = (views * VIEW_OPERATIONS + prompt_tokens * self.layer_operations) / int8_peak()
        multiplying = beams * (self.layer_operations + self.output_operations) / int8_peak()
        return reading + (new_tokens - 1) * max(multiplying, self.step_bytes / bandwidth() / together)


if __name__ == "__main__":
    print(f"{int8_peak() / 1e9:.0f} G int8 operations a second, and {bandwidth() / 1e9:.1f} GB a second")
