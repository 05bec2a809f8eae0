"""Tensors in a GPU's memory, whose rows are handed out and come back when nothing refers to them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.graph.builder import NEXT
from vlm_pipeline.runtime.devices import CUDA
from vlm_pipeline.runtime.fair_lock import GPU_LOCK
from vlm_pipeline.runtime.gpu import GPUS, open_small_graph
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import Session, runtime_errors

OLD = "old."


class Row:
    """One row of each of a pool's tensors."""

    def __init__(self, free: list[int]) -> None:
        self.number, self._free = free.pop(), free
        self.filled = 0  # tokens, if it is a page

    def __del__(self) -> None:
        self._free.append(self.number)


class GpuPool:
    """Row 0 is never handed out, and stays zero."""

    def __init__(self, provider: str, shapes: Mapping[str, Sequence[int]], dtype: type, rows: int) -> None:
        self.row_bytes = np.dtype(dtype).itemsize * sum(map(math.prod, shapes.values()))
        self.copied_rows = 0
        self._provider, self._shapes, self._dtype = provider, shapes, dtype
        self.tensors, self.rows = self._allocate(rows), rows
        self._free = list(reversed(range(1, rows)))

    def take(self, drop_kept: Callable[[], bool], grant: Callable[[int, int], int]) -> Row:
        """What was only kept for later goes first. Then the pool grows, which replaces its tensors.

        `grant` is asked for as many rows again, and their size, and says how many it may have.
        """
        while not self._free and drop_kept():
            pass
        if not self._free:
            rows = self.rows + grant(self.rows, self.row_bytes)
            old, self.tensors = self.tensors, self._allocate(rows)
            self._copy(old, np.arange(self.rows), np.arange(self.rows))
            with GPU_LOCK:
                old.clear()
            self._free += reversed(range(self.rows, rows))
            self.rows = rows
        return Row(self._free)

    def close(self) -> None:
        self.tensors = {}
        vars(self).pop("_copier", None)

    def copy(self, pairs: Sequence[tuple[Row, Row]]) -> None:
        """Each source to its target, on the device."""
        self._copy(self.tensors, *np.array([(source.number, target.number) for source, target in pairs], np.int64).T)

    def bind(self, binding: Any) -> None:
        """One buffer as input and output: the operators update it in place."""
        for name, tensor in self.tensors.items():
            binding.bind_ortvalue_input(name, tensor)
            binding.bind_ortvalue_output(NEXT + name, tensor)

    def _allocate(self, rows: int) -> dict[str, Any]:
        """Zeroed, because even a key that is masked would spread a stray NaN."""
        shapes = {name: [rows, *shape] for name, shape in self._shapes.items()}
        with runtime_errors("making room for the KV cache", self._provider):
            if self._provider == CUDA and shapes:
                return _cuda_zeros(shapes, self._dtype)
            with GPU_LOCK:
                return {name: on_gpu(self._provider, np.zeros(shape, self._dtype)) for name, shape in shapes.items()}

    def _copy(self, tensors: Mapping[str, Any], sources: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        if not tensors:
            return
        self.copied_rows += len(sources)
        binding = self._copier.io_binding()
        with GPU_LOCK, runtime_errors("copying pages of the KV cache", self._provider):
            binding.bind_cpu_input("sources", sources.copy())
            binding.bind_cpu_input("targets", targets[:, None].copy())
            for name, tensor in tensors.items():
                binding.bind_ortvalue_input(OLD + name, tensor)
            self.bind(binding)
            self._copier.run_with_iobinding(binding)

    @cached_property
    def _copier(self) -> Session:
        def build(graph: Graph) -> None:
            sources, targets = graph.input("sources", np.int64, ["n"]), graph.input("targets", np.int64, ["n", 1])
            for name, shape in self._shapes.items():
                rows = graph.op("Gather", graph.input(OLD + name, self._dtype, ["old", *shape]), sources)
                written = graph.op("ScatterND", graph.input(name, self._dtype, ["rows", *shape]), targets, rows)
                graph.output(written, NEXT + name, ["rows", *shape], self._dtype)

        return open_small_graph(self._provider, build)


def _cuda_zeros(shapes: Mapping[str, list[int]], dtype: type) -> dict[str, Any]:
    """The outputs of a session of their own, whose memory goes back to the card with them.

    `allocate` draws on the process's arena, which rounds up to a power of two and never gives anything back.
    """

    def build(graph: Graph) -> None:
        zero = graph.input("zero", dtype, [1])
        for name, shape in shapes.items():
            graph.output(graph.op("Expand", zero, shape), name, shape, dtype)

    session = open_small_graph(CUDA, build)
    with GPU_LOCK:
        binding = session.io_binding()
        binding.bind_cpu_input("zero", np.zeros(1, dtype))
        for name in shapes:
            binding.bind_output(name, GPUS[CUDA])
        session.run_with_iobinding(binding)
        return dict(zip(shapes, binding.get_outputs(), strict=True))


def allocate(provider: str, shape: Sequence[int], dtype: type) -> Any:
    return ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, GPUS[provider])


def on_gpu(provider: str, array: NDArray[Any]) -> Any:
    value = allocate(provider, array.shape, array.dtype.type)
    value.update_inplace(array)
    return value
