"""Reads GGUF files. The `gguf` package's reader takes seconds on a vocabulary and trusts every count."""

import copy
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quants
from numpy.typing import NDArray

from vlm_pipeline.errors import ModelError
from vlm_pipeline.storage.fingerprints import file_stamp, sampled_digest

MAX_DIMENSIONS = 5
# Far above any real model's, and low enough that a damaged count or length costs little time and memory.
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # of tensors, and of metadata keys
MAX_ARRAY_LENGTH = 1 << 21
SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
SCALARS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.BOOL: "<?",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT64: "<d",
}


@dataclass(frozen=True)
class Tensor:
    """Read on demand and not mapped, so that a tensor which has been used does not stay resident."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in numpy's order: a matrix is (outputs, inputs)
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def raw(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The stored bytes of a range of rows, as (rows, bytes)."""
        rows = range(math.prod(self.shape[:-1]))[start:stop]
        offset = self.offset + rows.start * self.row_bytes
        return np.fromfile(self.path, np.uint8, len(rows) * self.row_bytes, offset=offset).reshape(len(rows), -1)

    def floats(self) -> NDArray[np.float32]:
        return self.dequantise(self.raw()).reshape(self.shape)

    def dequantise(self, raw: NDArray[np.uint8]) -> NDArray[np.float32]:
        try:
            return np.asarray(quants.dequantize(raw, self.type), np.float32)
        except NotImplementedError:
            raise ModelError(
                f"{self.path}: tensor {self.name} has type {self.type.name}, which cannot be run. "
                "Use another quantisation, such as Q8_0 or Q4_K_M."
            ) from None


class GgufFile:
    """The metadata and tensor table of a file, or of all the parts of a split one."""

    def __init__(self, path: Path) -> None:
        self.paths = _parts(path)
        self.path = self.paths[0]
        self.metadata, self.tensors = _read_header(self.path)
        for part in self.paths[1:]:
            self.tensors |= _read_header(part)[1]
        if self.get("split.count", int, 1) > len(self.paths):
            raise ModelError(
                f"{path} is one part of a split model. Keep all parts together under their "
                "original names, which end like -00001-of-00002.gguf."
            )

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture", str))

    @property
    def identity(self) -> str:
        """Changes when the file is replaced or rewritten."""
        # Images and archives give all their files one time, so a sample of the contents counts too.
        return repr([(file_stamp(path), sampled_digest(path)) for path in self.paths])

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def without_merges(self) -> "GgufFile":
        """A copy to keep once the tokenizer has been built: the merges are megabytes of Python strings."""
        slim = copy.copy(self)
        slim.metadata = {key: value for key, value in self.metadata.items() if key != "tokenizer.ggml.merges"}
        return slim

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        """A metadata value of the given Python type. Without a default, it must be there."""
        if key not in self.metadata and default is not ...:
            return default
        value = self.metadata.get(key)
        if not isinstance(value, (int, float) if kind is float else kind):
            problem = "is missing" if value is None else f"is not of type {kind.__name__}"
            raise ModelError(f"{self.path}: metadata {key} {problem}. Convert or download the model again.")
        return value

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """A tensor that must exist and, if given, have this shape. None stands for any size."""
        if (tensor := self.tensors.get(name)) is None:
            raise ModelError(f"{self.path}: tensor {name} is missing. Convert or download the model again.")
        fits = len(shape) == len(tensor.shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if shape and not fits:
            raise ModelError(
                f"{self.path}: tensor {name} has shape {tensor.shape} where the model needs {shape}. "
                "Convert or download the model again."
            )
        return tensor


def _parts(path: Path) -> list[Path]:
    if not (match := SPLIT_NAME.fullmatch(path.name)):
        return [path]
    stem, count = match.groups()
    return [path.with_name(f"{stem}-{part:05}-of-{count}.gguf") for part in range(1, max(int(count), 1) + 1)]


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file: its magic is {magic!r}. Check the path and download.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(data, path).read()
    except OSError as error:
        raise ModelError(f"Cannot open {path}: {error.strerror}. Check the path.") from error


class _Header:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data, self.path, self.at = data, path, 4
        self.end = min(len(data), MAX_HEADER_BYTES)

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        try:
            return self._read()
        except struct.error:
            raise self._damaged("it is cut off inside its header") from None

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if (version := self._scalar("<I")) not in (2, 3):
            raise ModelError(f"{self.path} is GGUF version {version}. Use a little-endian file of version 2 or 3.")
        tensor_count, key_count = self._count("tensor", 24, MAX_ENTRIES), self._count("metadata", 13, MAX_ENTRIES)
        metadata = {self._string(): self._value(self._scalar("<I")) for _ in range(key_count)}
        table = [self._table_row() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged(f"its alignment is {alignment!r:.20}")
        start = self.at + -self.at % alignment
        tensors = {name: Tensor(name, kind, shape, self.path, start + offset) for name, kind, shape, offset in table}
        for tensor in tensors.values():
            if tensor.offset + tensor.nbytes > len(self.data):
                raise self._damaged(f"it is cut off at {len(self.data)} bytes, before the end of {tensor.name!r:.60}")
        return metadata, tensors

    def _table_row(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, rank = self._string(), self._scalar("<I")
        if rank > MAX_DIMENSIONS:
            raise self._damaged(f"tensor {name!r:.60} claims {rank} dimensions")
        shape = tuple(reversed([self._scalar("<Q") for _ in range(rank)])) or (1,)
        if (code := self._scalar("<I")) not in GGML_QUANT_SIZES:
            raise self._damaged(f"tensor {name!r:.60} has the unknown type {code}")
        kind = GGMLQuantizationType(code)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"tensor {name!r:.60} of type {kind.name} cannot have shape {shape}")
        return name, kind, shape, self._scalar("<Q")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._scalar(self._format(kind))
        if (item := self._scalar("<I")) == GGUFValueType.STRING:
            return self._strings(self._count("array", 8))
        dtype = np.dtype(self._format(item))
        size = self._count("array", dtype.itemsize) * dtype.itemsize
        self.at += size
        return np.frombuffer(self.data[self.at - size : self.at], dtype)

    def _format(self, kind: int) -> str:
        if kind not in SCALARS:
            raise self._damaged(f"its metadata has the unknown value type {kind}")
        return SCALARS[GGUFValueType(kind)]

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        # Runs for every token and merge at start-up, hence the local names.
        data, at, size, unpack = self.data, self.at, self.end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            at = start + unpack(data, at)[0]
            if at > size:
                raise self._damaged("it is cut off inside its header, or a string's length is absurd")
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return strings

    def _count(self, what: str, least_bytes: int, limit: int = MAX_ARRAY_LENGTH) -> int:
        count: int = self._scalar("<Q")
        if count > limit or count * least_bytes > self.end - self.at:
            raise self._damaged(f"it is cut off, or its {what} count of {count} is absurd")
        return count

    def _scalar(self, form: str) -> Any:
        (value,) = struct.unpack_from(form, self.data, self.at)
        self.at += struct.calcsize(form)
        return value

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}. Download or convert it again.")
