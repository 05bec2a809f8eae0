"""Which of vlm's own kernels this machine should be able to run, by another source than the one that vlm asks."""

from pathlib import Path

_INFO = Path("/proc/cpuinfo")
_FLAGS = set(_INFO.read_text().split()) if _INFO.exists() else set()
HAS_AVX2 = "avx2" in _FLAGS
HAS_AVX512 = {"avx512bw", "avx512dq", "avx512vl", "avx512_vnni"} <= _FLAGS
_USABLE = {"avx512": HAS_AVX512, "avxvnni": "avx_vnni" in _FLAGS, "avx2": HAS_AVX2}
USABLE_KERNELS = [name for name, is_usable in _USABLE.items() if is_usable]  # fastest first
OWN_KERNELS = ["auto", *USABLE_KERNELS[1:]]  # as values of VLM_KERNELS
