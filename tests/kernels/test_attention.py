"""The attention kernel beside ONNX Runtime's, in float32 models."""

import numpy as np
import pytest

from tests import tiny_gguf as tiny
from tests.tiny_gguf import relative_error, stepwise_logits

pytestmark = pytest.mark.usefixtures("each_own_kernels")

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()


@pytest.fixture
def both(tmp_path, load, monkeypatch):
    def make(architecture, heads=4, kv_heads=2, head_size=64, **changes):
        for name, value in {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_SIZE": head_size}.items():
            monkeypatch.setattr(tiny, name, value)
        own = load(tiny.tiny_gguf(tmp_path / "own.gguf", architecture, **changes), threads=2)
        monkeypatch.setenv("VLM_KERNELS", "portable")
        portable = load(tiny.tiny_gguf(tmp_path / "portable.gguf", architecture, **changes))
        assert b"GroupQueryAttention" in portable.runner.cpu.graph.read_bytes()
        assert (b"GroupQueryAttention" in own.runner.cpu.graph.read_bytes()) == (head_size > 512)
        return own, portable

    return make


@pytest.mark.parametrize(
    ("architecture", "heads", "kv_heads", "head_size"),
    [
        ("llama", 9, 3, 64),
        ("llama", 1, 1, 16),
        ("qwen2", 7, 1, 80),
        ("qwen2", 26, 1, 16),
        ("qwen3", 4, 4, 128),
        ("qwen3", 2, 1, 512),
        ("qwen3", 1, 1, 528),
        ("qwen35", 4, 2, 256),
    ],
)
def test_prompts_and_single_steps_across_blocks_of_keys(both, architecture, heads, kv_heads, head_size):
    own, portable = both(architecture, heads, kv_heads, head_size)
    expected = stepwise_logits(portable, TOKENS, len(TOKENS))
    assert relative_error(stepwise_logits(own, TOKENS, 251), expected) < 1e-4
    assert relative_error(stepwise_logits(own, TOKENS[:20], 2), expected[:20]) < 1e-4


def test_interleaved_pairs_that_are_only_part_of_a_head(both):
    logits = [
        stepwise_logits(each, TOKENS[:30], 25) for each in both("llama", metadata={"llama.rope.dimension_count": 32})
    ]
    assert relative_error(*logits) < 1e-4


def test_scores_far_apart(both):
    queries = np.random.default_rng(3).standard_normal((256, 64)) * 10
    logits = [stepwise_logits(each, TOKENS, 290) for each in both("llama", tensors={"blk.0.attn_q.weight": queries})]
    assert relative_error(*logits) < 1e-3


def test_chunked_prompts_then_a_batch_of_unequal_lengths(both):
    lengths, logits = [1, 127, 128, 9, 260], []
    for runner in (engine.runner for engine in both("qwen3")):
        rows, positions = runner.embed(np.array(TOKENS)), np.repeat(np.arange(len(TOKENS)), 3).reshape(-1, 3)
        for slot, length in enumerate(lengths):
            for chunk in (slice(start, min(start + 53, length)) for start in range(0, length, 53)):
                runner.step(slot, rows[None, chunk], positions[None, chunk])
        logits.append(runner.step(0, rows[lengths, None], positions[lengths, None])[1])
    assert relative_error(*logits) < 1e-4


@pytest.mark.parametrize("size", [16, 24, 48, 128])
def test_the_delta_rule_beside_the_runtimes(both, monkeypatch, size):
    monkeypatch.setattr(tiny, "DELTA_SIZE", size)
    own, portable = both("qwen35")
    assert (b"GatedDeltaNet" in own.runner.cpu.graph.read_bytes()) == (size == 24)
    assert relative_error(stepwise_logits(own, TOKENS[:70], 50), stepwise_logits(portable, TOKENS[:70], 70)) < 1e-4
