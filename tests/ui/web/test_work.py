"""What the page keeps and does for a visitor, without a browser."""

import io
import json
import os
import re
import shutil
import stat
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import gradio as gr
import pytest
from openpyxl import load_workbook
from PIL import Image

from tests.images.test_video import film
from tests.tasks.extract.printed import typed_pdf
from tests.tasks.search.colours import colour_embedder
from tests.ui.web.served import BLUE, GREEN, RED, Models, document, picture, wait_until
from vlm_pipeline import index, pool
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.isolation import isolated
from vlm_pipeline.messages import images_in
from vlm_pipeline.runs.executors import dispatch
from vlm_pipeline.runs.inputs import videos
from vlm_pipeline.runs.settings import named_model_settings
from vlm_pipeline.ui.web import pictures, visitors
from vlm_pipeline.ui.web.tabs.caption import CaptionTab
from vlm_pipeline.ui.web.tabs.chat import ChatTab
from vlm_pipeline.ui.web.tabs.extract import ExtractTab
from vlm_pipeline.ui.web.tabs.read import ReadTab
from vlm_pipeline.ui.web.tabs.search import SearchTab
from vlm_pipeline.ui.web.visitors import Visitors

RELEASED = Path(__file__).parents[2] / "compatibility" / "released"


class Opened:
    """A tab whose actions apply to one visitor's work. It also has that work's attributes."""

    def __init__(self, kind, site, visitor):
        with gr.Blocks(analytics_enabled=False):
            self.tab, self.work = kind(site, gr.Textbox()), visitor.work(kind.title)
        self.tab.restore(self.work)

    def __getattr__(self, name):
        return getattr(self.work, name) if hasattr(self.work, name) and name != "start" else self._action(name)

    def _action(self, name):
        return partial(getattr(self.tab, name), self.work)

    @property
    def turns(self):
        return list(self.data["turns"])

    def rows(self):
        return [item.row for item in self.listed() if item.entry]

    def export(self, kind):
        file = self.tab.download(kind, self.work)
        return file.name, file.read_bytes()


class Server:
    """The page's state, which can be stopped and started."""

    def __init__(self, home):
        self.home, self.models = home, Models()
        self.start()

    def start(self):
        self.site = self.models.site()
        self.visitors = Visitors(self.home / "web")
        self.visitor = self.visitors.find("ann")

    def stop(self):
        self.visitor.save()
        self.visitors.close()
        self.site.pool.close()

    def restart(self, kind):
        self.stop()
        self.start()
        return self.open(kind)

    def open(self, kind, name="ann"):
        return Opened(kind, self.site, self.visitors.find(name))

    def picture(self, name, colour):
        return picture(self.visitor.new_path(name), colour)

    def file(self, name, content):
        path = self.visitor.new_path(name)
        path.write_bytes(content)
        return path


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path))
    server = Server(tmp_path)
    yield server
    server.models.held = None
    server.stop()


def settled(work):
    wait_until(lambda: not work.is_busy)
    return work


def age(visitor):
    for folder in visitor.folder.glob("files/*"):
        os.utime(folder, (0, 0))


def add(work, *files):
    for file in files:
        work.add(file)


def replies(chat):
    return [turn["answer"]["text"] for turn in settled(chat).turns if "answer" in turn]


def captions(work):
    return [json.loads(line).get("caption") for line in settled(work).export("jsonl")[1].splitlines()]


def test_a_conversation_goes_on_after_a_restart(server):
    chat = server.open(ChatTab)
    chat.ask("one", [server.picture("a.png", RED)], {})
    chat.ask("two", [], {})
    assert replies(chat) == ["255,0,0 one", "255,0,0 one 255,0,0 one two"]
    chat = server.restart(ChatTab)
    chat.ask("three", [], {})
    assert replies(chat)[-1] == "255,0,0 one 255,0,0 one two 255,0,0 one 255,0,0 one two three"


def test_stop_keeps_the_words_so_far_and_ends_waiting_questions(server):
    chat = server.open(ChatTab)
    chat.ask("forever", [], {})
    wait_until(lambda: chat.memory[id(chat.turns[0])]["text"])
    chat.ask("next", [], {})
    chat.stop()
    (said,) = replies(chat)
    assert said.startswith("on ") and "Stopped." in chat.turns[0]["answer"]["notes"]
    assert chat.turns[1]["problem"] == "Stopped."


def test_a_question_or_a_retry_that_is_stopped_early_leaves_no_trace(server):
    chat = server.open(ChatTab)
    chat.ask("good", [server.picture("a.png", BLUE)], {})
    answer = settled(chat).turns[0]["answer"]
    server.models.held = "0,0,255"
    chat.retry({})
    chat.stop()
    settled(chat).ask("What?", [server.picture("wrong.png", RED)], {})
    chat.stop()
    assert [turn.get("answer") for turn in settled(chat).turns] == [answer, None]
    server.models.held = None
    chat.ask("Hello", [], {})
    assert replies(chat)[-1] == "0,0,255 good 0,0,255 good Hello"
    assert chat.turns[-1]["answer"]["seen"][0][1] == "a.png"


def test_a_broken_file_or_a_bad_setting_asks_nothing(server):
    chat = server.open(ChatTab)
    with pytest.raises(InputError, match="not an image"):
        chat.ask("What?", [server.file("bad.png", b"no")], {})
    with pytest.raises(InputError, match="top_p"):
        chat.ask("What?", [], {"top_p": "7"})
    assert chat.turns == []


def test_pages_and_frames_apply_where_they_fit(server):
    files = [document(server.visitor.new_path("d.pdf"), 0, 100, 200), film(server.visitor.new_path("clip.mp4"))]
    chat = server.open(ChatTab)
    chat.ask("", [*files, server.picture("a.png", RED)], {"pages": "2-", "frames": "1"})
    labels = [label for _, label in settled(chat).turns[0]["answer"]["seen"]]
    assert labels == ["d.pdf, 1 of 2", "d.pdf, 2 of 2", "clip.mp4", "a.png"]
    assert replies(chat)[0].startswith("100,100,100 200,200,200 ")
    chat.clear()
    assert chat.turns == []


def test_an_answer_that_a_restart_cut_short_says_so(server):
    chat, server.models.held = server.open(ChatTab), "held"
    chat.ask("held", [], {})
    assert "The server stopped" in server.restart(ChatTab).turns[0]["problem"]


def test_visitors_share_no_cached_image(server):
    keys = []
    for name in ("ann", "bob"):
        chat = server.open(ChatTab, name)
        chat.ask("What?", [picture(chat.visitor.new_path("a.png"), RED)], {})
        settled(chat)
        keys.append(next(images_in(server.models.last_request[0])).key)
    assert keys[0] != keys[1]


def test_a_run_goes_on_after_a_restart_and_keeps_edits(server):
    work, server.models.held = server.open(CaptionTab), "0,255,0"
    add(work, server.picture("a.png", RED), server.picture("a.png", GREEN))
    work.start({"prompt": "first"})
    wait_until(lambda: work.listed()[0].is_done)
    work.correct("a.png", "", "mine")
    work = server.restart(CaptionTab)
    server.models.held = None
    assert captions(work) == ["mine", "0,255,0 first"] and len(server.models.loaded["scripted"].decoder.requests) == 1
    assert [item.label for item in work.listed()] == ["a.png", "a (2).png"]
    work.start({"prompt": "second"})
    assert captions(work) == ["mine", "0,255,0 second"]
    work.correct("a.png", "", " ")
    assert captions(work)[0] == "255,0,0 second"


def test_results_of_two_settings_never_mix(server):
    work = server.open(CaptionTab)
    add(work, server.picture("a.png", RED), server.picture("b.png", GREEN))
    work.start({"prompt": "first"})
    settled(work)
    server.models.held = "0,255,0"
    work.start({"prompt": "second"})
    wait_until(lambda: work.listed()[0].is_done)
    work.stop()
    assert captions(work) == ["255,0,0 second"]
    work = server.restart(CaptionTab)
    assert not work.is_busy
    server.models.held = None
    server.models.script = lambda *_: [""]
    work.start({"prompt": "third"})
    assert captions(work) == [None, None] and not any(item.is_done for item in work.listed())


def test_one_page_is_removed_and_put_back_with_its_edit(server):
    work = server.open(CaptionTab)
    add(work, document(server.visitor.new_path("d.pdf"), 40, 90), server.picture("d-page1.png", RED))
    work.start({"prompt": "x"})
    settled(work).correct("d.pdf, page 2", "", "mine")
    work.data["removed"]["d.pdf, page 2"] = True
    assert ZipFile(io.BytesIO(work.export("zip")[1])).namelist() == ["d-page1.txt", "2/d-page1.txt"]
    work.data["removed"].clear()
    assert captions(work)[1] == "mine"
    age(server.visitor)
    work.clear()
    assert work.listed() == [] and not list(server.visitor.folder.glob("files/*"))


def test_a_video_has_a_row_for_each_span_and_downloads_as_subtitles(server):
    work = server.open(CaptionTab)
    add(work, film(server.visitor.new_path("clip.mp4"), 40))
    for every, count in (("1", 4), ("2", 2)):
        work.start({"prompt": "x", "every": every})
        assert [item.is_done for item in settled(work).listed()] == [True] * count
    work.correct("clip.mp4, 0:02 to 0:04", "", "mine")
    subtitles = ZipFile(io.BytesIO(work.export("zip")[1])).read("clip.srt").decode()
    assert "00:00:02,000 --> 00:00:04,000\nmine" in subtitles
    assert all(pictures.thumbnail_path(item.file, item.row).exists() for item in work.listed())


def test_stop_ends_the_scan_of_a_video(server, monkeypatch):
    begun = []

    def scan_without_end(*_):
        begun.append(True)
        return isolated("clip.mp4", time.sleep, 600)

    monkeypatch.setattr(videos, "find_scenes", scan_without_end)
    work = server.open(CaptionTab)
    add(work, film(server.visitor.new_path("clip.mp4")))
    work.start({})
    wait_until(lambda: begun)
    work.stop()
    assert [item.state for item in settled(work).listed()] == ["Waiting"] and not work.problem


def test_an_upload_is_never_read_as_a_list_of_the_servers_files(server, tmp_path):
    work = server.open(CaptionTab)
    add(work, server.file("list.csv", f"path\n{picture(tmp_path / 'secret.png', RED)}\n".encode()))
    work.start({})
    (row,) = settled(work).rows()
    assert row["path"] == "list.csv" and row["error"].startswith("Cannot read list.csv: it is not an image")


def test_fields_are_confirmed_corrected_and_shown_in_their_place(server):
    work, file = server.open(ExtractTab), server.file("pay.pdf", typed_pdf("Tax  6.00\nTotal  $40.00"))
    add(work, file)
    work.start({"schema": "total float, tax float, currency"})
    (row,) = settled(work).rows()
    assert (row["fields"]["total"], row["doubtful"]) == (40, ["currency"])
    with pytest.raises(InputError, match="Write a number as"):
        work.correct("pay.pdf", "total", "4o")
    work.correct("pay.pdf", "total", "41.5")
    work.correct("pay.pdf", "currency", row["fields"]["currency"])
    work = server.restart(ExtractTab)
    assert work.rows()[0]["doubtful"] == []
    sheet = load_workbook(io.BytesIO(work.export("xlsx")[1]))["Results"]
    assert next(sheet.iter_rows(min_row=2, values_only=True))[:3] == ("pay.pdf", 41.5, 6)

    (item,) = work.listed()
    shown = work.tab.review(item, "tax")[work.tab.picture]
    top, right, bottom, left = map(float, re.search(r"inset: (\S+)% (\S+)% (\S+)% (\S+)%", shown).groups())
    assert (left + 100 - right) / 200 * 612 == pytest.approx(72 + 7 * 6, abs=3)
    assert (top + 100 - bottom) / 200 * 792 == pytest.approx(97, abs=6)


def test_a_document_downloads_under_any_name_and_says_what_it_lacks(server):
    work = server.open(ReadTab)
    add(work, server.file("Anna’s report.pdf", typed_pdf("Pears keep well.", "Plums do not.")))
    work.start({})
    name, text = settled(work).export("markdown")
    assert name == "Anna’s report.md" and b"Pears keep well." in text and b"Plums do not." in text
    work.store.remove([work.listed()[1].entry])
    assert b"Page 2 was not read whole" in work.export("markdown")[1] and server.models.loaded == {}


def test_a_folder_is_indexed_and_a_hit_keeps_its_identity(server, tmp_path, monkeypatch):
    monkeypatch.setattr(pool.Embedder, "load", lambda *_: colour_embedder())
    for module in (index, dispatch):
        monkeypatch.setattr(module, "model_settings", lambda options, _: named_model_settings(options))
    (photos := tmp_path / "photos").mkdir()
    red, pages = picture(photos / "red.png", RED), [Image.new("RGB", (40, 30), each) for each in (RED, BLUE)]
    pages[0].save(photos / "d.tif", save_all=True, append_images=pages[1:])
    picture(photos / "blue.png", BLUE)
    work, server.site.index = server.open(SearchTab), tmp_path / "index.sqlite"
    server.site.is_local = True
    with pytest.raises(InputError, match="no index"):
        work.find("blue")
    work.add_folder(str(photos), SimpleNamespace(headers={"host": "localhost:7860"}))
    assert settled(work).data["summary"] == "Files: 3 indexed."
    work.find("blue")
    second_page = next(hit for hit in settled(work).data["hits"] if hit.get("page") == 2)
    assert second_page["matched"] == ["picture"]
    assert work.original(second_page["picture"]).read_bytes() == (photos / "d.tif").read_bytes()
    work.find_similar(second_page["picture"])
    assert "blue.png" in [Path(hit["path"]).name for hit in settled(work).data["hits"][:2]]
    with pytest.raises(InputError, match="no longer among"):
        work.original(second_page["picture"])
    server.site.index.unlink()
    red.unlink()
    work.add_folder(str(photos), SimpleNamespace(headers={"host": "localhost:7860"}))
    settled(work).find("red")
    assert str(red) not in [hit["path"] for hit in settled(work).data["hits"]]


@pytest.mark.posix
def test_work_is_private_and_goes_when_it_is_deleted_or_old(server, monkeypatch):
    folders = {}
    for name in ("deleted", "old", "recent"):
        server.visitors.find(name).save()
        folders[name] = server.visitors.find(name).folder
    assert stat.S_IMODE(server.visitors.root.stat().st_mode) == 0o700
    server.visitors.find("deleted").delete()
    server.restart(ChatTab)
    os.utime(folders["old"], (0, 0))
    server.visitors.expire()
    assert [name for name, folder in folders.items() if folder.exists()] == ["recent"]


def test_only_files_that_are_in_use_count_toward_the_quota(server, monkeypatch):
    monkeypatch.setattr(visitors, "MAX_VISITOR_BYTES", 1000)
    chat, file = server.open(ChatTab), server.file("a.png", bytes(600))
    chat.keep_draft({"text": "", "files": [file]}, "restored")
    age(server.visitor)
    with pytest.raises(InputError, match="Clear a tab"):
        server.visitor.check_room(600)
    chat.keep_draft({"text": "", "files": []}, "restored")
    server.visitor.check_room(600)
    assert not file.exists()


def test_stored_work_opens_and_a_newer_format_is_left_alone(server):
    server.stop()
    shutil.copytree(RELEASED / "web-v1", server.visitor.folder, dirs_exist_ok=True)
    server.start()
    chat = server.open(ChatTab)
    chat.ask("two", [], {})
    assert replies(chat) == ["255,0,0 one", "255,0,0 one 255,0,0 one two"]
    assert captions(server.open(CaptionTab)) == ["mine"]
    (server.visitor.folder / "work.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade vlm"):
        Visitors(server.visitors.root).find("ann")
