"""The Gradio app: its tabs, the one event that shows the visitor's work, and the one public endpoint."""

import json
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.events import api

from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Message
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import DEFAULT_QUESTION, AttachmentOptions, ImageOptions
from vlm_pipeline.prompts import chat_prompt
from vlm_pipeline.storage.cache import digest
from vlm_pipeline.tasks.ask import stream_answer
from vlm_pipeline.ui.web.guard import ONLY_UPLOADS
from vlm_pipeline.ui.web.tabs.base import EVENT, Site, Tab, as_updates
from vlm_pipeline.ui.web.tabs.caption import CaptionTab
from vlm_pipeline.ui.web.tabs.chat import ChatTab
from vlm_pipeline.ui.web.tabs.extract import ExtractTab
from vlm_pipeline.ui.web.tabs.read import ReadTab
from vlm_pipeline.ui.web.tabs.search import SearchTab
from vlm_pipeline.ui.web.visitors import KEPT_DAYS
from vlm_pipeline.ui.web.wording import explain
from vlm_pipeline.ui.web.work.chat import read_file

IDLE_SECONDS = 2.0  # Between two looks at work that is not going on here. Another tab may change it.
MAX_API_REQUESTS = 16  # At once. Further ones wait.

_RELOAD_ALL = "new BroadcastChannel('vlm').postMessage('')"  # page.js listens.
_CONFIRM_DELETE = "() => confirm('Delete all your files, answers, corrections and settings from the server?')"
_LOG_OUT = f"""async () => {{
    if (!confirm('Logging out hides your work for good. Have you downloaded what you need?')) return;
    await fetch('logout?all_session=false', {{redirect: 'manual'}});
    {_RELOAD_ALL};
}}"""


def build_page(site: Site, has_login: bool) -> gr.Blocks:
    page = gr.Blocks(title="vlm", analytics_enabled=False, fill_width=True)
    with page:
        with gr.Row(elem_id="masthead"):
            gr.HTML("<h1>vlm</h1><p>Ask about any picture. It all runs on this machine.</p>", padding=False)
            gr.Button("Log out", size="sm", visible=has_login).click(None, js=_LOG_OUT, **EVENT)
        site.changed = gr.Textbox(visible="hidden")
        kinds: list[type[Tab[Any]]] = [ChatTab, CaptionTab, ExtractTab, ReadTab, SearchTab]
        tabs, headings = {}, []
        with gr.Tabs(elem_id="tabs") as strip:
            for kind in kinds:
                with gr.Tab(kind.title, id=kind.title) as heading:
                    tabs[kind.title] = kind(site)
                headings.append(heading)
        with gr.Row(elem_id="keeping"):
            gr.HTML(
                f"<p>Your work is kept on the server for {KEPT_DAYS} days after your last visit.</p>", padding=False
            )
            _add_delete_button(site)
        _show_work(page, site, tabs, strip, headings)
        _add_endpoint(site)
    return page


def _show_work(page: gr.Blocks, site: Site, tabs: dict[str, Tab[Any]], strip: gr.Tabs, headings: list[gr.Tab]) -> None:
    """One event draws the open tab: after a load, after each action, and on a timer while work goes on."""
    timer, open_tab, drawn = gr.Timer(IDLE_SECONDS), gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
    parts = [part for tab in tabs.values() for part in tab.components]

    def restore(request: gr.Request) -> dict[Any, Any]:
        visitor = site.visitor(request)
        title = visitor.record.get("tab", ChatTab.title)
        typed = {part: value for tab in tabs.values() for part, value in tab.restored(visitor.work(tab.kind)).items()}
        hidden = {open_tab: title, drawn: json.dumps({"tab": title}), site.changed: "load"}
        return as_updates(typed | {strip: {"selected": title}}) | hidden

    def draw(request: gr.Request, title: str, before: str) -> dict[Any, Any]:
        """Send only what has changed, so that nothing else loses its focus or its scroll position."""
        if title not in tabs or not before:  # The page has not been restored yet.
            return {drawn: gr.skip()}
        visitor = site.visitor(request)
        work = visitor.work(tabs[title].kind)
        digests = json.loads(before)
        if digests.get("tab", title) != title:  # The visitor has just come here.
            visitor.record["tab"] = title
            visitor.save()
        pace = tabs[title].busy_seconds if work.is_busy else IDLE_SECONDS
        view = tabs[title].view(work) | {timer: {"value": pace}}
        now = {part: (str(places[part]), digest(properties)) for part, properties in view.items()}
        changed = {part: view[part] for part, (place, latest) in now.items() if digests.get(place) != latest}
        return as_updates(changed) | {drawn: json.dumps(digests | dict(now.values()) | {"tab": title})}

    places = {part: place for place, part in enumerate([*parts, timer])}
    controls = [control for tab in tabs.values() for control in tab.controls.values()]
    # Otherwise each output would run a clock while it waits.
    unobtrusive: dict[str, Any] = EVENT | {"show_progress_on": drawn}
    loaded = page.load(restore, None, [*parts, *controls, strip, open_tab, drawn, site.changed], **unobtrusive)
    # page.css hides the tabs until then, because restoring would undo whatever had been chosen or typed.
    loaded.success(None, js="() => { document.body.classList.add('restored') }", **EVENT)
    for heading in headings:
        heading.select(None, None, open_tab, js=f"() => '{heading.label}'", **EVENT)
    triggers = [timer.tick, open_tab.change, site.changed.change]
    gr.on(triggers, draw, [open_tab, drawn], [*places, drawn], trigger_mode="always_last", **unobtrusive)


def _add_delete_button(site: Site) -> None:
    def delete(request: gr.Request, is_sure: bool) -> bool:
        if is_sure:
            site.guard.visitors.delete(site.visitor(request))
        return is_sure

    is_sure = gr.Checkbox(visible="hidden")
    asked = gr.Button("Delete my work", size="sm").click(delete, is_sure, is_sure, js=_CONFIRM_DELETE, **EVENT)
    asked.success(None, is_sure, js=f"(done) => {{ if (done) {_RELOAD_ALL} }}", **EVENT)


def _add_endpoint(site: Site) -> None:
    options, generation = ImageOptions.of(site.flags), GenerationOptions.of(site.flags)

    def ask(image: gr.FileData, question: str = "") -> str:
        """Answer a question about an image, a PDF or a video, with the model and options that the page started with."""
        try:
            if not isinstance(image, dict) or "path" not in image:  # The guard has checked a path, if there is one.
                raise InputError(ONLY_UPLOADS)
            text = str(question) if str(question or "").strip() else DEFAULT_QUESTION
            with site.host.pool.lease(site.host.options(site.host.default)) as models:
                parts = read_file(models.pipeline, Path(image["path"]), options, AttachmentOptions())
                prompt = chat_prompt(site.flags.get("system"), (), Message("user", (*parts, text)))
                return stream_answer(models, prompt, generation).collect().text
        except Exception as error:
            raise gr.Error(explain(error), print_exception=False) from None

    api(ask, api_name="ask", concurrency_limit=MAX_API_REQUESTS)
