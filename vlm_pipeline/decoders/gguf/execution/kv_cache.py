"""Keys and values of running sequences, paged by the operating system.

The CPU attention kernel wants one contiguous cache. So address space is reserved for every slot's whole
context, and memory is committed as tokens are written and handed back when a sequence ends.
"""

import math
import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from vlm_pipeline.errors import VlmError
from vlm_pipeline.gguf_format import Floats

BLOCK = 16  # tokens; with heads of 64 floats, a block of one head is one 4 KiB page
ALIGN_TOKENS = 1024  # keeps slots page-aligned even with 64 KiB pages
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names from 3.13


class KvCache:
    """`tokens` is (caches, slots, heads, context, head size). Recurrent `states` are (slots, ...) each."""

    def __init__(
        self, caches: int, slots: int, heads: int, context: int, head_size: int, states: Mapping[str, tuple[int, ...]]
    ) -> None:
        shape = (caches, slots, heads, context + -context % ALIGN_TOKENS, head_size)
        self._memory = _reserve(4 * math.prod(shape))
        self.tokens: Floats = np.frombuffer(self._memory, np.float32, math.prod(shape)).reshape(shape)
        self.states: dict[str, Floats] = {}
        self._state_memory = {name: _reserve(4 * slots * math.prod(size)) for name, size in states.items()}
        for name, size in states.items():
            self.states[name] = np.frombuffer(self._state_memory[name], np.float32).reshape(slots, *size)
        self.state_bytes = sum(state[0].nbytes for state in self.states.values())  # of one sequence
        self.lengths = np.zeros(slots, np.int32)
        self.token_bytes = 4 * caches * heads * head_size

    @property
    def used_bytes(self) -> int:
        blocks = int(np.sum(-(-self.lengths // BLOCK)))
        return blocks * BLOCK * self.token_bytes + self.state_bytes * int(np.count_nonzero(self.lengths))

    def block(self, slot: int, index: int) -> Floats:
        return self.tokens[:, slot, :, index * BLOCK : (index + 1) * BLOCK]

    def move(self, source: int, target: int) -> None:
        """Hand a sequence to an empty slot."""
        length = self.lengths[target] = self.lengths[source]
        # Cache by cache, or numpy takes the two for overlapping and copies twice.
        for cache in self.tokens:
            cache[target, :, :length] = cache[source, :, :length]
        for state in self.states.values():
            state[target] = state[source]
        self.release(source)

    def release(self, slot: int) -> None:
        self.lengths[slot] = 0
        for name, state in self.states.items():
            state[slot] = 0
            _hand_back(self._state_memory[name], slot * state.strides[0], state.strides[0])
        cache_bytes, slot_bytes = self.tokens.strides[:2]
        for cache in range(len(self.tokens)):
            _hand_back(self._memory, cache * cache_bytes + slot * slot_bytes, slot_bytes)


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
