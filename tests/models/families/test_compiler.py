import json

import numpy as np
import pytest

from tests.models.families.tiny import copy_gguf
from vlm_pipeline.encoders.vision_tower import compiler
from vlm_pipeline.encoders.vision_tower.fallback import MAX_ERROR, embedding_error
from vlm_pipeline.encoders.vision_tower.fused import FusedLayers
from vlm_pipeline.encoders.vision_tower.int8 import Int8Layers
from vlm_pipeline.errors import ModelError
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.models.loading import open_family
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.runtime.sessions import open_session

pytestmark = pytest.mark.usefixtures("own_store")


@pytest.fixture
def family(pair, tmp_path):
    return open_family(copy_gguf(pair[1], tmp_path / "mmproj.gguf"), ModelOptions())


def compiled(family):
    graph = compiler.compile_encoder(family, "int8", silent)
    assert not list(graph.parent.glob("trial*"))
    return graph, json.loads(graph.with_name(compiler.CHECK).read_text())


def spoil(monkeypatch, is_spoilt):
    """Make some feed-forward layers wrong in int8."""
    for kind in (Int8Layers, FusedLayers):

        def add_feed_forward(self, x, block, *, tanh, sound=kind.add_feed_forward):
            return self.graph.op("Mul", sound(self, x, block, tanh=tanh), -3.0 if is_spoilt(block.down.name) else 1.0)

        monkeypatch.setattr(kind, "add_feed_forward", add_feed_forward)


def test_a_sound_encoder_stays_in_int8(each_kernels, family):
    check = compiled(family)[1]
    assert check["float32_layers"] == []
    assert 0 < check["error"] <= MAX_ERROR


def test_the_spoilt_layer_falls_back_first(family, monkeypatch, samples):
    spoil(monkeypatch, lambda name: name == "v.blk.2.ffn_down")
    graph, check = compiled(family)
    assert check["float32_layers"][:-1] == ["v.blk.2.ffn_down"]  # two are an eighth of the 12
    feeds = family.feeds(family.norm.normalise(read_image(samples / "rocket.jpg")[:256, :320]))
    graphs = graph, compiler.compile_encoder(family, "fp32", silent)
    sessions = (open_session(each, threads=1, operators=compiler.encoder_operators(family, "int8")) for each in graphs)
    assert 0 < embedding_error(*(each.run(None, feeds)[0] for each in sessions), 64) < MAX_ERROR


def test_in_the_end_every_layer_falls_back(family, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_ERROR", 1e-4)
    check = compiled(family)[1]
    assert (len(check["float32_layers"]), check["error"]) == (12, 0)


def test_a_verified_encoder_is_not_checked(family, monkeypatch):
    monkeypatch.setitem(compiler.VERIFIED, family.fingerprint, "Tiny")
    assert not compiler.compile_encoder(family, "int8", silent).with_name(compiler.CHECK).exists()


def test_a_small_deepstack_part_cannot_hide_behind_a_large_one():
    reference = np.array([[100.0, 0, 1, 0]])
    assert embedding_error(reference * [1, 1, 0.5, 1], reference, 2) == pytest.approx(0.5)
    assert embedding_error(reference * np.nan, reference, 2) > MAX_ERROR


def test_an_inconsistent_mmproj_is_an_error(pair, tmp_path):
    mmproj = copy_gguf(pair[1], tmp_path / "mmproj.gguf", {"clip.vision.attention.head_count": 0})
    with pytest.raises(ModelError, match="inconsistent"):
        compiler.compile_encoder(open_family(mmproj, ModelOptions()), "fp32", silent)


def test_an_export_too_large_for_one_file_gets_a_second(family, tmp_path, monkeypatch):
    compiler.write_portable(family, tmp_path / "small.onnx")
    monkeypatch.setattr(compiler, "SINGLE_FILE_BYTES", 1000)
    compiler.write_portable(family, tmp_path / "large.onnx")
    assert [path.name for path in tmp_path.glob("*.data")] == ["large.data"]
    feeds = {"pixel": np.ones((1, 3, 448, 448), np.float32)}
    small, large = (open_session(tmp_path / f"{name}.onnx", threads=1).run(None, feeds) for name in ("small", "large"))
    np.testing.assert_array_equal(small, large)
