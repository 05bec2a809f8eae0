"""SmolVLM-256M wholly on the GPU, beside the CPU."""

import json
import os
import sys

import pytest

import vlm_pipeline as vp
from tests.tiny_gguf import tiny_gguf
from vlm_pipeline.encoders.vision_tower.fallback import embedding_error
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.devices import CUDA
from vlm_pipeline.runtime.gpu import nodes_on_cpu
from vlm_pipeline.samples import SAMPLES

pytestmark = pytest.mark.gpu
QUESTIONS = {
    "chelsea.png": ("What animal is this? Answer in one word.", "cat"),
    "rocket.jpg": ("What is on the launch pad? Answer in one word.", "rocket"),
    "coffee.png": ("What drink is this? Answer in one word.", "coffee"),
    "astronaut.png": ("What color is her suit? Answer in one word.", "orange"),
    "chart.png": ("Is this a bar chart? Answer yes or no.", "yes"),
    "receipt.png": ("What is the total?", "26"),
}


@pytest.fixture(scope="module")
def models(device, vlm_home):
    with vp.load("smolvlm-256m", device=device) as gpu, vp.load("smolvlm-256m", device="cpu", precision="fp32") as cpu:
        yield gpu, cpu


@pytest.mark.real_weights
@pytest.mark.parametrize("name", QUESTIONS)
def test_the_cpus_answers(models, device, name):
    (question, word), runner = QUESTIONS[name], models[0].pipeline.decoder.runner
    assert runner.cpu is None and nodes_on_cpu(runner.session) == []
    rows = [each.pipeline.embed(each.pipeline.prepare(SAMPLES / name, ImageOptions(detail="low"))) for each in models]
    texts = [each.ask(question, [SAMPLES / name], detail="low", max_new_tokens=8).text for each in models]
    print(name, texts, error := embedding_error(*rows, rows[0].shape[1]))
    assert error < (0.02 if device == "cuda" else 0.1)  # the WebGPU plug-in also sums in 16 bits
    assert texts[0] == texts[1] and word in texts[0].lower()


@pytest.mark.real_weights
def test_auto_takes_the_gpu_for_both_parts(device, vlm_home, caplog):
    if device != "cuda":
        pytest.skip("the WebGPU plug-in's sums in 16 bits leave the encoder near the probe's limit")
    with vp.load("smolvlm-256m") as model:
        assert model.pipeline.decoder.runner.provider == model.pipeline.vision.encoder.provider == CUDA, caplog.text
        assert "cat" in model.ask(QUESTIONS["chelsea.png"][0], [SAMPLES / "chelsea.png"]).text.lower()


def test_the_commands_use_the_gpu_and_keep_stdout_clean(run_vlm, device, tmp_path):
    env = {"VLM_HOME": tmp_path}
    described = json.loads(
        run_vlm("inspect", tiny_gguf(tmp_path / "m.gguf"), "--json", "--device", device, env=env).stdout
    )
    assert described["gpu_layers"] == 2 and described["gpu_attention"].startswith("fused")
    report = run_vlm("doctor", env=env)
    assert report.returncode == 0, report.stdout
    assert any(line.startswith(f"Device {device}") and "matches" in line for line in report.stdout.splitlines())


def test_a_software_driver_is_used_only_if_asked_for(run_vlm, device, tmp_path):
    path, env = tiny_gguf(tmp_path / "model.gguf"), {"VLM_HOME": tmp_path, "CUDA_VISIBLE_DEVICES": "-1"}
    is_software = "lvp_icd" in os.environ.get("VK_ICD_FILENAMES", "")
    chosen = json.loads(run_vlm("inspect", path, "--json", env={"VLM_HOME": tmp_path}).stdout)["provider"]
    assert (chosen == "CPUExecutionProvider") == is_software
    if sys.platform == "linux":
        env |= dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), tmp_path / "absent.json")
        asked = run_vlm("inspect", path, "--device", "vulkan", env=env)
        assert asked.returncode == 2 and "Install a Vulkan driver" in asked.stderr.splitlines()[-1]
