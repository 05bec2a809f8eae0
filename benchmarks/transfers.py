"""Counts the bytes that cross to and from a GPU in one decoding step: python -m benchmarks.transfers MODEL DEVICE"""

import sys

from tests.gpu.transfers import transferred_bytes

if __name__ == "__main__":
    from vlm_pipeline.models.loading import load_engine
    from vlm_pipeline.options.model import ModelOptions
    from vlm_pipeline.runtime.progress import silent

    engine = load_engine(ModelOptions(model=sys.argv[1], device=sys.argv[2]), silent)
    print(f"{transferred_bytes(engine.runner)} bytes, of which {4 * len(engine.runner.table)} are logits")
