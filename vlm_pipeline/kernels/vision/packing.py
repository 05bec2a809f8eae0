"""The weights of an 8-bit product, as they lie in memory.

A panel has 32 columns: [inputs / 4][32 columns][4 inputs]. A layer's panel starts with a row of floats each for its
columns' steps, the sums of their weights, and their biases.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.blocks import Bytes

PANEL_COLUMNS, TILE_ROWS = 32, 8
QUAD, RUN = 4, 16  # inputs that one lane multiplies at once, and that lie together in a tile's row
PANEL_ROW = 4 * PANEL_COLUMNS  # bytes of a float, a sum or a quad for each column
STEPS, WEIGHT_SUMS, BIASES, CODES = range(0, 4 * PANEL_ROW, PANEL_ROW)
INNER_CHUNK = 512  # of a feed-forward's inner features, which are quantised together and never leave the cache
# Without VNNI, each half of a lane adds up its 16 products over a span of inputs in 16 bits.
SPAN = 32
# These bound the Euclidean lengths of those codes. Rounding adds up to 2, and a pair's product still fits 16 bits.
INPUT_LENGTH, WEIGHT_LENGTH = 205, 156
KEY_LENGTH, QUERY_LENGTH = 200, 160
VALUE_LENGTH, ATTENTION_LENGTH = 230, 139


class Int8Weights(NamedTuple):
    codes: NDArray[np.int8]  # (inputs, outputs)
    steps: Floats
    bias: Floats


def pack_linear(weights: Int8Weights) -> Bytes:
    """(panels, bytes)."""
    codes, steps, bias = weights
    header = np.array([steps, steps * codes.sum(axis=0, dtype=np.int32), bias], np.float32)
    parts = (
        header.reshape(3, -1, PANEL_COLUMNS).swapaxes(0, 1),
        codes.reshape(len(codes) // QUAD, QUAD, -1, PANEL_COLUMNS).transpose(2, 0, 3, 1),
    )
    return np.hstack([np.ascontiguousarray(part).reshape(len(part), -1).view(np.uint8) for part in parts])


def pack_feed_forward(up: Int8Weights, down: list[Int8Weights]) -> Bytes:
    """In the order of use: the panels of `up` that give a chunk, and then those that take it. `down` is by chunk."""
    panels, count = pack_linear(up), INNER_CHUNK // PANEL_COLUMNS
    pairs = ((panels[at * count : (at + 1) * count], pack_linear(chunk)) for at, chunk in enumerate(down))
    return np.concatenate([part.ravel() for pair in pairs for part in pair])
