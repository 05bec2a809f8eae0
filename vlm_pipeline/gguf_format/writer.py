"""Writes a GGUF file, a few rows of one tensor at a time."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, GGUFWriter, quant_shape_to_byte_shape, quants
from numpy.typing import NDArray

from vlm_pipeline.gguf_format.reader import GgufFile

SHARED_SCALE = 64


def write_joined(path: Path, split: GgufFile) -> None:
    """The parts of a split model as one file."""
    metadata = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in split.metadata.items()
        if not key.startswith("split.") and key != "general.alignment"
    }
    tensors = split.tensors.values()
    write_file(
        path, metadata, [(each.name, each.shape, each.type) for each in tensors], ([each.raw()] for each in tensors)
    )


def write_file(
    path: Path,
    metadata: Mapping[str, Any],
    table: Iterable[tuple[str, tuple[int, ...], Type]],
    data: Iterable[Iterable[NDArray[Any]]],
) -> None:
    writer = GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value != []:
            writer.add_key_value(key, value, _value_type(value))
    for name, shape, kind in table:
        stored = quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        for pieces in data:
            file.write(bytes(-file.tell() % writer.data_alignment))
            file.writelines(piece.tobytes() for piece in pieces)
        file.write(bytes(-file.tell() % writer.data_alignment))


def _value_type(value: object) -> GGUFValueType:
    if type(value) is int:
        return GGUFValueType.UINT32 if 0 <= value < 1 << 32 else GGUFValueType.INT64
    return GGUFValueType.get_type(value)


def quantise(values: NDArray[np.float32], kind: Type) -> NDArray[Any]:
    if kind != Type.Q8_0 or values.shape[-1] % SHARED_SCALE:
        return quants.quantize(values, kind)
    # Ordinary Q8_0 in which each two blocks have the same scale, so that the engine can run them as one.
    groups = values.reshape(-1, SHARED_SCALE)
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype(np.float16)
    codes = np.rint(groups / np.where(scales, scales, 1)).clip(-127, 127).astype(np.int8)
    return np.hstack([np.repeat(scales, 2, axis=0).view(np.int8), codes.reshape(-1, 32)])
