"""LoRA adapters in llama.cpp's GGUF form."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile, Tensor


class Adapter:
    def __init__(self, path: Path, model: GgufFile) -> None:
        self.file = GgufFile(path)
        if self.file.get("adapter.type", str, "") != "lora":
            raise ModelError(f"{path} is not a LoRA adapter. Convert one with llama.cpp's convert_lora_to_gguf.py.")
        if self.file.architecture != model.architecture:
            raise ModelError(
                f"{path} adapts {self.file.architecture}, but {model.path} is {model.architecture}. "
                "Use the adapter's own base model."
            )
        self._unused = {name.rpartition(".")[0] for name in self.file.tensors}

    def covers(self, weight: Tensor) -> bool:
        return f"{weight.name}.lora_a" in self.file.tensors

    def factors(self, weight: Tensor) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """(inputs, rank) and (rank, outputs), scaled by alpha over rank."""
        outputs, inputs = weight.shape
        down = self.file.tensor(f"{weight.name}.lora_a", None, inputs).floats()
        up = self.file.tensor(f"{weight.name}.lora_b", outputs, len(down)).floats()
        alpha = self.file.get("adapter.lora.alpha", float, 0.0) or len(down)
        self._unused.discard(weight.name)
        return down.T, up.T * np.float32(alpha / len(down))

    def check_all_applied(self, elsewhere: tuple[str, ...]) -> None:
        """But for the tensors with these prefixes, which another graph has."""
        if unused := [name for name in self._unused if not name.startswith(elsewhere)]:
            raise ModelError(
                f"{self.file.path} adapts {min(unused)}, which is not a linear layer of this model. "
                "Use the adapter's own base model, or merge the adapter into it."
            )
