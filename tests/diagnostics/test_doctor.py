import re
from pathlib import Path

import pytest

from tests.kernels.processor import USABLE_KERNELS
from vlm_pipeline.diagnostics import doctor
from vlm_pipeline.diagnostics.doctor import examine
from vlm_pipeline.kernels.library import measure_error
from vlm_pipeline.options.rockchip import RockchipOptions

RK3588 = {"proc/device-tree/compatible": "radxa,rock-5b\0rockchip,rk3588\0"}
DEBUG_FILE = "sys/kernel/debug/rknpu/version"


@pytest.fixture
def findings(tmp_path, monkeypatch):
    monkeypatch.delenv("RKLLM_LIB", raising=False)
    monkeypatch.setattr(doctor, "measure_error", lambda kernels: 0)

    def findings(files, **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return {each.subject: each for each in examine(RockchipOptions(**options), tmp_path)}

    return findings


def test_a_pc_has_no_rockchip_problems(findings, monkeypatch):
    monkeypatch.setattr(doctor, "measure_error", measure_error)
    found = findings({})
    assert found["CPU"].state.endswith(" ".join(reversed(USABLE_KERNELS)))
    assert re.fullmatch(rf"{USABLE_KERNELS[0]}, within [0-2]\.\d% of the reference", found["CPU kernels"].state)
    assert "CPUExecutionProvider" in found["ONNX Runtime"].state
    assert "NPU driver" not in found and not any(each.is_problem for each in found.values())


@pytest.mark.parametrize(
    ("files", "state", "is_problem"),
    [
        ({"sys/module/rknpu/version": "0.9.8\n"}, "RKNPU 0.9.8", False),
        ({DEBUG_FILE: "RKNPU driver: v0.9.10\n"}, "RKNPU 0.9.10", False),
        ({DEBUG_FILE: "RKNPU driver: v0.9.7\n"}, "RKNPU 0.9.7", True),
        ({"sys/module/rocket/refcnt": "0"}, "mainline rocket", True),
        ({}, "absent", True),
    ],
)
def test_the_driver(findings, files, state, is_problem):
    found = findings(RK3588 | files)
    assert found["Rockchip chip"].state == "RK3588, 3 NPU cores"
    assert found["NPU driver"].state.startswith(state)
    assert (found["NPU driver"].is_problem, "0.9.8 or later" in found["NPU driver"].remedy) == (is_problem,) * 2


@pytest.mark.linux
def test_permission_denied_is_not_absent(findings, monkeypatch):
    read_text = Path.read_text

    def guarded(path, *arguments, **keywords):
        if str(path).endswith(DEBUG_FILE):
            raise PermissionError
        return read_text(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "read_text", guarded)
    driver = findings(RK3588)["NPU driver"]
    assert "permission denied" in driver.state and "sudo cat" in driver.remedy and not driver.is_problem


def test_an_unsupported_chip_library_and_store(findings, tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "lib.so" / "home"))
    files = {
        "proc/device-tree/compatible": "rockchip,rk3566\0",
        "lib.so": "RKLLM SDK (version: 1.1.4 | target",
    }
    found = findings(files, lib=tmp_path / "lib.so")
    assert all(found[subject].is_problem for subject in ("Rockchip chip", "RKLLM runtime", "Model store"))
    assert "1.1.4" in str(found["RKLLM runtime"])
