"""The state of this machine, with a remedy for whatever is wrong. No Rockchip code is run."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import onnxruntime

from vlm_pipeline import __version__
from vlm_pipeline.decoders.gguf.execution.attention_check import checked_attention
from vlm_pipeline.decoders.rkllm.library import LIBRARY_NAME, Library
from vlm_pipeline.errors import VlmError, as_flag, spell
from vlm_pipeline.kernels.library import measure_error, own_kernels
from vlm_pipeline.kernels.processor import candidates, lacking
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.models.text_reader import SWITCH, is_switched_off
from vlm_pipeline.options.rockchip import RockchipOptions
from vlm_pipeline.runtime import devices, vulkan
from vlm_pipeline.runtime.board import CHIPS, ROOT, detect_chip, device_tree_names, find_shared_library
from vlm_pipeline.runtime.cores import core_count
from vlm_pipeline.runtime.gpu import has_fused_attention, start_provider
from vlm_pipeline.storage.paths import vlm_home

_SMOLVLM_HEADS = (9, 3, 64)
MIN_DRIVER = (0, 9, 8)
_DRIVER_FILES = ("sys/module/rknpu/version", "sys/kernel/debug/rknpu/version")
_VENDOR_KERNEL = "Install a Rockchip vendor kernel (5.10 or 6.1) with RKNPU driver 0.9.8 or later."


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    remedy: str = ""
    is_problem: bool = False

    def __str__(self) -> str:
        advice = f"\n{'':15}{'Problem' if self.is_problem else 'Hint'}: {self.remedy}" if self.remedy else ""
        return f"{self.subject:15}{self.state}{advice}"


def examine(options: RockchipOptions, root: Path = ROOT) -> Iterator[Finding]:
    yield Finding("vlm", f"{__version__} on Python {platform.python_version()}")
    yield Finding("System", f"{platform.system()} {platform.release()} {platform.machine()}")
    yield _processor()
    yield _store()
    yield _text_reader()
    yield _runtime()
    yield _packages()
    yield _kernels()
    yield from map(_device, ("cuda", "vulkan"))
    on_board = any("rockchip" in name for name in device_tree_names(root))
    yield _chip(root, on_board)
    if on_board:
        yield _driver(root)
        yield from _rknn()
    if on_board or options.lib or os.environ.get("RKLLM_LIB") or find_shared_library(LIBRARY_NAME):
        yield _rkllm(options)


def _processor() -> Finding:
    present = [each.name for each in candidates() if not lacking(each)]
    slow = not {"avx2", "dotprod"} & set(present)
    remedy = "Without AVX2 or Arm's dot product, answers are slow. Use smolvlm-256m." if slow else ""
    return Finding("CPU", f"{core_count()} fast cores: {' '.join(present) or 'no vector features'}", remedy)


def _runtime() -> Finding:
    state = f"{onnxruntime.__version__}: {', '.join(onnxruntime.get_available_providers())}"
    if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        remedy = "onnxruntime and onnxruntime-gpu overwrite each other. Run `python -m vlm_pipeline.install_cuda`."
        return Finding("ONNX Runtime", state, remedy, True)
    return Finding("ONNX Runtime", state)


def _packages() -> Finding:
    names = ("numpy", "llvmlite", "onnx", "tokenizers", "pillow", "onnxruntime-ep-webgpu")
    found = (each for name in names for each in metadata.distributions(name=name))
    return Finding("Packages", ", ".join(dict.fromkeys(f"{each.name} {each.version}" for each in found)))


def _store() -> Finding:
    home = vlm_home().absolute()
    nearest = next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Finding("Model store", str(home))
    return Finding("Model store", f"{home} cannot be written", "Set VLM_HOME to a writable folder.", True)


def _text_reader() -> Finding:
    """It downloads nothing."""
    if is_switched_off():
        return Finding("Text reader", f"switched off by {SWITCH}")
    if not os.path.isdir(stored_reader.location()):  # noqa: PTH112 (the method raises when permission is denied)
        return Finding("Text reader", "not stored yet", "It is downloaded on first use, or by `vlm pull pp-ocr`.")
    from vlm_pipeline.ocr.loading import open_reader

    try:
        if damage := stored_reader.damage():
            return Finding("Text reader", damage, "Run `vlm pull pp-ocr`.", True)
        open_reader(stored_reader.location())
    except VlmError as error:
        return Finding("Text reader", "not usable", spell(error, as_flag), True)
    return Finding("Text reader", f"{stored_reader.NAME}, which passes its self-check")


def _kernels() -> Finding:
    try:
        if (kernels := own_kernels()).has_failed:
            return Finding(
                "CPU kernels", kernels.description, "Answers are right but slower. Please report this.", True
            )
        if not kernels.library:
            return Finding("CPU kernels", kernels.description)
        return Finding("CPU kernels", f"{kernels.name}, within {measure_error(kernels):.1%} of the reference")
    except VlmError as error:
        return Finding("CPU kernels", "not usable", spell(error, as_flag), True)


def _device(name: str) -> Finding:
    try:
        devices.choose_provider(name)
    except VlmError:
        remedy = f"{devices.REMEDIES[devices.PROVIDERS[name]]}, if this machine has such a GPU."
        return Finding(f"Device {name}", "not available", remedy)
    try:
        provider = start_provider(name)
        decoder = checked_attention(provider, *_SMOLVLM_HEADS)
        encoder = "fused" if has_fused_attention(provider, decoder.head_size, decoder.dtype) else "plain operators"
    except VlmError as error:
        return Finding(f"Device {name}", "not usable", spell(error, as_flag), True)
    gpu = devices.nvidia_description() if name == "cuda" else ", ".join(each.name for each in vulkan.adapters())
    state = f"{gpu or 'present'}: matches the reference. Attention in the decoder: {decoder}; in the encoder: {encoder}"
    return Finding(f"Device {name}", state)


def _chip(root: Path, on_board: bool) -> Finding:
    if chip := detect_chip(root):
        return Finding("Rockchip chip", f"{chip.name}, {chip.npu_cores} NPU cores")
    if not on_board:
        return Finding("Rockchip chip", "none, so .rkllm and .rknn files cannot run here")
    remedy = f"RKLLM supports only {', '.join(chip.name for chip in CHIPS)}. Use a GGUF model on this chip."
    return Finding("Rockchip chip", device_tree_names(root)[-1], remedy, True)


def _driver(root: Path) -> Finding:
    denied = None
    for name in _DRIVER_FILES:
        try:
            found = re.search(r"(\d+)\.(\d+)\.(\d+)", (root / name).read_text(errors="replace"))
        except PermissionError:
            denied = name
        except OSError:
            continue
        else:
            if found:
                old = tuple(map(int, found.groups())) < MIN_DRIVER
                return Finding("NPU driver", f"RKNPU {found[0]}", _VENDOR_KERNEL if old else "", old)
    if (root / "sys/module/rocket").exists():
        return Finding("NPU driver", "mainline rocket, which RKLLM cannot use", _VENDOR_KERNEL, True)
    if denied:
        return Finding(
            "NPU driver", "unknown: permission denied", f"Run `sudo cat /{denied}`; it should say 0.9.8 or later."
        )
    return Finding("NPU driver", "absent", _VENDOR_KERNEL, True)


def _rknn() -> Iterator[Finding]:
    try:
        yield Finding("RKNN package", f"rknn-toolkit-lite2 {metadata.version('rknn-toolkit-lite2')}")
    except metadata.PackageNotFoundError:
        yield Finding("RKNN package", "absent", "Install vlm-pipeline[rknn] to use an .rknn encoder.")
    if (path := find_shared_library("librknnrt.so")) is None:
        remedy = "Copy librknnrt.so to /usr/lib from github.com/airockchip/rknn-toolkit2 to use an .rknn encoder."
        yield Finding("RKNN runtime", "absent", remedy)
    else:
        stated = re.search(rb"librknnrt version: ([\w.]+)", path.read_bytes())
        yield Finding("RKNN runtime", f"{stated[1].decode() if stated else 'unknown version'} at {path}")


def _rkllm(options: RockchipOptions) -> Finding:
    try:
        library = Library.find(options.lib, options.rkllm_version)
    except VlmError as error:
        return Finding("RKLLM runtime", "not usable", spell(error, as_flag), True)
    origin = " (from --rkllm-version)" if options.rkllm_version else ""
    return Finding("RKLLM runtime", f"{library.version}{origin} at {library.path}")
