"""The Caption many tab."""

import json
from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from vlm_pipeline.batch.workloads.styles import STYLES
from vlm_pipeline.ui.web.captions import CaptionSet
from vlm_pipeline.ui.web.files import uploaded, url_of
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.rendering import render
from vlm_pipeline.ui.web.sessions import PRIVATE, SessionStore, html_pane, session_of
from vlm_pipeline.ui.web.settings import SettingsPanel

# The captions are read at the click itself, so that an edit cannot arrive after its download.
_READ_EDITS = """() => JSON.stringify(Object.fromEntries(
    [...document.querySelectorAll('[data-card]')].map((box) => [box.dataset.card, box.value])))"""
_SAVE = "(href) => { Object.assign(document.createElement('a'), {href, download: ''}).click(); }"


class CaptionTab:
    def __init__(self, host: ModelHost, sessions: SessionStore) -> None:
        self._host, self._sessions = host, sessions
        self._files = gr.File(file_count="multiple", label="Images and PDFs", height=170, elem_id="caption-files")
        with gr.Row():
            self._style = gr.Radio(list(STYLES), value=next(iter(STYLES)), label="Style", scale=3, min_width=300)
            self._prompt = gr.Textbox(label="Or your own prompt", max_lines=4, scale=2)
        with gr.Row(elem_classes="actions"):
            self._start = gr.Button("Caption", size="sm", variant="primary", elem_classes="while-idle")
            self._stop = gr.Button("Stop", size="sm", variant="stop", elem_classes="while-busy")
            self._jsonl = gr.Button("Download JSONL", size="sm", elem_classes=["while-idle", "once-begun"])
            self._zip = gr.Button("Download sidecars", size="sm", elem_classes=["while-idle", "once-begun"])
        self._gallery = html_pane(render("gallery", cards=[]))

    def listen(self, settings: SettingsPanel) -> None:
        self._settings = settings
        inputs = {self._files, self._style, self._prompt, *settings.controls}
        edits, address = gr.Textbox(visible=False), gr.Textbox(visible=False)
        edits_saved = self._start.click(self._on_edits, edits, js=_READ_EDITS, **PRIVATE)  # the run may be refused
        # Preprocessing would keep only the stored names, which lack such signs as &, and sidecars need the real ones.
        edits_saved.success(self._on_start, inputs, self._gallery, preprocess=False, **PRIVATE)
        self._stop.click(self._on_stop, **PRIVATE)
        for button, export in ((self._jsonl, self._on_jsonl), (self._zip, self._on_zip)):
            button.click(export, edits, address, js=_READ_EDITS, **PRIVATE).success(None, address, js=_SAVE, **PRIVATE)

    async def _on_start(self, values: dict[Any, Any], request: gr.Request) -> AsyncIterator[str]:
        session = session_of(self._sessions, request)
        captions, worker = session.captions, session.captioning

        def caption(job: BackgroundJob) -> None:
            files = [(uploaded(file["path"]), file["orig_name"]) for file in values[self._files] or ()]
            prompt = (values[self._prompt] or "").strip()
            captions.fill(job, files, values[self._style], prompt, self._settings.read(values))

        def render_gallery() -> str:
            busy = worker.busy
            status = self._host.status(values[self._settings.model]) if busy else None
            return render(
                "gallery", cards=captions.cards, total=captions.total, busy=busy, status=status, error=worker.error
            )

        async for frame in worker.start(caption).frames(render_gallery):
            yield frame

    async def _on_stop(self, request: gr.Request) -> None:
        session_of(self._sessions, request).captioning.stop()

    def _on_edits(self, edits: str, request: gr.Request) -> None:
        self._edited(edits, request)

    def _on_jsonl(self, edits: str, request: gr.Request) -> str:
        return url_of(self._edited(edits, request).write_jsonl())

    def _on_zip(self, edits: str, request: gr.Request) -> str:
        return url_of(self._edited(edits, request).write_sidecars())

    def _edited(self, edits: str, request: gr.Request) -> CaptionSet:
        captions = session_of(self._sessions, request).captions
        captions.edit({int(index): str(text) for index, text in json.loads(edits).items()})
        return captions
