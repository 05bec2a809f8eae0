"""What the server holds for each open page, and when it lets go."""

from collections import OrderedDict
from threading import RLock, Timer
from typing import Any

import gradio as gr

from vlm_pipeline.errors import VlmError
from vlm_pipeline.ui.web.captions import CaptionSet
from vlm_pipeline.ui.web.chat import Chat
from vlm_pipeline.ui.web.jobs import JobQueue
from vlm_pipeline.ui.web.models import ModelHost

MAX_SESSIONS = 64
# A phone drops its connection while the camera or another app is in front.
LINGER_SECONDS = 300.0


class PageSession:
    def __init__(self, host: ModelHost) -> None:
        self.chat, self.captions = Chat(host), CaptionSet(host)
        self.chatting, self.captioning, self.loading = JobQueue(), JobQueue(), JobQueue()
        self.leaving: Timer | None = None

    def stop(self) -> None:
        for worker in (self.chatting, self.captioning, self.loading):
            worker.stop()

    def stay(self) -> None:
        if self.leaving:
            self.leaving.cancel()

    def free(self) -> None:
        self.stay()
        self.loading.stop()
        self.chatting.start(lambda _: self.chat.clear())
        self.captioning.start(lambda _: self.captions.clear())


class SessionStore:
    """By Gradio's session hash, which is new for each tab and each reload."""

    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._present: OrderedDict[str | None, PageSession] = OrderedDict()  # the longest silent first
        self._lock = RLock()

    def arrive(self, key: str | None) -> PageSession:
        with self._lock:
            if key not in self._present:
                self._present[key] = PageSession(self._host)
            if len(self._present) > MAX_SESSIONS:
                gone = (
                    key for key, each in self._present.items() if each.leaving and not each.leaving.finished.is_set()
                )
                self._forget(next(gone, next(iter(self._present))))
            return self.find(key)

    def find(self, key: str | None) -> PageSession:
        """Never starts afresh: the page would still show images that the model no longer has."""
        with self._lock:
            if key not in self._present:
                raise VlmError("This page was disconnected, and its conversation is gone. Reload it.")
            self._present.move_to_end(key)
            session = self._present[key]
            session.stay()
            return session

    def leave(self, key: str | None) -> None:
        """Work stops at once. The rest is freed unless the visitor comes back."""
        with self._lock:
            if session := self._present.get(key):
                session.stop()
                session.stay()
                session.leaving = Timer(LINGER_SECONDS, self._forget, [key])
                session.leaving.daemon = True
                session.leaving.start()

    def close(self) -> None:
        with self._lock:
            for key in list(self._present):
                self._forget(key)

    def _forget(self, key: str | None) -> None:
        with self._lock:
            if session := self._present.pop(key, None):
                session.free()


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
