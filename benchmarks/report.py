"""What every benchmark prints."""

import platform
import re
import statistics
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tests.memory import resident_megabytes as resident_megabytes


def machine():
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    flags = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "asimddp")
    features = [flag for flag in flags if f" {flag}" in info]
    versions = [_version(each) for each in ("onnxruntime", "torch", "transformers", "llama-cpp-python")]
    return f"{name[1] if name else platform.machine()} ({', '.join(features)}); {', '.join(filter(None, versions))}"


def spread(values, digits=2):
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _version(package):
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None
