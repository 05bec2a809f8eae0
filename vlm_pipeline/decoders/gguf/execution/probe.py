"""A few fixed steps of a decoder, by which a GPU is compared with the CPU."""

from typing import TYPE_CHECKING

import numpy as np

from vlm_pipeline.decoders.gguf.graph.paged_attention import PAGE
from vlm_pipeline.gguf_format import Floats
from vlm_pipeline.runtime.gpu import CHECKED_TOKENS

if TYPE_CHECKING:
    from vlm_pipeline.decoders.gguf.execution.model_runner import ModelRunner

MAX_LOGIT_ERROR = 0.1
# Tokens in each step of one sequence. Kernels differ for many, a few and one, and the last steps are on a second page.
STEPS = (CHECKED_TOKENS, 4, PAGE - CHECKED_TOKENS, 1, 1)
PROBE_CONTEXT = sum(STEPS) + 1
BATCH = 3
COMMON_TOKENS = 2000  # the first of a vocabulary, which are the best trained


def probe_logits(runner: "ModelRunner", context: int) -> Floats:
    """The logits after each step, one row each. The runner must be idle, and is left so."""
    tokens = np.random.default_rng(0).integers(min(len(runner.table), COMMON_TOKENS), size=sum(STEPS))
    rows = runner.embed(tokens)
    positions = np.arange(len(tokens)).repeat(3).reshape(-1, 3)
    edges = np.unique(np.cumsum([0, *STEPS]).clip(max=context - 1))
    try:
        logits = [runner.step(0, rows[None, step], positions[None, step])[1] for step in map(slice, edges, edges[1:])]
        # Then that long sequence in a batch with new ones.
        lengths = runner.kv.lengths[:BATCH]
        logits.append(runner.step(0, rows[:BATCH, None], lengths.astype(np.int64).repeat(3).reshape(BATCH, 1, 3))[1])
    finally:
        for slot in range(BATCH):
            runner.kv.release(slot)
    return np.concatenate(logits)[:, 0]


def logit_error(logits: Floats, reference: Floats) -> float:
    """The worst row's distance from its reference, as a share of that one's spread. Unrelated logits give about 1.4."""
    return float(np.max((logits - reference).std(axis=1) / (reference.std(axis=1) + 1e-12)))
