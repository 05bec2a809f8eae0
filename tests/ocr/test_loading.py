"""The 8-bit recogniser, beside the float32 one that it is made from."""

import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests.ocr.pictures import LINES, drawn, pixels, rows_read
from tests.ocr.weights import stored_reader_folder
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.ocr import quantising
from vlm_pipeline.ocr.files import RECOGNITION
from vlm_pipeline.ocr.loading import open_reader
from vlm_pipeline.ocr.recognition import LINE_HEIGHT, LOW_HEIGHT


@pytest.fixture(autouse=True)
def kernels():
    if not own_kernels().library:
        pytest.skip("vlm has no kernels for this processor")


@pytest.fixture
def copy(tmp_path, own_home):
    return shutil.copytree(stored_reader_folder(), tmp_path / "reader", ignore=shutil.ignore_patterns("compiled"))


def test_8_bits_give_the_probabilities_of_float32(loaded_text_reader):
    exact = open_reader(stored_reader_folder(), 1, quantised=False)
    assert (loaded_text_reader.recogniser.height, exact.recogniser.height) == (LOW_HEIGHT, LINE_HEIGHT)
    strip = pixels(drawn(LINES[:1], (400, 48), font_size=32, corner=(8, 4)))
    expected, found = (each.recogniser.probabilities(strip) for each in (exact, loaded_text_reader))
    assert np.abs(found[:, : expected.shape[1]] - expected).sum(axis=1).mean() < 0.03
    assert rows_read(exact, drawn()) == LINES


def test_another_export_with_other_names_and_a_later_opset_gets_the_kernels_too(copy, own_home):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(copy / RECOGNITION)
    ort.InferenceSession(stored_reader_folder() / RECOGNITION, settings)
    model = onnx.version_converter.convert_version(onnx.load(copy / RECOGNITION), 14)
    onnx.save(onnx.compose.add_prefix(model, "other."), copy / RECOGNITION)
    assert rows_read(open_reader(copy, 1), drawn()) == LINES
    (compiled,) = own_home.rglob(RECOGNITION)
    assert sum(node.op_type == "VisionFeedForward" for node in onnx.load(compiled).graph.node) == 11


def test_a_graph_that_cannot_be_rewritten_is_tried_once_and_runs_as_it_is(copy, monkeypatch):
    def fail(*_, **__):
        tries.append(1)
        raise KeyError("unforeseen")

    tries = []
    monkeypatch.setattr(quantising, "quantise", fail)
    assert [open_reader(copy, 1).recogniser.height for _ in range(2)] == [LINE_HEIGHT] * 2
    assert len(tries) == 1
