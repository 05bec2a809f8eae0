"""The HTTP side: `/ask`, the guards, and the command's refusals."""

import logging
import socket
from urllib.parse import quote

import gradio_client
import httpx
import pytest
from gradio_client.exceptions import AppError

from tests.images.test_video import film
from tests.loopback_hub import serving_hub
from tests.ui.web.served import RED, Models, document, picture, serving, wait_until
from vlm_pipeline.errors import ModelError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.web import server
from vlm_pipeline.ui.web.guard import ONLY_UPLOADS
from vlm_pipeline.ui.web.settings import Site
from vlm_pipeline.ui.web.visitors import UPLOAD_LOST, UPLOADING

MAX_UPLOAD_BYTES = 100_000
UPLOAD = "Pictures, PDFs and videos"
LOGIN = ("ann", "secret")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "MAX_FILE_BYTES", MAX_UPLOAD_BYTES)
        with serving(Models(), tmp_path_factory.mktemp("home"), LOGIN, detail="low", system="Brief.") as url:
            yield url


class Browser(httpx.Client):
    def __init__(self, site):
        super().__init__(base_url=site, timeout=60, verify=False, trust_env=False)
        self.post("/login", data={"username": LOGIN[0], "password": LOGIN[1]}).raise_for_status()
        self.get("/")

    def upload(self, name, content, **query):
        return self.post("/gradio_api/upload", files={"files": (name, content)}, params=query)

    def file(self, path):
        return self.get(f"/gradio_api/file={quote(str(path))}")

    def event(self, name, *data, **headers):
        """Call the event of this name, or else that of the component which has this label."""
        config = self.get("/config").json()
        labels = {each["id"]: each["props"].get("label") for each in config["components"]}
        events = config["dependencies"]
        index = next(each["id"] for each in events if name in (each["api_name"], labels.get(each["targets"][0][0])))
        body = {"fn_index": index, "data": data, "session_hash": "any"}
        return self.post("/gradio_api/run/predict", json=body, headers=headers)


def as_file(path):
    return {"path": str(path), "meta": {"_type": "gradio.FileData"}}


def test_ask_is_the_one_endpoint(site, tmp_path):
    def ask(path):
        return client.predict(image=gradio_client.handle_file(path), question="What?", api_name="/ask")

    client = gradio_client.Client(site, auth=LOGIN, verbose=False, analytics_enabled=False)
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/ask"]
    assert ask(picture(tmp_path / "red.png", RED)) == "255,0,0 Brief. What?"
    assert "Brief." in ask(film(tmp_path / "clip.mp4"))
    assert ask(document(tmp_path / "doc.pdf", 0, 100)) == "0,0,0 100,100,100 Brief. What?"
    (tmp_path / "bad.png").write_text("no")
    with pytest.raises(AppError, match=r"^Cannot read bad\.png: it is not an image"):
        ask(tmp_path / "bad.png")
    client.close()


def test_a_visitor_neither_gets_nor_uses_anothers_file(site, tmp_path):
    ann, bob, content = Browser(site), Browser(site), picture(tmp_path / "red.png", RED).read_bytes()
    (hers,), (his,) = ann.upload("red.png", content).json(), bob.upload("red.png", content).json()
    assert ann.file(hers).content == bob.file(his).content == content
    assert ann.event(UPLOAD, [as_file(hers) | {"orig_name": "../A $5 red.png"}]).status_code == 200
    assert '"A $5 red.png"' in ann.event("draw", "Caption", "{}").text
    assert "red.png" not in bob.event("draw", "Caption", "{}").text
    own_record = his.rsplit("/", 3)[0] + "/work.json"
    for path in (hers, tmp_path / "red.png", own_record):
        assert bob.file(path).status_code == bob.event(UPLOAD, [as_file(path)]).status_code == 403
        assert bob.post("/gradio_api/call/ask", json={"data": [{"path": str(path)}, "What?"]}).status_code == 403
    bob.event(UPLOAD, [hers])
    assert "red.png" not in bob.event("draw", "Caption", "{}").text
    ann.get("/logout?all_session=false")
    ann.post("/login", data={"username": LOGIN[0], "password": LOGIN[1]})
    ann.get("/")
    assert ann.file(hers).status_code == 403 and "red.png" not in ann.event("draw", "Caption", "{}").text


def test_no_address_is_fetched(site):
    browser = Browser(site)
    with serving_hub() as other:
        address = f"{other.url}/picture.png"
        for refused in (
            browser.file(address),
            browser.event(UPLOAD, [as_file(address)]),
            browser.post("/gradio_api/call/ask", json={"data": [as_file(address), "What?"]}),
        ):
            assert (refused.status_code, refused.json()) == (403, {"error": ONLY_UPLOADS})
        assert browser.get(f"/gradio_api/proxy={address}").status_code == 403
        assert other.requests == []


def test_guards(site):
    browser = Browser(site)
    assert browser.get("/").headers["Content-Security-Policy"].startswith("default-src 'self'")
    assert browser.event("draw", "Chat", "{}", **{"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert browser.get("/gradio_api/deep_link?session_hash=any").status_code == 403
    assert [browser.upload("a.png", bytes(MAX_UPLOAD_BYTES + more)).status_code for more in (0, 1)] == [200, 413]
    browser.event("Add a folder", "/", **{"X-Forwarded-For": "192.0.2.1"})
    assert "only on the server&#x27;s own machine" in browser.event("draw", "Search", "{}").text


def test_a_broken_upload_concerns_only_its_tab_and_prints_no_traceback(site, caplog, monkeypatch):
    def is_shown(tab, notice):
        return notice in browser.event("draw", tab, "{}").text

    monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
    browser = Browser(site)
    assert not is_shown("Caption", UPLOADING)
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    headers = form | {"Host": "localhost", "Content-Length": 999}
    headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in browser.cookies.items())
    head = ["POST /gradio_api/upload?tab=Caption HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    with socket.create_connection(("127.0.0.1", browser.base_url.port)) as connection:
        connection.sendall("\r\n".join([*head, "", "--b"]).encode())
        wait_until(lambda: is_shown("Caption", UPLOADING))
    wait_until(lambda: is_shown("Caption", UPLOAD_LOST))
    assert not is_shown("Chat", UPLOAD_LOST)
    assert browser.upload("a.png", b"x", tab="Chat").status_code == 200
    assert is_shown("Caption", UPLOAD_LOST)
    assert browser.upload("a.png", b"x", tab="Caption").status_code == 200
    assert not is_shown("Caption", UPLOAD_LOST)
    assert browser.post("/gradio_api/upload", content=b"junk", headers=form).status_code == 400
    assert browser.post("/gradio_api/upload", data={"files": "text"}, files={"other": b"x"}).status_code == 400
    assert "in upload_file" not in caplog.text


def test_login(site):
    assert httpx.post(f"{site}/gradio_api/call/ask", json={"data": []}).status_code == 401
    assert httpx.post(f"{site}/gradio_api/upload", files={"files": ("a.png", b"")}).status_code == 401
    assert httpx.post(f"{site}/login", data={"username": "ann", "password": "wrong"}).status_code == 400


def test_a_start_up_model_that_cannot_load_ends_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path))
    monkeypatch.setenv("GRADIO_TEMP_DIR", "")
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(ModelError, match="Unknown model"):
        server.PageServer(Site(ModelOptions(model="nothing"), {}, None), listener, None).serve_page()


def test_auth_needs_a_name_and_a_password(run_vlm):
    refused = run_vlm("ui", "--auth", "ann")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "user:password" in refused.stderr
