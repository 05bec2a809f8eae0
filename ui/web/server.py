"""Serves the page, with everything of Gradio's that would reach another host turned off."""

import os
import socket
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import NoReturn
from unittest.mock import patch

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request
from starlette.datastructures import MutableHeaders
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vlm_pipeline.images.sources import MAX_FILE_BYTES
from vlm_pipeline.ui.server.app import is_loopback
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.page import ONLY_UPLOADS, build_page
from vlm_pipeline.ui.web.rendering import FOLDER_PREFIX, HERE
from vlm_pipeline.ui.web.routes import routes
from vlm_pipeline.ui.web.settings import PageSettings, SettingsForm
from vlm_pipeline.ui.web.visitors import Visitors

_CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
_SHUTDOWN_SECONDS = 3
_TICKS_A_MINUTE = 600
# Gradio's login page takes no head, so its style goes with the message.
_LOGIN_MESSAGE = (
    "<style>.wrap, .panel { background: none !important } h2 { display: none }</style>"
    '<b style="font-size: 30px; color: #6366f1">vlm</b><br>Log in to ask about any picture.'
)


class PageServer(uvicorn.Server):
    """`serve_page` answers until `should_exit` is set, or Ctrl-C."""

    def __init__(
        self, models: ModelHost, initial: PageSettings, listener: socket.socket, auth: tuple[str, str] | None
    ) -> None:
        self._models, self._initial, self._listener, self._auth = models, initial, listener, auth
        self._app = FastAPI(openapi_url=None)
        self._failure: Exception | None = None
        super().__init__(uvicorn.Config(self._app, log_level="error", timeout_graceful_shutdown=_SHUTDOWN_SECONDS))

    def serve_page(self) -> None:
        """The page comes up while the model loads. If that model cannot be loaded, its error ends the server."""
        with _confined_gradio() as folder, closing(self._models), ExitStack() as stack:
            form = SettingsForm(self._initial, self._models.names)
            self.visitors = stack.enter_context(closing(Visitors(self._models, form, folder / "visitors")))
            stack.callback((ended := Event()).set)
            Thread(target=self._load_first_model, args=(ended,), daemon=True).start()
            self._mount(build_page(self._models, form, self._initial, bool(self._auth)))
            self.run([self._listener])
        if self._failure:
            raise self._failure

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_MINUTE == 0:
            self.visitors.expire()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._gradio.stop_event.set()  # ends the heartbeats of the endpoint's clients, which uvicorn would wait for
        await super().shutdown(sockets)

    def _is_logged_in(self, request: Request) -> bool:
        """By Gradio's own login."""
        names = (f"access-token-{self._gradio.cookie_id}", f"access-token-unsecure-{self._gradio.cookie_id}")
        return not self._auth or any(request.cookies.get(name) in self._gradio.tokens for name in names)

    def _load_first_model(self, ended: Event) -> None:
        try:
            self._models.load(self._models.default, ended)
        except CancelledError:
            pass
        except Exception as error:
            self._failure, self.should_exit = error, True

    def _mount(self, page: gr.Blocks) -> None:
        self._app.add_middleware(_OwnOriginOnly)
        if is_loopback(self._listener) and not self._auth:
            # Otherwise any website could reach the page through a name of its own that points here.
            own_names = ["localhost", "[::1]", self._listener.getsockname()[0]]
            self._app.add_middleware(TrustedHostMiddleware, allowed_hosts=own_names)
        cookie = f"vlm-visitor-{self._listener.getsockname()[1]}"  # a browser shares its cookies between ports
        self._app.include_router(routes(self.visitors, cookie, self._is_logged_in))
        gr.mount_gradio_app(
            self._app,
            page,
            "/",
            auth=self._auth,
            auth_message=_LOGIN_MESSAGE,
            theme=_theme(),
            head=f"<style>{(HERE / 'page.css').read_text(encoding='utf-8')}</style>",
            max_file_size=MAX_FILE_BYTES,
            footer_links=[],
            show_error=False,
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
        )
        self._gradio = self._app.routes[-1].app  # type: ignore[attr-defined]


class _OwnOriginOnly:
    """Forbids the browser to load from other hosts, and closes the routes by which Gradio would fetch for it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _CONTENT_POLICY
            await send(message)

        app = PlainTextResponse(ONLY_UPLOADS, 403) if "://" in scope.get("path", "") else self._app
        await app(scope, receive, send_with_policy)


@contextmanager
def _confined_gradio() -> Iterator[Path]:
    """A private upload folder that goes with the server, and no downloads. Gradio has no argument for either."""

    async def refuse(*_: object, **__: object) -> NoReturn:
        raise gr.Error(ONLY_UPLOADS, print_exception=False)

    with (
        TemporaryDirectory(
            prefix=FOLDER_PREFIX, dir=os.environ.get("GRADIO_TEMP_DIR"), ignore_cleanup_errors=True
        ) as folder,
        patch.dict(os.environ, GRADIO_TEMP_DIR=os.path.realpath(Path(folder, "gradio"))),
        patch("gradio.processing_utils.async_ssrf_protected_get", refuse),
    ):
        Path(folder, "gradio").mkdir()
        yield Path(folder)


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
    )
