"""`--device auto` on a stand-in GPU, which runs the GPU's graphs on the CPU and can be made to go wrong."""

from functools import cache
from pathlib import Path
from threading import Event

import numpy as np
import onnxruntime as ort
import pytest

import vlm_pipeline as vp
from tests.models.families.tiny import tiny_checkpoint, tiny_pair
from tests.tiny_gguf import tiny_gguf
from vlm_pipeline.decoders.gguf.execution import attention_check, gpu_stage, model_runner
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.models import loading
from vlm_pipeline.models.self_check import Verdict
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime import devices, gpu, probe, sessions
from vlm_pipeline.runtime.devices import CPU, CUDA
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.samples import SAMPLES

pytestmark = pytest.mark.usefixtures("own_home")


class StandIn:
    """`decoder` and `encoder` change those parts' results. `unloadable` names a part whose graph does not load."""

    def __init__(self):
        self.driver, self.unloadable, self.cpu_graphs = "580", None, []
        self.decoder = self.encoder = lambda result: result


@pytest.fixture
def card(monkeypatch):
    card = StandIn()

    class Session(ort.InferenceSession):
        def __init__(self, path, settings, providers, **others):
            self.part, self.is_on_gpu = Path(path).stem, providers != [CPU]
            if not self.is_on_gpu:
                card.cpu_graphs.append(self.part)
            elif self.part == card.unloadable:
                raise RuntimeError("no such kernel")
            super().__init__(path, settings, [CPU], **others)

        def get_providers(self):
            return [CUDA, CPU]

        def get_provider_graph_assignment_info(self):
            return []

        def run(self, *given):
            results = super().run(*given)
            return [card.encoder(results[0])] if self.is_on_gpu and self.part == "encoder" else results

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(devices, "_ask_nvidia", lambda fields: "8000" if fields == "memory.free" else card.driver)
    monkeypatch.setattr(sessions, "_load_cuda_libraries", str)
    monkeypatch.setitem(gpu.GPUS, CUDA, "cpu")
    monkeypatch.setattr(gpu_stage.GpuStage, "_fetch", lambda _, value: card.decoder(value.numpy().copy()))
    monkeypatch.setattr(attention_check, "KINDS", attention_check.KINDS[-1:])
    monkeypatch.setattr(model_runner, "checked_attention", cache(attention_check.checked_attention.__wrapped__))
    yield card
    for check in (gpu._fault, gpu.has_float16, gpu.has_fused_attention):
        check.cache_clear()


def fail(_):
    raise RuntimeError("the device was lost")


def shifted(result):
    return np.roll(result, 1, axis=-1)


def overflowed(result):
    return result * np.nan


def text_of(engine):
    chunks = engine.generate(RawPrompt(tuple(range(40, 60))), GenerationOptions(max_new_tokens=8), Event(), None)
    return list(chunks)[-1].answer.text


@pytest.fixture
def decoder(tmp_path):
    return tiny_gguf(tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("pair"))[0]


def encode(pair, after_loading=lambda: None, **options):
    """The embeddings of a sample, and where they were made."""
    with vp.load(pair, threads=1, **options) as model:
        after_loading()
        vision = model.pipeline.vision
        view = vp.read_image(SAMPLES / "coffee.png")[:64, :64]
        return vision.encoder.encode(view, vision.processor.norm), vision.encoder.provider


@pytest.mark.parametrize("context", [16, 1024])
def test_a_sound_gpu_is_taken_and_probed_once_for_each_driver(card, load, decoder, context):
    for driver, probes in [("580", 1), ("580", 1), ("590", 2), ("580", 2)]:
        card.driver = driver
        runner = load(decoder, device="auto", max_context_len=context).runner
        assert runner.provider == CUDA and runner.kv.used_bytes == 0
        assert card.cpu_graphs.count("decoder") == probes


@pytest.mark.parametrize(
    "fault",
    [shifted, overflowed, fail, lambda logits: logits * 1.3, lambda logits: logits[::-1]],
    ids=["shifted", "overflowed", "lost", "scaled", "only in a batch"],
)
def test_a_faulty_decoder_gives_way_unless_the_gpu_was_asked_for(card, load, decoder, caplog, fault):
    card.decoder = fault
    engine = load(decoder, device="auto")
    assert engine.runner.provider == CPU and caplog.text.count("decoder runs on the CPU") == 1
    assert text_of(engine) == text_of(load(decoder, device="cpu"))
    with pytest.raises(vp.VlmError):
        load(decoder, device="auto", gpu_layers=1)


def test_a_mismatch_is_remembered_for_its_driver_and_a_failure_is_not(card, load, decoder):
    for driver, fault, provider in [("1", fail, CPU), ("1", np.copy, CUDA), ("2", shifted, CPU), ("2", np.copy, CPU)]:
        card.driver, card.decoder = driver, fault
        assert load(decoder, device="auto").runner.provider == provider
    assert load(decoder, device="cuda").runner.provider == CUDA


def test_a_gpu_whose_driver_has_no_known_version_is_probed_at_each_start(card, load, decoder, monkeypatch):
    monkeypatch.setattr(probe, "device_identity", lambda provider: None)
    assert load(decoder, device="auto").runner.provider == CUDA
    card.decoder = shifted
    assert load(decoder, device="auto").runner.provider == CPU


def test_a_decoder_that_does_not_load_on_the_gpu_runs_on_the_cpu(card, load, decoder):
    card.unloadable = "decoder"
    assert text_of(load(decoder, device="auto")) == text_of(load(decoder, device="cpu"))
    with pytest.raises(vp.VlmError, match="no such kernel"):
        load(decoder, device="cuda")


@pytest.mark.parametrize("fault", [overflowed, fail])
def test_an_answer_goes_on_when_the_gpu_fails_in_its_middle(card, load, decoder, caplog, fault):
    engine, steps = load(decoder, device="auto"), iter([np.copy] * 3)
    card.decoder = lambda logits: next(steps, fault)(logits)
    assert text_of(engine) == text_of(load(decoder, device="cpu"))
    assert engine.runner.provider == CPU and "failed on the GPU" in caplog.text


def test_a_sound_encoder_is_taken_and_probed_once(card, pair):
    assert [encode(pair)[1], encode(pair)[1]] == [CUDA, CUDA]
    assert card.cpu_graphs.count("trial") == 1


@pytest.mark.parametrize("when", ["loading", "probing", "encoding"])
def test_a_faulty_encoder_gives_way(card, pair, caplog, when):
    if when == "loading":
        card.unloadable = "encoder"
    if when == "probing":
        card.encoder = shifted
    rows, provider = encode(pair, lambda: setattr(card, "encoder", fail))
    assert provider == CPU and caplog.text.count("encoder runs on the CPU") == 1
    np.testing.assert_array_equal(rows, encode(pair, device="cpu")[0])


def test_an_int8_encoder_needs_no_other_flag_beside_a_gpu(card, pair):
    assert encode(pair, precision="int8")[1] == CPU


def test_an_exported_encoder_takes_only_a_gpu_that_is_named(card, pair, tmp_path):
    loading.export_encoder(ModelOptions(model=str(pair)), tmp_path / "exported.onnx", silent)
    for device, is_on_cpu in [("cuda", False), ("auto", True)]:
        options = ModelOptions(model=str(pair), device=device, vision_encoder=tmp_path / "exported.onnx")
        loading.load_parts(options, silent)[0].close()
        assert ("exported" in card.cpu_graphs) == is_on_cpu


def test_a_bad_self_check_on_a_gpu_does_not_count_against_the_cpu(card, tmp_path, monkeypatch, caplog):
    def ask_samples(decoder, *_):
        is_bad = decoder.runner.provider == CUDA and card.driver == "580"
        return Verdict(4, ["wrong"] * 4 * is_bad)

    monkeypatch.setattr(loading, "ask_samples", ask_samples)
    folder = tiny_checkpoint(tmp_path / "checkpoint")
    for device, driver, is_broken in [("cuda", "580", True), ("cpu", "580", False), ("cuda", "590", False)]:
        caplog.clear()
        card.driver = driver
        vp.load(folder, device=device, precision="fp32", threads=1).close()
        assert ("looks broken" in caplog.text) == is_broken
