"""Serves the page, with everything of Gradio's that would reach another host turned off."""

import os
import socket
from concurrent.futures import CancelledError
from contextlib import closing
from pathlib import Path
from threading import Event, Thread
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.staticfiles import StaticFiles

from vlm_pipeline.images.sources import MAX_FILE_BYTES
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.atomic import writing
from vlm_pipeline.storage.paths import vlm_home
from vlm_pipeline.ui.server.app import is_loopback
from vlm_pipeline.ui.web.guard import UploadGuard
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.page import build_page
from vlm_pipeline.ui.web.tabs.base import Site
from vlm_pipeline.ui.web.visitors import Visitors

_SHUTDOWN_SECONDS = 1
_EXPIRY_SECONDS = 600
# Gradio's login page takes no head, so its style goes with the message.
_LOGIN_MESSAGE = (
    "<style>.wrap, .panel { background: none !important } h2 { display: none }</style>"
    '<b style="font-size: 30px; color: #6366f1">vlm</b><br>Log in to ask about any picture.'
)


class PageServer(uvicorn.Server):
    """`serve_page` answers until `should_exit` is set, or Ctrl-C. `flags` are the options that settings start at."""

    def __init__(
        self, host: ModelHost, flags: dict[str, Any], listener: socket.socket, auth: tuple[str, str] | None
    ) -> None:
        self._host, self._flags, self._listener, self._auth = host, flags, listener, auth
        self._app = FastAPI(openapi_url=None)
        self._failure: Exception | None = None
        super().__init__(uvicorn.Config(self._app, log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS))

    def serve_page(self) -> None:
        """The page comes up while the model loads. If that model cannot be loaded, its error ends the server."""
        with writing(vlm_home() / "web"):
            self.visitors = Visitors(vlm_home() / "web", self._host)
        # Gradio copies any file that is outside its own folder, and has no argument for where that is.
        os.environ["GRADIO_TEMP_DIR"] = str(self.visitors.root)
        ended = Event()
        with self._host.pool, closing(self.visitors):
            try:
                Thread(target=self._load_first_model, args=(ended,), daemon=True).start()
                Thread(target=self._expire, args=(ended,), daemon=True).start()
                self._mount()
                self.run([self._listener])
            finally:
                ended.set()
        if self._failure:
            raise self._failure

    def _expire(self, ended: Event) -> None:
        while not ended.is_set():
            self.visitors.expire()
            ended.wait(_EXPIRY_SECONDS)

    def _load_first_model(self, ended: Event) -> None:
        try:
            self._host.load(self._host.default, ended)
        except CancelledError:
            pass
        except Exception as error:
            self._failure, self.should_exit = error, True

    def _mount(self) -> None:
        address, port = self._listener.getsockname()[:2]
        guard, is_local = UploadGuard(self.visitors, port), is_loopback(self._listener)
        self._app.add_middleware(BaseHTTPMiddleware, dispatch=guard)
        if is_local and not self._auth:
            # Otherwise any website could reach the page through a name of its own that points here.
            self._app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "[::1]", address])
        self._app.mount("/samples", StaticFiles(directory=SAMPLES))
        gr.mount_gradio_app(
            self._app,
            build_page(Site(self._host, guard, self._flags, is_local), has_login=bool(self._auth)),
            "/",
            auth=self._auth,
            auth_message=_LOGIN_MESSAGE,
            theme=_theme(),
            head=f"<script>{_own_file('page.js')}</script><style>{_own_file('page.css')}</style>",
            max_file_size=MAX_FILE_BYTES,
            footer_links=[],
            show_error=False,
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
        )


def _own_file(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _theme() -> gr.themes.Base:
    """With the system's fonts, which need no download."""
    theme = gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        radius_size="lg",
        font=["Inter", "ui-sans-serif", "system-ui", "sans-serif"],
        font_mono=["ui-monospace", "Consolas", "monospace"],
    )
    return theme.set(
        block_radius="14px",
        body_background_fill="*neutral_50",
        body_text_color_subdued="*neutral_500",
        block_background_fill_dark="*neutral_900",
        input_background_fill_dark="*neutral_800",
        border_color_primary_dark="*neutral_800",
        button_primary_background_fill="*primary_600",
        button_secondary_background_fill="white",
        button_secondary_background_fill_dark="*neutral_800",
        button_secondary_border_color="*neutral_200",
        button_border_width="1px",
        button_medium_text_weight="500",
        layout_gap="12px",
    )
