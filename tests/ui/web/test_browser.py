"""The page in headless Chromium. Every test also checks that nothing was requested from another host."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from openpyxl import load_workbook

from tests.loopback_hub import serving_hub
from tests.tasks.extract.printed import typed_pdf
from tests.ui.web.served import BLUE, GREEN, RED, Models, Relay, picture, serving, wait_until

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
MARKUP = "<b>x</b> **y** ![](http://127.0.0.2/z.png) ${1+1} {{2}} @children $$a$$"
PASTE = """(target, content) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0));
    data.items.add(new File([bytes], 'pasted.png', {type: 'image/png'}));
    data.setData('text/plain', 'with words');
    target.focus();
    target.dispatchEvent(new ClipboardEvent('paste', {clipboardData: data, bubbles: true, cancelable: true}));
}"""


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=90_000)
    return expect(locator)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "Install Debian's chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(Models(), tmp_path_factory.mktemp("home"), max_new_tokens=50_000) as url:
        yield url


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        requested = []
        context.set_default_timeout(90_000)
        context.on("request", lambda request: requested.append(request.url))
        context.on("dialog", lambda dialog: dialog.accept())
        page = context.new_page()
        if latency := int(os.environ.get("VLM_TEST_LATENCY_MS", "0")):  # It brings races to light.
            conditions = {"offline": False, "latency": latency, "downloadThroughput": -1, "uploadThroughput": -1}
            session = context.new_cdp_session(page)
            session.send("Network.enable")
            session.send("Network.emulateNetworkConditions", conditions)
        yield page
    assert [url for url in requested if not url.startswith(("http://127.0.0.1:", "blob:", "data:"))] == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def text(page, words):
    return page.get_by_text(words).filter(visible=True).first


def visit(page, url):
    page.goto(url)
    expect(button(page, "Stop")).to_be_disabled()


def attach(page, path):
    page.locator("#question input[type=file]").set_input_files(path)


def enter(page, question):
    page.locator("#question textarea").fill(question)
    page.locator("#question textarea").press("Enter")


def send(page, question):
    """The box is emptied by a reply of its own, which may come after the answer."""
    enter(page, question)
    expect(page.locator("#question textarea")).to_have_value("")


def saving(page, typed):
    """Wait, after the block, until the server has kept what was typed in it."""
    return page.expect_response(lambda reply: typed in (reply.request.post_data or ""))


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    expect(button(page, name)).to_be_visible()
    expect(button(page, "Stop")).to_be_disabled()  # The tab's work has been drawn.


def last_reply(page):
    return page.locator("#log .bot .said:visible").last


def run(page, tab, *paths):
    open_tab(page, tab)
    page.locator(".drop:visible input[type=file]").set_input_files(paths)
    expect(text(page, f"Press “{tab}”")).to_be_visible()
    button(page, tab).click()
    expect(text(page, re.compile(f"^{len(paths)} of {len(paths)} done"))).to_be_visible()


def download(page, label):
    with page.expect_download() as started:
        button(page, f"↓ {label}").click()
    return started.value


def test_a_conversation(page, site, tmp_path):
    visit(page, site)
    box, red = page.locator("#question textarea"), picture(tmp_path / "red.png", RED)
    box.evaluate(PASTE, base64.b64encode(red.read_bytes()).decode())
    expect(page.locator("#question img")).to_have_count(1)
    expect(box).to_have_value("with words")
    send(page, MARKUP)
    expect(last_reply(page)).to_have_text(f"255,0,0 {MARKUP}")
    expect(text(page, "2x1 tiles")).to_be_visible()
    send(page, "forever")
    expect(last_reply(page)).to_contain_text("on on")
    with saving(page, "a draft"):
        box.fill("a draft")
    page.get_by_role("button", name="Documents and video").click()
    with saving(page, "2-9"):
        page.get_by_label("Pages").fill("2-9")
    page.reload()
    expect(box).to_have_value("a draft")
    page.get_by_role("button", name="Documents and video").click()
    expect(page.get_by_label("Pages")).to_have_value("2-9")
    button(page, "Stop").click()
    expect(text(page, "Stopped.")).to_be_visible()
    button(page, "Clear").last.click()
    expect(page.locator("#log .said")).to_have_count(0)
    button(page, "Webcam").click()
    text(page, "Access Webcam").click()
    page.wait_for_function("[...document.querySelectorAll('video')].some(each => each.readyState > 2)")
    button(page, "capture photo").click()
    expect(page.locator("#question img")).to_have_count(1)
    send(page, "Who?")
    expect(page.locator("#log figure")).to_have_count(1)
    expect(last_reply(page)).to_contain_text("Who?")


def test_send_stop_and_reload_during_a_slow_upload(page, site, tmp_path):
    def begin_upload(name):  # A browser ignores a choice of the file that is chosen already.
        relay.hold()
        attach(page, picture(tmp_path / name, RED))
        wait_until(lambda: page.wait_for_timeout(20) or relay.is_holding)
        expect(text(page, "still uploading")).to_be_visible()

    questions = page.locator("#log .user .said")
    with closing(Relay(site)) as relay:
        visit(page, relay.url)
        send(page, "forever")
        expect(last_reply(page)).to_contain_text("on ")
        begin_upload("slow.png")
        enter(page, "Which?")
        button(page, "Stop").click()
        expect(text(page, "Stopped.")).to_be_visible()
        relay.flows.set()
        expect(last_reply(page)).to_have_text(re.compile(r"^255,0,0 .*Which\?$"))
        expect(page.locator("#question textarea")).to_have_value("")

        begin_upload("cut.png")
        enter(page, "Lost?")
        relay.cut()
        expect(text(page, "nothing was asked")).to_be_visible()
        expect(page.locator("#question textarea")).to_have_value("Lost?")

        begin_upload("left.png")
        page.reload()
        expect(text(page, "Add it again")).to_be_visible()
        relay.flows.set()
        (tmp_path / "bad.png").write_text("no")
        attach(page, tmp_path / "bad.png")
        expect(button(page, "Remove file")).to_have_count(1)
        enter(page, "What?")
        expect(text(page, "Cannot read bad.png")).to_be_visible()
        expect(text(page, "Add it again")).to_be_hidden()
        expect(questions).to_have_text(["forever", "Which?"])

        open_tab(page, "Caption")
        relay.hold()
        relay.cut()
        page.locator(".drop:visible input[type=file]").set_input_files(picture(tmp_path / "other.png", RED))
        expect(text(page, "Add it again")).to_be_visible()
        page.get_by_role("tab", name="Chat").click()
        button(page, "Remove file").click()
        send(page, "Still here?")
        expect(questions).to_have_text(["forever", "Which?", "Still here?"])


def test_what_is_typed_or_attached_just_after_send_stays(page, site, tmp_path):
    def hold_first_question(route):
        is_question = len(route.request.post_data_json["data"]) > 2  # It comes with the settings, and a draft does not.
        if is_question and "First?" in route.request.post_data and not held:
            held.append(route)
        else:
            route.continue_()

    visit(page, site)
    box, held = page.locator("#question textarea"), []
    attach(page, picture(tmp_path / "red.png", RED))
    expect(button(page, "Remove file")).to_have_count(1)
    page.route("**/run/predict*", hold_first_question)
    enter(page, "First?")
    wait_until(lambda: page.wait_for_timeout(20) or held)
    box.press_sequentially("Next")
    attach(page, picture(tmp_path / "blue.png", BLUE))
    expect(button(page, "Remove file")).to_have_count(2)
    open_tab(page, "Read")
    held[0].continue_()
    expect(box).to_have_value("Next")
    page.get_by_role("tab", name="Chat").click()
    expect(button(page, "Remove file")).to_have_count(1)
    expect(last_reply(page)).to_have_text("255,0,0 First?")
    box.press("End")
    box.press("?")
    box.press("Enter")
    expect(page.locator("#log .user .said")).to_have_text(["First?", "Next?"])
    expect(page.locator("#log figure")).to_have_text(["red.png", "blue.png"])


def test_what_is_reviewed_is_what_is_downloaded(page, site, tmp_path):
    visit(page, site)
    run(page, "Caption", picture(tmp_path / "a.png", GREEN), picture(tmp_path / "b.png", BLUE))
    page.get_by_role("button", name="Wording").click()
    with saving(page, "kept"):
        page.get_by_label("Prefix").fill("kept")
    text(page, "b.png").click()
    editor = page.locator(".editor:visible textarea")
    expect(page.locator(".editor:visible")).to_contain_text("b.png")
    editor.fill(MARKUP)
    rows = map(json.loads, download(page, "JSONL").path().read_text().splitlines())
    assert [row["caption"] == MARKUP for row in rows] == [False, True]
    expect(text(page, MARKUP)).to_be_visible()

    (bill := tmp_path / "Anna’s $5 bill!.pdf").write_bytes(
        typed_pdf(f"Corner Shop\nTax  6.00\nTotal  $40.00\n\n{MARKUP}")
    )
    run(page, "Extract", bill)
    page.get_by_text("total", exact=True).filter(visible=True).last.click()
    expect(editor).to_have_value("40.0")
    editor.fill("41.5")
    editor.press("Enter")
    expect(text(page, "By you")).to_be_visible()
    expect(page.locator(".editor:visible")).to_contain_text("shop of")  # the first in doubt
    button(page, "Next").click()
    expect(page.locator(".editor:visible")).to_contain_text("currency of")
    expect(page.get_by_label("Textbox").filter(visible=True)).to_have_count(0)
    page.reload()
    with download(page, "Workbook").path().open("rb") as file:
        assert 41.5 in next(load_workbook(file)["Results"].iter_rows(min_row=2, values_only=True))

    open_tab(page, "Caption")
    page.get_by_role("button", name="Wording").click()
    expect(page.get_by_label("Prefix")).to_have_value("kept")

    run(page, "Read", bill)
    expect(page.locator("#page-text")).to_contain_text(MARKUP)
    assert download(page, "Markdown").suggested_filename == "Anna’s $5 bill!.md"

    with page.expect_event("domcontentloaded"):
        button(page, "Delete my work").click()
    expect(button(page, "Try an example")).to_be_visible()
    expect(page.locator("#page-text")).to_be_hidden()


def test_nothing_can_be_chosen_or_typed_before_the_work_is_restored(page, site):
    held = []
    page.route("**/run/predict*", lambda route: held.append(route))
    page.goto(site)
    wait_until(lambda: page.wait_for_timeout(20) or held)
    expect(page.locator("#question textarea")).to_be_attached()
    expect(page.locator("#tabs :is(button, textarea, input):visible")).to_have_count(0)
    page.unroute_all()  # This lets the requests go on.
    open_tab(page, "Read")


@contextmanager
def process_serving(port, environment):
    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}", verify=False)

    script = f"from tests.ui.web.served import serve_until_killed; serve_until_killed({port})"
    with subprocess.Popen([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[3]) as server:
        try:
            wait_until(answers, 180)
            yield
        finally:
            server.kill()


def log_in(page):
    page.locator("input[type=password]").fill("secret")
    page.locator("input[type=text]").fill("ann")
    button(page, "Login").click()


def test_a_failed_download_a_restart_and_logging_out(page, tmp_path):
    with serving_hub() as hub, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))  # It never listens, but keeps other programs off the port.
        port = reserved.getsockname()[1]
        hub.refusals = {"/": 429}
        with process_serving(port, hub.environment(tmp_path)):
            page.goto(f"http://127.0.0.1:{port}")
            log_in(page)
            text(page, "What animal is this?").click()
            expect(last_reply(page)).to_contain_text("What animal")
            page.get_by_role("combobox", name="Model").click()
            with saving(page, "smolvlm-256m"):
                page.get_by_role("option", name="smolvlm-256m").click()
            button(page, "Retry").click()
            expect(text(page, "Retry gave no new answer.")).to_contain_text("HTTP 429")
        page.wait_for_event("requestfailed")  # The page has noticed that the server is gone.
        with process_serving(port, hub.environment(tmp_path)):
            log_in(page)  # The page has come back by itself.
            expect(last_reply(page)).to_contain_text("What animal")
            expect(page.get_by_role("combobox", name="Model")).to_have_value("smolvlm-256m")
            other = page.context.new_page()
            other.goto(page.url)
            expect(last_reply(other)).to_be_visible()
            button(page, "Log out").click()
            log_in(other)
            expect(button(other, "Stop")).to_be_disabled()
            expect(other.locator("#log .said")).to_have_count(0)
