"""A real server on loopback, and what its tests share."""

import base64
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import httpx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool
from vlm_pipeline.ui.server.app import bind, make_server, shared_index, url_of
from vlm_pipeline.ui.server.service import Service
from vlm_pipeline.ui.server.settings import RequestDefaults, ServerOptions

CHAT = "/v1/chat/completions"
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
PATIENCE = 60


class Served:
    def __init__(self, url, service=None, pipeline=None):
        self.url, self.service, self.pipeline = url, service, pipeline
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        self.get = self.http.get

    def post(self, path, body, **keywords):
        return self.http.post(path, content=json.dumps(body), **keywords)

    def chat(self, *parts, **fields):
        return self.post(CHAT, question(*parts, **fields))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def begin(self, body, path=CHAT, length=None):
        """Send a request and leave its reply unread. Closing the socket hangs up."""
        data, url = json.dumps(body).encode(), httpx.URL(self.url)
        connection = socket.create_connection((url.host, url.port), PATIENCE)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    @property
    def asked(self):
        """The messages and options that last reached a scripted decoder."""
        return self.pipeline.decoder.requests[-1]


@contextmanager
def running(pipeline, image_options=None, generation=None, on_loopback=True, pool=None, **flags):
    options = ServerOptions(port=0, **flags)
    pool, model = pool or ModelPool(load=lambda *_: pipeline), ModelOptions(model=pipeline.name)
    defaults = image_options or ImageOptions(), generation or RequestDefaults()
    service = Service(pool, model, options, *defaults, shared_index(options, model, on_loopback))
    with bind(options) as listener, closing(service):
        listener.listen()
        server, served = make_server(service, on_loopback), Served(url_of(listener), service, pipeline)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield served
        finally:
            served.http.close()
            server.should_exit = True
            thread.join()


@contextmanager
def vlm_serve(*flags, **env):
    command = [sys.executable, "-m", "vlm_pipeline.ui.cli", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving \S+ at \S+:(\d+)", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            served = Served(f"http://127.0.0.1:{found[1]}")
            served.process, served.said, served.http.timeout = process, said, 10 * PATIENCE
            with served.http:
                yield served
        finally:
            process.terminate()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def picture(*colours, size=(32, 32), format="PNG"):
    """A page of each colour."""
    first, *rest = (Image.new("RGB", size, colour) for colour in colours)
    file = io.BytesIO()
    first.save(file, format, **({"save_all": True, "append_images": rest} if rest else {}))
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def image(source, **fields):
    url = source if isinstance(source, str) else f"data:image/jpeg;base64,{b64(source)}"
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def question(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"model": "any", "messages": [{"role": "user", "content": content}], **fields}


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def error_of(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    error = response.json()["error"]
    message = error if response.url.path.startswith("/api/") else error["message"]
    assert isinstance(message, str) and "\n" not in message
    return message
