"""Keys and values of running sequences, paged by the operating system.

The CPU attention kernel wants one contiguous cache. So address space is reserved for the whole context of
each slot that has been needed, and memory is committed as tokens are written and handed back when a sequence ends.
"""

import math
import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from vlm_pipeline.errors import VlmError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.options.generation import MAX_BEAMS

BLOCK = 16  # tokens that the prefix cache keeps together
ALIGN_TOKENS = 1024  # keeps slots page-aligned even with 64 KiB pages
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names from 3.13


class KvCache:
    """`tokens` is (caches, slots, heads, context, head size). Recurrent `states` are (slots, ...) each."""

    def __init__(
        self,
        caches: int,
        slots: int,
        heads: int,
        context: int,
        head_size: int,
        states: Mapping[str, tuple[int, ...]],
        dtype: type = np.float32,
    ) -> None:
        self.lengths = np.zeros(max(slots, MAX_BEAMS), np.int32)
        self.token_bytes = np.dtype(dtype).itemsize * caches * heads * head_size
        self.state_bytes = 4 * sum(map(math.prod, states.values()))  # of one sequence
        self.tokens: Floats = np.empty((caches, 0, heads, context + -context % ALIGN_TOKENS, head_size), dtype)
        self.states: dict[str, Floats] = {name: np.empty((0, *size), np.float32) for name, size in states.items()}
        self._memory: dict[str, mmap.mmap] = {}
        self.reserve(1)

    @property
    def slots(self) -> int:
        return int(self.tokens.shape[1])

    def reserve(self, slots: int) -> None:
        """Make room for this many sequences. Growing moves every array."""
        if slots <= self.slots:
            return
        slots = min(max(slots, 2 * self.slots), len(self.lengths))
        shapes = {name: (slots, *state.shape[1:]) for name, state in self.states.items()}
        shapes[""] = (len(self.tokens), slots, *self.tokens.shape[2:])
        kinds = {name: np.dtype(np.float32) if name else self.tokens.dtype for name in shapes}
        memory = {name: _reserve(kinds[name].itemsize * math.prod(shape)) for name, shape in shapes.items()}
        arrays = {name: np.frombuffer(memory[name], kinds[name], math.prod(s)).reshape(s) for name, s in shapes.items()}
        tokens = arrays.pop("")
        for slot in np.flatnonzero(self.lengths).tolist():
            tokens[:, slot, :, : self.lengths[slot]] = self.tokens[:, slot, :, : self.lengths[slot]]
            for name, state in self.states.items():
                arrays[name][slot] = state[slot]
        self.tokens, self.states, self._memory = tokens, arrays, memory

    @property
    def used_bytes(self) -> int:
        blocks = int(np.sum(-(-self.lengths // BLOCK)))
        return blocks * BLOCK * self.token_bytes + self.state_bytes * int(np.count_nonzero(self.lengths))

    def block(self, slot: int, index: int) -> Floats:
        return self.tokens[:, slot, :, index * BLOCK : (index + 1) * BLOCK]

    def copy(self, source: int, target: int) -> None:
        """Fork a sequence into an empty slot."""
        length = self.lengths[target] = self.lengths[source]
        # Cache by cache, or numpy takes the two for overlapping and copies twice.
        for cache in self.tokens:
            cache[target, :, :length] = cache[source, :, :length]
        for state in self.states.values():
            state[target] = state[source]

    def move(self, source: int, target: int) -> None:
        self.copy(source, target)
        self.release(source)

    def reorder(self, targets: list[int], sources: list[int], shared: int) -> None:
        """Sequences of one length, whose first `shared` tokens are the same, become copies of each other."""
        own = slice(shared, self.lengths[targets[0]])
        self.tokens[:, targets, :, own] = self.tokens[:, sources, :, own]
        for state in self.states.values():
            state[targets] = state[sources]

    def release(self, slot: int) -> None:
        self.lengths[slot] = 0
        if slot >= self.slots:  # its reservation failed
            return
        for name, state in self.states.items():
            state[slot] = 0
            _hand_back(self._memory[name], slot * state.strides[0], state.strides[0])
        cache_bytes, slot_bytes = self.tokens.strides[:2]
        for cache in range(len(self.tokens)):
            _hand_back(self._memory[""], cache * cache_bytes + slot * slot_bytes, slot_bytes)


def _hand_back(memory: mmap.mmap, start: int, size: int) -> None:
    """Give the whole pages of a range back to the system."""
    first, end = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end and hasattr(mmap, "MADV_DONTNEED"):
        memory.madvise(mmap.MADV_DONTNEED, first, end - first)


def _reserve(size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, max(size, 1))
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise VlmError(
            f"Cannot reserve {size / 2**30:.1f} GiB of address space for the KV cache. "
            "Lower [[batch_size]] or [[max_context_len]], or raise `ulimit -v`."
        ) from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # kernels built without huge pages refuse the advice
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory
