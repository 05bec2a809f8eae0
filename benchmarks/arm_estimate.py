"""Estimates the ARM kernels' inner loops with llvm-mca: python -m benchmarks.arm_estimate PATH_OF_LLVM_MCA

The model takes every load to hit the first-level cache, so it bounds arithmetic and says nothing of memory.
"""

import re
import subprocess
import sys

from benchmarks.report import table
from vlm_pipeline.kernels.generate import write_operators
from vlm_pipeline.kernels.jit.assembler import assembly
from vlm_pipeline.kernels.jit.code import new_module
from vlm_pipeline.kernels.jit.instruction_sets import DOTPROD, I8MM, NEON

PROCESSORS = {"cortex-a72": NEON, "cortex-a76": DOTPROD, "neoverse-n2": I8MM}
LOOPS = {
    "Encoder": "product_False",
    "Q8_0, 8 tokens": "tile_8_32_False",
    "Q8_0, one": "one_token_Q8_0",
    "Q4_0, one": "one_token_Q4_0",
}
PRODUCTS = {"smull": 8, "smlal": 8, "smull2": 8, "smlal2": 8, "sdot": 16, "smmla": 32}
TURNS = 100


def products(loop):
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop.splitlines() if line.strip())


def products_a_cycle(mca, processor, listing, function):
    body = listing.partition(f"\n{function}:")[2].partition(".Lfunc_end")[0]
    loop = max(re.split(r"(?m)^\.LBB.*$", body)[1:], key=products)
    loop = re.match(r"(?s).*?\tb\.\w+\t\S+", loop)[0] if "\tb." in loop else loop
    command = [mca, "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={TURNS}"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    return TURNS * products(loop) / int(re.search(r"Total Cycles: +(\d+)", report)[1])


def main():
    rows = []
    for processor, instructions in PROCESSORS.items():
        write_operators(module := new_module(instructions, for_windows=False))
        listing = assembly(module)[1]
        rates = (products_a_cycle(sys.argv[1], processor, listing, function) for function in LOOPS.values())
        rows.append([processor, instructions.name, *(f"{rate:.1f}" for rate in rates)])
    print(table(["Multiply-adds a cycle", "Kernels", *LOOPS], rows))


if __name__ == "__main__":
    main()
