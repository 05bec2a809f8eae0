"""The KV cache of a model with layers on a GPU. Theirs is paged, and that of any others is the base class's.

Beams and kept prefixes share pages. A sequence appends to its last page in place if it ends where the page's tokens
do. Otherwise another sequence has gone on from there, and it first copies that one page.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.execution.gpu_pool import GpuPool, Row
from vlm_pipeline.decoders.gguf.execution.kv_cache import BLOCK, KvCache
from vlm_pipeline.decoders.gguf.graph.paged_attention import PAGE
from vlm_pipeline.errors import GpuMemoryError


class PagedKvCache(KvCache):
    def __init__(self, pages: GpuPool, states: GpuPool, spare_bytes: float, *on_cpu: Any) -> None:
        """The pools may grow by `spare_bytes`."""
        super().__init__(*on_cpu)
        self.pages, self.gpu_states, self._spare_bytes = pages, states, spare_bytes
        self.token_bytes += pages.row_bytes // PAGE
        self.state_bytes += states.row_bytes
        self._tables: list[list[Row]] = [[] for _ in self.lengths]
        self._state_rows: list[Row | None] = [None for _ in self.lengths]

    def extend(self, slots: range, tokens: int, width: int | None = None) -> NDArray[np.int32]:
        """Pages for more tokens. Gives each sequence's table: as wide as the longest, or as `width`."""
        forks = []
        for slot in slots:
            table, length = self._tables[slot], int(self.lengths[slot])
            if length % PAGE and table[-1].filled != length % PAGE:
                forks.append((table[-1], self._new_page()))
                table[-1] = forks[-1][1]
            while len(table) * PAGE < length + tokens:
                table.append(self._new_page())
            self._fill(table, length, length + tokens)
        if forks:
            self.pages.copy(forks)
        tables = np.zeros((len(slots), width or max(len(self._tables[slot]) for slot in slots)), np.int32)
        for row, slot in zip(tables, slots, strict=True):
            row[: len(self._tables[slot])] = [page.number for page in self._tables[slot]]
        return tables

    def advance_states(self, slots: range) -> tuple[list[int], list[int]]:
        """The rows that a step reads and writes. They differ, so a state can be shared and a step repeated."""
        if not self.gpu_states.row_bytes:
            return [0] * len(slots), [0] * len(slots)
        before = [self._state_rows[slot] for slot in slots]
        after = [self.gpu_states.take(self.drop_state, self._grant) for _ in slots]
        self._state_rows[slots.start : slots.stop] = after
        return [row.number if row else 0 for row in before], [row.number for row in after]

    def keep_block(self, slot: int, index: int) -> Any:
        return super().keep_block(slot, index), self._tables[slot][index * BLOCK // PAGE]

    def keep_state(self, slot: int) -> Any:
        return super().keep_state(slot), self._state_rows[slot]

    def restore(self, slot: int, blocks: Sequence[Any], kept_state: Any) -> None:
        on_cpu, self._state_rows[slot] = kept_state or (None, None)
        super().restore(slot, [block for block, _ in blocks], on_cpu)
        # A block's page also holds what came before it.
        self._tables[slot] = list({index * BLOCK // PAGE: page for index, (_, page) in enumerate(blocks)}.values())

    def copy(self, source: int, target: int) -> None:
        super().copy(source, target)
        self._tables[target], self._state_rows[target] = self._tables[source].copy(), self._state_rows[source]

    def reorder(self, targets: list[int], sources: list[int], shared: int) -> None:
        super().reorder(targets, sources, shared)
        parents = [(self._tables[source].copy(), self._state_rows[source]) for source in sources]
        for target, parent in zip(targets, parents, strict=True):
            self._tables[target], self._state_rows[target] = parent

    def take_back(self, slot: int, tokens: int) -> None:
        super().take_back(slot, tokens)
        table, length = self._tables[slot], int(self.lengths[slot])
        del table[-(-length // PAGE) :]
        self._fill(table, length, length)

    def release(self, slot: int) -> None:
        super().release(slot)
        self._tables[slot], self._state_rows[slot] = [], None

    def _fill(self, table: list[Row], start: int, stop: int) -> None:
        for index in range(start // PAGE, len(table)):
            table[index].filled = min(stop - index * PAGE, PAGE)

    def _new_page(self) -> Row:
        return self.pages.take(self.drop_block, self._grant)

    def _grant(self, rows: int, row_bytes: int) -> int:
        if self._spare_bytes < row_bytes:
            raise GpuMemoryError("The KV cache has outgrown [[gpu_memory]]. Raise it, or lower [[batch_size]].")
        rows = int(min(rows, self._spare_bytes / row_bytes))
        self._spare_bytes -= rows * row_bytes
        return rows
