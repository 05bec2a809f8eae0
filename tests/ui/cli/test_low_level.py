"""`vlm generate`, `vlm tokenize` and `vlm inspect`."""

import json
import re
import shutil
import sys

import numpy as np
import pytest

from tests.decoders.gguf.vocabularies import byte_level, token_of
from tests.tiny_gguf import VOCABULARY, relative_error, tiny_gguf, write_gguf
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.store.combinations import save
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.app import main

IDS = [token_of("cat"), token_of(" food")]


@pytest.fixture
def vlm(tmp_path, monkeypatch, capsys):
    """Runs a command in this process on model.gguf, and returns its stdout, or its stderr if it is to fail."""
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    tiny_gguf(tmp_path / "model.gguf")

    def run(command, *arguments, status=0, model="model.gguf"):
        monkeypatch.setattr(sys, "argv", ["vlm", command, "-m", model, *map(str, arguments)])
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code or 0
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


def test_every_form_of_a_prompt_gives_the_same_continuation(vlm, tmp_path):
    (tmp_path / "prompt.txt").write_text("cat food")
    np.save("rows.npy", GgufFile(tmp_path / "model.gguf").tensor("token_embd.weight").floats()[IDS])
    forms = [["cat food"], ["--prompt", "cat food"], ["--prompt-file", "prompt.txt"], ["--embeddings", "rows.npy"]]
    forms += [["--token-ids", vlm("tokenize", "cat food")], ["--token-ids", ",".join(map(str, IDS))]]
    (text,) = {vlm("generate", *form, "--max-new-tokens", 6) for form in forms}
    answer = json.loads(vlm("generate", "cat food", "--max-new-tokens", 6, "--json"))
    assert (answer["text"].rstrip("\n"), answer["prompt_tokens"]) == (text.rstrip("\n"), 2)
    assert text != vlm("generate", "no", "--max-new-tokens", 6)


def test_hidden_states_and_logits(vlm, tmp_path):
    logits = np.array(json.loads(vlm("generate", "cat food", "--mode", "logits")))
    assert vlm("generate", "cat food", "--mode", "hidden", "-o", "hidden.npy") == ""
    head = GgufFile(tmp_path / "model.gguf").tensor("output.weight").floats()
    assert logits.shape == (2, VOCABULARY)
    assert relative_error(np.load("hidden.npy") @ head.T, logits) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "exactly one"),
        (["cat", "--token-ids", "1"], "exactly one"),
        (["--token-ids", "1,x"], "whole numbers"),
        (["--token-ids", VOCABULARY], str(VOCABULARY)),
        (["--token-ids", "-1"], "-1"),
        (["--token-ids", 10**30], "oken"),
        (["--embeddings", "model.gguf"], ".npy"),
        (["--embeddings", "narrow.npy"], "(tokens, 64)"),
        (["--embeddings", "nan.npy"], "NaN"),
        (["--embeddings", "none.npy"], "empty"),
        (["cat", "-o", "out.npy"], "--mode"),
        (["cat", "--mode", "logits", "--temperature", "1"], "--temperature"),
        (["cat", "--mode", "logits", "-o", "absent/out.npy"], "out.npy"),
        (["cat", "--mode", "logits", "-o", "model.gguf"], ".npy"),
    ],
)
def test_bad_input_to_generate(vlm, arguments, named):
    np.save("narrow.npy", np.zeros((2, 8)))
    np.save("nan.npy", np.full((2, 64), np.nan))
    np.save("none.npy", np.zeros((0, 64)))
    assert named in vlm("generate", *arguments, status=2).splitlines()[-1]


def test_an_adapter_acts_by_its_scale(vlm, tmp_path):
    factors = {"output.weight.lora_a": np.ones((1, 64)), "output.weight.lora_b": np.ones((VOCABULARY, 1))}
    write_gguf(tmp_path / "lora.gguf", "llama", {"adapter.type": "lora"}, factors)
    flags = [], ["--lora", "lora.gguf"], ["--lora", "lora.gguf", "--lora-scale", 0.5]
    plain, whole, half = (np.array(json.loads(vlm("generate", "cat", "--mode", "logits", *each))) for each in flags)
    assert relative_error(whole, plain) > 0.1
    assert relative_error(half, (plain + whole) / 2) < 1e-5


def test_tokenize_needs_only_a_vocabulary_and_adds_nothing(vlm, tmp_path):
    write_gguf(tmp_path / "model.gguf", "llama", byte_level(add_bos_token=True), {})
    assert json.loads(vlm("tokenize", "cat food<|im_end|>")) == [*IDS, token_of("<|im_end|>")]
    assert "nothing to tokenize" in vlm("tokenize", status=2)
    assert "is missing" in vlm("generate", "cat", status=2)


@pytest.mark.parametrize("arguments", [["tokenize", "cat food"], ["inspect", "--json"]])
def test_saved_names_work_and_rkllm_models_are_refused_as_such(vlm, tmp_path, arguments):
    (tmp_path / "board.rkllm").write_bytes(bytes(64))
    save("board", ModelOptions(model="board.rkllm"))
    save("mine", ModelOptions(model="model.gguf"))
    assert vlm(*arguments, model="mine") == vlm(*arguments, model=str(tmp_path / "model.gguf"))
    for name in ("board.rkllm", "board"):
        assert "board.rkllm is an RKLLM model" in vlm(*arguments, model=name, status=2)


def test_inspect_reports_the_pools_and_draws_the_graph(vlm):
    facts = json.loads(vlm("inspect", "--json", "--batch-size", 2, "--max-context-len", 100, "--device", "cpu"))
    assert (facts["architecture"], facts["layers"], facts["gpu_layers"]) == ("llama", 2, 0)
    assert facts["kv_per_token_bytes"] == 2 * 2 * 2 * 64 * 4
    assert facts["kv_pool_limit_bytes"] == 200 * facts["kv_per_token_bytes"]
    assert 0.8 < facts["weights_pool_bytes"] / facts["file_bytes"] < 1
    assert "activations pool" in vlm("inspect")
    dot = vlm("inspect", "--dot")
    assert dot.startswith("digraph") and re.search(r'"kv.1" -> "\S*Attention', dot) and '-> "logits"' in dot
    assert "--precision has no effect" in vlm("inspect", "--precision", "fp32", status=2)
    assert "Give one" in vlm("inspect", "--dot", "--json", status=2)


@pytest.mark.full
@pytest.mark.parametrize("quant", ["q8_0", "q4_0", "f16", "bf16", "f32"])
def test_a_text_model_from_the_hub(run_vlm, warm_home, tmp_path, quant):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pulled = run_vlm("pull", name, "--quant", quant)
    assert pulled.returncode == 0, pulled.stderr
    done = run_vlm("ask", "-m", name, "What is the capital of France?", "--max-new-tokens", 9, "--threads", 1)
    assert "Paris" in done.stdout, done.stderr
    (path,) = tmp_path.rglob("*.gguf")
    assert GgufFile(path).tensor("blk.0.ffn_up.weight").type.name == quant.upper()
    shutil.rmtree(tmp_path)  # up to a gigabyte
