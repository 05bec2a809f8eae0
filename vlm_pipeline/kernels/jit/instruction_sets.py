"""The kinds of processor that code is generated for. Never the host's own, so that it is the code that was tested."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # of 32 bits, in its widest register
    llvm_features: str
    numpy_features: tuple[str, ...]


AVX2 = InstructionSet("avx2", 8, "+avx2,+fma,+f16c", ("AVX2", "FMA3", "F16C"))
AVX512 = InstructionSet(
    "avx512",
    16,
    f"{AVX2.llvm_features},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni",
    (*AVX2.numpy_features, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
)
INSTRUCTION_SETS = {each.name: each for each in (AVX2, AVX512)}
