import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

from tests.platforms import PLATFORMS, install

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_every_subpackage_is_listed_for_the_wheel():
    found = {
        ".".join(path.parent.relative_to(ROOT).parts).removeprefix("vlm_pipeline").strip(".")
        for top in ("vlm_pipeline", "encoders", "samples", "ui")
        for path in (ROOT / top).rglob("*.py")
    }
    assert {f"vlm_pipeline.{name}".strip(".") for name in found} == set(PROJECT["tool"]["setuptools"]["packages"])


def test_no_class_name_is_defined_twice():
    sources = [path for top in ("vlm_pipeline", "encoders", "ui") for path in (ROOT / top).rglob("*.py")]
    names = Counter(name for path in sources for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text("utf-8")))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.full
@pytest.mark.parametrize("platform", [name for name in PLATFORMS if name != "linux-aarch64"])
def test_every_dependency_has_wheels(platform, tmp_path):
    """Those for ARM Linux are really installed, in the same way, by `make test-arm`."""
    done = install(platform, tmp_path, flags=["--dry-run"])
    assert done.returncode == 0, done.stderr


def choose_python(tmp_path, commands, *names):
    """Run the script that `make` uses, on a system whose commands are these shell scripts."""
    usual = {"uname": "echo Linux x86_64", "getconf": "echo glibc 2.36", "cut": f'exec {shutil.which("cut")} "$@"'}
    for name, script in (usual | commands).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    command = ["/bin/sh", ROOT / ".ci" / "choose-python", *names]
    return subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True, check=False)


def python_of(*version):
    return f'exec "{sys.executable}" -c "import ensurepip, sys; sys.version_info = {version}$2"'


@pytest.mark.posix
def test_make_passes_over_a_python_without_wheels(tmp_path):
    pythons = {"python3": python_of(3, 15), "python3.12": python_of(3, 12)}
    assert choose_python(tmp_path, pythons).stdout == "python3.12\n"
    named = choose_python(tmp_path, pythons, "python3")
    assert named.returncode == 1
    assert "Python 3.11 to 3.14" in named.stderr


@pytest.mark.posix
@pytest.mark.parametrize(
    ("system", "cause"),
    [
        ({"uname": "echo Darwin x86_64"}, "Intel Macs"),
        ({"getconf": "echo glibc 2.28"}, "this system has glibc 2.28"),
        ({"getconf": "exit 1"}, "this system has no glibc"),
    ],
)
def test_make_says_why_a_system_has_no_wheels(tmp_path, system, cause):
    done = choose_python(tmp_path, {"python3": python_of(3, 12)} | system)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
