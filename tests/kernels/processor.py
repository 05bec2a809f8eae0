"""Which of vlm's own kernels this machine should be able to run, by another source than the one that vlm asks."""

from pathlib import Path

_INFO = Path("/proc/cpuinfo")
_FLAGS = set(_INFO.read_text().split()) if _INFO.exists() else set()
HAS_AVX2 = "avx2" in _FLAGS
HAS_AVX512 = {"avx512bw", "avx512dq", "avx512vl", "avx512_vnni"} <= _FLAGS
OWN_KERNELS = ["auto", "avx2"] if HAS_AVX512 else ["auto"]  # as values of VLM_KERNELS
