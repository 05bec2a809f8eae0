"""The HTTP side: `/ask`, the guards, and the command's refusals."""

import socket

import gradio_client
import httpx
import pytest
from gradio_client.exceptions import AppError

from tests.ui.web.served import RED, Models, document, picture, serving
from vlm_pipeline.errors import ModelError
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.web import server
from vlm_pipeline.ui.web.models import ModelHost
from vlm_pipeline.ui.web.page import ONLY_UPLOADS
from vlm_pipeline.ui.web.settings import PageSettings

MAX_UPLOAD_BYTES = 10_000


@pytest.fixture(scope="module")
def site():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "MAX_FILE_BYTES", MAX_UPLOAD_BYTES)
        with serving(Models(), image_options=ImageOptions(detail="low"), system="Brief.") as url:
            yield url


def connect(url, **settings):
    return gradio_client.Client(url, verbose=False, analytics_enabled=False, **settings)


def test_ask_is_the_one_endpoint(site, tmp_path):
    def ask(path):
        return client.predict(image=gradio_client.handle_file(path), question="What?", api_name="/ask")

    client = connect(site)
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/ask"]
    assert ask(picture(tmp_path / "red.png", RED)) == "255,0,0 Brief. What?"
    assert ask(document(tmp_path / "doc.pdf", 0, 100)) == "0,0,0 100,100,100 Brief. What?"
    (tmp_path / "bad.png").write_text("no")
    with pytest.raises(AppError, match=r"^Cannot read bad\.png: it is not an image"):
        ask(tmp_path / "bad.png")
    with pytest.raises(AppError, match=ONLY_UPLOADS):
        ask(f"{site}/picture.png")
    client.close()


@pytest.mark.parametrize("marks", [{}, {"meta": {"_type": "gradio.FileData"}}])
def test_a_path_on_the_server_is_not_read(site, tmp_path, marks):
    path = picture(tmp_path / "red.png", RED)
    call = httpx.post(f"{site}/gradio_api/call/ask", json={"data": [{"path": str(path), **marks}, "What?"]})
    result = httpx.get(f"{site}/gradio_api/call/ask/{call.json()['event_id']}", timeout=30).text
    assert "event: error" in result and "255,0,0" not in result
    assert httpx.get(f"{site}/gradio_api/file={path}").status_code == 403


def test_guards(site):
    relayed = httpx.get(f"{site}/gradio_api/file={site}/picture.png")
    assert (relayed.status_code, relayed.text) == (403, ONLY_UPLOADS)
    assert httpx.get(site).headers["Content-Security-Policy"].startswith("default-src 'self'")
    assert httpx.get(site, headers={"Host": "elsewhere.test"}).status_code == 400
    for size, status in ((MAX_UPLOAD_BYTES, 200), (MAX_UPLOAD_BYTES + 1, 413)):
        assert httpx.post(f"{site}/gradio_api/upload", files={"files": ("a.png", bytes(size))}).status_code == status


def test_login(tmp_path):
    with serving(Models(), auth=("ann", "secret")) as url:
        assert httpx.post(f"{url}/gradio_api/call/ask", json={"data": []}).status_code == 401
        assert httpx.post(f"{url}/vlm/sync", json={}, headers={"X-Vlm-Page": "1"}).status_code == 401
        assert httpx.post(f"{url}/login", data={"username": "ann", "password": "wrong"}).status_code == 400
        client = connect(url, auth=("ann", "secret"))
        image = gradio_client.handle_file(picture(tmp_path / "red.png", RED))
        assert client.predict(image, "Hi", api_name="/ask") == "255,0,0 Hi"
        client.close()


def test_a_start_up_model_that_cannot_load_ends_the_server():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(ModelError, match="Unknown model"):
        server.PageServer(
            ModelHost(ModelOptions(model="nothing")), PageSettings(model="nothing"), listener, None
        ).serve_page()


def test_auth_needs_a_name_and_a_password(run_vlm):
    refused = run_vlm("ui", "--auth", "ann")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "user:password" in refused.stderr
