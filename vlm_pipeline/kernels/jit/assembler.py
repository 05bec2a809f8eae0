"""LLVM IR to machine code that runs at any address, so that loading it takes neither a linker nor LLVM."""

import re
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from vlm_pipeline.kernels.jit.code import Code

# The code calls nothing but through pointers, so what is made for Linux serves every system of its processor.
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# Instructions stay in the order written. Rearranged, an unrolled loop runs out of registers.
KEEP_ORDER = ("-enable-misched=false", "-x86-machine-combiner=false")
# Windows commits a stack one page after the other, and keeps nothing below its pointer.
FOR_WINDOWS = 'nounwind noredzone "probe-stack"="inline-asm"'


def assembly(module: Any) -> tuple[Any, str]:
    """LLVM's machine, and its listing of the module."""
    is_arm = module.instructions.is_arm
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for option in KEEP_ORDER[: 1 if is_arm else 2]:
        llvm.set_option("", option)
    module.triple = ARM if is_arm else X86
    machine = llvm.Target.from_triple(module.triple).create_target_machine(
        "generic" if is_arm else "x86-64", module.instructions.llvm_features, reloc="pic", codemodel="small"
    )
    for function in module.functions:
        if function.blocks:
            function.linkage = "internal"
    parsed = llvm.parse_assembly(str(module).replace("nounwind", FOR_WINDOWS if module.convention else "nounwind"))
    parsed.verify()
    _optimise(parsed, machine)
    return machine, machine.emit_assembly(parsed)


def assemble(module: Any, operators: Sequence[Any]) -> bytes:
    """Code and constants, after a table of 32-bit offsets: of a function that returns zero, then of `operators`."""
    exported = [Code(module, "nothing", 0).finish(), *operators]
    machine, listing = assembly(module)
    llvm.initialize_native_asmparser()
    # With everything in one section, the assembler itself resolves every address.
    listing = re.sub(r"^\s*\.(section|file|text)\b.*$", "", listing, flags=re.MULTILINE)
    # ARM would reach a constant by its page, which only a linker knows. Within a megabyte, one instruction does it.
    listing = re.sub(r":lo12:[\w.]+", "#0", listing.replace("\tadrp\t", "\tadr\t"))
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
