import base64

from tests.tasks.read.pages import JOINED, MORE, PROSE, pdf, scripted_reader, tagged, text
from tests.ui.server.serving import error_of

FILE = base64.b64encode(pdf(text(MORE, 200), text(PROSE, 200))).decode()


def test_a_document_is_read(serve):
    server = serve(scripted_reader(tagged("title", JOINED)).pipeline)
    said = server.post("/v1/read", {"file": FILE}).json()
    assert (said["markdown"], said["problems"]) == (f"{' '.join(MORE)}\n\n{JOINED}\n", [])
    said = server.post("/v1/read", {"file": FILE, "pages": 2, "text_layer": False, "format": "html", "dpi": 9}).json()
    assert f">{JOINED}</h1>" in said["html"] and said["blocks"][0]["page"] == 2 and "`dpi`" in said["notes"][0]
    assert "no page 3" in error_of(server.post("/v1/read", {"file": FILE, "pages": "3"}), 400)
    assert "reads no paths" in error_of(server.post("/v1/read", {"file": "a.pdf"}), 400)


def test_a_prediction_is_the_draft(server):
    assert server.chat("hi", prediction={"type": "content", "content": "hi there"}).json()["notes"] == []
    assert server.asked[1].draft == "hi there"
