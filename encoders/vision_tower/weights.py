"""The weights of single layers, and the rewrites that leave their function unchanged."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.gguf_format.reader import GgufFile

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Linear:
    name: str
    weight: Floats  # (outputs, inputs)
    bias: Floats

    @classmethod
    def read(cls, file: GgufFile, *names: str) -> "Linear":
        """One layer, or several with the same input as one."""
        weights = [file.tensor(f"{name}.weight").floats() for name in names]
        biases = [_bias(file, name, len(weight)) for name, weight in zip(names, weights, strict=True)]
        weight = np.concatenate(weights)
        return cls(names[0], weight.reshape(len(weight), -1), np.concatenate(biases))

    def giving(self, centre: Floats, scale: Floats) -> "Linear":
        """The layer that gives (y - centre) / scale in place of y."""
        return replace(self, weight=self.weight / scale[:, None], bias=(self.bias - centre) / scale)

    def taking(self, centre: Floats, scale: Floats) -> "Linear":
        """The layer that takes (x - centre) / scale in place of x."""
        return replace(self, weight=self.weight * scale, bias=self.bias + self.weight @ centre)


@dataclass(frozen=True)
class Norm:
    weight: Floats
    bias: Floats
    epsilon: float
    rms: bool = False  # scales without centring

    @classmethod
    def read(cls, file: GgufFile, name: str, epsilon: float, *, rms: bool = False) -> "Norm":
        weight = file.tensor(f"{name}.weight").floats()
        return cls(weight, _bias(file, name, len(weight)), epsilon, rms)

    def giving(self, centre: Floats, scale: Floats) -> "Norm":
        return replace(self, weight=self.weight / scale, bias=(self.bias - centre) / scale)


def _bias(file: GgufFile, name: str, size: int) -> Floats:
    return file.tensor(f"{name}.bias", size).floats() if f"{name}.bias" in file.tensors else np.zeros(size, np.float32)
