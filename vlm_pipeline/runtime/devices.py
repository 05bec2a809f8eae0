"""Which processors there are, and which ONNX Runtime provider drives each."""

import os
import platform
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
DRM = Path("/sys/class/drm")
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
    return any(each.kind != vulkan.SOFTWARE or not hardware_only for each in vulkan.adapters())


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
    try:
        return _free_amd_bytes()
    except (OSError, ValueError):
        return None


def _free_amd_bytes() -> int | None:
    """The plug-in prefers a card to an integrated GPU, and a card has the most memory of its own."""

    def size(device: Path, name: str) -> int:
        return int((device / f"mem_info_{name}").read_bytes())

    cards = [each for each in vulkan.adapters() if each.kind == vulkan.DISCRETE]
    devices = [path.parent for path in DRM.glob("card*/device/mem_info_vram_total")]
    if not devices or any(each.vendor != vulkan.AMD for each in cards):
        return None
    device = max(devices, key=lambda each: size(each, "vram_total"))
    # An APU's VRAM is a small carve-out, and GTT is the same memory. A card would reach GTT over the slow bus.
    pools = ["vram"] if cards else ["vram", "gtt"]
    return sum(size(device, f"{pool}_total") - size(device, f"{pool}_used") for pool in pools)


def device_identity(provider: str) -> str | None:
    """Names the GPU and its driver's version. None where that version is unknown."""
    if provider == CUDA:
        return nvidia_description()
    if provider != VULKAN or sys.platform not in ("linux", "darwin"):
        return None
    from importlib import metadata  # It is slow to import, and the CPU does without.

    # Metal's driver is part of macOS.
    gpus = vulkan.adapters() if sys.platform == "linux" else (platform.node(), platform.version())
    return f"{gpus}, plug-in {metadata.version('onnxruntime-ep-webgpu')}"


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
