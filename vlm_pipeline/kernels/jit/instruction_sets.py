"""The kinds of processor that code is generated for. Never the host's own, so that it is the code that was tested."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # of 32 bits, in the vectors of its hottest loops
    llvm_features: str
    cpu_features: tuple[str, ...]
    is_arm: bool = False
    saturates: bool = False  # it adds two products of an unsigned and a signed byte in 16 bits
    has_amx: bool = False


AVX2 = InstructionSet("avx2", 8, "+avx2,+fma,+f16c", ("AVX2", "FMA3", "F16C"), saturates=True)
AVX_VNNI = InstructionSet("avxvnni", 8, f"{AVX2.llvm_features},+avxvnni", (*AVX2.cpu_features, "AVXVNNI"))
AVX512 = InstructionSet(
    "avx512",
    16,
    f"{AVX2.llvm_features},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni",
    (*AVX2.cpu_features, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
)
AMX = InstructionSet(
    "amx", 16, f"{AVX512.llvm_features},+amx-tile,+amx-int8", (*AVX512.cpu_features, "AMX"), has_amx=True
)
# Register x18 belongs to the system on macOS.
NEON = InstructionSet("neon", 8, "+neon,+reserve-x18", ("ASIMD",), is_arm=True)
DOTPROD = InstructionSet("dotprod", 8, f"{NEON.llvm_features},+dotprod", ("ASIMD", "ASIMDDP"), is_arm=True)
I8MM = InstructionSet("i8mm", 8, f"{DOTPROD.llvm_features},+i8mm", (*DOTPROD.cpu_features, "I8MM"), is_arm=True)
# Each processor's slowest first.
INSTRUCTION_SETS = {each.name: each for each in (AVX2, AVX_VNNI, AVX512, AMX, NEON, DOTPROD, I8MM)}
