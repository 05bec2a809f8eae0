"""Arrays on the command line: .npy files, or JSON on stdout."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.atomic import replacing
from vlm_pipeline.ui.cli.console import say

NPY_VERSION = (1, 0)


def load_array(path: Path) -> NDArray[Any]:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read {path} as a .npy array: {error}. Save it with numpy.save.") from error


def check_array_target(path: Path) -> None:
    if path.suffix.lower() != ".npy" or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Give an .npy file in a folder that exists.")


def write_array(array: NDArray[Any], path: Path | None) -> None:
    if path is None:
        print(json.dumps(array.tolist()))
        return
    with replacing(path) as file:
        np.lib.format.write_array(file, array, NPY_VERSION, allow_pickle=False)
    say(f"Saved {' x '.join(map(str, array.shape))} {array.dtype} to {path}")
