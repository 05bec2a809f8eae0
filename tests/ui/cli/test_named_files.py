"""Files given to `vlm ask` and `vlm chat` without a flag."""

import io
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.images.test_video import film
from tests.scripted import scripted_pipeline
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.ui.cli.app import main

RED, BLUE = "255,0,0", "0,0,255"


@pytest.fixture
def vlm(tmp_path, monkeypatch, capsys, own_home):
    """The model answers with each picture's colour, and the text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLM_DEBUG", raising=False)
    monkeypatch.setattr(Pipeline, "load", lambda *_: scripted_pipeline())
    Path("photos").mkdir()
    Path("model.gguf").touch()
    Path("notes.txt").write_text("Words")
    for name, colour in {"photos/cat.png": "red", "my dog.PNG": "blue", "scan": "blue"}.items():
        Image.new("RGB", (8, 8), colour).save(name, "PNG")

    def vlm(*arguments, status=0, stdin=None):
        monkeypatch.setattr(sys, "argv", ["vlm", *map(str, arguments), "--model", "model.gguf", "--hide-stats"])
        monkeypatch.setattr(sys, "stdin", stdin or io.StringIO())
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status else out.strip()

    return vlm


@pytest.mark.parametrize(
    ("arguments", "seen"),
    [
        (["photos/cat.png"], f"{RED} Describe this image."),
        (["photos/cat.png", "What?"], f"{RED} What?"),
        (["What?", "my dog.PNG", "photos/cat.png"], f"{BLUE} {RED} What?"),
        (["scan", "--prompt", "cat.png"], f"{BLUE} cat.png"),
        (["-i", "photos/cat.png", "scan", "Which?"], f"{RED} {BLUE} Which?"),
        (["-i", "scan", "photos"], f"{BLUE} photos"),
        (["scan", "Find a better name than IMG_1.jpg"], f"{BLUE} Find a better name than IMG_1.jpg"),
        (["Is 'my dog.PNG' like photos/cat.png?"], f"{BLUE} {RED} Is 'my dog.PNG' like photos/cat.png?"),
        (["Describe photos/cat.png"], f"{RED} Describe photos/cat.png"),
        (["What is a .jpg"], "What is a .jpg"),
        (["Is `img/a.png` a good name?"], "Is `img/a.png` a good name?"),
        (["yes/no"], "yes/no"),
        (["x" * 5000], "x" * 5000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_files_are_told_from_the_question(vlm, arguments, seen):
    assert vlm("ask", *arguments) == seen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos/cta.png"], "no such file"),
        (["photos/cat"], "no such file"),
        (["cat.jgp", "What?"], "no such file"),
        (["my cat.jpg"], "no such file"),
        (["my cat.jpg", "What?"], "no such file"),
        (["What is in photos/cta.png?"], "no such file"),
        (["photos", "What?"], "folder"),
        (["notes.txt", "What?"], "not an image"),
        (["scan", "what", "is", "this"], "quotation marks"),
        (["What is https://example.invalid/a.jpg about?"], "on its own"),
        (["https://example.invalid/a.mp4"], "local files only"),
        (["a.mp4", "b.mp4"], "one video"),
        (["scan", "--frames", "2"], "samples a video"),
    ],
)
def test_nothing_is_answered_without_a_file_that_was_meant(vlm, arguments, message):
    assert message in vlm("ask", *arguments, status=2)


def test_a_document_a_video_an_address_and_stdin(vlm):
    Image.new("RGB", (8, 8)).save("a.pdf", save_all=True, append_images=[Image.new("RGB", (8, 8), "white")])
    assert vlm("ask", "a.pdf", "--pages", "2", "What?") == "255,255,255 What?"
    assert vlm("ask", film(Path("clip.mp4"), 9), "--frames", "2").count("Frame at") == 2
    assert vlm("ask", Path("my dog.PNG").absolute().as_uri(), "What?") == f"{BLUE} What?"
    with Path("scan").open() as stdin:
        assert vlm("ask", "What?", stdin=stdin) == f"{BLUE} What?"


@pytest.mark.linux
@pytest.mark.parametrize("name", ["scan", "notes.txt"])
def test_a_piped_picture_is_shown_and_other_input_is_left_in_the_pipe(vlm, name):
    outlet, inlet = os.pipe()
    os.write(inlet, Path(name).read_bytes())
    os.close(inlet)
    with os.fdopen(outlet) as stdin:
        seen = vlm("ask", "What?", stdin=stdin), stdin.read()
    assert seen == ((f"{BLUE} What?", "") if name == "scan" else ("What?", "Words"))


def test_a_chat_shows_each_file_that_is_named_once(vlm):
    lines = ["Who?", r"And my\ dog.PNG?", "Is my dog.PNG asleep?", "/clear", "'photos/cat.png'"]
    answers = vlm("chat", "photos/cat.png", stdin=io.StringIO("\n".join(lines))).splitlines()
    assert answers[0] == f"{RED} Who?"
    assert answers[1].startswith(f"{RED} {BLUE} Who?")
    assert answers[2].startswith(f"{RED} {BLUE} Who?")
    assert answers[3] == f"{RED} Describe this image."
    assert "no such file" in vlm("chat", stdin=io.StringIO("photos/cta.png"), status=2)
