from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Event

import numpy as np
import pytest

from tests.scripted import ScriptedEncoder
from vlm_pipeline.encoders.cpu_fallback import CpuFallback
from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.errors import CLOSED, GpuMemoryError, VlmError

NORM = PRESETS["siglip"]
VIEWS = [np.full((2, 2, 3), shade, np.uint8) for shade in (1, 2, 3)]


class FailingEncoder(ScriptedEncoder):
    """On the last view, once all callers have come to it."""

    def __init__(self, *errors):
        super().__init__()
        self.errors, self.together, self.is_closed = list(errors), Barrier(len(errors)), False

    def encode(self, rgb, norm):
        if rgb is VIEWS[-1]:
            self.together.wait(30)
            raise self.errors.pop()
        return super().encode(rgb, norm)

    def close(self):
        self.is_closed = True


def shades(encoder):
    return [rows[0, 0] for rows in encoder.encode_all(VIEWS, NORM, Event())]


def test_every_caller_gets_each_view_once_and_the_encoder_moves_once(caplog):
    gpu = FailingEncoder(*(GpuMemoryError("full") for _ in range(3)))
    encoder = CpuFallback(lambda: gpu, ScriptedEncoder)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(shades, [encoder] * 3)) == [[1, 2, 3]] * 3
    assert gpu.is_closed and caplog.text.count("encoder now runs on the CPU") == 1


def test_a_caller_whose_encoder_was_closed_by_the_move_goes_on():
    class Overtaken(ScriptedEncoder):
        def encode(self, rgb, norm):
            self.calls += 1
            if self.calls > 1:
                raise GpuMemoryError("full")
            shades(encoder)
            raise VlmError(CLOSED)

    encoder = CpuFallback(Overtaken, ScriptedEncoder)
    assert shades(encoder) == [1, 2, 3]


def test_another_failure_leaves_it_on_the_gpu():
    gpu = FailingEncoder(VlmError("overflowed"))
    encoder = CpuFallback(lambda: gpu, pytest.fail)
    with pytest.raises(VlmError, match="overflowed"):
        shades(encoder)
    assert not gpu.is_closed and encoder.encode(VIEWS[0], NORM)[0, 0] == 1


def test_a_closed_encoder_does_not_come_back():
    encoder = CpuFallback(lambda: FailingEncoder(GpuMemoryError("full")), pytest.fail)
    encoder.close()
    with pytest.raises(VlmError) as raised:
        shades(encoder)
    assert str(raised.value) == CLOSED
