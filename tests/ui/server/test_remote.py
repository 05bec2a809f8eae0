"""Every name resolves through a table, and every address in it is this test's own server."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.scripted import scripted_pipeline
from tests.ui.server.serving import RED, error_of, image, picture, question, running, text_of, wait_until
from vlm_pipeline.images.download import MAX_REDIRECTS
from vlm_pipeline.ui.server import guard, pictures, service


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["Host"].partition(":")[0] + self.path)
        moves = {"/moved": "/red", "/loop": "/loop", "/to-file": "file:///red.png"}
        moves["/inward"] = f"http://inner.test:{self.server.server_port}/red"
        self.send_response(302 if self.path in moves else 404 if self.path == "/gone" else 200)
        self.send_header("Location", moves.get(self.path, ""))
        self.end_headers()
        with suppress(OSError):
            while self.path in ("/huge", "/slow"):
                self.wfile.write(b"x" * (1 << 16 if self.path == "/huge" else 1))
                time.sleep(0.002)
            self.wfile.write(picture(RED))
        self.server.ended = True

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.seen, site.lookups, site.ended = [], [], False
        site.link = lambda path, host="photos.test": image(f"http://{host}:{site.server_port}{path}")

        async def resolve(host):
            site.lookups.append(host)
            return ["127.0.0.1"]

        real = guard.is_public
        monkeypatch.setattr(guard, "resolve", resolve)
        monkeypatch.setattr(guard, "is_public", lambda address: site.lookups[-1] == "photos.test" or real(address))
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def fetching():
    with running(scripted_pipeline(), allow_remote_images=True) as server:
        yield server


def test_links_are_off_by_default(server, site):
    assert "--allow-remote-images" in error_of(server.chat(site.link("/red")))
    assert site.lookups == site.seen == []


def test_each_hop_is_looked_up_once_and_fetched_from_that_address(fetching, site):
    assert text_of(fetching.chat(site.link("/moved"))) == "255,0,0"
    assert (site.lookups, site.seen) == (["photos.test"] * 2, ["photos.test/moved", "photos.test/red"])


def test_private_addresses_are_refused_also_behind_a_redirect(fetching, site):
    for link in (site.link("/red", "inner.test"), site.link("/red", "127.0.0.1"), site.link("/inward")):
        assert "private address" in error_of(fetching.chat(link))
    assert site.seen == ["photos.test/inward"]


def test_failed_downloads(fetching, site, monkeypatch):
    assert "redirects more than" in error_of(fetching.chat(site.link("/loop")))
    assert len(site.seen) == MAX_REDIRECTS + 1
    assert "404" in error_of(fetching.chat(site.link("/gone")))
    assert "http or https" in error_of(fetching.chat(site.link("/to-file")))
    for link in ("http://", "http://photos.test:port/", "http://photos.test:99999/", "http://a\nb/"):
        assert "Image 1" in error_of(fetching.chat(image(link)))
    monkeypatch.setattr(service, "MAX_REQUEST_BYTES", 1 << 20)
    assert "1 MiB" in error_of(fetching.chat(site.link("/huge")), 413)
    monkeypatch.setattr(pictures, "DOWNLOAD_SECONDS", 0.1)
    assert "took over" in error_of(fetching.chat(site.link("/slow")))


def test_leaving_ends_a_download(fetching, site, monkeypatch):
    monkeypatch.setattr(pictures, "DOWNLOAD_SECONDS", 3600)
    with fetching.begin(question(site.link("/slow"))):
        wait_until(lambda: site.seen)
    wait_until(lambda: site.ended)


def test_which_addresses_count_as_public():
    """Only classified; nothing connects to these."""
    private = ["0.0.0.0", "10.1.2.3", "100.64.0.1", "127.9.9.9", "169.254.0.1", "192.168.0.1", "224.0.0.1", "::", "::1"]
    private += ["fc00::1", "fe80::1", "fec0::1", "ff0e::1", "::ffff:10.0.0.1", "2002:a00:1::", "64:ff9b::a00:1"]
    assert not any(map(guard.is_public, private))
    assert all(map(guard.is_public, ["11.22.33.44", "2600::1234"]))
