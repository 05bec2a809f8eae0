"""Counts the bytes that cross to and from a GPU in one decoding step."""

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
