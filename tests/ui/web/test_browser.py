"""The page in headless Chromium. Every test also checks that nothing was requested from another host."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from PIL import Image

from tests.images.test_video import film
from tests.ui.web.served import BLUE, GREEN, RED, Models, document, picture, serving, wait_until
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.web import sessions

pytestmark = pytest.mark.full

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
LOOKING = ImageOptions(detail="low", norm_mean=(0.1, 0.2, 0.3), norm_std=(0.4, 0.5, 0.6))
GENERATION = GenerationOptions(max_new_tokens=5000, temperature=0.123, seed=2**60 + 1, stop=("\n\n", "a,b"))
# Fires a paste or a drop of one file.
SEND_FILE = """(target, [kind, content]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0));
    data.items.add(new File([bytes], kind + '.png', {type: 'image/png'}));
    const Event = kind === 'paste' ? ClipboardEvent : DragEvent;
    target.dispatchEvent(new Event(kind, {clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true}));
}"""


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "Install Debian's chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def models():
    return Models()


@pytest.fixture(scope="module")
def site(models):
    with serving(models, image_options=LOOKING, generation=GENERATION) as url:
        yield url


@pytest.fixture
def admitted(browser):
    contexts, faults = [], []

    def block(route):
        faults.append(route.request.url)
        route.abort()

    def open_page(url, **settings):
        contexts.append(context := browser.new_context(**settings))
        context.set_default_timeout(60_000)
        context.route(re.compile(r"^(?!http://127\.0\.0\.1:|blob:|data:)"), block)
        page = context.new_page()
        # What the content policy stops never becomes a request, and is only logged.
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def attach(page, *files):
    page.locator("#question input[type=file]").set_input_files(files)
    expect(page.locator("#question .thumbnail-item")).to_have_count(len(files))


def ask(page, text, *files):
    if files:
        attach(page, *files)
    page.locator("#question textarea").fill(text)
    page.locator("#question textarea").press("Enter")


def press(page, name):
    page.get_by_role("button", name=name).filter(visible=True).last.click()


def answered(page, text):
    expect(page.locator(".reply .text").last).to_have_text(text)
    expect(page.locator(".transcript.busy")).to_have_count(0)


def test_upload_follow_up_retry_and_clear(admitted, site, models, tmp_path):
    page = admitted(site)
    ask(page, "first", picture(tmp_path / "red.png", RED), picture(tmp_path / "blue.png", BLUE))
    answered(page, "255,0,0 0,0,255 first")
    prompt, options = models.last_request
    assert options == GENERATION
    assert prompt[0].parts[0].norm.mean == LOOKING.norm_mean
    expect(page.locator(".insight figcaption")).to_have_text(["one 16x16 view, 4 tokens"] * 2)
    expect(page.locator(".stages li")).to_contain_text(["read", "encode", "prefill", "decode"])
    expect(page.locator(".covers img").first).to_have_js_property("naturalWidth", 40)

    ask(page, "second")
    answered(page, "255,0,0 0,0,255 first 255,0,0 0,0,255 first second")
    assert models.last_request[0][0].parts[0] is prompt[0].parts[0]

    page.get_by_label("high").check()
    press(page, "Retry")
    expect(page.locator(".insight .tiles img")).to_have_count(4)
    expect(page.locator(".question")).to_have_count(2)

    press(page, "Clear")
    page.get_by_role("button", name="What animal is this?").click()
    answered(page, re.compile(r"^\d+,\d+,\d+ What animal is this\?$"))


def test_two_visitors_stream_stop_and_leave(admitted, site, models, tmp_path, monkeypatch):
    one, two = admitted(site), admitted(site)
    ask(one, "forever", picture(tmp_path / "private.png", RED))
    expect(one.locator(".transcript.busy .reply .text")).to_contain_text("on on")
    expect(one.locator("#question .thumbnail-item")).to_have_count(0)

    two.get_by_label("Model").click()
    two.get_by_role("option", name="smolvlm-500m").click()
    ask(two, "mine", picture(tmp_path / "green.png", GREEN))
    answered(two, "0,255,0 mine")
    assert len(models.loaded["smolvlm-500m"].decoder.requests) == 1
    assert "private.png" not in two.content() and "green.png" not in one.content()

    assert models.endless == 1
    press(one, "Stop")
    expect(one.locator(".reply .note")).to_have_text("Stopped.")
    assert models.endless == 0

    ask(one, "forever")
    expect(one.locator(".transcript.busy .reply .text")).to_have_count(2)
    preview = Path(one.locator(".covers img").get_attribute("src").partition("=")[2])
    assert preview.exists()
    monkeypatch.setattr(sessions, "LINGER_SECONDS", 0)
    one.close()
    wait_until(lambda: models.endless == 0 and not preview.exists())


def test_a_bad_file_keeps_the_conversation_and_text_stays_text(admitted, site, tmp_path):
    page = admitted(site)
    markup = "<img src=x onerror=alert(1)> <b>**b**</b> ![a](a.png) {{value}} ${1+1} `x` @children $& \\n"
    ask(page, markup)
    answered(page, markup)
    expect(page.locator(".transcript :is(img, b)")).to_have_count(0)

    (tmp_path / "notes.png").write_text("not a picture")
    ask(page, "and this?", tmp_path / "notes.png")
    expect(page.locator(".problem")).to_contain_text("Cannot read notes.png: it is not an image")
    expect(page.locator("#question textarea")).to_have_value("and this?")
    expect(page.locator("#question .thumbnail-item")).to_have_count(1)
    answered(page, markup)

    page.locator("#question .thumbnail-wrapper").hover()
    page.locator("#question .delete-button").click()
    ask(page, "next")
    answered(page, f"{markup} {markup} next")
    expect(page.locator(".problem")).to_have_count(0)


def test_documents_video_and_heic_at_phone_width(admitted, site, models, tmp_path):
    import pillow_heif

    pillow_heif.from_pillow(Image.new("RGB", (64, 64), "white")).save(tmp_path / "photo.heic")
    page = admitted(site, viewport={"width": 360, "height": 740}, color_scheme="dark")
    press(page, "Documents and video")
    page.get_by_label("Pages").fill("2-3")
    page.get_by_label("Video frames").fill("2")
    files = document(tmp_path / "doc.pdf", 0, 100, 200), tmp_path / "photo.heic", film(tmp_path / "clip.mp4", 20)
    ask(page, "all", *files)
    frames = r"[\d,]+ [\d,]+ Frame at 0.5 s: Frame at 1.5 s:"
    answered(page, re.compile(rf"^100,100,100 200,200,200 255,255,255 {frames} all$"))
    expect(page.locator(".covers figcaption")).to_have_text(["doc.pdf · 2 images", "photo.heic", "clip.mp4 · 2 images"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_paste_drop_and_webcam(admitted, site, tmp_path):
    page = admitted(site)
    ways = ("paste", "#question textarea", RED), ("drop", ".transcript", BLUE)
    for count, (kind, target, colour) in enumerate(ways, 1):
        content = base64.b64encode(picture(tmp_path / "sent.png", colour).read_bytes()).decode()
        page.locator(target).evaluate(SEND_FILE, [kind, content])
        expect(page.locator("#question .thumbnail-item")).to_have_count(count)
    press(page, "Webcam")
    page.locator("#camera").get_by_text("Click to Access Webcam").click()
    page.wait_for_function("document.querySelector('#camera video').currentTime > 0")
    press(page, "capture photo")
    expect(page.locator("#question .thumbnail-item")).to_have_count(3)
    ask(page, "three")
    answered(page, re.compile(r"^255,0,0 0,0,255 \d+,\d+,\d+ three$"))


def test_a_question_waits_for_its_upload_and_is_sent_once(admitted, site, tmp_path):
    page, held = admitted(site), []
    page.route(re.compile(r"/upload\?"), lambda route: held.append(route))
    with page.expect_request(re.compile(r"/upload\?")):
        page.locator("#question input[type=file]").set_input_files(picture(tmp_path / "slow.png", RED))
    ask(page, "hasty")
    page.locator("#question .submit-button").click(force=True)
    page.wait_for_timeout(500)
    held[0].continue_()
    answered(page, "255,0,0 hasty")
    ask(page, "end")
    answered(page, "255,0,0 hasty 255,0,0 hasty end")


def test_caption_many(admitted, site, models, tmp_path):
    def download(button):
        with page.expect_download() as saved:
            press(page, button)
        return saved.value.path()

    (tmp_path / "bad.jpg").write_text("no")
    files = [picture(tmp_path / "Café (1) & co.png", RED), tmp_path / "bad.jpg", document(tmp_path / "doc.pdf", 0, 100)]
    page = admitted(site)
    page.get_by_role("tab", name="Caption many").click()
    page.locator("#caption-files input[type=file]").set_input_files(files)
    expect(page.locator("#caption-files .file")).to_have_count(3)
    page.get_by_label("Or your own prompt").fill("forever")
    press(page, "Caption")
    wait_until(lambda: models.endless == 3)
    expect(page.locator(".gallery.busy .card")).to_have_count(1)
    press(page, "Stop")
    expect(page.locator(".gallery.busy")).to_have_count(0)
    assert models.endless == 0

    page.get_by_label("Or your own prompt").fill("</textarea><b>x")
    press(page, "Caption")
    expect(page.locator(".gallery")).to_contain_text("3 of 4 captioned, 1 failed.")
    page.locator(".card textarea").first.fill("Édité")
    press(page, "Documents and video")
    page.get_by_label("Pages").fill("x")
    press(page, "Caption")
    expect(page.locator(".gallery > .problem")).to_contain_text("“Pages” cannot be 'x'")
    rows = [json.loads(line) for line in download("Download JSONL").read_bytes().splitlines()]
    assert [(row["path"], row.get("page"), row.get("caption")) for row in rows] == [
        ("Café (1) & co.png", None, "Édité"),
        ("bad.jpg", None, None),
        ("doc.pdf", 1, "0,0,0 </textarea><b>x"),
        ("doc.pdf", 2, "100,100,100 </textarea><b>x"),
    ]
    assert rows[1]["error"].startswith("Cannot read bad.jpg: ")
    with ZipFile(download("Download sidecars")) as archive:
        assert archive.namelist() == ["Café (1) & co.txt", "doc-page1.txt", "doc-page2.txt"]
        assert archive.read("Café (1) & co.txt").decode() == "Édité"


def test_login_and_progress_while_the_model_loads(admitted):
    slow = Models()
    slow.gate.clear()
    with serving(slow, auth=("ann", "se:cret")) as url:
        page = admitted(url)
        page.locator("input[type=text]").fill("ann")
        page.locator("input[type=password]").fill("se:cret")
        press(page, "Login")
        expect(page.locator("#model-state")).to_contain_text("Downloading: 40%")
        ask(page, "early")
        expect(page.locator(".reply")).to_contain_text("Downloading: 40%")
        slow.gate.set()
        answered(page, "early")
        expect(page.locator(".loading")).to_have_count(0)


# Runs the command line, and reports and refuses any use of the network beyond loopback.
WATCHED_VLM = """
import sys
def watch(event, args):
    host = args[1][0] if event == "socket.connect" else args[0] if event.startswith("socket.get") and args else None
    if host not in (None, "127.0.0.1"):
        print("NETWORK", event, host, file=sys.stderr)
        raise OSError("blocked")
sys.addaudithook(watch)
from vlm_pipeline.ui.cli.app import main
main()
"""


def test_the_command_on_real_weights(admitted, vlm_home, samples, tmp_path):
    flags = ["-m", "smolvlm-256m", "--port", "0", "--threads", "1", "--detail", "low", "--max-new-tokens", "16"]
    command = [sys.executable, "-c", WATCHED_VLM, "ui", *flags]
    env = os.environ | {"GRADIO_TEMP_DIR": str(tmp_path), "GRADIO_ANALYTICS_ENABLED": "True"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path, env=env) as server:
        try:
            page = admitted(re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0])
            page.get_by_role("button", name="What animal is this?").click()
            answered(page, re.compile("cat", re.IGNORECASE))
            expect(page.locator(".insight figcaption")).to_have_text("one 512x512 view, 64 tokens")
            ask(page, "What colour are its eyes?")
            expect(page.locator(".insight")).to_contain_text("reused")
            expect(page.locator(".stages li").nth(1)).to_have_text("encode 0.00 s")
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()
        assert server.stderr.read() == ""
    assert list(tmp_path.glob("vlm-ui-*")) == []
