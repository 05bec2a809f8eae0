"""Which Rockchip chip this is, and where its libraries are."""

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")


@dataclass(frozen=True)
class Chip:
    """The settings are those of Rockchip's own demos."""

    name: str
    npu_cores: int
    cpus: int  # the last four are the fast ones
    base_domain_id: int


CHIPS = (Chip("RK3588", 3, 8, 1), Chip("RK3576", 2, 8, 1), Chip("RK3562", 1, 4, 0), Chip("RV1126B", 1, 4, 0))


def device_tree_names(root: Path = ROOT) -> list[str]:
    """What the firmware calls the board and its chip, such as `rockchip,rk3588`."""
    try:
        names = (root / "proc/device-tree/compatible").read_bytes()
    except OSError:
        return []
    return [name.decode(errors="replace") for name in names.split(b"\0") if name]


def detect_chip(root: Path = ROOT) -> Chip | None:
    names = " ".join(device_tree_names(root)).upper()
    return next((chip for chip in CHIPS if chip.name in names), None)


def find_shared_library(name: str) -> Path | None:
    """Search where the loader would. `ctypes.util.find_library` gives no path on Linux."""
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    folders += [*_cached_folders(name), "/usr/lib", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/local/lib"]
    return next((path.absolute() for folder in folders if (path := Path(folder, name)).is_file()), None)


def _cached_folders(name: str) -> list[str]:
    if platform.system() != "Linux":
        return []
    try:
        listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, check=False).stdout
    except OSError:
        return []
    return re.findall(rf"=> (.+)/{re.escape(name)}$", os.fsdecode(listing), re.MULTILINE)
