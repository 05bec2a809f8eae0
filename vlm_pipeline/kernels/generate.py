"""A program that prints the kernels' machine code in hexadecimal, for the instruction set that it is given."""

import sys
from typing import Any

from vlm_pipeline.kernels.attention import write_attention
from vlm_pipeline.kernels.convolution import write_convolution
from vlm_pipeline.kernels.delta_net import write_delta_net
from vlm_pipeline.kernels.jit.assembler import assemble
from vlm_pipeline.kernels.jit.code import new_module
from vlm_pipeline.kernels.jit.instruction_sets import INSTRUCTION_SETS, InstructionSet
from vlm_pipeline.kernels.matmul.float16 import write_float16_matmul
from vlm_pipeline.kernels.matmul.quantised import write_matmuls
from vlm_pipeline.kernels.matmul.quantised_neon import write_neon_matmuls
from vlm_pipeline.kernels.operators import (
    ATTENTIONS,
    CONVOLUTION,
    DELTA_NET,
    FLOAT16_MATMULS,
    MATMULS,
    OPERATORS,
    VISION_ATTENTION,
    VISION_FEED_FORWARD,
    VISION_LINEAR,
)
from vlm_pipeline.kernels.vision.attention import write_vision_attention
from vlm_pipeline.kernels.vision.linear import write_feed_forward, write_linear


def write_operators(module: Any) -> list[Any]:
    matmuls = write_neon_matmuls if module.instructions.is_arm else write_matmuls
    functions = dict(zip(MATMULS.values(), matmuls(module, MATMULS), strict=True))
    functions |= {operator: write_float16_matmul(module, kind) for kind, operator in FLOAT16_MATMULS.items()}
    functions |= {operator: write_attention(module, cache) for cache, operator in ATTENTIONS.items()}
    functions |= {VISION_LINEAR: write_linear(module), VISION_FEED_FORWARD: write_feed_forward(module)}
    functions |= {VISION_ATTENTION: write_vision_attention(module)}
    functions |= {DELTA_NET: write_delta_net(module), CONVOLUTION: write_convolution(module)}
    return [functions[operator] for operator in OPERATORS]


def machine_code(instructions: InstructionSet) -> bytes:
    module = new_module(instructions, for_windows=sys.platform == "win32")
    return assemble(module, write_operators(module))


if __name__ == "__main__":
    print(f"\n{machine_code(INSTRUCTION_SETS[sys.argv[1]]).hex()}")
