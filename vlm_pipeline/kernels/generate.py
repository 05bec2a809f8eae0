"""A program that prints the kernels' machine code in hexadecimal, for the instruction set that it is given."""

import sys

from vlm_pipeline.kernels.attention import write_attention
from vlm_pipeline.kernels.jit.assembler import assemble
from vlm_pipeline.kernels.jit.code import new_module
from vlm_pipeline.kernels.jit.instruction_sets import INSTRUCTION_SETS, InstructionSet
from vlm_pipeline.kernels.matmul.float16 import write_half_product
from vlm_pipeline.kernels.matmul.quantised import write_products
from vlm_pipeline.kernels.operators import ATTENTION, GATE, HALF_PRODUCTS, OPERATORS, PRODUCTS
from vlm_pipeline.kernels.swiglu import write_gate


def machine_code(instructions: InstructionSet) -> bytes:
    module = new_module(instructions)
    functions = dict(zip(PRODUCTS.values(), write_products(module, PRODUCTS), strict=True))
    functions |= {operator: write_half_product(module, kind) for kind, operator in HALF_PRODUCTS.items()}
    functions |= {ATTENTION: write_attention(module), GATE: write_gate(module)}
    return assemble(module, [functions[operator] for operator in OPERATORS])


if __name__ == "__main__":
    print(f"\n{machine_code(INSTRUCTION_SETS[sys.argv[1]]).hex()}")
