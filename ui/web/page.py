"""The Gradio app: its tabs, the one event that shows the visitor's work, and the one public endpoint."""

import json
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import api

from vlm_pipeline.conversation import Conversation
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.readers.video import is_video
from vlm_pipeline.options.image import DEFAULT_QUESTION
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.ui.web.guard import ONLY_UPLOADS
from vlm_pipeline.ui.web.settings import Site, explain
from vlm_pipeline.ui.web.tabs.base import EVENT, Tab, View, panel, visiting
from vlm_pipeline.ui.web.tabs.caption import CaptionTab
from vlm_pipeline.ui.web.tabs.chat import ChatTab
from vlm_pipeline.ui.web.tabs.extract import ExtractTab
from vlm_pipeline.ui.web.tabs.read import ReadTab
from vlm_pipeline.ui.web.tabs.search import SearchTab
from vlm_pipeline.ui.web.visitors import KEPT_DAYS

IDLE_SECONDS = 2.0  # Between two looks at work that is not going on here. Another tab may change it.
MAX_API_REQUESTS = 16  # At once. Further ones wait.


def build_page(site: Site, has_login: bool) -> gr.Blocks:
    """page.js has the functions that its scripts call, and the questions that its buttons ask."""

    def delete(request: gr.Request) -> None:
        with visiting(request) as visitor:
            visitor.delete()

    page, tabs = gr.Blocks(title="vlm", analytics_enabled=False, fill_width=True), dict[str, Tab]()
    with page:
        with gr.Row(elem_id="masthead"):
            panel("<h1>vlm</h1><p>Ask about any picture. It all runs on this machine.</p>")
            gr.Button("Log out", size="sm", visible=has_login).click(None, js="() => logOut()", **EVENT)
        changed, open_tab = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        with gr.Tabs(elem_id="tabs") as strip:
            for kind in (ChatTab, CaptionTab, ExtractTab, ReadTab, SearchTab):
                with gr.Tab(kind.title, id=kind.title) as heading:
                    tabs[kind.title] = kind(site, changed)
                heading.select(None, None, open_tab, js=f"() => '{kind.title}'", **EVENT)
        with gr.Row(elem_id="keeping"):
            panel(f"<p>Your work is kept on the server for {KEPT_DAYS} days after a visit.</p>")
            deleted = gr.Button("Delete my work", size="sm").click(delete, **EVENT)
            deleted.success(None, js="() => reloadAll()", **EVENT)
        _show_work(page, strip, tabs, open_tab, changed)
        _add_endpoint(site)
    return page


def _show_work(page: gr.Blocks, strip: gr.Tabs, tabs: dict[str, Tab], open_tab: gr.Textbox, changed: Any) -> None:
    """One event draws the open tab: after a load, after each action, and on a timer while work goes on."""
    timer, drawn = gr.Timer(IDLE_SECONDS), gr.Textbox(visible="hidden")
    parts = [timer, *(part for tab in tabs.values() for part in tab.components)]

    def restore(request: gr.Request, title: str) -> View:
        view = {strip: gr.update(selected=title), open_tab: title, changed: "restored"}
        with visiting(request) as visitor:
            for tab in tabs.values():
                view |= tab.restore(visitor.work(tab.title))
        return view

    def draw(request: gr.Request, title: str, before: str) -> View:
        """Send only what has changed, so that nothing else loses its focus or its scroll position."""
        if title not in tabs:  # The page has not been restored yet.
            return {drawn: gr.skip()}
        tab, digests = tabs[title], json.loads(before or "{}")
        with visiting(request) as visitor:
            work = visitor.work(title)
            view = tab.view(work) | {timer: tab.busy_seconds if work.is_busy else IDLE_SECONDS}
        keys = {part: str(parts.index(part)) for part in view}
        latest = digests | {keys[part]: digest(value) for part, value in view.items()}
        news = {part: value for part, value in view.items() if latest[keys[part]] != digests.get(keys[part])}
        return news | {drawn: json.dumps(latest)}

    controls = [control for tab in tabs.values() for control in tab.controls.values()]
    unobtrusive: dict[str, Any] = EVENT | {"show_progress_on": drawn}  # Otherwise each output would run a clock.
    restored = [*parts, *controls, strip, open_tab, changed]
    loaded = page.load(restore, open_tab, restored, js="() => sessionStorage.tab || 'Chat'", **unobtrusive)
    loaded.success(None, js="() => showTabs()", **EVENT)
    triggers = [timer.tick, open_tab.change, changed.change]
    gr.on(triggers, draw, [open_tab, drawn], [*parts, drawn], trigger_mode="always_last", **unobtrusive)


def _add_endpoint(site: Site) -> None:
    options = {name: value for name, value in site.flags.items() if name != "system"}

    def ask(image: gr.FileData, question: str = "") -> str:
        """Answer a question about an image, a PDF or a video, with the model and options that the page started with."""
        try:
            if not isinstance(image, dict) or "path" not in image:  # The guard has checked a path, if there is one.
                raise InputError(ONLY_UPLOADS)
            text = str(question) if str(question or "").strip() else DEFAULT_QUESTION
            file = Path(image["path"])
            attached: dict[str, Any] = {"video": file} if is_video(file) else {"images": [file]}
            with site.pool.lease(site.startup) as models:
                return Conversation(models, site.flags.get("system")).ask(text, **attached, **options).text
        except Exception as error:
            raise gr.Error(explain(error), print_exception=False) from None

    api(ask, api_name="ask", concurrency_limit=MAX_API_REQUESTS)
