"""The kinds of processor that code is generated for. Never the host's own, so that it is the code that was tested."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # of 32 bits, in its widest register
    llvm_features: str
    cpu_features: tuple[str, ...]
    has_vnni: bool = True


AVX2 = InstructionSet("avx2", 8, "+avx2,+fma,+f16c", ("AVX2", "FMA3", "F16C"), has_vnni=False)
AVX_VNNI = InstructionSet("avxvnni", 8, f"{AVX2.llvm_features},+avxvnni", (*AVX2.cpu_features, "AVXVNNI"))
AVX512 = InstructionSet(
    "avx512",
    16,
    f"{AVX2.llvm_features},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni",
    (*AVX2.cpu_features, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
)
INSTRUCTION_SETS = {each.name: each for each in (AVX2, AVX_VNNI, AVX512)}  # slowest first
