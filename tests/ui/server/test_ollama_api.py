import ollama
import pytest

from tests.scripted import scripted_pipeline
from tests.ui.server.serving import BLUE, RED, b64, error_of, picture, running
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.models.resolver import display_name


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url) as client:
        yield client


def test_listings(client):
    assert [model.model for model in client.list().models] == ["scripted", "llava"]
    assert client.ps().models[0].context_length == 512
    assert client.show("anything").capabilities == ["completion", "vision"]


def test_chat_whole_and_streamed(client):
    messages = [{"role": "user", "content": "what is", "images": [picture(RED)]}]
    whole = client.chat("any", messages)
    assert (whole.message.content, whole.done, whole.done_reason) == ("255,0,0 what is", True, "stop")
    assert (whole.prompt_eval_count, whole.eval_count) == (14, 3)
    parts = list(client.chat("any", messages, stream=True, options={"num_predict": 2}))
    assert [(part.message.content, part.done) for part in parts] == [("255,0,0 what", False), ("", True)]
    assert parts[-1].done_reason == "length"


def test_generate(client, server):
    parts = client.generate("any", "hi", system="rules", images=[picture(BLUE)], stream=True, format="json", think=True)
    assert "".join(part.response for part in parts) == "0,0,255 rules hi"
    messages, options = server.asked
    assert [message.role for message in messages] == ["system", "user"]
    assert (options.schema, options.enable_thinking) == ({"type": "object"}, True)
    assert client.generate("any", "Once", raw=True, format="").response == "Once"
    assert server.asked[0] == RawPrompt("Once")


def test_an_empty_request_is_a_load(client):
    assert client.generate("any").done_reason == client.chat("any", keep_alive=0).done_reason == "load"


def test_errors(client, server):
    with pytest.raises(ollama.ResponseError, match="Image 1") as caught:
        list(client.generate("any", "hi", images=[b"not an image"], stream=True))
    assert caught.value.status_code == 400
    for fields in ({"raw": True, "images": ["AAAA"]}, {"suffix": "x"}, {"context": [1]}, {"options": [1]}):
        assert next(iter(fields)) in error_of(server.post("/api/generate", {"prompt": "hi", **fields}))


def test_an_image_given_only_at_the_top_level_is_shown(server):
    body = {"messages": [{"role": "user", "content": "hi"}], "images": [b64(picture(RED))], "stream": False}
    assert server.post("/api/chat", body).json()["message"]["content"] == "255,0,0 hi"


def test_a_text_model_in_a_file(tmp_path):
    (file := tmp_path / "tiny.gguf").touch()
    pipeline = scripted_pipeline()
    pipeline.name, pipeline.vision = display_name(str(file)), None
    with running(pipeline) as server:
        assert server.get("/api/tags").json()["models"][0]["name"] == "tiny"
        assert server.post("/api/show", {}).json()["capabilities"] == ["completion"]
        assert "no vision encoder" in error_of(server.post("/api/generate", {"images": [b64(picture(RED))]}))
