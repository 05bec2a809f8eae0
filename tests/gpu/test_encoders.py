"""Every family's encoder on the GPU, beside float32 on the CPU."""

from contextlib import closing

import numpy as np
import pytest

from tests.models.families.references import BUILDERS
from tests.models.families.tiny import tiny_pair
from tests.tiny_gguf import relative_error
from vlm_pipeline.encoders.onnx_encoder import OnnxEncoder
from vlm_pipeline.encoders.vision_tower import compiler
from vlm_pipeline.errors import GpuMemoryError
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.models import loading
from vlm_pipeline.models.convert.conversion import convert
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.runtime.devices import CPU
from vlm_pipeline.runtime.gpu import nodes_on_cpu, start_provider
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.runtime.sessions import open_session
from vlm_pipeline.samples import SAMPLES

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_home")]


def embed(family, session):
    views = family.view(read_image(SAMPLES / "chelsea.png")[:200, 100:260], ImageOptions(detail="low"))
    return session.run(None, family.feeds(family.norm.normalise(views.pixels[0])))[0]


@pytest.mark.parametrize("name", BUILDERS)
def test_each_precision_matches_the_cpu(device, tmp_path, name):
    (tmp_path / "checkpoint").mkdir()
    convert(BUILDERS[name](tmp_path / "checkpoint").folder, tmp_path, "f32", silent)
    family, provider = loading.open_family(tmp_path / "mmproj.gguf", ModelOptions()), start_provider(device)
    expected = embed(family, open_session(compiler.compile_encoder(family, "fp32", silent), threads=1))
    errors = []
    for precision in ("fp32", "fp16"):
        session = open_session(compiler.compile_for_gpu(family, precision, provider, silent), provider)
        assert not [node for node in nodes_on_cpu(session) if node.startswith(("MatMul", "MultiHead", "Softmax"))]
        errors.append(relative_error(embed(family, session), expected))
    assert errors[0] < 1e-4 < errors[1] < 0.02


def test_an_encoder_that_overflows_in_fp16_runs_in_fp32(device, tmp_path, monkeypatch, caplog):
    family, provider = loading.open_family(tiny_pair(tmp_path)[1], ModelOptions()), start_provider(device)
    floats = type(family.file.tensor("v.blk.3.ffn_down.weight")).floats
    monkeypatch.setattr(
        type(family.file.tensor("v.blk.3.ffn_down.weight")),
        "floats",
        lambda tensor: floats(tensor) * np.float32(1e5 if tensor.name == "v.blk.3.ffn_down.weight" else 1),
    )
    expected = embed(family, open_session(compiler.compile_encoder(family, "fp32", silent), threads=1))
    with np.errstate(over="ignore"):
        graph = compiler.compile_for_gpu(family, "fp16", provider, silent)
    assert relative_error(embed(family, open_session(graph, provider)), expected) < 1e-4
    assert "not accurate in fp16" in caplog.text


@pytest.mark.parametrize("when", ["loading", "encoding"])
def test_an_encoder_that_does_not_fit_runs_on_the_cpu(device, tmp_path, monkeypatch, caplog, when):
    def full(*_):
        raise GpuMemoryError("full")

    def rows_on(device):
        options = ModelOptions(model=str(decoder), device=device)
        with closing(Pipeline.load(options)) as pipeline:
            return pipeline.embed(pipeline.prepare(SAMPLES / "chelsea.png", ImageOptions(detail="low")))

    decoder, run = tiny_pair(tmp_path)[0], OnnxEncoder._run_graph
    if when == "loading":
        monkeypatch.setattr(loading, "compile_for_gpu", full)
    monkeypatch.setattr(
        OnnxEncoder, "_run_graph", lambda self, *given: (run if self.provider == CPU else full)(self, *given)
    )
    np.testing.assert_array_equal(rows_on(device), rows_on("cpu"))
    assert "encoder now runs on the CPU" in caplog.text
