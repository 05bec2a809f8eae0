"""The tools as the SDK's client sees them: in this process on scripted models, and over stdio on a real one."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from threading import Event

import cv2
import numpy as np
import pytest
from mcp import Client, StdioServerParameters

import vlm_pipeline as vp
from tests.scripted import echo, scripted_pipeline, texts_in
from tests.tasks.extract.printed import answering, typed_pdf
from tests.tasks.search.colours import colour_embedder
from tests.ui.server.serving import BLUE, GREEN, PATIENCE, RED, picture
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.index import IndexReader
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool
from vlm_pipeline.ui.mcp import calls, tools
from vlm_pipeline.ui.mcp.folders import AllowedFolders

RECEIPT = typed_pdf("Corner Shop\nDate 2024-03-05\nTea          2.50\nTotal        2.50")
SCHEMA = '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}'


class Host:
    """Calls the tools of a server that may read only `shared`."""

    def __init__(self):
        self.pipeline, self.loads = scripted_pipeline(), []
        self.pool = ModelPool(load=lambda options, _: self.loads.append(options.model) or self.pipeline)
        self.calls, folders = calls.CallRunner(self.pool), AllowedFolders(["shared"])
        self.index = IndexReader(Path("index.sqlite").absolute(), ModelOptions(), accepts=folders.allows)
        self.server = tools.make_mcp_server(folders, self.calls, ModelOptions(model="scripted"), self.index)

    def session(self, use):
        async def run():
            async with Client(self.server, mode="legacy") as client:
                return await use(client)

        return asyncio.run(run())

    def result(self, tool, **arguments):
        result = self.session(lambda client: client.call_tool(tool, arguments))
        assert not result.is_error, result.content
        return result.structured_content

    def error(self, tool, **arguments):
        result = self.session(lambda client: client.call_tool(tool, arguments))
        assert result.is_error, result.content
        return result.content[0].text


@pytest.fixture
def host(tmp_path, monkeypatch, own_home):
    monkeypatch.chdir(tmp_path)
    files = {"shared/red.png": picture(RED), "shared/trip/blue.png": picture(BLUE), "shared/bills/a.pdf": RECEIPT}
    files |= {"shared-not/green.png": picture(GREEN), "shared-not/fields.json": SCHEMA.encode()}
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    host = Host()
    with host.pool, closing(host.calls), closing(host.index):
        yield host


def test_five_typed_tools_are_listed_with_no_model_loaded(host):
    listed = host.session(lambda client: client.list_tools()).tools
    assert [tool.name for tool in listed] == ["ask", "caption", "extract", "read", "search"]
    assert all(tool.output_schema["properties"] and tool.annotations.read_only_hint for tool in listed)
    assert all("path" in tool.input_schema["required"] for tool in listed[:4]) and host.loads == []


def test_ask_and_caption_share_one_warm_model(host):
    assert host.result("ask", path="red.png", question="What?")["text"] == "255,0,0 What?"
    (row,) = host.result("caption", path=str(Path("shared/trip").absolute()), prompt="A {name} day.")["rows"]
    assert (Path(row["path"]).name, row["caption"]) == ("blue.png", "0,0,255 A blue day.")
    assert host.loads == ["scripted"]
    assert "no argument 'page'" in host.error("ask", path="red.png", question="What?", page=2)


def test_a_video_is_taken_when_it_is_named(host):
    writer = cv2.VideoWriter("shared/trip/clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for _ in range(20):
        writer.write(np.full((32, 32, 3), 200, np.uint8))
    writer.release()
    assert "Frame at" in host.result("ask", path="trip/clip.avi", question="What?")["text"]
    (row,) = host.result("caption", path="trip/clip.avi", prompt="Hi.")["rows"]
    assert (row["start"], row["end"]) == (0, 2)
    assert "clip.avi was left out" in host.result("caption", path="trip", prompt="Hi.")["notes"][0]


def test_fields_come_with_doubts_and_sources(host):
    host.pipeline = answering({}, forced='{"order_number": "77"}').pipeline
    Path("shared/bills/b.png").write_bytes(b"damaged")
    good, bad = host.result("extract", path="bills", schema="total float, order_number")["rows"]
    assert (good["fields"]["total"], good["sources"]["total"]["text"]) == (2.5, "2.50")
    assert good["doubtful"] == list(good["doubts"]) == ["order_number"]
    assert bad["error"] in host.error("extract", path="bills/b.png", schema="total float")
    Path("shared/fields.json").write_text(SCHEMA)
    for schema in ("fields.json", SCHEMA, json.loads(SCHEMA)):
        answer = host.result("ask", path="bills/a.pdf", question="Total?", schema=schema)
        assert (answer["fields"], answer["doubtful"], answer["sources"]["total"]["page"]) == ({"total": 2.5}, [], 1)


def test_a_pdf_is_read_without_a_model(host, monkeypatch):
    read = host.result("read", path="bills/a.pdf", pages=1)
    assert "Corner Shop" in read["markdown"] and (read["pages"], read["problems"], host.loads) == ([1], [], [])
    assert "no page 2" in host.error("read", path="bills/a.pdf", pages="2")
    monkeypatch.setattr(tools, "MAX_ITEMS", 2)
    assert "over 2 files" in host.error("caption", path=".")


@pytest.mark.posix
def test_nothing_outside_the_folders_is_read(host, tmp_path):
    outside = tmp_path / "shared-not"
    Path("shared/link.png").symlink_to(outside / "green.png")
    Path("shared/door").symlink_to(outside)
    Path("shared/loop").symlink_to("loop")
    Path("shared/trip/back").symlink_to("..")
    Path("shared/list.txt").write_text(f"{outside / 'green.png'}\n")
    os.mkfifo("shared/pipe.png")
    ways = ["../shared-not/green.png", str(outside / "green.png"), "link.png", "door/green.png", "door/../home"]
    ways += ["loop/../link.png", "../shared-not/absent.png", "../*/green.png", "door/*", "a\0.png", "~"]
    for way in ways:
        assert "outside the folders" in host.error("caption", path=way), way
    for tool, arguments in {"ask": {"question": "?"}, "extract": {"schema": "a"}, "read": {}}.items():
        assert "outside the folders" in host.error(tool, path="link.png", **arguments)
    assert "outside the folders" in host.error("search", like="link.png")
    for schema in ("door/fields.json", f" {outside / 'fields.json'}"):
        assert "outside the folders" in host.error("extract", path="red.png", schema=schema)
        assert "outside the folders" in host.error("ask", path="red.png", question="?", schema=schema)
    for way, cause in {"*/green.png": "no wildcard", "list.txt": "Cannot read", "pipe.png": "not a file"}.items():
        assert cause in host.error("caption", path=way)
    assert "no URL" in host.error("caption", path=(outside / "green.png").as_uri())
    assert host.pipeline.decoder.requests == []

    captions = host.result("caption", path=".", prompt="Hi.")
    assert sorted(Path(row["path"]).name for row in captions["rows"]) == ["a.pdf", "blue.png", "red.png"]
    assert [Path(note.split(" was left out")[0]).name for note in captions["notes"]] == ["door", "link.png"]


def test_a_drawing_cannot_show_a_file_from_outside(host, tmp_path):
    link = f'<image width="32" height="32" href="{tmp_path / "shared-not/green.png"}"/>'
    Path("shared/a.svg").write_text(f'<svg xmlns="http://www.w3.org/2000/svg" width="32" height="32">{link}</svg>')
    result = host.session(lambda client: client.call_tool("ask", {"path": "a.svg", "question": "?"}))
    assert "0,255,0" not in result.content[0].text


@pytest.mark.posix
def test_search_finds_only_what_may_be_read(host, monkeypatch):
    assert "vlm index" in host.error("search", query="green")
    monkeypatch.setattr(Embedder, "load", lambda *_: colour_embedder())
    Path("model.rkllm").write_bytes(b"weights")
    Path("shared/link.png").symlink_to("../shared-not/green.png")
    with vp.Index("index.sqlite", model="model.rkllm") as index:
        assert index.update(["shared/red.png", "shared/link.png", "shared/trip", "shared-not"]) == {"indexed": 4}

    def found(**arguments):
        return [(Path(hit["path"]).name, hit["matched"]) for hit in host.result("search", **arguments)["hits"]]

    assert sorted(found(query="green", limit=2)) == [("blue.png", []), ("red.png", [])]
    assert found(like="trip/blue.png", limit=1) == [("blue.png", ["picture"])]
    Path("shared/red.png").unlink()
    Path("shared/red.png").symlink_to("../shared-not/green.png")
    assert found(query="red") == [("blue.png", [])]


@pytest.mark.parametrize(("tool", "text"), [("ask", "question"), ("caption", "prompt")])
def test_long_work_reports_progress_and_can_be_cancelled(host, monkeypatch, tool, text):
    started, stopped, reports = Event(), Event(), []

    def endless(prompt, options):
        try:
            while texts_in(prompt) == ["endless"]:
                started.set()
                time.sleep(0.2)  # The longest answer then outlasts the test's patience.
                yield "more "
        finally:
            stopped.set()
        yield from echo(prompt, options)

    async def use(client):
        enough = asyncio.Event()

        async def report(*progress):
            reports.append(progress)
            if started.is_set() and len(reports) > 2:
                enough.set()

        call = asyncio.create_task(client.call_tool(tool, {"path": "red.png", text: "endless"}, None, report))
        await asyncio.wait_for(enough.wait(), PATIENCE)
        call.cancel()
        assert await asyncio.to_thread(stopped.wait, PATIENCE / 2)
        return await client.call_tool("ask", {"path": "red.png", "question": "next"})

    monkeypatch.setattr(calls, "REPORT_SECONDS", 0.01)
    host.pipeline = scripted_pipeline(endless)
    assert host.session(use).structured_content["text"] == "255,0,0 next"
    values = [progress for progress, _, _ in reports]
    assert values == sorted(set(values)) and reports[-1][1] == (1 if tool == "caption" else None)


def test_the_whole_disk_is_shared_only_by_name(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path.anchor)
    with pytest.raises(vp.InputError, match="whole disk"):
        AllowedFolders([])
    with pytest.raises(vp.InputError, match="not a folder"):
        AllowedFolders([tmp_path / "absent"])


def test_without_the_sdk_it_says_how_to_install_it():
    program = "import sys; sys.modules['mcp'] = None; from vlm_pipeline.ui.cli.app import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "mcp"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "") and "[mcp]" in done.stderr


def test_a_real_model_over_stdio(vlm_home, samples, tmp_path):
    shutil.copy(samples / "chelsea.png", tmp_path)
    arguments = ["-m", "vlm_pipeline.ui.cli", "mcp", str(tmp_path), "--model", "smolvlm-256m", "--threads", "1"]
    server, stray = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ)), []

    async def watch(message):
        if isinstance(message, Exception):  # what a line of stdout that is no message gives
            stray.append(message)

    async def ask():
        async with Client(server, message_handler=watch) as client:
            asked = {"path": "chelsea.png", "question": "What animal is this?", "detail": "low", "max_new_tokens": 12}
            return await client.call_tool("ask", asked)

    assert "cat" in asyncio.run(ask()).structured_content["text"].lower()
    assert stray == []
