"""The commands as a user types them, against the C stand-in."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import vlm_pipeline as vp
from tests.encoders.exported import install_rknnlite, write_encoder
from vlm_pipeline.encoders.base import Views
from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions

pytestmark = pytest.mark.full
EMBEDDINGS_V1 = Path(__file__).parents[2] / "compatibility" / "released" / "embeddings-v1.npy"


@pytest.fixture
def vlm(run_vlm, stand_in, monkeypatch):
    install_rknnlite(stand_in.folder, monkeypatch)

    def vlm(*arguments, status=0, **keywords):
        env = {"VLM_HOME": stand_in.folder / "home", "PYTHONPATH": stand_in.folder / "site"}
        done = run_vlm(*arguments, env=env, **keywords)
        assert done.returncode == status, done.stderr
        return done

    return vlm


@pytest.fixture
def board(stand_in):
    stand_in.set_width(32)
    files = ["--model", stand_in.model, "--vision-encoder", stand_in.file("v.rknn")]
    return [*files, "--family", "qwen3-vl", "--embedding-width", 8]


def test_save_then_ask_chat_embed_and_remove(vlm, stand_in, board, samples):
    cat, saved = samples / "chelsea.png", stand_in.folder / "cat.npy"
    vlm("save", "board", *board)
    assert "--force" in vlm("save", "board", *board, status=2).stderr
    assert vlm("ask", "--model", "board", "--image", cat, "What?").stdout == "A fine day.\n"
    vlm("embed", "--model", "board", "--image", cat, "--output-file", saved)
    np.testing.assert_array_equal(np.load(saved), stand_in.last("run")["rows"].reshape(196, 32), strict=True)
    assert len(stand_in.calls("init")) == len(stand_in.calls("destroy")) == 1
    vlm("chat", "--model", "board", input="one\ntwo\n/clear\nthree\n")
    turns = [(call["prompt"], call["cached"]) for call in stand_in.calls("run")[1:]]
    assert turns == [("one", 0), ("two", 4), ("three", 0)]
    assert "crashed" in vlm("ask", "--model", "board", "@segfault", status=1).stderr
    assert "board" in vlm("list").stdout
    vlm("rm", "board")
    assert stand_in.model.exists()


def test_generate_reads_version_1_embeddings(vlm, stand_in):
    flags = ["--model", stand_in.model, "--embeddings", EMBEDDINGS_V1]
    assert "--embedding-width" in vlm("generate", *flags, status=2).stderr
    hidden = json.loads(vlm("generate", *flags, "--embedding-width", 8, "--mode", "hidden").stdout)
    assert hidden == (2 * np.arange(16).reshape(2, 8)).tolist()


def test_the_self_test_reports_every_open_question(vlm, stand_in, board):
    assert "--self-test" in vlm("doctor", *board, status=2).stderr
    other = write_encoder(stand_in.folder / "v.onnx", size=None, cell=32, outputs=4)
    report = vlm("doctor", "--self-test", *board, "--compare-encoder", other).stdout
    for seen in (
        "RKLLM runtime  1.3.1",
        "banner: RKLLM SDK (version: 1.3.1 | target: Linux | build: stand-in)",
        "FINISH None",
        "outcome: rkllm_run failed",
        "paused after",
        "rocket, after a clear: ' A fine day.'",
        "templated by the client",
        "mean 1.0000",
    ):
        assert seen in report
    assert "failed:" not in report


@pytest.fixture(scope="module")
def exported(run_vlm, vlm_home, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "smolvlm.onnx"
    done = run_vlm("export", "smolvlm-256m", "--encoder", path)
    assert done.returncode == 0, done.stderr
    yield path
    path.unlink()


def test_the_export_is_one_fp32_file_of_standard_operators(exported):
    graph = onnx.load(exported, load_external_data=False).graph
    [pixels] = graph.input
    assert [each.dim_value for each in pixels.type.tensor_type.shape.dim] == [1, 3, 512, 512]
    assert {node.domain for node in graph.node} == {""}
    assert {each.data_type for each in graph.initializer} <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    assert list(exported.parent.iterdir()) == [exported]


def test_the_export_states_the_attribute_that_rknn_toolkit2_has_no_default_for(exported):
    nodes = onnx.load(exported, load_external_data=False).graph.node
    norms = [node for node in nodes if node.op_type == "LayerNormalization"]
    assert norms and all("axis" in {each.name for each in node.attribute} for node in norms)


def test_what_the_runtime_received_names_the_photo_in_the_gguf_engine(stand_in, exported, model, samples):
    stand_in.set_width(576)
    with vp.load(stand_in.file("smolvlm-256m.rkllm"), vision_encoder=exported, family="smolvlm") as board:
        for name in ("chelsea.png", "coffee.png"):
            board.ask("What is in this image?", images=[samples / name])
    template = stand_in.last("set_chat_template", "system", "prefix", "postfix")
    assert template == ("", "<|im_start|>", "<end_of_utterance>\nAssistant:")
    answers = []
    for call in stand_in.calls("run"):
        assert call["prompt"] == "<image>What is in this image?"
        views = Views(
            pixels=(np.zeros((call["height"], call["width"], 3), np.uint8),),
            layout=(call["start"], call["tokens"], call["end"]),
            placeholder="User:<image>",  # without this, the GGUF's template is the runtime's
        )
        rows = call["rows"].reshape(call["tokens"], -1)
        image = PromptImage(views, PRESETS["siglip"], rows.tobytes())
        model.pipeline.embeddings[image] = rows
        stream = model.pipeline.respond(
            [Message("user", (image, call["prompt"].removeprefix("<image>")))], GenerationOptions(max_new_tokens=24)
        )
        answers.append(stream.collect().text.lower())
    assert "cat" in answers[0] and "coffee" not in answers[0]
    assert "coffee" in answers[1] or "cup" in answers[1]


def test_an_exported_encoder_serves_the_gguf_decoder(exported, samples):
    with closing(vp.load("smolvlm-256m", vision_encoder=exported, family="smolvlm")) as model:
        answer = model.ask("What animal is this?", images=[samples / "chelsea.png"], max_new_tokens=16)
    assert "cat" in answer.text.lower()
