"""Keys and values of running sequences, paged by the operating system.

The CPU attention kernel wants one contiguous cache. So address space is reserved for the whole context of
each slot that has been needed, and memory is committed as tokens are written and handed back when a sequence ends.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from vlm_pipeline.errors import VlmError
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.options.generation import MAX_BEAMS
from vlm_pipeline.runtime.paging import Reservation

BLOCK = 16  # tokens that the prefix cache keeps together
ALIGN_TOKENS = 1024  # keeps slots page-aligned even with 64 KiB pages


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
        self._memory: dict[str, Reservation] = {}
        self._committed = np.zeros_like(self.lengths)
        # Drop the oldest kept block, or state, and tell whether there was one. Only a GPU's pools need to ask.
        self.drop_block: Callable[[], bool] = bool
        self.drop_state: Callable[[], bool] = bool
        self.reserve(1)

    @property
    def slots(self) -> int:
        return int(self.tokens.shape[1])

    @property
    def is_recurrent(self) -> bool:
        return self.state_bytes > 0

    @property
    def used_bytes(self) -> int:
        blocks = int(np.sum(-(-self.lengths // BLOCK)))
        return blocks * BLOCK * self.token_bytes + self.state_bytes * int(np.count_nonzero(self.lengths))

    def reserve(self, slots: int) -> None:
        """Make room for this many sequences. Growing moves every array."""
        if slots <= self.slots:
            return
        slots = min(max(slots, 2 * self.slots), len(self.lengths))
        shapes = {name: (slots, *state.shape[1:]) for name, state in self.states.items()}
        shapes[""] = (len(self.tokens), slots, *self.tokens.shape[2:])
        kinds = {name: np.dtype(np.float32) if name else self.tokens.dtype for name in shapes}
        sizes = {name: kinds[name].itemsize * math.prod(shape) for name, shape in shapes.items()}
        with _shortage(f"reserve {sum(sizes.values()) / 2**30:.1f} GiB of address space"):
            memory = {name: Reservation(max(size, 1)) for name, size in sizes.items()}
        arrays = {
            name: np.frombuffer(memory[name].buffer, kinds[name], math.prod(shape)).reshape(shape)
            for name, shape in shapes.items()
        }
        tokens, states = self.tokens, self.states
        self.tokens, self.states, self._memory = arrays.pop(""), arrays, memory
        self._committed[:] = 0
        for slot in np.flatnonzero(self.lengths).tolist():
            self.commit(slot, length := self.lengths[slot])
            self.tokens[:, slot, :, :length] = tokens[:, slot, :, :length]
            for name, state in states.items():
                self.states[name][slot] = state[slot]

    def commit(self, slot: int, length: int) -> None:
        """Call it before a sequence grows to this length."""
        if length <= self._committed[slot]:
            return
        length = int(length) + -int(length) % ALIGN_TOKENS
        cache_bytes, slot_bytes, head_bytes, token_bytes = self.tokens.strides[:4]
        with _shortage("get memory"):
            for cache, head in np.ndindex(len(self.tokens), self.tokens.shape[2]):
                self._memory[""].commit(
                    cache * cache_bytes + slot * slot_bytes + head * head_bytes, length * token_bytes
                )
            for name, state in self.states.items():
                self._memory[name].commit(slot * state[0].nbytes, state[0].nbytes)
        self._committed[slot] = length

    def keep_block(self, slot: int, index: int) -> Any:
        """Something that `restore` can use, whatever becomes of the sequence."""
        return self._block(slot, index).copy()

    def keep_state(self, slot: int) -> Any:
        return [state[slot].copy() for state in self.states.values()]

    def restore(self, slot: int, blocks: Sequence[Any], kept_state: Any) -> None:
        """Fill an empty slot."""
        self.commit(slot, len(blocks) * BLOCK)
        for index, block in enumerate(blocks):
            self._block(slot, index)[...] = block
        for state, kept in zip(self.states.values(), kept_state or (), strict=True):
            state[slot] = kept
        self.lengths[slot] = len(blocks) * BLOCK

    def copy(self, source: int, target: int) -> None:
        """Fork a sequence into an empty slot."""
        self.commit(target, length := self.lengths[source])
        self.lengths[target] = length
        if not length:
            return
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
        moved = np.not_equal(targets, sources)
        targets, sources = np.compress(moved, targets).tolist(), np.compress(moved, sources).tolist()
        self.tokens[:, targets, :, own] = self.tokens[:, sources, :, own]
        for state in self.states.values():
            state[targets] = state[sources]

    def take_back(self, slot: int, tokens: int) -> None:
        """The last of those that the latest step added."""
        self.lengths[slot] -= tokens

    def release(self, slot: int) -> None:
        self.lengths[slot] = 0
        if not self._committed[slot]:
            return
        self._committed[slot] = 0
        for name, state in self.states.items():
            state[slot] = 0
            self._memory[name].hand_back(slot * state[0].nbytes, state[0].nbytes)
        cache_bytes, slot_bytes = self.tokens.strides[:2]
        for cache in range(len(self.tokens)):
            self._memory[""].hand_back(cache * cache_bytes + slot * slot_bytes, slot_bytes)

    def close(self) -> None:
        for slot in range(self.slots):
            self.release(slot)
        self.drop_block = self.drop_state = bool

    def _block(self, slot: int, index: int) -> Floats:
        return self.tokens[:, slot, :, index * BLOCK : (index + 1) * BLOCK]


@contextmanager
def _shortage(need: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        raise VlmError(
            f"Cannot {need} for the KV cache. Lower [[batch_size]] or [[max_context_len]], or raise `ulimit -v`."
        ) from error
