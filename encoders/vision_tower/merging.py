"""Token merging for blank areas, after ToMe: a square of four patches of one colour goes through the blocks as one.

Afterwards each patch gets back how it differed from its square, which keeps its position.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.vision_tower.layers import Layers
from vlm_pipeline.runtime.graph import Value

FIRST_BLOCK = 2  # merging before it costs answers
BLANK_LEVELS = 6  # of 255, by which a blank square may vary, as JPEG's do


def merging_feeds(pixels: NDArray[np.float32], patch: int, level: float) -> dict[str, NDArray[Any]]:
    """Of normalised (3, side, side) pixels, in which one level of 255 is `level`."""
    across = pixels.shape[1] // patch
    squares, side = across // 2, 2 * patch
    rows = pixels[:, : squares * side, : squares * side].reshape(3, squares, side, -1)
    high, low = (reduce(reduce(rows, 2).reshape(3, squares, squares, side), 3) for reduce in (np.max, np.min))
    is_blank = (high - low).max(axis=0) <= (BLANK_LEVELS + 0.5) * level
    patches = np.arange(across * across).reshape(across, across)[: 2 * squares, : 2 * squares]
    merged = patches.reshape(squares, 2, squares, 2).swapaxes(1, 2)[is_blank].reshape(-1, 4)
    members = np.concatenate([np.setdiff1d(np.arange(across * across), merged)[:, None].repeat(4, axis=1), merged])
    places = np.empty(across * across, np.int64)
    places[members] = np.arange(len(members))[:, None]
    return {"members": members.astype(np.int64), "places": places}


class Merger:
    def __init__(self, layers: Layers) -> None:
        self._op, self._differences = layers.graph.op, ""
        self._members = layers.input("members", np.int64, ["merged", 4])
        self._places = layers.input("places", np.int64, ["patches"])

    def merge(self, x: Value) -> Value:
        op = self._op
        merged = op("ReduceMean", op("Gather", x, self._members), [1], keepdims=0)
        self._differences = op("Sub", x, op("Gather", merged, self._places))
        return merged

    def unmerge(self, x: Value) -> Value:
        return self._op("Add", self._op("Gather", x, self._places), self._differences) if self._differences else x
