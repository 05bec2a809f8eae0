"""Qwen3.5's linear-attention layer at its real state of 16x128x128: python -m benchmarks.recurrence

The model around it is tiny, so that the recurrence is nearly all of a step.
"""

import os
import tempfile
from contextlib import closing
from pathlib import Path
from timeit import repeat

from benchmarks.contenders import THREADS
from benchmarks.report import machine, table
from tests import tiny_gguf as tiny

TOKENS = 128


def milliseconds(engine, prefill):
    runs = repeat(lambda: tiny.stepwise_logits(engine, [1] * TOKENS, prefill), number=1, repeat=7)
    return f"{1000 * min(runs) / TOKENS:.3f}"


def main():
    tiny.DELTA_HEADS, tiny.DELTA_KEY_HEADS, tiny.DELTA_SIZE = 16, 16, 128
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = tiny.tiny_gguf(Path(folder, "model.gguf"), "qwen35", layers=2)
        for kernels in ("auto", "portable"):
            os.environ |= {"VLM_HOME": folder, "VLM_KERNELS": kernels}
            with closing(tiny.open_engine(path, threads=THREADS)) as engine:
                rows.append([kernels, milliseconds(engine, TOKENS), milliseconds(engine, 1)])
    print(machine(), table(["Milliseconds a token", "Prefill", "Decoding"], rows), sep="\n")


if __name__ == "__main__":
    main()
