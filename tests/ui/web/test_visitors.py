"""What the server keeps for a visitor, through the routes that the page's script calls."""

import html
import io
import json
import re
from contextlib import closing
from itertools import count
from zipfile import ZipFile

import httpx
import pytest

from tests.images.test_video import film
from tests.ui.web.served import BLUE, GREEN, RED, Models, document, picture, serving, wait_until
from vlm_pipeline.errors import VlmError
from vlm_pipeline.messages import images_in
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.ui.web import visitors
from vlm_pipeline.ui.web.settings import PageSettings, SettingsForm


class Browser:
    def __init__(self, url):
        self.http = httpx.Client(base_url=f"{url}/vlm/", headers={"X-Vlm-Page": "1"}, trust_env=False, verify=False)
        self.ids, self.epoch = map(str, count()), ""
        self.sync()

    def sync(self, *operations):
        self.state = (
            self.http.post("sync", json={"operations": operations, "epoch": self.epoch}).raise_for_status().json()
        )
        self.epoch = self.state["epoch"]
        return self

    def do(self, action, *arguments, id=None):
        return self.sync({"id": id or next(self.ids), "action": action, "arguments": arguments})

    def add(self, tab, *paths):
        for path in paths:
            query = {"id": next(self.ids), "name": path.name}
            self.http.post(f"upload/{tab}", params=query, content=path.read_bytes()).raise_for_status()
        return self.sync()

    def settled(self):
        wait_until(lambda: not self.sync().state["busy"])
        return self

    def find(self, pattern, pane="chat-transcript"):
        return [html.unescape(each) for each in re.findall(pattern, self.state["panes"][pane][1], re.DOTALL)]

    def text(self, pane="chat-transcript"):
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.state["panes"][pane][1])).split())

    @property
    def replies(self):
        return self.find(r'class="said[^>]*>(.*?)</p>')

    @property
    def keys(self):
        return self.find(r'<textarea[^>]*data-key="([^"]*)"', "captions-state")

    def rows(self):
        return list(map(json.loads, self.http.get("download/captions/jsonl").text.splitlines()))


@pytest.fixture(scope="module")
def models():
    return Models()


@pytest.fixture(scope="module")
def site(models):
    with serving(models, generation=GenerationOptions(max_new_tokens=50_000)) as url:
        yield url


@pytest.fixture
def page(site, models):
    yield (browser := Browser(site))
    models.held = None
    browser.do("chat.stop").http.close()


def test_work_is_private_and_needs_the_pages_header(page, site, models, tmp_path):
    red = picture(tmp_path / "red.png", RED)
    page.add("chat", red).do("chat.ask", "What?").settled()
    mine, (cover,) = models.last_request[0], page.find(r'src="vlm/(previews/[^"]*)"')
    other = Browser(site)
    assert (other.replies, page.http.get(cover).status_code, other.http.get(cover).status_code) == ([], 200, 404)
    other.add("chat", red).do("chat.ask", "What?").settled()
    assert next(images_in(mine)).key != next(images_in(models.last_request[0])).key
    assert httpx.post(f"{site}/vlm/sync", json={}, cookies=page.http.cookies).status_code == 403
    chosen = httpx.post(
        f"{site}/vlm/sync", json={}, headers={"X-Vlm-Page": "1"}, cookies=dict.fromkeys(page.http.cookies, "mine")
    )
    assert len(next(iter(chosen.cookies.values()))) > 40 and "HttpOnly" in chosen.headers["set-cookie"]


def test_an_operation_that_is_sent_again_is_done_once(page):
    assert page.do("chat.ask", "one", id="x").do("chat.ask", "one", id="x").settled().replies == ["one"]


def test_only_stop_stops_an_answer(page, models, tmp_path):
    (bad := tmp_path / "bad.png").write_text("no")
    page.do("chat.ask", "forever")
    wait_until(lambda: page.sync().replies)
    page.do("chat.ask", " ").do("chat.retry").add("chat", bad)
    assert "Cannot read bad.png" in page.text("chat-tray")
    assert "Waiting" in page.do("chat.ask", "next").text() and models.endless == 1
    assert page.do("chat.stop").settled().text().count("Stopped.") == 2 and page.replies[0].startswith("on ")


def test_a_question_without_an_answer_is_dropped_with_its_files(page, models, tmp_path):
    models.held = "255,0,0"
    page.add("chat", picture(tmp_path / "wrong.png", RED)).do("chat.ask", "What?").do("chat.stop").settled()
    assert page.do("chat.ask", "Hello").settled().replies == ["Hello"]


def test_any_attachment_can_be_removed_alone(page, tmp_path):
    page.add(
        "chat",
        *(picture(tmp_path / f"{name}.png", colour) for name, colour in zip("abc", (RED, GREEN, BLUE), strict=True)),
    )
    first, second, _ = page.find(r'data-argument="([^"]*)"', "chat-tray")
    page.do("chat.remove", first).do("chat.ask", "x").settled().do("chat.remove", second).do("chat.retry").settled()
    assert page.replies == ["0,0,255 x"] and "Earlier answers 0,255,0 0,0,255 x" in page.text()


def test_retry_asks_the_failed_question_and_a_failed_retry_keeps_the_answer(page):
    page.do("chat.ask", "good").settled().do("set", "top_p", "7").do("chat.retry").settled()
    assert page.replies == ["good"] and "“Top p” cannot be 7" in page.text()
    page.do("chat.ask", "failed").settled().do("set", "top_p", "1").do("chat.retry").settled()
    assert page.replies == ["good", "good good failed"]
    assert page.do("chat.clear").do("chat.clear").replies == [] and len(page.do("chat.restore").replies) == 2


def test_views_are_labelled_and_a_video_is_known_by_its_content(page, tmp_path):
    video = film(tmp_path / "clip.mp4").rename(tmp_path / "clip")
    page.add("chat", document(tmp_path / "doc.pdf", 0, 100, 200), video).do("set", "pages", "2-").do(
        "set", "frames", "1"
    )
    labels = page.do("chat.ask", "").settled().find("<b>([^<]*)</b><br>", "chat-insight")
    assert labels[:2] == ["doc.pdf, page 2", "doc.pdf, page 3"] and labels[2].startswith("clip, frame at ")


def test_a_caption_run_stops_continues_and_keeps_edits(page, models, tmp_path):
    models.held = "0,255,0"
    page.add("captions", picture(tmp_path / "a.png", RED), picture(tmp_path / "a.jpg", GREEN).rename(tmp_path / "x"))
    page.add("captions", picture(tmp_path / "b.png", GREEN)).do("set", "prompt", "first").do("captions.start")
    wait_until(lambda: "2 of 3" in page.sync().text("captions-state"))
    assert page.find("<progress", "captions-state")
    shown = page.do("captions.stop").settled().text("captions-state")
    assert "Stopped. 2 of 3 captioned. “Continue” does the other 1." in shown and "b.png × Waiting" in shown
    models.held = None
    page.do("captions.edit", page.keys[0], "mine").do("set", "prompt", "second").do("captions.continue").settled()
    assert [row["caption"].split()[-1] for row in page.rows()] == ["mine", "first", "first"]
    page.do("captions.start").settled()
    assert [row["caption"].split()[-1] for row in page.rows()] == ["mine", "second", "second"]
    assert page.do("captions.revert", page.keys[0]).rows()[0]["caption"] == "255,0,0 first"


def test_sidecars_of_one_name_are_all_kept_and_pages_leave_photos_alone(page, tmp_path):
    files = picture(tmp_path / "a.png", RED), picture(tmp_path / "a.bmp", BLUE), document(tmp_path / "d.pdf", 0, 9)
    page.add("captions", *files).do("set", "pages", "2").do("captions.start").settled()
    assert ZipFile(io.BytesIO(page.http.get("download/captions/zip").content)).namelist() == [
        "a.txt",
        "2/a.txt",
        "d-page2.txt",
    ]


def test_an_upload_is_never_read_as_a_list_of_the_servers_files(page, tmp_path):
    (listing := tmp_path / "list.csv").write_text(f"path\n{picture(tmp_path / 'secret.png', RED)}\n")
    (row,) = page.add("captions", listing).do("captions.start").settled().rows()
    assert row["path"] == "list.csv" and row["error"].startswith("Cannot read list.csv: it is not an image")


def test_cut_captions_and_broken_json_are_marked(page, models, tmp_path, monkeypatch):
    page.add("captions", picture(tmp_path / "a.png", RED)).do("set", "max_new_tokens", "2").do("captions.start")
    assert "Raise “Max new tokens”" in page.settled().text("captions-state")
    monkeypatch.setattr(models.loaded["scripted"].decoder, "script", lambda *_: ['{"a": 1}'])
    page.do("set", "schema", "a int").do("set", "review_below", "0,5").do("captions.start").settled()
    assert page.rows()[0]["review"] is True
    assert page.do("captions.edit", page.keys[0], '{"a": 2}').rows()[0]["fields"] == {"a": 2}
    assert "not valid JSON" in page.do("captions.edit", page.keys[0], '{"a": ').text("captions-state")
    assert "fields" not in page.rows()[0]


def test_files_are_bounded(page, tmp_path, monkeypatch):
    red = picture(tmp_path / "red.png", RED)
    assert "up to 16 files" in page.add("chat", *[red] * 17).text("chat-tray")
    monkeypatch.setattr(visitors, "MAX_VISITOR_BYTES", 1000)
    assert "red.png is over" in page.add("captions", red).text("captions-state")


def test_visitors_are_bounded_in_number_and_age(tmp_path, monkeypatch):
    monkeypatch.setattr(visitors, "MAX_VISITORS", 2)
    with closing(visitors.Visitors(Models().host(), SettingsForm(PageSettings(model="m"), []), tmp_path)) as known:
        working, idle = known.admit(), known.admit()
        working.values["draft"], upload = "precious", working.new_upload("../a.png")
        known.admit().values["draft"] = "too"
        assert (known.find(working.token), known.find(idle.token), upload.path.name) == (working, None, ".._a.png")
        with pytest.raises(VlmError, match="already has 2"):
            known.admit()
        monkeypatch.setattr(visitors, "KEPT_SECONDS", -1)
        assert known.find(working.token) is None and not list(tmp_path.iterdir())
