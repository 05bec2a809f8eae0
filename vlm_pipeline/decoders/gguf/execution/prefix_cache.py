"""Prefix caching: KV blocks of earlier prompts and answers, so that a prefix seen before is copied and not computed."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from vlm_pipeline.decoders.gguf.execution.kv_cache import BLOCK, KvCache

PREFIX_BYTES = 192 << 20


class PrefixCache:
    """A history is one number for each token: its id, or its image's digest."""

    def __init__(self, kv: KvCache, capacity: int = PREFIX_BYTES) -> None:
        self.capacity = capacity
        self._kv = kv
        # Both are kept least recently used first.
        self._blocks: OrderedDict[bytes, Any] = OrderedDict()
        self._snapshots: OrderedDict[bytes, Any] = OrderedDict()  # recurrent states after a block
        # For a block, the latest that followed it, and that one's history. Another prompt may share its start.
        self._following: dict[bytes, tuple[bytes, Sequence[int]]] = {}
        # States are large and keys and values of no use without one, so each kind has its own share.
        self._max_snapshots = capacity // 2 // kv.state_bytes if kv.is_recurrent else 0
        self._max_blocks = (capacity - self._max_snapshots * kv.state_bytes) // max(BLOCK * kv.token_bytes, 1)
        kv.drop_block, kv.drop_state = partial(_drop_oldest, self._blocks), partial(_drop_oldest, self._snapshots)

    @property
    def used_bytes(self) -> int:
        return len(self._blocks) * BLOCK * self._kv.token_bytes + len(self._snapshots) * self._kv.state_bytes

    def restore(self, slot: int, history: Sequence[int]) -> int:
        """Fill an empty slot with the longest known prefix, and return its length."""
        keys = list(takewhile(self._blocks.__contains__, _keys(history)))
        while keys and self._kv.is_recurrent and keys[-1] not in self._snapshots:
            keys.pop()
        if keys and self._kv.is_recurrent:
            self._snapshots.move_to_end(keys[-1])
        if not keys:
            return 0
        length, state = len(keys) * BLOCK, self._snapshots.get(keys[-1])
        following, tokens = self._following.get(keys[-1], (b"", ()))
        if following in self._blocks and not self._kv.is_recurrent and (shared := _shared(tokens, history[length:])):
            keys, length = [*keys, following], length + shared
        self._kv.restore(slot, [self._blocks[key] for key in keys], state)
        self._kv.lengths[slot] = length
        return length

    def save(self, slot: int, history: Sequence[int]) -> None:
        length = int(self._kv.lengths[slot])
        keys = _keys(history[: min(length, self._max_blocks * BLOCK)])
        # Back to front: a block is useless without those before it, so it must leave before them.
        for index, key in reversed(list(enumerate(keys))):
            if key not in self._blocks:
                self._blocks[key] = self._kv.keep_block(slot, index)
            self._blocks.move_to_end(key)
            if index:
                self._following[keys[index - 1]] = key, history[index * BLOCK : (index + 1) * BLOCK]
        if self._max_snapshots and keys and len(keys) * BLOCK == length and keys[-1] not in self._snapshots:
            self._snapshots[keys[-1]] = self._kv.keep_state(slot)
        for kept, limit in ((self._blocks, self._max_blocks), (self._snapshots, self._max_snapshots)):
            while len(kept) > limit:
                kept.popitem(last=False)
        if len(self._following) > 2 * len(self._blocks):
            self._following = {key: value for key, value in self._following.items() if key in self._blocks}

    def clear(self) -> None:
        self._blocks.clear()
        self._snapshots.clear()
        self._following.clear()


def _drop_oldest(kept: OrderedDict[bytes, Any]) -> bool:
    return bool(kept and kept.popitem(last=False))


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _keys(history: Sequence[int]) -> list[bytes]:
    """A digest of everything up to the end of each whole block."""
    digest, keys = hashlib.sha256(), []
    for block in np.array(history[: len(history) - len(history) % BLOCK], np.int64).reshape(-1, BLOCK):
        digest.update(block.data)
        keys.append(digest.digest())
    return keys
