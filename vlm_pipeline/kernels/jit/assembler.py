"""LLVM IR to machine code that runs at any address, so that loading it takes neither a linker nor LLVM."""

import re
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from vlm_pipeline.kernels.jit.code import Code

TRIPLE = "x86_64-unknown-linux-gnu"
# Instructions stay in the order written. Rearranged, an unrolled loop runs out of registers.
KEEP_ORDER = ("-enable-misched=false", "-x86-machine-combiner=false")


def assemble(module: Any, operators: Sequence[Any]) -> bytes:
    """Code and constants, after a table of 32-bit offsets: of a function that returns zero, then of `operators`."""
    exported = [Code(module, "nothing", 0).finish(), *operators]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    for option in KEEP_ORDER:
        llvm.set_option("", option)
    target = llvm.Target.from_triple(TRIPLE)
    machine = target.create_target_machine("x86-64", module.instructions.llvm_features, reloc="pic", codemodel="small")
    module.triple = TRIPLE
    for function in module.functions:
        if function.blocks:
            function.linkage = "internal"
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    _optimise(parsed, machine)
    # With everything in one section, the assembler itself resolves every address.
    listing = re.sub(r"^\s*\.(section|file|text)\b.*$", "", machine.emit_assembly(parsed), flags=re.MULTILINE)
    table = [f".long {function.name} - .Lstart" for function in exported]
    lines = [".text", ".Lstart:", *table, *listing.splitlines()]
    flat = llvm.parse_assembly("\n".join('module asm "{}"'.format(line.replace('"', r"\22")) for line in lines))
    image = llvm.ObjectFileRef.from_data(machine.emit_object(flat))
    sections = {section.name(): section.data() for section in image.sections() if section.size()}
    if b".rela.text" in sections:
        raise ValueError("A kernel refers to something outside its own code.")
    return bytes(sections[b".text"])


def _optimise(module: Any, machine: Any) -> None:
    """Only tidy up. The full pipeline would reorder the tuned loops, and call the C library."""
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, builder)
