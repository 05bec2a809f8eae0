"""What the page's listeners have in common."""

from typing import Any

import gradio as gr

from vlm_pipeline.errors import VlmError
from vlm_pipeline.ui.web.sessions import PageSession, SessionStore

# Workers keep a visitor's requests in order, and the decoder queues those of different visitors.
PRIVATE: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",
    "concurrency_limit": None,
    "trigger_mode": "multiple",
}


def session_of(sessions: SessionStore, request: gr.Request) -> PageSession:
    try:
        return sessions.find(request.session_hash)
    except VlmError as error:
        raise gr.Error(str(error), duration=None, print_exception=False) from None


def html_pane(html: str = "", *, script: str | None = None, name: str | None = None) -> gr.HTML:
    return gr.HTML(html, js_on_load=script, elem_id=name, apply_default_css=False)
