"""The Chat tab, and "What the model sees" beside it."""

import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr

from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.ui.web.files import Folder, cover, uploaded
from vlm_pipeline.ui.web.jobs import BackgroundJob
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.rendering import render
from vlm_pipeline.ui.web.sessions import PRIVATE, PageSession, SessionStore, html_pane, session_of
from vlm_pipeline.ui.web.settings import SettingsPanel

EXAMPLES = {
    "chelsea.png": "What animal is this?",
    "rocket.jpg": "What is happening here?",
    "coffee.png": "Describe this in one sentence.",
    "astronaut.png": "What is she wearing?",
    "receipt.png": "What is the total?",
    "chart.png": "Which fruit sold best?",
}
# Gradio takes drops only on the question box, so those on the conversation are passed to its file input.
_TRANSCRIPT_SCRIPT = """element.addEventListener('dragover', (event) => event.preventDefault());
element.addEventListener('drop', (event) => {
    event.preventDefault();
    const input = document.querySelector('#question input[type=file]');
    input.files = event.dataTransfer.files;
    input.dispatchEvent(new Event('change', {bubbles: true}));
});
element.addEventListener('click', (event) => {
    const button = event.target.closest('[data-example]');
    if (button) trigger('select', {index: Number(button.dataset.example), value: null});
});"""
_ATTACH_PHOTO = """(photo, box) => [
    {text: box?.text ?? '', files: [...(box?.files ?? []), ...(photo ? [photo] : [])]}, null]"""
_SCROLL_TO_END = "() => { document.querySelector('.transcript').scrollTop = 0; }"  # the column is reversed

Values = dict[Any, Any]  # by component


@dataclass(frozen=True)
class Example:
    path: Path
    question: str
    cover: str


class ChatTab:
    def __init__(self, host: ModelHost, sessions: SessionStore) -> None:
        self._host, self._sessions = host, sessions
        covers = Folder()
        self._examples = [
            Example(SAMPLES / name, question, covers.show(cover(SAMPLES / name))) for name, question in EXAMPLES.items()
        ]
        self._transcript = html_pane(render("transcript", turns=[], examples=self._examples), script=_TRANSCRIPT_SCRIPT)
        self._camera = gr.Image(
            sources=["webcam"],
            webcam_options=gr.WebcamOptions(mirror=False),  # writing must stay readable
            show_label=False,
            visible=False,
            height=320,
            elem_id="camera",
        )
        self._box = gr.MultimodalTextbox(
            placeholder="Ask about an image…",
            label="Question",
            show_label=False,
            file_count="multiple",
            max_plain_text_length=sys.maxunicode,  # longer pasted text would become a file
            elem_id="question",
        )
        with gr.Row(elem_classes="actions"):
            self._open_camera = gr.Button("Webcam", size="sm")
            self._stop = gr.Button("Stop", size="sm", variant="stop", elem_classes="while-busy")
            self._retry = gr.Button("Retry", size="sm", elem_classes=["while-idle", "once-begun"])
            self._clear = gr.Button("Clear", size="sm", elem_classes="once-begun")
        self.insight = gr.HTML(render("insight", turns=[]), elem_id="insight", apply_default_css=False, render=False)

    def listen(self, settings: SettingsPanel) -> None:
        self._settings = settings
        self._box.submit(None, js=_SCROLL_TO_END, **PRIVATE)
        for started in (
            self._box.submit(self._on_ask, {self._box, *settings.controls}, self._box, **PRIVATE),
            self._transcript.select(self._on_example, settings.controls, **PRIVATE),
            self._retry.click(self._on_retry, settings.controls, **PRIVATE),
            self._clear.click(self._on_clear, **PRIVATE),
        ):
            started.success(self._watch, None, [self._transcript, self.insight, self._box], **PRIVATE)
        self._stop.click(self._on_stop, **PRIVATE)
        is_open = gr.State(False)
        self._open_camera.click(_toggle, is_open, [is_open, self._camera], **PRIVATE)
        photo_and_box = [self._camera, self._box]
        self._camera.input(None, photo_and_box, photo_and_box[::-1], js=_ATTACH_PHOTO, **PRIVATE).then(
            lambda: _toggle(True), None, [is_open, self._camera], **PRIVATE
        )

    async def _on_ask(self, values: Values, request: gr.Request) -> str:
        """Empties the box."""
        session = session_of(self._sessions, request)
        typed = values[self._box] or {"text": "", "files": []}

        def ask(job: BackgroundJob) -> None:
            files = [uploaded(path) for path in typed["files"]]
            session.chat.ask(job, typed["text"] or "", files, self._settings.read(values))

        session.chatting.start(ask, request=typed)
        return ""

    async def _on_example(self, values: Values, request: gr.Request, chosen: gr.SelectData) -> None:
        session, example = session_of(self._sessions, request), self._examples[chosen.index]
        session.chatting.start(
            lambda job: session.chat.ask(job, example.question, [example.path], self._settings.read(values)), example
        )

    async def _on_retry(self, values: Values, request: gr.Request) -> None:
        session = session_of(self._sessions, request)
        session.chatting.start(lambda job: session.chat.retry(job, self._settings.read(values)))

    async def _on_clear(self, request: gr.Request) -> None:
        session = session_of(self._sessions, request)
        session.chatting.start(lambda _: session.chat.clear())

    async def _on_stop(self, request: gr.Request) -> None:
        session_of(self._sessions, request).chatting.stop()

    async def _watch(self, request: gr.Request) -> AsyncIterator[Values]:
        """A question that could not be answered goes back into the box."""
        session = session_of(self._sessions, request)
        if (job := session.chatting.job) is None:
            return
        frame: Values = {}
        async for transcript, insight in job.frames(lambda: self._render(session)):
            yield (frame := {self._transcript: transcript, self.insight: insight})
        if job.error and isinstance(typed := job.request, dict):
            yield frame | {self._box: typed | {"files": [path for path in typed["files"] if Path(path).is_file()]}}

    def _render(self, session: PageSession) -> tuple[str, str]:
        busy, error, turns = session.chatting.busy, session.chatting.error, session.chat.turns
        status = self._host.status(turns[-1].settings.model) if busy and turns else None
        transcript = render("transcript", turns=turns, examples=self._examples, busy=busy, status=status, error=error)
        return transcript, render("insight", turns=turns)


def _toggle(is_open: bool) -> tuple[bool, gr.Image]:
    return not is_open, gr.Image(visible=not is_open)
