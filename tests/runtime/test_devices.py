import ctypes
from functools import cache
from types import SimpleNamespace

import pytest

from vlm_pipeline.errors import GpuMemoryError, InputError, VlmError
from vlm_pipeline.runtime import devices, gpu, sessions, vulkan
from vlm_pipeline.runtime.devices import CPU, CUDA, VULKAN, choose_provider
from vlm_pipeline.runtime.sessions import open_session
from vlm_pipeline.runtime.vulkan import DISCRETE, INTEGRATED, SOFTWARE

NVIDIA = 0x10DE


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(cuda_build=False, nvidia_smi=None, listed=None, adapters=(), vendor=vulkan.AMD):
        monkeypatch.setattr(devices.sys, "platform", "linux")
        monkeypatch.setattr(devices.ort, "get_available_providers", lambda: [CUDA] * cuda_build + [CPU])
        device = SimpleNamespace(device=SimpleNamespace(type=SimpleNamespace(name=listed)))
        monkeypatch.setattr(devices, "vulkan_devices", lambda: [device] if listed else [])
        monkeypatch.setattr(
            vulkan, "adapters", lambda: [vulkan.PhysicalDevice("", kind, vendor, 1) for kind in adapters]
        )
        monkeypatch.setenv("PATH", str(tmp_path))
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)

    return machine


@pytest.mark.parametrize(
    ("parts", "chosen"),
    [
        ({}, CPU),
        ({"cuda_build": True}, CPU),
        ({"cuda_build": True, "nvidia_smi": "exit 9"}, CPU),
        ({"nvidia_smi": "echo 8000"}, CPU),
        ({"cuda_build": True, "nvidia_smi": "echo 8000", "listed": "GPU", "adapters": [DISCRETE]}, CUDA),
        ({"listed": "GPU", "adapters": [SOFTWARE, DISCRETE]}, VULKAN),
        ({"listed": "GPU"}, CPU),  # a display controller with no driver
        ({"listed": "GPU", "adapters": [SOFTWARE]}, CPU),
        ({"listed": "CPU", "adapters": [SOFTWARE]}, CPU),
    ],
)
@pytest.mark.posix
def test_auto_takes_only_a_real_gpu_that_can_run(machine, parts, chosen):
    machine(**parts)
    assert choose_provider("auto") == chosen


@pytest.mark.parametrize(
    ("device", "remedy"), [("cuda", "onnxruntime-gpu"), ("vulkan", "Vulkan driver"), ("tpu", "Use one of cpu")]
)
def test_an_absent_device_says_what_to_install(machine, device, remedy):
    machine(listed="GPU")
    with pytest.raises(InputError, match=remedy):
        choose_provider(device)


def test_a_software_adapter_can_be_asked_for(machine):
    machine(listed="CPU", adapters=[SOFTWARE])
    assert choose_provider("vulkan") == VULKAN


@pytest.mark.posix
def test_free_memory_is_that_of_the_first_visible_gpu(machine, monkeypatch):
    machine(nvidia_smi='[ "$1" = --id=3 ] && echo 512')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,0")
    assert devices.free_gpu_bytes(CUDA) == 512 << 20


@pytest.mark.posix
def test_a_gpu_that_shares_the_systems_memory_is_used_and_its_memory_unknown(machine):
    machine(cuda_build=True, nvidia_smi="echo '[N/A]'")
    assert choose_provider("auto") == CUDA
    assert devices.free_gpu_bytes(CUDA) is None


APU = {"vram_total": 512, "vram_used": 400, "gtt_total": 16000, "gtt_used": 100}
CARD = {"vram_total": 8000, "vram_used": 1000, "gtt_total": 16000, "gtt_used": 0}


@pytest.mark.parametrize(
    ("found", "parts", "free"),
    [
        ([APU], {"adapters": [INTEGRATED, SOFTWARE]}, 16012),
        ([CARD], {"adapters": [DISCRETE]}, 7000),
        ([APU, CARD], {"adapters": [INTEGRATED, DISCRETE]}, 7000),
        ([APU], {"adapters": [DISCRETE], "vendor": NVIDIA}, None),
        ([{"vram_total": 512}], {"adapters": [INTEGRATED]}, None),
        ([], {"adapters": [INTEGRATED]}, None),
    ],
)
def test_an_apu_has_its_gtt_too_and_a_card_only_its_own_memory(machine, tmp_path, monkeypatch, found, parts, free):
    machine(**parts)
    monkeypatch.setattr(devices, "DRM", tmp_path)
    for number, sizes in enumerate(found):
        (device := tmp_path / f"card{number}" / "device").mkdir(parents=True)
        for name, size in sizes.items():
            (device / f"mem_info_{name}").write_text(f"{size}\n")
    assert devices.free_gpu_bytes(VULKAN) == free


def test_a_new_vulkan_driver_is_another_device(machine, monkeypatch):
    machine()
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.4")
    identities = set()
    for version in (1, 2, 2):
        monkeypatch.setattr(
            vulkan, "adapters", lambda version=version: [vulkan.PhysicalDevice("A", DISCRETE, NVIDIA, version)]
        )
        identities.add(devices.device_identity(VULKAN))
    assert len(identities) == 2


@pytest.mark.posix
def test_without_cudas_libraries_auto_takes_the_cpu_and_says_so_once(machine, monkeypatch, capsys, caplog):
    machine(cuda_build=True, nvidia_smi="echo 8000")
    monkeypatch.setattr(devices.ort, "preload_dlls", lambda: print("Failed to load libcublas.so.13: no such file"))
    for module, name in ((gpu, "_fault"), (gpu, "_warn_once"), (sessions, "_load_cuda_libraries")):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    assert [gpu.start_provider("auto"), gpu.start_provider("auto")] == [CPU, CPU]
    assert capsys.readouterr().out == ""
    (warning,) = caplog.messages
    assert "libcublas.so.13" in warning and "install_cuda" in warning
    with pytest.raises(VlmError, match="CUDA 13"):
        gpu.start_provider("cuda")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA failure 2: out of memory",
        "Failed to allocate memory for requested buffer",
        "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    ],
)
def test_a_gpus_lack_of_memory_is_told_from_other_failures(message):
    with pytest.raises(GpuMemoryError), sessions.runtime_errors("decoding", CUDA):
        raise RuntimeError(message)
    with pytest.raises(VlmError) as on_cpu, sessions.runtime_errors("decoding"):
        raise RuntimeError(message)
    assert not isinstance(on_cpu.value, GpuMemoryError)


def test_no_loader_means_no_adapters(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name, load=ctypes.CDLL: load(f"absent-{name}"))
    assert vulkan.adapters() == []


def test_a_runtime_error_is_one_line_that_names_the_file(tmp_path):
    (tmp_path / "bad.onnx").write_text("no graph")
    with pytest.raises(VlmError, match=r"\A[^\n]*bad\.onnx[^\n]*\Z"):
        open_session(tmp_path / "bad.onnx")
