"""The page in headless Chromium. Every test also checks that nothing was requested from another host."""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import pytest
from PIL import Image

from tests.images.test_video import film
from tests.tasks.read import pages
from tests.ui.web.served import BLUE, GREEN, RED, Models, Relay, document, picture, serving
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions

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

# The focused control's name, and how it or the box round it is outlined.
FOCUSED = """() => {
    const each = document.activeElement, outlined = each.matches('.composer > :not(button)') ? each.parentNode : each;
    const name = each.ariaLabel ?? each.labels?.[0]?.textContent ?? each.textContent;
    return [name, getComputedStyle(outlined).outlineStyle];
}"""


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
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
def relay(site):
    with closing(Relay(site)) as relay:
        yield relay


@pytest.fixture
def visit(browser, models):
    contexts, problems = [], []

    def visit(url, ready=".layout:not([inert])", **settings):
        contexts.append(context := browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | settings))
        own = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:")
        context.on("request", lambda request: own.match(request.url) or problems.append(request.url))
        (page := context.new_page()).on("pageerror", problems.append)
        # What the content policy stops never becomes a request, and is only logged.
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        page.wait_for_selector(ready)
        return page

    yield visit
    models.held = None
    for context in contexts:
        context.close()
    assert problems == []


def box(page):
    return page.get_by_role("textbox", name="Question")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def attach(page, *files, tab="chat"):
    page.locator(f"[data-upload={tab}]").set_input_files(files)


def ask(page, text, *files):
    if files:
        attach(page, *files)
    box(page).fill(text)
    box(page).press("Enter")


def download(page, name):
    with page.expect_download() as started:
        button(page, name).click()
    return Path(started.value.path())


def test_a_cut_a_reload_and_back_lose_nothing(visit, relay, models, tmp_path):
    page = visit(relay.url)
    page.get_by_label("Detail", exact=True).select_option("high")
    ask(page, "forever", picture(tmp_path / "red.png", RED))
    expect(page.locator(".said")).to_contain_text("on on")
    page.evaluate("window.sameLoad = true")
    relay.cut()
    box(page).press_sequentially("typed offline")
    expect(page.locator("#banner")).to_contain_text("No connection")
    relay.is_up = True
    expect(page.locator("#banner")).to_be_hidden()
    assert page.evaluate("window.sameLoad") and models.endless == 1
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        box(page).press("End")
        box(page).press("!")
        leave()
        expect(page.locator(".said")).to_contain_text("on on")
    expect(box(page)).to_have_value("typed offline!!")
    expect(page.get_by_label("Detail", exact=True)).to_have_value("high")
    button(page, "Stop").dblclick()
    expect(page.locator(".reply")).to_contain_text("Stopped.")
    assert page.locator(".reply details").count() == 0  # no Retry was pressed
    assert (models.last_request[1], models.endless) == (GENERATION, 0)


def test_a_page_is_read_beside_its_picture(visit, site, tmp_path):
    (page := visit(site)).get_by_role("tab", name="Read pages").click()
    (tmp_path / "a.pdf").write_bytes(pages.pdf(pages.text("<b>Bold</b> it is not.", 200), pages.text(pages.PROSE, 200)))
    attach(page, tmp_path / "a.pdf", tab="reading")
    button(page, "Read").click()
    expect(page.locator("#reading-state")).to_contain_text("2 of 2 read.")
    expect(text := page.get_by_label("Text of a.pdf, page 1")).to_have_text("<b>Bold</b> it is not.")
    shown = page.get_by_alt_text("a.pdf, page 1").bounding_box()
    assert text.bounding_box()["x"] >= shown["x"] + shown["width"] - 1
    assert download(page, "Download Markdown").read_text() == f"&lt;b>Bold&lt;/b> it is not.\n\n{pages.JOINED}\n"


def test_captions_go_on_with_the_tab_closed_and_edits_outlast_a_cut(visit, relay, models, tmp_path):
    page, models.held = visit(relay.url), "0,255,0"
    page.get_by_role("tab", name="Caption many").click()
    attach(page, picture(tmp_path / "a&b.png", RED), tab="captions")
    attach(page, picture(tmp_path / "b.png", GREEN), document(tmp_path / "d.pdf", 0, 100), tab="captions")
    page.get_by_label("Your own prompt").fill("<b>{name}</b>")
    button(page, "Caption").click()
    first = page.get_by_label("Caption of a&b.png")
    expect(first).to_have_value("255,0,0 <b>a&b</b>")
    context = page.context
    page.close()
    models.held = None
    (page := context.new_page()).goto(relay.url)
    expect(page.locator("#captions-state")).to_contain_text("4 of 4 captioned.")
    relay.cut()
    page.get_by_label("Caption of b.png").fill("</textarea> mine")
    with page.expect_download() as started:
        button(page, "Download sidecars").click()
        expect(page.locator("#banner")).to_contain_text("No connection")
        relay.is_up = True
    assert ZipFile(started.value.path()).read("b.txt") == b"</textarea> mine"
    page.reload()
    expect(page.get_by_label("Caption of b.png")).to_have_value("</textarea> mine")
    rows = list(map(json.loads, download(page, "Download JSONL").read_text().splitlines()))
    assert [(row["path"], row.get("page")) for row in rows] == [
        ("a&b.png", None),
        ("b.png", None),
        ("d.pdf", 1),
        ("d.pdf", 2),
    ]


def test_typing_is_never_overwritten_and_text_stays_text(visit, site, tmp_path):
    page, markup = visit(site), "<img src=x onerror=alert(1)> ${1+1} {{x}} @children"
    ask(page, markup, picture(tmp_path / "<b>.png", RED))
    page.keyboard.press("Enter")
    page.keyboard.type("next")
    expect(page.locator(".said")).to_have_text([f"255,0,0 {markup}"])
    page.get_by_text("Sampling", exact=True).last.evaluate("each => each.closest('details').open = true")
    page.get_by_label("Top p").fill("7")
    box(page).press("Enter")
    page.keyboard.type("a new draft")
    expect(page.locator(".reply .problem")).to_contain_text("“Top p” cannot be 7")
    button(page, "Edit question").click()
    expect(box(page)).to_have_value("next\na new draft")
    assert page.locator(".question b, .question p img").count() == 0


@pytest.mark.parametrize(("width", "height"), [(375, 700), (1280, 800)])
def test_attachments_are_recognisable_and_the_buttons_stay_on_screen(visit, site, tmp_path, width, height):
    from pillow_heif import from_pillow

    page = visit(site, viewport={"width": width, "height": height})
    from_pillow(Image.new("RGB", (64, 64), BLUE)).save(tmp_path / "phone.heic")
    attach(page, tmp_path / "phone.heic", document(tmp_path / "doc.pdf", 0), film(tmp_path / "clip.mp4"))
    expect(page.locator("#chat-tray figcaption")).to_have_text(["phone.heic", "doc.pdf", "clip.mp4"])
    page.wait_for_function("[...document.querySelectorAll('#chat-tray img')].every((each) => each.naturalWidth)")
    for name in ("Send", "Attach", "Clear", "Remove doc.pdf"):
        place = button(page, name).bounding_box()
        assert min(place["width"], place["height"]) >= 24 and place["y"] + place["height"] <= height
    assert page.locator("#settings > summary").bounding_box()["y"] < height
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_paste_drop_and_webcam(visit, site, tmp_path):
    page = visit(site)
    content = base64.b64encode(picture(tmp_path / "red.png", RED).read_bytes()).decode()
    box(page).evaluate(SEND_FILE, ["paste", content])
    page.locator(".transcript").evaluate(SEND_FILE, ["drop", content])
    button(page, "Webcam").click()
    page.wait_for_function("document.querySelector('#camera video').videoWidth")
    button(page, "Take photo").click()
    expect(page.locator("#chat-tray figcaption")).to_have_text(["paste.png", "drop.png", "webcam.jpg"])


def test_every_control_is_named_and_shows_the_focus(visit, site):
    page = visit(site, color_scheme="dark")
    page.evaluate("document.querySelectorAll('#page details').forEach((each) => each.open = true)")
    for tab in page.get_by_role("tab").all():
        tab.press("Enter")
        reached = 0
        while page.keyboard.press("Tab") or page.evaluate("!!document.activeElement.closest('#page')"):
            name, outline = page.evaluate(FOCUSED)
            assert name.strip() and outline != "none", name
            reached += 1
        assert reached > (2 if tab.inner_text() == "Search" else 30)


def test_login_a_restart_and_logout(visit):
    models = Models()
    models.gate.clear()
    with serving(models, auth=("ann", "secret")) as url, closing(Relay(url)) as relay:
        page = visit(relay.url, ready="[type=password]")
        expect(page.get_by_text("vlm", exact=True)).to_be_visible()

        def log_in():
            page.locator("[type=text]").fill("ann")
            page.locator("[type=password]").fill("secret")
            page.keyboard.press("Enter")
            page.wait_for_selector(".layout:not([inert])")

        log_in()
        expect(page.locator("#model-state")).to_contain_text("Downloading: 40%")
        models.gate.set()
        page.context.clear_cookies()  # as a restarted server sees it
        ask(page, "still here")
        page.get_by_role("link", name="Log in").click()
        log_in()
        expect(box(page)).to_have_value("still here")
        page.get_by_role("link", name="Log out").click()
        page.wait_for_selector("[type=password]")


# `vlm`, reporting any connection that it makes.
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


def test_the_command_on_real_weights(visit, vlm_home, tmp_path):
    command = [sys.executable, "-c", WATCHED_VLM, "ui", "-m", "smolvlm-256m", "--port", "0", "--threads", "1"]
    env = os.environ | {"GRADIO_TEMP_DIR": str(tmp_path), "GRADIO_ANALYTICS_ENABLED": "True"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            page = visit(re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0])
            button(page, "What animal is this?").dblclick()
            expect(page.locator(".reply")).to_contain_text(re.compile(r"cat.*Confidence \d", re.IGNORECASE | re.DOTALL))
            expect(page.locator(".insight figcaption")).to_have_text("chelsea.pngone 512x512 view, 64 tokens")
            ask(page, "What colour are its eyes?")
            expect(page.locator(".stages li").nth(1)).to_have_text("encode 0.00 s")
            assert page.locator(".question").count() == 2
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()
        assert server.stderr.read() == ""
    assert list(tmp_path.glob("vlm-ui-*")) == []
