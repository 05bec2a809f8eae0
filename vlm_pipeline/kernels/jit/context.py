"""What an operator's code asks of ONNX Runtime: its tensors, working space and the session's threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vlm_pipeline.kernels.jit.abi import Api
from vlm_pipeline.kernels.jit.code import Code, Operand, Value

WORD = 8


@dataclass(frozen=True)
class TensorInput:
    data: Value
    shape: list[Value]


class Compute(Code):
    """An operator's entry point. It returns the runtime's status as soon as a call fails."""

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name, 2)
        self._api, self._context = self.arguments  # an operator's only state is the runtime's table of functions

    def input(self, index: int, rank: int) -> TensorInput:
        tensor = self._fetch(Api.KERNEL_CONTEXT_GET_INPUT, self._context, index)
        element, shape, count = (self.scratch(WORD) for _ in range(3))
        self._ask(Api.GET_TENSOR_ELEMENT_TYPE_AND_SHAPE_DATA_REFERENCE, tensor, element, shape, count)
        return TensorInput(self._fetch(Api.GET_TENSOR_MUTABLE_DATA, tensor), _read_words(shape.load(), rank))

    def output(self, index: int, shape: Sequence[Operand]) -> Value:
        tensor = self._fetch(Api.KERNEL_CONTEXT_GET_OUTPUT, self._context, index, self._words(shape), len(shape))
        return self._fetch(Api.GET_TENSOR_MUTABLE_DATA, tensor)

    @contextmanager
    def working_space(self, size: Value) -> Iterator[Value]:
        """The address of `size` bytes from the session's arena."""
        memory = self._fetch(Api.GET_TENSOR_MEMORY_INFO, self._fetch(Api.KERNEL_CONTEXT_GET_INPUT, self._context, 0))
        allocator = self._fetch(Api.KERNEL_CONTEXT_GET_ALLOCATOR, self._context, memory)
        address = self._fetch(Api.ALLOCATOR_ALLOC, allocator, size)
        yield address
        self._ask(Api.ALLOCATOR_FREE, allocator, address)
        self._call(Api.RELEASE_ALLOCATOR, allocator)

    def in_parallel(self, task: Any, count: Operand, shared: Sequence[Operand]) -> None:
        """Run a `ParallelTask` for each index below `count`."""
        self._ask(Api.KERNEL_CONTEXT_PARALLEL_FOR, self._context, self.address_of(task), count, 0, self._words(shared))

    def _call(self, function: Api, *arguments: Operand) -> Value:
        return (self._api + WORD * function).load().call(*arguments)

    def _ask(self, function: Api, *arguments: Operand) -> None:
        status = self._call(function, *arguments)
        with self.when(status.compare("!=", 0)):
            self.finish(status)

    def _fetch(self, function: Api, *arguments: Operand) -> Value:
        result = self.scratch(WORD)
        self._ask(function, *arguments, result)
        return result.load()

    def _words(self, values: Sequence[Operand]) -> Value:
        address = self.scratch(WORD * len(values))
        for index, value in enumerate(values):
            (address + WORD * index).store(self.value(value))
        return address


class ParallelTask(Code):
    """One piece of an operator's work, given its `index` and the values that all pieces share."""

    def __init__(self, module: Any, name: str, shared: int) -> None:
        super().__init__(module, name, 2)
        self.shared, self.index = _read_words(self.arguments[0], shared), self.arguments[1]


def _read_words(address: Value, count: int) -> list[Value]:
    return [(address + WORD * index).load() for index in range(count)]
