"""The page's real server in a thread, on scripted models."""

import socket
import threading
import time
from contextlib import contextmanager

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
            yield from echo(prompt, options)
            return
        self.endless += 1
        try:
            while True:
                yield "on "
                time.sleep(0.1)
        finally:
            self.endless -= 1


@contextmanager
def serving(models, auth=None, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = PageServer(models.host(), PageSettings(model="scripted", **settings), listener, auth)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.serve_page, daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started, 120)
            yield url
        finally:
            server.should_exit = True
            thread.join(60)
