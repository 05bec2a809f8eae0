"""Causal attention over a pool of pages, (pages, PAGE, key heads, head size), which it appends to in place."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.graph.builder import NEXT
from vlm_pipeline.runtime.graph import CONTRIB, Graph, Value

PAGE = 256  # tokens; CUDA's FlashAttention takes no smaller page
LAYOUT, BOUNDS = HOST_INPUTS = ("layout", "bounds")  # shapes and launch sizes, which the CPU reads
Feeds = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class PagedAttention(ABC):
    heads: int
    kv_heads: int
    head_size: int
    dtype: type
    name: ClassVar[str]

    def __str__(self) -> str:
        return f"{self.name}, in {np.dtype(self.dtype).name}"

    @property
    def pool_shape(self) -> list[int | str]:
        return ["pages", PAGE, self.kv_heads, self.head_size]

    @abstractmethod
    def declare(self, graph: Graph) -> None:
        """The inputs that all layers share."""

    @abstractmethod
    def attend(self, graph: Graph, parts: Sequence[Value], pools: Sequence[Value]) -> Value:
        """`parts` are (batch, tokens, features) queries, keys and values."""

    @abstractmethod
    def feeds(self, tables: NDArray[np.int32], lengths: NDArray[np.int32], tokens: int) -> Feeds:
        """For sequences of these `lengths` that each gain `tokens`. A table lists a sequence's pages."""


@dataclass(frozen=True)
class FusedAttention(PagedAttention):
    """The runtime's own operator: FlashAttention, where the GPU has it."""

    name = "fused"

    def declare(self, graph: Graph) -> None:
        graph.input(LAYOUT, np.int64, [3])
        graph.input(BOUNDS, np.int32, [2])
        graph.input("starts", np.int32, ["edges"])
        graph.input("lengths", np.int32, ["sequences"])
        graph.input("tables", np.int32, ["sequences", "table"])

    def attend(self, graph: Graph, parts: Sequence[Value], pools: Sequence[Value]) -> Value:
        counts = (self.heads, self.kv_heads, self.kv_heads)
        packed = [graph.op("Reshape", x, [-1, count * self.head_size]) for x, count in zip(parts, counts, strict=True)]
        inputs = [*packed, *pools, "starts", "lengths", "tables", *[None] * 8, BOUNDS]
        attended, *updated = graph.node(
            "PagedAttention", inputs, 3, domain=CONTRIB, num_heads=self.heads, kv_num_heads=self.kv_heads
        )
        for pool, value in zip(pools, updated, strict=True):
            graph.output(value, NEXT + pool, self.pool_shape, self.dtype)
        return graph.op("Reshape", attended, LAYOUT)

    def feeds(self, tables: NDArray[np.int32], lengths: NDArray[np.int32], tokens: int) -> Feeds:
        return {
            LAYOUT: np.array([len(tables), tokens, self.heads * self.head_size], np.int64),
            BOUNDS: np.array([tokens, tables.shape[1] * PAGE], np.int32),
            "starts": np.arange(len(tables) + 1, dtype=np.int32) * tokens,
            "lengths": lengths,
            "tables": tables,
        }


@dataclass(frozen=True)
class TokenwiseAttention(FusedAttention):
    """Avoids the operator's kernel for prompts: each token poses as a sequence, and all share their pages."""

    name = "fused, token by token"

    def feeds(self, tables: NDArray[np.int32], lengths: NDArray[np.int32], tokens: int) -> Feeds:
        before = (lengths[:, None] + np.arange(tokens)).astype(np.int32).ravel()
        layout = super().feeds(tables, lengths, tokens)[LAYOUT]
        return super().feeds(tables.repeat(tokens, axis=0), before, 1) | {LAYOUT: layout}


@dataclass(frozen=True)
class PlainAttention(PagedAttention):
    """From standard operators. It gathers the pages that it reads, on the device."""

    name = "plain operators"

    def declare(self, graph: Graph) -> None:
        graph.input("places", np.int64, ["batch", "tokens", 2])
        graph.input("tables", np.int32, ["batch", "table"])
        graph.input("mask", self.dtype, ["batch", 1, "tokens", 1, "keys"])

    def attend(self, graph: Graph, parts: Sequence[Value], pools: Sequence[Value]) -> Value:
        op, (queries, *new), groups, size = graph.op, parts, self.kv_heads, self.head_size
        cached = []
        for pool, x, order in zip(pools, new, ([0, 2, 3, 1], [0, 2, 1, 3]), strict=True):
            written = op("ScatterND", pool, "places", op("Reshape", x, [0, 0, groups, size]))
            graph.output(written, NEXT + pool, self.pool_shape, self.dtype)
            rows = op("Reshape", op("Gather", NEXT + pool, "tables"), [0, -1, groups, size])
            cached.append(op("Unsqueeze", op("Transpose", rows, perm=order), [2]))
        scaled = op("Mul", queries, np.array(size**-0.5, self.dtype))
        grouped = op("Transpose", op("Reshape", scaled, [0, 0, groups, -1, size]), perm=[0, 2, 1, 3, 4])
        weights = op("Softmax", op("Add", op("MatMul", grouped, cached[0]), "mask"), axis=-1)
        return op("Reshape", op("Transpose", op("MatMul", weights, cached[1]), perm=[0, 2, 1, 3, 4]), [0, 0, -1])

    def feeds(self, tables: NDArray[np.int32], lengths: NDArray[np.int32], tokens: int) -> Feeds:
        positions = lengths[:, None] + np.arange(tokens)
        places = np.stack([np.take_along_axis(tables, positions // PAGE, axis=1), positions % PAGE], axis=2)
        is_hidden = np.arange(tables.shape[1] * PAGE) > positions[:, None, :, None, None]
        mask: NDArray[Any] = np.where(is_hidden, np.finfo(self.dtype).min / 2, 0).astype(self.dtype)
        return {"places": places.astype(np.int64), "tables": tables, "mask": mask}
