"""Finds librkllmrt.so, and tells its release from the file before any of its code runs."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path

from vlm_pipeline.decoders.rkllm.abi import LAYOUTS, Layout, declare_functions
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.runtime.board import find_shared_library
from vlm_pipeline.storage.paths import expand_home

LIBRARY_NAME = "librkllmrt.so"
SUPPORTED = "1.2.1 to 1.2.3 and 1.3.x"
_BANNER = re.compile(rb"RKLLM SDK \(version: ([0-9][\w.+-]*)[ -~]*")


@dataclass(frozen=True)
class Library:
    """A library file, and the release whose layout it will be called with."""

    path: Path
    version: str

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None = None, version: str | None = None) -> "Library":
        """Look at `path`, else $RKLLM_LIB, else the loader's path. `version` overrides the file's own."""
        found = _locate(path or os.environ.get("RKLLM_LIB"))
        if version is not None:
            if _layout(version) is None:
                raise InputError(f"[[rkllm_version]] cannot be {version!r}. Supported are {SUPPORTED}.")
            return cls(found, version)
        banner = _BANNER.search(found.read_bytes())
        if banner is None or _layout(banner[1].decode()) is None:
            what = f"is RKLLM runtime {banner[1].decode()}" if banner else "does not state an RKLLM version"
            raise ModelError(
                f"{found} {what}, and only {SUPPORTED} are supported. Install one of those, "
                "or name the release whose layout it has with [[rkllm_version]]."
            )
        return cls(found, banner[1].decode())

    @property
    def layout(self) -> Layout:
        layout = _layout(self.version)
        if layout is None:
            raise ModelError(f"RKLLM runtime {self.version} is not supported. Use {SUPPORTED}.")
        return layout

    def banner(self) -> str | None:
        """The text in the file that states its release and build."""
        found = _BANNER.search(self.path.read_bytes())
        return found[0].decode() if found else None

    def load(self) -> ctypes.CDLL:
        if ctypes.sizeof(ctypes.c_void_p) != 8:
            raise ModelError("The RKLLM binding needs 64-bit Python. Use an aarch64 system.")
        try:
            library = ctypes.CDLL(os.fspath(self.path))
            declare_functions(library, self.layout)
        except OSError as error:
            raise ModelError(
                f"Cannot load {self.path} ({error}). Rockchip's library runs only on aarch64 Linux, "
                "and may need libomp.so or libgomp on LD_LIBRARY_PATH."
            ) from error
        except AttributeError as error:
            raise ModelError(f"{error}: it is not RKLLM runtime {self.version}. Use {SUPPORTED}.") from error
        return library


def _layout(version: str) -> Layout | None:
    if re.fullmatch(r"1\.3\.\d+", version):
        return LAYOUTS.get(version, LAYOUTS["1.3.1"])
    return LAYOUTS.get(version)


def _locate(given: str | os.PathLike[str] | None) -> Path:
    if not given:
        if found := find_shared_library(LIBRARY_NAME):
            return found
        raise ModelError(
            f"{LIBRARY_NAME} is not on the loader's path. Copy it to /usr/lib from "
            "github.com/airockchip/rknn-llm, or name it with [[lib]] or RKLLM_LIB."
        )
    path = expand_home(given).absolute()
    path = path / LIBRARY_NAME if path.is_dir() else path
    if not path.is_file():
        raise ModelError(f"{path} does not exist. Point [[lib]] or RKLLM_LIB at {LIBRARY_NAME}.")
    return path
