import openai
import pytest

from tests.ui.server.serving import CHAT, error_of, question, text_of
from vlm_pipeline.errors import InputError
from vlm_pipeline.ui.server.settings import ServerOptions

PAGE = "http://page.example:3000"


def test_api_key(serve):
    server = serve(api_key="sesame")
    for header in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"):
        for path in ("/v1/models", "/api/tags", "/props", "/metrics"):
            assert "API key" in error_of(server.get(path, headers={"Authorization": header}), 401)
    assert [server.get(path).status_code for path in ("/", "/health", "/readyz")] == [200] * 3
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame") as client:
        assert client.chat.completions.create(**question("hi")).choices[0].message.content == "hi"
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").chat.completions.create(**question("hi"))


@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost:3000"])
def test_pages_cannot_call_it_even_without_a_preflight(server, origin):
    before = len(server.pipeline.decoder.requests)
    reply = server.post(CHAT, question("hi"), headers={"Origin": origin, "Content-Type": "text/plain"})
    assert "--allow-origin" in error_of(reply, 403)
    assert "access-control-allow-origin" not in reply.headers
    assert len(server.pipeline.decoder.requests) == before


def test_an_allowed_origin(serve):
    server = serve(allow_origin=(f"{PAGE}/",), api_key="sesame")
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = server.http.options(CHAT, headers={"Origin": PAGE, **asking})
    reply = server.post(CHAT, question("hi"), headers={"Origin": PAGE, "Authorization": "Bearer sesame"})
    assert (preflight.status_code, text_of(reply)) == (200, "hi")
    assert preflight.headers["access-control-allow-origin"] == reply.headers["access-control-allow-origin"] == PAGE
    error_of(server.get("/health", headers={"Origin": "http://other.example"}), 403)


def test_rebound_host_names(serve):
    server = serve(allow_host=("Proxy.Example",))
    for host in ("page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "[bad"):
        assert "--allow-host" in error_of(server.get("/v1/models", headers={"Host": host}), 403)
    for host in (
        "localhost:1",
        "LOCALHOST.",
        "[::1]:8000",
        "app.localhost",
        "host.docker.internal",
        "proxy.example:443",
    ):
        assert server.get("/v1/models", headers={"Host": host}).status_code == 200
    assert serve(on_loopback=False).get("/v1/models", headers={"Host": "nas.example"}).status_code == 200


@pytest.mark.parametrize(
    "flags", [{"api_key": ""}, {"api_key": "clé"}, {"allow_origin": ["localhost"]}, {"allow_host": ["http://a"]}]
)
def test_flags_that_could_never_match(flags):
    with pytest.raises(InputError):
        ServerOptions(**flags)
