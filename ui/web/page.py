"""Lays out the page, and adds its one public endpoint."""

from collections.abc import AsyncIterator
from threading import Event

import gradio as gr
from gradio.events import api

from vlm_pipeline.conversation import chat_prompt
from vlm_pipeline.messages import Message
from vlm_pipeline.ui.web.caption_tab import CaptionTab
from vlm_pipeline.ui.web.chat import read_file, wording
from vlm_pipeline.ui.web.chat_tab import ChatTab
from vlm_pipeline.ui.web.files import uploaded
from vlm_pipeline.ui.web.jobs import explain
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.rendering import for_page, render
from vlm_pipeline.ui.web.sessions import MAX_SESSIONS, PRIVATE, SessionStore, html_pane, session_of
from vlm_pipeline.ui.web.settings import PageSettings, SettingsPanel

UPLOAD_SECONDS = 3600  # a conversation has its own copies
MAX_API_REQUESTS = 16  # at once; further ones wait


def build_page(host: ModelHost, sessions: SessionStore, initial: PageSettings) -> gr.Blocks:
    sweep = (UPLOAD_SECONDS // 6, UPLOAD_SECONDS)
    page = gr.Blocks(title="vlm", analytics_enabled=False, fill_width=True, delete_cache=sweep)
    with page:
        with gr.Column(elem_id="page"):
            html_pane(render("header"))
            model_state = html_pane(name="model-state")
            with gr.Row():
                with gr.Column(scale=7, min_width=320, elem_id="work"), gr.Tabs():
                    with gr.Tab("Chat"):
                        chat = ChatTab(host, sessions)
                    with gr.Tab("Caption many", elem_id="caption-tab"):
                        captions = CaptionTab(host, sessions)
                with gr.Column(scale=3, min_width=290):
                    chat.insight.render()  # type: ignore[no-untyped-call]
                    settings = SettingsPanel(initial, host.names)
        chat.listen(settings)
        captions.listen(settings)
        _track_sessions(page, host, sessions, settings.model, model_state)
        _add_endpoint(host, initial)
    page.state_session_capacity = 2 * MAX_SESSIONS  # Gradio remembers each session's last outputs
    return page


def _track_sessions(
    page: gr.Blocks, host: ModelHost, sessions: SessionStore, model: gr.Dropdown, model_state: gr.HTML
) -> None:
    async def arrive(request: gr.Request) -> None:
        sessions.arrive(request.session_hash)

    async def load(name: str, request: gr.Request) -> AsyncIterator[str]:
        worker = session_of(sessions, request).loading
        job = worker.start(lambda job: host.load(name, job.cancel))
        async for frame in job.frames(
            lambda: render("model_state", status=host.status(name) if worker.busy else None, error=job.error)
        ):
            if not job.cancel.is_set():  # otherwise another model has been chosen since
                yield frame

    async def leave(request: gr.Request) -> None:
        sessions.leave(request.session_hash)
        page.state_holder.session_data.pop(request.session_hash or "", None)

    page.load(arrive, **PRIVATE).then(load, model, model_state, **PRIVATE)
    model.change(load, model, model_state, **PRIVATE)
    page.unload(leave)


def _add_endpoint(host: ModelHost, settings: PageSettings) -> None:
    def ask(image: gr.FileData, question: str = "") -> str:
        """Answer a question about an image, a PDF or a video, with the model and options that the page started with."""
        try:
            path = uploaded(str(image.get("path", "")) if isinstance(image, dict) else "")
            with host.use(settings.model, Event()) as pipeline:
                parts = (*read_file(pipeline, path, settings), wording(str(question or ""), has_files=True))
                prompt = chat_prompt(settings.system, (), Message("user", parts))
                return pipeline.respond(prompt, settings.generation).collect().text
        except Exception as error:
            raise gr.Error(for_page(explain(error)), print_exception=False) from None

    api(ask, api_name="ask", concurrency_limit=MAX_API_REQUESTS)
