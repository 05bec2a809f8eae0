"""Counts the bytes that cross to and from a GPU in one decoding step: python -m benchmarks.transfers MODEL DEVICE"""

import sys
from unittest.mock import patch

import numpy as np
import onnxruntime as ort

from vlm_pipeline.runtime.gpu import nodes_on_cpu


def transferred_bytes(runner):
    """For the next token of the first slot. With no node on the CPU, the runtime makes no copies of its own."""
    assert nodes_on_cpu(runner.session) == []
    sizes, upload, download = [], ort.OrtValue.update_inplace, runner.gpu._fetch

    def uploading(value, array):
        sizes.append(array.nbytes)
        upload(value, array)

    def downloading(value):
        sizes.append(value.tensor_size_in_bytes())
        return download(value)

    with patch.object(ort.OrtValue, "update_inplace", uploading), patch.object(runner.gpu, "_fetch", downloading):
        runner.step(0, runner.embed(np.array([1]))[None], np.zeros((1, 1, 3), np.int64))
    return sum(sizes)


if __name__ == "__main__":
    from vlm_pipeline.models.loading import load_engine
    from vlm_pipeline.options.model import ModelOptions
    from vlm_pipeline.runtime.progress import silent

    engine = load_engine(ModelOptions(model=sys.argv[1], device=sys.argv[2]), silent)
    print(f"{transferred_bytes(engine.runner)} bytes, of which {4 * len(engine.runner.table)} are logits")
