"""A folder of safetensors and JSON, as transformers saves it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from vlm_pipeline.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Use a complete Hugging Face checkpoint.") from error


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        import ml_dtypes  # noqa: F401  (teaches numpy bfloat16; slow to import, and only converting needs it)

        self.folder = folder
        if (ready := sorted(path.name for path in folder.glob("*.gguf"))) and not any(folder.glob("*.safetensors")):
            raise ModelError(f"{folder} has GGUF files and no checkpoint. Name one of them: {', '.join(ready)}.")
        self.config = self.json("config.json", required=True)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        self._files: dict[str, Path] = {}
        shards = set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        for name in sorted(shards) or ["model.safetensors"]:
            self._index(folder / name)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    def image_processor(self) -> dict[str, Any]:
        nested: dict[str, Any] = self.json("processor_config.json").get("image_processor", {})
        return nested or self.json("preprocessor_config.json", required=True)

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path) if required or path.exists() else {}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        # Opened anew each time, so that the mapping of a large file does not add up in memory.
        with safe_open(self._files[name], "numpy") as file:
            stop = min(rows.stop or self.shapes[name][0], self.shapes[name][0])
            return np.asarray(file.get_slice(name)[rows.start or 0 : stop], np.float32)

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  (not a mapping)
                    tensor = file.get_slice(name)
                    self._files[name] = path
                    self.shapes[name], self.dtypes[name] = tuple(tensor.get_shape()), tensor.get_dtype()
        except (OSError, SafetensorError) as error:
            raise ModelError(f"Cannot read {path}: {error}. Use a complete checkpoint in safetensors.") from error
