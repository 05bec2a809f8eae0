"""Which processors there are, and which ONNX Runtime provider drives each."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime as ort

from vlm_pipeline.errors import InputError
from vlm_pipeline.runtime import vulkan

CPU, CUDA, VULKAN = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
PROVIDERS = {"cpu": CPU, "cuda": CUDA, "vulkan": VULKAN}
REMEDIES = {
    CUDA: "Install NVIDIA's driver 580 or later, then onnxruntime-gpu with `python -m vlm_pipeline.install_cuda`",
    VULKAN: "Install a Vulkan driver and this package's `vulkan` extra (onnxruntime-ep-webgpu)",
}


def choose_provider(device: str) -> str:
    """The provider for `auto`, a device name or a provider's own name. One that is absent is an error."""
    if device == "auto":
        return next((provider for provider in (CUDA, VULKAN) if _is_present(provider, hardware_only=True)), CPU)
    provider = PROVIDERS.get(device.lower(), device)
    if not _is_present(provider, hardware_only=False):
        remedy = REMEDIES.get(provider) or f"Use one of {', '.join([*PROVIDERS, *ort.get_available_providers()])}"
        raise InputError(f"The device {device} is not available. {remedy}, or use [[device=cpu]].")
    return provider


def _is_present(provider: str, hardware_only: bool) -> bool:
    if provider == VULKAN:
        listed = any(not hardware_only or each.device.type.name == "GPU" for each in vulkan_devices())
        return listed and _has_vulkan_driver(hardware_only)
    return provider in ort.get_available_providers() and (provider != CUDA or _ask_nvidia("memory.free") is not None)


def _has_vulkan_driver(hardware_only: bool) -> bool:
    if sys.platform != "linux":
        return True  # there the plug-in drives Direct3D or Metal
    types = vulkan.adapter_types()
    return bool(types & vulkan.HARDWARE_TYPES if hardware_only else types)


@cache
def vulkan_devices() -> list[Any]:
    if find_spec("onnxruntime_ep_webgpu") is None:
        return []
    import onnxruntime_ep_webgpu as plugin

    try:
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    except Exception:  # a plug-in that cannot load is as good as absent, and must not stop the CPU from running
        return []
    return [each for each in ort.get_ep_devices() if each.ep_name == plugin.get_ep_name()]


def free_gpu_bytes(provider: str) -> int | None:
    """Free memory of the first visible GPU, where its driver tells."""
    if provider == CUDA:
        free = _ask_nvidia("memory.free") or ""  # "[N/A]" where the GPU shares the system's memory
        return int(free) << 20 if free.isdigit() else None
    for total in sorted(Path("/sys/class/drm").glob("card*/device/mem_info_vram_total")):
        return int(total.read_bytes()) - int(total.with_name("mem_info_vram_used").read_bytes())
    return None


def nvidia_description() -> str | None:
    return _ask_nvidia("name,driver_version")


def _ask_nvidia(fields: str) -> str | None:
    """About the first visible GPU. None without one."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    query = ["nvidia-smi", f"--id={first}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(query, capture_output=True, check=True, timeout=20, errors="replace").stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
