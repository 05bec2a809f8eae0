"""A tokenised prompt and its images as the rows, positions and history that the scheduler works on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.execution.model_runner import ModelRunner
from vlm_pipeline.decoders.gguf.text.prompt import IMAGE_ROW
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.messages import PromptImage


@dataclass(frozen=True)
class Inputs:
    rows: Floats  # (tokens, row width)
    positions: NDArray[np.int64]  # (tokens, 3): time, height, width
    history: list[int] | None  # what identifies each token to the prefix cache, if anything does


def from_tokens(runner: ModelRunner, tokens: NDArray[np.int32], images: Sequence[tuple[PromptImage, Floats]]) -> Inputs:
    """The one place where image rows are spliced among the text's."""
    rows, history = runner.embed(np.maximum(tokens, 0)), tokens.astype(np.int64)
    free, grids = np.flatnonzero(tokens == IMAGE_ROW), {}
    for image, embeddings in images:
        if (width := embeddings.shape[1]) != runner.config.row_width:
            raise ModelError(
                f"The encoder gives {width}-wide embeddings but the decoder takes {runner.config.row_width}. "
                "Use two files made from the same model."
            )
        places, free = np.split(free, [image.views.tokens])
        rows[places] = embeddings
        history[places] = -1 - int.from_bytes(image.key[:8]) // 2
        if runner.rope.is_spatial and image.views.token_grid:
            grids[int(places[0])] = image.views.token_grid
    return Inputs(rows, positions(len(tokens), grids), history.tolist())


def from_embeddings(runner: ModelRunner, embeddings: Floats) -> Inputs:
    rows = embeddings[0] if embeddings.ndim == 3 and len(embeddings) == 1 else embeddings
    config = runner.config
    if rows.ndim != 2 or rows.shape[1] not in (config.width, config.row_width) or rows.dtype.kind != "f":
        raise InputError(
            f"Embeddings must be floats of shape (tokens, {config.width}), not {embeddings.dtype} "
            f"{embeddings.shape}. Use embeddings made for this model."
        )
    if not np.isfinite(rows).all():
        raise InputError("The embeddings hold NaN or infinity. Make them again.")
    rows = np.pad(rows.astype(np.float32), ((0, 0), (0, config.row_width - rows.shape[1])))
    return Inputs(rows, positions(len(rows), {}), None)


def positions(count: int, grids: dict[int, tuple[int, int]]) -> NDArray[np.int64]:
    """M-RoPE: an image that starts at a key of `grids` spreads over rows and columns at one time."""
    result = np.repeat(np.arange(count), 3).reshape(count, 3)
    for start, (rows, columns) in grids.items():
        end = start + rows * columns
        result[start:end] = result[start, 0] + np.indices((1, rows, columns)).reshape(3, -1).T
        result[end:] -= rows * columns - max(rows, columns)
    return result
