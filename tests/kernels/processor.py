"""Which of vlm's own kernels this machine should be able to run: on Linux, by another source than the one vlm asks."""

import os
import sys
from pathlib import Path

from vlm_pipeline.kernels.processor import candidates, lacking

_FLAGS = {
    "amx": {"amx_tile", "amx_int8", "avx512_vnni"},
    "avx512": {"avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "avxvnni": {"avx_vnni"},
    "avx2": {"avx2"},
    "i8mm": {"i8mm"},
    "dotprod": {"asimddp"},
    "neon": {"asimd"},
}
if sys.platform == "linux":
    _PRESENT = set(Path("/proc/cpuinfo").read_text().split())
    USABLE_KERNELS = [name for name, flags in _FLAGS.items() if flags <= _PRESENT]  # fastest first
else:
    USABLE_KERNELS = [each.name for each in reversed(candidates()) if not lacking(each)]
HAS_AVX512, IS_ARM = "avx512" in USABLE_KERNELS, "neon" in USABLE_KERNELS
# As values of VLM_KERNELS. An emulator tests each level on a processor that has no more.
OWN_KERNELS = ["auto", *([] if "QEMU_CPU" in os.environ else USABLE_KERNELS[1:])]
