"""A checkpoint's tensors under GGUF's names and types."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.gguf_format.writer import quantise, write_file
from vlm_pipeline.models.convert.checkpoint import Checkpoint

PIECE_WEIGHTS = 4 << 20


@dataclass(frozen=True)
class Entry:
    """A tensor to write: the checkpoint's `source`, passed whole through `change` if there is one."""

    name: str
    source: str
    type: Type = Type.F32
    change: Callable[[Floats], Floats] | None = None
    shape: tuple[int, ...] | None = None  # after `change`, if that alters it
    values: Floats | None = None  # for a tensor that has no source


@dataclass(frozen=True)
class Contents:
    metadata: dict[str, Any]
    entries: Sequence[Entry]


def renamed(names: Iterable[str], rules: Mapping[str, str]) -> dict[str, str]:
    """Each name, rewritten by the first pattern that matches all of it but its .weight or .bias."""
    result = {}
    for name in names:
        matches = ((re.fullmatch(rf"{old}(?P<end>\.weight|\.bias|)", name), new) for old, new in rules.items())
        match, new = next(((match, new) for match, new in matches if match), (None, ""))
        if match is None:
            raise ModelError(f"The checkpoint's tensor {name} is not supported. Use an unquantised, standard one.")
        result[name] = match.expand(new) + match["end"]
    return result


def lossless_type(checkpoint: Checkpoint, source: str) -> Type:
    """Linear layers keep the checkpoint's own type. llama.cpp wants the rest in float32."""
    is_linear = len(checkpoint.shapes[source]) == 2 and "embed" not in source
    return {"BF16": Type.BF16, "F16": Type.F16}.get(checkpoint.dtypes[source], Type.F32) if is_linear else Type.F32


def renamed_entries(checkpoint: Checkpoint, sources: Iterable[str], rules: Mapping[str, str]) -> dict[str, Entry]:
    """An encoder's tensors by their new names, unchanged."""
    return {new: Entry(new, old, lossless_type(checkpoint, old)) for old, new in renamed(sources, rules).items()}


def with_qkv_apart(checkpoint: Checkpoint, entries: Iterable[Entry]) -> list[Entry]:
    result = []
    for entry in entries:
        if ".attn_qkv." not in entry.name:
            result.append(entry)
            continue
        rows, *rest = checkpoint.shapes[entry.source]
        for index, part in enumerate("qkv"):
            name, change = entry.name.replace("qkv", part), partial(_third, index=index)
            result.append(replace(entry, name=name, change=change, shape=(rows // 3, *rest)))
    return result


def _third(values: Floats, index: int) -> Floats:
    return np.split(values, 3)[index]


def write_gguf(path: Path, checkpoint: Checkpoint, contents: Contents, report: Callable[[float], None]) -> None:
    def data() -> Iterator[Iterable[NDArray[Any]]]:
        for index, entry in enumerate(contents.entries):
            report(index / len(contents.entries))
            yield (quantise(np.ascontiguousarray(piece), entry.type) for piece in _pieces(checkpoint, entry))

    table = [(each.name, each.shape or checkpoint.shapes[each.source], each.type) for each in contents.entries]
    write_file(path, contents.metadata, table, data())


def _pieces(checkpoint: Checkpoint, entry: Entry) -> Iterable[Floats]:
    if entry.values is not None:
        return [entry.values]
    if entry.change:
        return [entry.change(checkpoint.read(entry.source))]
    rows, *rest = checkpoint.shapes[entry.source]
    step = max(PIECE_WEIGHTS // math.prod(rest), 1)
    return (checkpoint.read(entry.source, slice(start, start + step)) for start in range(0, rows, step))
