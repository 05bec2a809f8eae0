"""`vlm ask` and `vlm chat`, run as a user runs them."""

import json
import signal
import subprocess
import sys

import pytest

MODEL = ("--model", "smolvlm-256m")
QUICK = (*MODEL, "--detail", "low", "--max-new-tokens", 12)
VLM = [sys.executable, "-m", "vlm_pipeline.ui.cli"]

pytestmark = pytest.mark.usefixtures("vlm_home")


def test_answer_goes_to_stdout_and_timings_to_stderr(run_vlm, samples):
    result = run_vlm("ask", *QUICK, "--image", samples / "chelsea.png", "What animal is this?")
    assert result.returncode == 0
    assert "cat" in result.stdout.lower()
    assert result.stdout.count("\n") == 1
    assert "encode" in result.stderr


def test_json_from_stdin_with_a_prompt_file_and_no_network(samples, tmp_path):
    (tmp_path / "frågan.txt").write_text("What animal is this?\r\n", encoding="utf-16", newline="")
    arguments = ["ask", *map(str, QUICK), "--image", "-", "--prompt-file", tmp_path / "frågan.txt"]
    script = "import socket; socket.socket.connect = socket.getaddrinfo = None; "
    script += "from vlm_pipeline.ui.cli.app import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments, "--json", "--hide-stats"],
        input=(samples / "chelsea.png").read_bytes(),
        capture_output=True,
        check=True,
    )
    answer = json.loads(result.stdout)
    assert "cat" in answer["text"].lower()
    assert (answer["finish_reason"], answer["prompt_tokens"], result.stderr) == ("stop", 80, b"")
    assert answer["timings"]["encode"] > 0


def test_chat_keeps_the_image_until_it_is_cleared(run_vlm, samples):
    lines = [f"/image {samples / 'chelsea.png'}", "What animal is this?", "Is it asleep?", "/clear", "Hello"]
    result = run_vlm("chat", *QUICK, input="\n".join(lines))
    assert result.returncode == 0
    assert "cat" in result.stdout.splitlines()[0].lower()
    assert result.stderr.count("image 1:") == 2
    assert result.stderr.count("prefill") == 3


@pytest.mark.posix
def test_ctrl_c_exits_cleanly():
    """Its input stays open, so the chat cannot end before the signal, which usually comes in mid-answer."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*VLM, "chat", *MODEL], bufsize=0, **pipes) as process:
        process.stdin.write(b"Tell me a long story.\n")
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        process.wait(120)
        errors = process.stderr.read()
    assert (process.returncode, b"Traceback" in errors) == (130, False)


@pytest.fixture
def bad_files(tmp_path, samples):
    (tmp_path / "empty.png").touch()
    (tmp_path / "words.png").write_text("not a picture")
    (tmp_path / "cut.jpg").write_bytes((samples / "rocket.jpg").read_bytes()[:20000])
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--image", "{}/missing.png", "Hi"], "no such file"),
        (["--image", "{}/empty.png", "Hi"], "empty"),
        (["--image", "{}/words.png", "Hi"], "words.png"),
        (["--image", "{}/cut.jpg", "Hi"], "cut off"),
        (["--image", "-", "Hi"], "empty"),
        (["--max-context-len", "32", "word " * 40], "context holds 32"),
        (["--model", "nonesuch", "Hi"], "Unknown model"),
        (["--model", "{}/missing.gguf", "Hi"], "missing.gguf"),
        (["--n-keep", "3", "Hi"], "--n-keep"),
        (["Hi", "--prompt", "Hello"], "twice"),
        ([], "nothing to answer"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run_vlm, bad_files, arguments, cause):
    result = run_vlm("ask", *MODEL, *(each.format(bad_files) for each in arguments))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *VLM[1:], "--help"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & {"gradio", "onnxruntime", "numpy"}
