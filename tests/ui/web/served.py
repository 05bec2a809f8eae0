"""The page's real server in a thread, on scripted models."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

from PIL import Image

from tests.scripted import echo, scripted_pipeline
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.server import PageServer
from vlm_pipeline.ui.web.settings import PageSettings

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def picture(path, colour):
    Image.new("RGB", (40, 30), colour).save(path)
    return path


def document(path, *greys):
    first, *rest = (Image.new("L", (40, 30), grey) for grey in greys)
    first.save(path, save_all=True, append_images=rest)
    return path


def wait_until(condition, seconds=30):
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

    def host(self, **options):
        return ModelHost(ModelOptions.of(dict(model="scripted", **options)), self)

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
def serving(models, auth=None, index=None, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (host := models.host()).index = index
        server = PageServer(host, PageSettings(model="scripted", **settings), listener, auth)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.serve_page, daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started, 120)
            yield url
        finally:
            server.should_exit = True
            thread.join(60)


class Relay:
    """Passes connections on to a port, and can cut them all for a while."""

    def __init__(self, url):
        self._target, self._open, self.is_up = int(url.rpartition(":")[2]), [], True
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_up = False
        for connection in self._open:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.is_up:
                    near.close()
                    continue
                self._open += (ends := [near, socket.create_connection(("127.0.0.1", self._target))])
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
