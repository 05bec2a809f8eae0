"""Serves the page, with everything of Gradio's that would reach another host turned off."""

import os
import socket
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from pathlib import Path
from threading import Event, Thread

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.staticfiles import StaticFiles

from vlm_pipeline.images.sources import MAX_FILE_BYTES
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.atomic import writing
from vlm_pipeline.storage.paths import vlm_home
from vlm_pipeline.ui.server.app import is_loopback
from vlm_pipeline.ui.web.guard import UPLOAD_ERROR_HANDLERS, PageGuard
from vlm_pipeline.ui.web.page import build_page
from vlm_pipeline.ui.web.settings import Site
from vlm_pipeline.ui.web.visitors import Visitors

_EXPIRY_SECONDS = 600
_FONTS = ["Inter", "ui-sans-serif", "system-ui", "sans-serif"]  # The system's own need no download.
_THEME = gr.themes.Base(primary_hue="indigo", neutral_hue="slate", radius_size="lg", font=_FONTS, font_mono=_FONTS).set(
    body_background_fill="*neutral_50",
    body_text_color_subdued="*neutral_500",
    block_background_fill_dark="*neutral_900",
    input_background_fill_dark="*neutral_800",
    button_primary_background_fill="*primary_600",
    button_medium_text_weight="500",
    layout_gap="12px",
)


class PageServer(uvicorn.Server):
    """`serve_page` answers until `should_exit` is set, or Ctrl-C."""

    def __init__(self, site: Site, listener: socket.socket, auth: tuple[str, str] | None) -> None:
        self._site, self._listener = site, listener
        self._failure: Exception | None = None
        with writing(vlm_home() / "web"):
            self._visitors = Visitors(vlm_home() / "web")
        # Gradio copies any file that is outside its own folder, and has no argument for where that is.
        os.environ["GRADIO_TEMP_DIR"] = str(self._visitors.root)
        site.is_local = is_loopback(listener)
        app = _app(site, self._visitors, listener.getsockname(), auth)
        super().__init__(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))

    def serve_page(self) -> None:
        """The page comes up while the model loads. If that model cannot be loaded, its error ends the server."""
        ended = Event()
        with self._site.pool, closing(self._visitors):
            Thread(target=self._load_and_expire, args=(ended,), daemon=True).start()
            try:
                self.run([self._listener])
            finally:
                ended.set()
        if self._failure:
            raise self._failure

    def _load_and_expire(self, ended: Event) -> None:
        try:
            with suppress(CancelledError), self._site.pool.lease(self._site.startup, ended) as models:
                _ = models.pipeline
        except Exception as error:
            self._failure, self.should_exit = error, True
        while not ended.is_set():
            self._visitors.expire()
            ended.wait(_EXPIRY_SECONDS)


def _app(site: Site, visitors: Visitors, address: tuple[str, int], auth: tuple[str, str] | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.middleware("http")(PageGuard(visitors, address[1]))
    if site.is_local and not auth:
        # Otherwise any website could reach the page through a name of its own that points here.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "[::1]", address[0]])
    app.mount("/samples", StaticFiles(directory=SAMPLES))
    gr.mount_gradio_app(
        app,
        build_page(site, has_login=bool(auth)),
        "/",
        auth=auth,
        app_kwargs={"exception_handlers": UPLOAD_ERROR_HANDLERS},
        theme=_THEME,
        head=f"<script>{Path(__file__).with_name('page.js').read_text('utf-8')}</script>",
        css_paths=Path(__file__).with_name("page.css"),
        max_file_size=MAX_FILE_BYTES,
        footer_links=[],
        show_error=False,
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
    )
    return app
