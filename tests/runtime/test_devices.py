import ctypes
from functools import cache
from types import SimpleNamespace

import pytest

from vlm_pipeline.errors import GpuMemoryError, InputError, VlmError
from vlm_pipeline.runtime import devices, gpu, sessions, vulkan
from vlm_pipeline.runtime.devices import CPU, CUDA, VULKAN, choose_provider
from vlm_pipeline.runtime.sessions import open_session

DISCRETE, SOFTWARE = 2, 4


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(cuda_build=False, nvidia_smi=None, listed=None, adapters=()):
        monkeypatch.setattr(devices.sys, "platform", "linux")
        monkeypatch.setattr(devices.ort, "get_available_providers", lambda: [CUDA] * cuda_build + [CPU])
        device = SimpleNamespace(device=SimpleNamespace(type=SimpleNamespace(name=listed)))
        monkeypatch.setattr(devices, "vulkan_devices", lambda: [device] if listed else [])
        monkeypatch.setattr(vulkan, "adapter_types", lambda: set(adapters))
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
    assert vulkan.adapter_types() == set()


def test_a_runtime_error_is_one_line_that_names_the_file(tmp_path):
    (tmp_path / "bad.onnx").write_text("no graph")
    with pytest.raises(VlmError, match=r"\A[^\n]*bad\.onnx[^\n]*\Z"):
        open_session(tmp_path / "bad.onnx")
