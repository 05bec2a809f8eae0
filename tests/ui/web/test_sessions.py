"""A visitor's conversation and captions, without a browser."""

import json
from dataclasses import replace
from zipfile import ZipFile

import pytest

from tests.images.test_video import film
from tests.scripted import ScriptedProcessor
from tests.ui.web.served import BLUE, RED, Models, document, picture, wait_until
from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import VlmError
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.web import jobs
from vlm_pipeline.ui.web import sessions as visitors_module
from vlm_pipeline.ui.web.captions import MAX_CAPTIONS
from vlm_pipeline.ui.web.chat import DEFAULT_QUESTION, MAX_QUESTION_FILES, ChatTurn
from vlm_pipeline.ui.web.rendering import render
from vlm_pipeline.ui.web.sessions import MAX_SESSIONS, SessionStore
from vlm_pipeline.ui.web.settings import PageSettings

LOW = PageSettings(model="scripted", image_options=ImageOptions(detail="low"))


@pytest.fixture
def models():
    return Models()


@pytest.fixture
def sessions(models, uploads):
    return SessionStore(models.host())


@pytest.fixture
def session(sessions):
    return sessions.arrive("one")


def finish(job):
    assert job.finished.wait(30)
    return job.error


def start(session, text, *files, **settings):
    return session.chatting.start(lambda job: session.chat.ask(job, text, files, replace(LOW, **settings)))


def ask(session, text, *files, **settings):
    return finish(start(session, text, *files, **settings)) or session.chat.turns[-1].reply


def caption(session, *files, **settings):
    named = [(file, file.name) for file in files]
    return finish(
        session.captioning.start(lambda job: session.captions.fill(job, named, "short", "", replace(LOW, **settings)))
    )


def test_another_model_sees_earlier_images_after_their_upload_has_gone(session, models, uploads):
    red = picture(uploads / "red.png", RED)
    assert ask(session, "", red) == f"255,0,0 {DEFAULT_QUESTION}"
    red.unlink()
    assert ask(session, "more", model="smolvlm-256m", system="Brief.").startswith("255,0,0 Brief. ")
    assert models.loaded["smolvlm-256m"].vision.encoder.calls == 1


def test_a_question_stopped_before_its_answer_is_left_out_with_its_files(session, models, uploads):
    models.gate.clear()
    job = start(session, "first", picture(uploads / "red.png", RED))
    job.stop()
    assert finish(job) is None
    models.gate.set()
    assert ask(session, "next") == "next"


def test_stop_ends_the_reading_of_a_document(session, uploads, monkeypatch):
    read, view = [], ScriptedProcessor.view

    def stopping(*arguments):
        read.append(wait_until(lambda: session.chatting.job))
        session.chatting.stop()
        return view(*arguments)

    monkeypatch.setattr(ScriptedProcessor, "view", stopping)
    assert finish(start(session, "q", document(uploads / "a.tif", 10, 20, 30))) is None
    assert len(read) == 1


def test_captions_outlast_their_uploads_and_a_refused_run(session, models, uploads):
    red = picture(uploads / "red.png", RED)
    models.script = lambda *_: red.unlink(missing_ok=True) or ["Red."]
    assert caption(session, red) is None
    barred = ImageOptions(fit="stretch", image_background=(0, 0, 0))
    assert "background" in caption(session, picture(uploads / "blue.png", BLUE), image_options=barred)
    assert [card.row["caption"] for card in session.captions.cards if card.cover] == ["Red."]


def test_a_new_question_stops_the_running_answer(session, models):
    start(session, "forever")
    wait_until(lambda: session.chat.turns and session.chat.turns[0].reply)
    assert ask(session, "enough").endswith("on enough")
    assert (session.chat.turns[0].answer.finish_reason, models.endless) == ("cancelled", 0)


def test_a_double_press_starts_one_job(monkeypatch):
    def start():
        return one.start(lambda _: None, request="same")

    one = jobs.JobQueue()
    assert start() is start()
    monkeypatch.setattr(jobs, "DOUBLE_PRESS_SECONDS", 0)
    assert start() is not start()


def test_a_failed_retry_keeps_the_answer(session, uploads):
    assert ask(session, "q", document(uploads / "a.tif", 10, 20), pages="2") == "20,20,20 q"
    retry = session.chatting.start(lambda job: session.chat.retry(job, replace(LOW, pages="3")))
    assert "There is no page 3" in finish(retry)
    assert [turn.reply for turn in session.chat.turns] == ["20,20,20 q"]


def test_a_video_is_known_by_its_content(session, uploads):
    clip = film(uploads / "clip.mp4", 10)
    assert "Frame at 0.5 s" in ask(session, "q", clip.rename(uploads / "clip.png"), frames=1)
    clip.write_bytes((uploads / "clip.png").read_bytes()[:300])
    assert "cut off" in ask(session, "q", clip)


def test_limits_on_files(session, uploads):
    red = picture(uploads / "red.png", RED)
    assert ask(session, "q", *[red] * MAX_QUESTION_FILES).count("255,0,0") == MAX_QUESTION_FILES
    assert f"up to {MAX_QUESTION_FILES} files" in ask(session, "q", *[red] * (MAX_QUESTION_FILES + 1))
    assert caption(session, red) is None
    assert f"up to {MAX_CAPTIONS} captions" in caption(session, *[red] * (MAX_CAPTIONS + 1))
    assert len(session.captions.cards) == 1


def test_sidecars_of_one_name_are_all_kept_and_pages_leave_photos_alone(session, uploads):
    files = picture(uploads / "a.png", RED), picture(uploads / "a.bmp", BLUE), document(uploads / "b.pdf", 0, 100)
    assert caption(session, *files, pages="2") is None
    with ZipFile(session.captions.write_sidecars()) as archive:
        colours = {name: archive.read(name).split()[0] for name in archive.namelist()}
    assert colours == {"a.txt": b"255,0,0", "2/a.txt": b"0,0,255", "b-page2.txt": b"100,100,100"}


def test_an_edit_reaches_the_fields_of_a_structured_caption(session, models, uploads):
    models.script = lambda *_: ['{"name": "cat"}']
    assert caption(session, picture(uploads / "a.png", RED), generation=GenerationOptions(schema="name")) is None
    session.captions.edit({0: '{"name": "dog"}'})
    assert json.loads(session.captions.write_jsonl().read_bytes())["fields"] == {"name": "dog"}


def test_notes_are_shown():
    answer = Answer(
        text="a", finish_reason="length", prompt_tokens=1, completion_tokens=1, notes=("No [[seed]] <here>",)
    )
    html = render("transcript", turns=[ChatTurn("q", [], LOW, "a", answer, is_open=False)], examples=[])
    assert "No “Seed” &lt;here&gt;" in html
    assert "Cut off by the token limit" in html


def test_a_visitor_may_come_back_and_is_otherwise_freed(sessions, session, uploads, monkeypatch):
    ask(session, "q", red := picture(uploads / "red.png", RED))
    sessions.leave("one")
    assert sessions.find("one").chat.turns
    assert session.leaving.finished.is_set()
    monkeypatch.setattr(visitors_module, "LINGER_SECONDS", 0)
    sessions.leave("one")
    wait_until(lambda: list(uploads.iterdir()) == [red])
    with pytest.raises(VlmError, match="Reload it"):
        sessions.find("one")


def test_too_many_visitors_push_out_those_who_left_and_then_the_longest_silent(sessions):
    for session in range(MAX_SESSIONS):
        sessions.arrive(session)
    sessions.leave(5)
    for newcomer, pushed_out in (("a", 5), ("b", 0)):
        sessions.arrive(newcomer)
        with pytest.raises(VlmError):
            sessions.find(pushed_out)
    sessions.find(1)
