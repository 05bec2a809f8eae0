from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import numpy as np
import pytest

from tests.scripted import ScriptedEncoder, ScriptedProcessor
from tests.ui.server.serving import wait_until
from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.encoders.onnx_encoder import OnnxEncoder
from vlm_pipeline.encoders.vision import Vision
from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.fair_lock import CPU_LOCK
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
    rows = np.concatenate(list(OnnxEncoder(graph_path, CPU, threads, feeds).encode_all(VIEWS, NORM, Event())))
    assert rows[:, 0] == pytest.approx(range(5))


def test_two_views_run_at_once_and_later_ones_wait_to_be_asked_for(graph_path):
    second_started, seen = Event(), []

    def overlapping(pixels):
        seen.append(pixels)
        if pixels.any():
            second_started.set()
        assert second_started.wait(30)
        return feeds(pixels)

    next(OnnxEncoder(graph_path, CPU, 2, overlapping).encode_all(VIEWS, NORM, Event()))
    assert len(seen) == 2


@pytest.mark.parametrize("replacement", [None, b"another graph"])
def test_a_loaded_encoder_outlives_its_file(graph_path, replacement):
    encoder = OnnxEncoder(graph_path, CPU, 2, feeds)
    graph_path.unlink()
    if replacement:
        graph_path.write_bytes(replacement)
    assert np.concatenate(list(encoder.encode_all(VIEWS, NORM, Event())))[:, 0] == pytest.approx(range(5))


def ask_together(encoder, cancels):
    """One caller and view for each event, all waiting before the first gets its turn."""
    with ThreadPoolExecutor(len(cancels)) as pool, CPU_LOCK:
        calls = []
        for view, cancel in zip(VIEWS, cancels, strict=False):
            calls.append(pool.submit(list, encoder.encode_all([view], NORM, cancel)))
            wait_until(lambda: len(encoder._waiting) == len(calls))
    return calls


def test_two_callers_views_run_at_once_and_each_gets_its_own(graph_path):
    both = Barrier(2, timeout=30)

    def overlapping(pixels):
        both.wait()
        return feeds(pixels)

    calls = ask_together(OnnxEncoder(graph_path, CPU, 2, overlapping), [Event() for _ in range(4)])
    assert [call.result()[0][0, 0] for call in calls] == pytest.approx(range(4))


def test_a_view_that_fails_does_not_fail_the_one_beside_it(graph_path):
    def wrong_for_black(pixels):
        return feeds(pixels) if pixels.any() else {"x": pixels}

    bad, good = ask_together(OnnxEncoder(graph_path, CPU, 2, wrong_for_black), [Event(), Event()])
    assert isinstance(bad.exception(), VlmError)
    assert good.result()[0][0, 0] == pytest.approx(1)


def test_a_view_that_is_cancelled_while_it_waits_leaves_the_queue(graph_path):
    cancels, seen, calls = [Event() for _ in range(3)], [], []
    encoder = OnnxEncoder(graph_path, CPU, 2, lambda pixels: seen.append(pixels) or feeds(pixels))
    with ThreadPoolExecutor(len(cancels)) as pool, CPU_LOCK:
        for view, cancel in zip(VIEWS, cancels, strict=False):
            calls.append(pool.submit(list, encoder.encode_all([view], NORM, cancel)))
            wait_until(lambda: len(encoder._waiting) == len(calls))
        cancels[1].set()
        assert calls[1].result(60) == []  # The processor is still taken.
    assert [len(call.result()) for call in calls] == [1, 0, 1]
    assert len(seen) == 2


def test_closing_between_views_refuses_the_rest(graph_path):
    encoder = OnnxEncoder(graph_path, CPU, 2, feeds)
    rows = encoder.encode_all(VIEWS, NORM, Event())
    next(rows)
    encoder.close()
    with pytest.raises(VlmError, match="closed"):
        list(rows)


def test_a_blank_view_is_encoded_once():
    vision, marked = Vision(ScriptedProcessor(), ScriptedEncoder()), VIEWS[1].copy()
    marked[0, 1] = 153
    for key, pixels in enumerate([(VIEWS[1], marked, VIEWS[1]), (VIEWS[2], VIEWS[1], marked)]):
        rows = vision.embed(Views(pixels=pixels, layout=(12,), placeholder=""), NORM, bytes([key]), Event())
    assert (rows[::4, 0].tolist(), vision.encoder.calls) == ([102, 51, 102], 4)
