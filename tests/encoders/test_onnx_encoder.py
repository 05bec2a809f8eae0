from threading import Event

import numpy as np
import pytest

from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.encoders.onnx_encoder import OnnxEncoder
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.graph import Graph

NORM = PRESETS["divide_255"]
VIEWS = [np.full((1, 2, 3), 51 * shade, np.uint8) for shade in range(5)]


@pytest.fixture
def graph_path(tmp_path):
    with Graph(tmp_path / "encoder.onnx", single_file=True) as graph:
        graph.output(graph.op("Mul", graph.input("x", np.float32, [1, 6]), 5.0), "rows", [1, 6])
    return tmp_path / "encoder.onnx"


def feeds(pixels):
    return {"x": pixels.reshape(1, 6)}


@pytest.mark.parametrize("threads", [1, 2, 3, 4])
def test_views_come_back_in_order(graph_path, threads):
    rows = np.concatenate(list(OnnxEncoder(graph_path, CPU, threads, feeds).encode_all(VIEWS, NORM)))
    assert rows[:, 0] == pytest.approx(range(5))


def test_two_views_run_at_once_and_later_ones_wait_to_be_asked_for(graph_path):
    second_started, seen = Event(), []

    def overlapping(pixels):
        seen.append(pixels)
        if pixels.any():
            second_started.set()
        assert second_started.wait(30)
        return feeds(pixels)

    next(OnnxEncoder(graph_path, CPU, 2, overlapping).encode_all(VIEWS, NORM))
    assert len(seen) == 2
