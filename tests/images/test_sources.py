import os
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from time import sleep

import numpy as np
import pytest

from tests.images.pictures import PICTURE, encode
from vlm_pipeline.errors import ImageError
from vlm_pipeline.images import sources
from vlm_pipeline.images.reading import read_image

PNG = encode(PICTURE, "PNG")
OK = b"HTTP/1.0 200 OK\r\n"
REPLIES = {
    "/caf%C3%A9%20cat.png?a=%20": OK + b"\r\n" + PNG,
    "/moved": b"HTTP/1.0 302 Found\r\nLocation: /sized\r\n\r\n",
    "/sized": OK + b"Content-Length: %d\r\n\r\n" % len(PNG) + PNG,
    "/unsized": OK + b"\r\n" + PNG,
    "/short": OK + b"Content-Length: 9999\r\n\r\n" + PNG,
    "/page": OK + b"\r\n<html>",
    "/gone": b"HTTP/1.0 404 Not Found\r\n\r\n",
    "/silent": b"",
    "/slow-headers": OK + b"X: ",
    "/slow-body": OK + b"\r\n",
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(OSError):
            self.wfile.write(REPLIES[self.path])
            while "slow" in self.path:  # It ends when the client leaves.
                sleep(0.05)
                self.wfile.write(b"x")


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["/café cat.png?a=%20", "/moved", "/sized"])
def test_url(site, path):
    assert np.array_equal(read_image(site + path), PICTURE)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/gone", "404"),
        ("/short", "without sending complete message"),
        ("/page", "not an image"),
        ("/silent", "download failed"),
    ],
)
def test_bad_download(site, path, message):
    with pytest.raises(ImageError, match=f"{path}: .*{message}"):
        read_image(site + path)


@pytest.mark.parametrize("path", ["/sized", "/unsized"])
def test_download_size_limit(site, path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_BYTES", len(PNG) - 1)
    with pytest.raises(ImageError, match="over the limit"):
        read_image(site + path)


@pytest.mark.parametrize("path", ["/slow-headers", "/slow-body"])
def test_download_time_limit_covers_a_trickle(site, path, monkeypatch):
    monkeypatch.setattr(sources, "DOWNLOAD_SECONDS", 0.2)
    with pytest.raises(ImageError, match="took over"):
        read_image(site + path)


@pytest.mark.posix
def test_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    Thread(target=pipe.write_bytes, args=(PNG,), daemon=True).start()
    assert np.array_equal(read_image(pipe), PICTURE)


def test_file_size_limit(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(sources.MAX_FILE_BYTES + 1)
    with pytest.raises(ImageError, match="limit of 1024 MB"):
        read_image(file.name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cat.png", r"cat\.png: there is no such file"),
        ("two\nlines", r"two\\nlines"),
        (".", "folder"),
        ("a\0b", "not a valid path"),
        ("x" * 5000, "too long" if os.name == "posix" else "Check the path"),
    ],
    ids=range(5),
)
def test_bad_path(tmp_path, name, message):
    with pytest.raises(ImageError, match=message) as caught:
        read_image(tmp_path / name)
    assert len(str(caught.value)) < 400
