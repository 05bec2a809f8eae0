"""Writes an ONNX graph, streaming its weights to a side file so that one tensor is held at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

OPSET = 21
CONTRIB = "com.microsoft"
INLINE_BYTES = 1 << 12
ALIGNMENT = 1 << 12  # page-aligned weights can be mapped in place of read

Value = str
# An operator's input: a value, a constant (Python floats are float32, ints are int64), or absent.
Operand = Value | NDArray[Any] | np.generic | float | list[int] | None


class Graph:
    """Use as a context manager: the graph is saved on a clean exit."""

    def __init__(self, path: Path, *, opset: int = OPSET, single_file: bool = False) -> None:
        import onnx  # slow to import, and only compiling needs it

        self.scope = ""  # prefix of the names of new nodes
        self._onnx = onnx
        self._path = path
        self._data_path = path.with_suffix(".data")
        self._data = None if single_file else self._data_path.open("wb")
        opsets = [onnx.helper.make_opsetid("", opset)]
        self._model = onnx.helper.make_model(onnx.GraphProto(name=path.stem), opset_imports=opsets, ir_version=10)
        self._graph = self._model.graph

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._data:
            self._data.close()
        if failure is None:
            for domain in sorted({node.domain for node in self._graph.node} - {""}):
                self._model.opset_import.append(self._onnx.helper.make_opsetid(domain, 1))
            self._path.write_bytes(self._model.SerializeToString())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Value:
        self._graph.input.append(self._describe(name, dtype, shape))
        return name

    def output(self, value: Value, name: str, shape: Sequence[int | str], dtype: DTypeLike = np.float32) -> None:
        """Rename a value, which nothing may have used yet, and make it an output."""
        node = next(node for node in reversed(self._graph.node) if value in node.output)
        node.output[list(node.output).index(value)] = name
        self._graph.output.append(self._describe(name, dtype, shape))

    def constant(self, array: NDArray[Any]) -> Value:
        tensor = self._graph.initializer.add(
            name=f"c{len(self._graph.initializer)}", dims=array.shape, data_type=self.type_of(array.dtype)
        )
        if self._data is None or array.nbytes <= INLINE_BYTES:
            tensor.raw_data = array.tobytes()
            return str(tensor.name)
        self._data.write(bytes(-self._data.tell() % ALIGNMENT))
        tensor.data_location = tensor.EXTERNAL
        place = {"location": self._data_path.name, "offset": self._data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return str(tensor.name)

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        return self.node(kind, operands, 1, **attributes)[0]

    def contrib(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        """One of ONNX Runtime's own operators."""
        return self.op(kind, *operands, domain=CONTRIB, **attributes)

    def node(
        self, kind: str, operands: Sequence[Operand], outputs: int | Sequence[bool], **attributes: Any
    ) -> list[Value]:
        """An operator with several outputs: their count, or which of its optional ones are wanted."""
        inputs = [self._value(operand) for operand in operands]
        while inputs and not inputs[-1]:  # the WebGPU plug-in crashes on a Conv whose bias is listed as absent
            inputs.pop()
        index = len(self._graph.node)
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        names = [f"v{index}.{place}" if keep else "" for place, keep in enumerate(wanted)]
        name = f"{self.scope}{kind}.{index}"
        self._graph.node.append(self._onnx.helper.make_node(kind, inputs, names, name, **attributes))
        return [name for name in names if name]

    def cast(self, value: Operand, dtype: DTypeLike) -> Value:
        return self.op("Cast", value, to=self.type_of(dtype))

    def type_of(self, dtype: DTypeLike) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _describe(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self.type_of(dtype), shape)

    def _value(self, operand: Operand) -> Value:
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.constant(np.asarray(operand, np.float32 if type(operand) is float else None))
