"""The KV cache and the prefix cache."""

import mmap
import random
import sys

import numpy as np
import pytest

from vlm_pipeline.decoders.gguf.execution.kv_cache import BLOCK, KvCache
from vlm_pipeline.decoders.gguf.execution.prefix_cache import PrefixCache
from vlm_pipeline.errors import VlmError

SLOTS = 3


def committed_bytes(array):
    """By the kernel's page table, whose top bit marks a page that is present."""
    with open("/proc/self/pagemap", "rb", buffering=0) as table:  # noqa: PTH123
        table.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        entries = np.frombuffer(table.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return int(np.sum(entries >> 63)) * mmap.PAGESIZE


def fill(kv, slot, history):
    """Keys and states that depend on all that came before, as real ones do."""
    values = np.cumsum(np.array(history) * np.arange(1, len(history) + 1))
    kv.commit(slot, len(history))
    kv.tokens[:, slot, :, : len(history)] = values[:, None]
    for state in kv.states.values():
        state[slot] = values[-1]
    kv.lengths[slot] = len(history)


def contents(kv, slot):
    kv.commit(slot, 1)
    return [kv.tokens[:, slot, :, : kv.lengths[slot]].tolist(), *(state[slot].tolist() for state in kv.states.values())]


def small_cache(hybrid):
    kv = KvCache(2, SLOTS, 1, 128, 16, {"state": (100,)} if hybrid else {})
    kv.reserve(SLOTS)
    return kv


@pytest.mark.skipif(sys.platform != "linux" or mmap.PAGESIZE != 4096, reason="counts Linux's 4 KiB pages")
def test_memory_follows_the_tokens_and_is_returned():
    kv = KvCache(4, 16, 2, 8192, 64, {"state": (4096,)})
    kv.reserve(16)

    def committed():
        return committed_bytes(kv.tokens) + committed_bytes(kv.states["state"])

    assert committed() == 0
    fill(kv, 3, [1] * 40)
    fill(kv, 4, [1] * 1000)
    assert committed() == kv.used_bytes == (48 + 1008) * kv.token_bytes + 2 * kv.state_bytes
    kv.release(3)
    kv.move(4, 3)
    assert committed() == kv.used_bytes == 1008 * kv.token_bytes + kv.state_bytes
    kv.release(3)
    assert committed() == kv.used_bytes == 0


def test_too_large_a_reservation_names_the_remedy():
    with pytest.raises(VlmError, match="`batch_size`"):
        KvCache(1 << 20, 256, 64, 1 << 24, 128, {})


@pytest.mark.parametrize("seed", range(6))
def test_random_use_never_restores_anything_wrong_or_disturbs_a_neighbour(seed):
    choose, hybrid = random.Random(seed), seed % 2
    kv, reference, held, hits = small_cache(hybrid), small_cache(hybrid), {}, 0
    prefixes = PrefixCache(kv, choose.choice([3, 10, 100]) * BLOCK * kv.token_bytes)
    for _ in range(150):
        slot = choose.randrange(SLOTS)
        if slot not in held:
            history = [token for _ in range(choose.randint(1, 8)) for token in [choose.choice([1, 1, 1, -2])] * 8]
            if length := prefixes.restore(slot, history):
                hits += 1
                fill(reference, 0, history[:length])
                assert contents(kv, slot) == contents(reference, 0)
            fill(kv, slot, history)
            held[slot] = history
        elif (target := choose.randrange(SLOTS)) not in held:
            kv.move(slot, target)
            held[target] = held.pop(slot)
        else:
            prefixes.save(slot, held.pop(slot))
            kv.release(slot)
        assert prefixes.used_bytes <= prefixes.capacity
        for slot in range(SLOTS):
            reference.release(0)
            if slot in held:
                fill(reference, 0, held[slot])
            assert contents(kv, slot) == contents(reference, 0)
    assert hits


def test_the_oldest_prompt_leaves_first_and_from_its_end():
    kv = small_cache(hybrid=False)
    prefixes = PrefixCache(kv, 4 * BLOCK * kv.token_bytes)
    for history in ([1] * 48, [2] * 32):
        fill(kv, 0, history)
        prefixes.save(0, history)
    assert [prefixes.restore(1, history) for history in ([1] * 48, [2] * 32)] == [32, 32]


def test_a_long_prompt_keeps_its_last_states():
    kv = KvCache(2, SLOTS, 1, 128, 16, {"state": (10_000,)})
    kv.reserve(SLOTS)
    prefixes = PrefixCache(kv, 4 * kv.state_bytes)
    for length in range(BLOCK, 129, BLOCK):
        fill(kv, 0, [1] * length)
        prefixes.save(0, [1] * length)
    assert prefixes.restore(1, [1] * 128) == 128
    assert prefixes.restore(2, [1] * 64) == 0
