"""The page's real server in a thread, on scripted models."""

import select
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from PIL import Image

from tests.scripted import echo, scripted_pipeline
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.ui.web.server import PageServer
from vlm_pipeline.ui.web.settings import Site

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def picture(path, colour):
    Image.new("RGB", (40, 30), colour).save(path)
    return path


def document(path, *greys):
    first, *rest = (Image.new("L", (40, 30), grey) for grey in greys)
    first.save(path, save_all=True, append_images=rest)
    return path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


class Models:
    """A loader of models that echo their prompt. They go on without end if the question is "forever"."""

    def __init__(self):
        self.loaded, self.closed, self.options = {}, [], {}
        self.gate = threading.Event()
        self.gate.set()
        self.held = None  # an answer that starts with this word waits until that changes
        self.endless = 0  # answers of that kind that are being written

    def __call__(self, options, progress):
        progress("Downloading", 0.4)
        assert self.gate.wait(60)
        pipeline = scripted_pipeline(self.script, context_length=100_000)
        pipeline.decoder.close = lambda: self.closed.append(options.model)
        self.loaded[options.model], self.options[options.model] = pipeline, options
        return pipeline

    def site(self, flags=None, **options):
        return Site(ModelOptions.of(dict(model="scripted", **options)), flags or {}, None, self)

    @property
    def last_request(self):
        return self.loaded["scripted"].decoder.requests[-1]

    def script(self, prompt, options):
        if prompt[-1].parts[-1] != "forever":
            while (words := echo(prompt, options))[0] == self.held:
                time.sleep(0.02)
                yield ""
            yield from words
            return
        self.endless += 1
        try:
            while True:
                yield "on "
                time.sleep(0.1)
        finally:
            self.endless -= 1


@contextmanager
def serving(models, home, auth=None, **flags):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLM_HOME", str(home))
        patch.setenv("GRADIO_TEMP_DIR", "")  # The server sets it, and this puts it back.
        server = PageServer(models.site(flags), listener, auth)
        thread = threading.Thread(target=server.serve_page, daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started, 120)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)


class Relay:
    """Passes connections on to a port. While `flows` is clear, it holds back the end of each upload."""

    def __init__(self, url):
        self._target = int(url.rpartition(":")[2])
        self.flows, self.is_holding = threading.Event(), False
        self._is_cut = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break off each upload until `hold` is called. A browser may try one more than once."""
        self._is_cut.set()

    def hold(self):
        self._is_cut.clear()
        self.flows.clear()

    def close(self):
        self.flows.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                ends = [near, socket.create_connection(("127.0.0.1", self._target))]
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        held = b""
        with suppress(OSError, ValueError), source:
            while not (held and self._is_cut.is_set()):
                if held and self.flows.is_set():
                    sink.sendall(held)
                    held, self.is_holding = b"", False
                if not select.select([source], [], [], 0.1)[0]:
                    continue
                data = source.recv(1 << 16)
                if not data:
                    break
                if b"formboundary" in data.lower() and data.endswith(b"--\r\n") and not self.flows.is_set():
                    data, held, self.is_holding = data[:-8], data[-8:], True
                sink.sendall(data)
            source.shutdown(socket.SHUT_RDWR)
        self.is_holding = self.is_holding and not held
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def serve_until_killed(port):
    """With a login, and the real loader for every model but the scripted one."""

    def load(options, progress):
        return (Models() if options.model == "scripted" else Pipeline.load)(options, progress)

    with socket.create_server(("127.0.0.1", port)) as listener:
        PageServer(Site(ModelOptions(model="scripted"), {}, None, load), listener, ("ann", "secret")).serve_page()
