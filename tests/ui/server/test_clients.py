"""The requests of Frigate, LLM Vision and Open WebUI, as read from their source."""

import json

import ollama
import pytest

from tests.scripted import VIEW_TOKENS, scripted_pipeline
from tests.ui.server.review import REVIEW_FORMAT, REVIEW_SCHEMA
from tests.ui.server.serving import BLUE, CHAT, RED, b64, image, picture, question, text_of
from vlm_pipeline.tasks.extract import strategy
from vlm_pipeline.ui.server.settings import RequestDefaults

FRAME = picture((128, 128, 128), size=(320, 180), format="JPEG")
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]


@pytest.fixture(autouse=True)
def unchecked_echo(monkeypatch):
    """The scripted model repeats its prompt even under a schema, so there is no JSON to compare with the print."""
    monkeypatch.setattr(strategy, "_compared", lambda answer, *_: answer)


def events_of(response):
    assert "text/event-stream" in response.headers["content-type"]
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_frigate_openai_review_of_88_previews(server):
    assert server.get("/v1/models").json()["data"][0]["max_model_len"] == 512
    reply = server.chat("Review", *[image(FRAME, detail="low")] * 88, response_format=REVIEW_FORMAT)
    assert text_of(reply).split() == ["128,128,128"] * 88 + ["Review"]
    (message,), options = server.asked
    assert (message.parts[0], options.schema, reply.json()["notes"]) == ("Review", REVIEW_SCHEMA, [])


def test_frigate_ollama(server):
    sampling = {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3}
    with ollama.Client(server.url) as client:
        assert "thinking" not in client.show("qwen3-vl:4b").get("capabilities")
        reply = client.generate("qwen3-vl:4b", "Review", images=[FRAME] * 3, options=sampling, format=REVIEW_SCHEMA)
        assert (reply["response"], reply["done_reason"]) == ("128,128,128 " * 3 + "Review", "stop")
        assert server.asked[1] == RequestDefaults(**sampling, schema=REVIEW_SCHEMA)
        parts = client.chat("qwen3-vl:4b", [{"role": "user", "content": "hi"}], tools=TOOLS, stream=True)
        assert "".join(part.message.content for part in parts) == "hi"


def test_frigate_llamacpp_start_up(server):
    (model,) = server.get("/v1/models").json()["data"]
    assert (model["id"], model["aliases"], model["meta"]["n_ctx"]) == ("scripted", ["llava"], 512)
    assert "image" in model["architecture"]["input_modalities"]
    props = server.get("/props", params={"model": "llava"}).json()
    assert props == server.get("/upstream/org/llava/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["modalities"]["vision"]) == (512, True)
    assert not props["chat_template_caps"]["supports_tools"] and "enable_thinking" not in props["chat_template"]


def test_frigate_llamacpp_probe_then_review(server):
    bare, framed = (server.chat(".", *frames, max_tokens=1).json()["usage"] for frames in ([], [image(FRAME)]))
    assert framed["prompt_tokens"] - bare["prompt_tokens"] == 3 * VIEW_TOKENS
    provider = {
        "temperature": 0.7,
        "context_size": 8192,
        "slot_id": 0,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    reply = server.chat("Review", *[image(FRAME)] * 88, response_format=REVIEW_FORMAT, **provider)
    assert text_of(reply).count("128,128,128") == 88
    assert "lowered for 88 of 88" in reply.json()["notes"][-1]


def test_frigate_chat(server):
    fields = {"stream_options": {"include_usage": True}, "timings_per_token": True, "tool_choice": "auto"}
    *pieces, last = events_of(server.chat("who came", tools=TOOLS, stream=True, **fields))
    assert "".join(piece["choices"][0]["delta"].get("content", "") for piece in pieces) == "who came"
    assert last["usage"]["completion_tokens"] == last["timings"]["predicted_n"] == 2
    assert "`tools` was not applied" in last["notes"][-1]


@pytest.mark.parametrize(("model", "limit"), [("gpt-4o-mini", "max_completion_tokens"), ("llava", "max_tokens")])
def test_llm_vision_custom_openai_and_localai(server, model, limit):
    assert server.get("/readyz").status_code == 200
    assert text_of(server.chat("Hi", model=model)) == "Hi"
    body = question(
        "Image 1:", image(picture(RED)), "Who?", model=model, response_format=REVIEW_FORMAT, **{limit: 3000}
    )
    body["messages"][:0] = [
        {"role": "system", "content": "Rules"},
        *question("Memory", image(picture(BLUE)))["messages"],
    ]
    reply = server.post(CHAT, body, headers={"Authorization": "Bearer anything"})
    assert text_of(reply) == "0,0,255 255,0,0 Rules Memory Image 1: Who?"
    assert server.asked[1].max_new_tokens == 3000


def test_llm_vision_title_limit_is_clamped(server):
    reply = server.post(CHAT, {"messages": [{"role": "user", "content": "word " * 200}] * 2, "max_tokens": 4096}).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")
    assert "context of 512 tokens is full" in reply["notes"][0]


@pytest.mark.parametrize("keep_alive", [5, "5m"])
def test_llm_vision_ollama(server, keep_alive):
    assert server.get("/api/tags").status_code == 200
    frames = [b64(picture(RED))]
    body = {
        "model": "gemma3:4b",
        "messages": [
            {"role": "user", "content": "Who?", "images": frames},
            {"role": "user", "content": "Memory", "images": [b64(picture(BLUE))]},
        ],
        "prompt": [],
        "images": frames,
        "system": "Rules",
        "stream": False,
        "think": False,
        "keep_alive": keep_alive,
        "format": REVIEW_SCHEMA,
        "options": {"num_predict": 3000, "temperature": 0.5, "num_ctx": 2048},
    }
    reply = server.post("/api/chat", body).json()
    assert reply["message"]["content"] == "255,0,0 0,0,255 Rules Who? Memory"
    assert [note.split("`")[1] for note in reply["notes"]] == ["keep_alive", "num_ctx"]


def test_open_webui_openai(server):
    sampling = {"temperature": 0.8, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 0.5, "seed": 7, "stop": ["\n\n"]}
    extras = {"reasoning_effort": "medium", "logit_bias": {"1": 5}, "custom": {"key": 1}, "tools": TOOLS}
    events = events_of(server.chat("hi", image(picture(RED)), stream=True, max_tokens=1000, **sampling, **extras))
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == "255,0,0 hi"
    assert server.asked[1] == RequestDefaults(**sampling, max_new_tokens=1000)
    assert [note.split("`")[1] for note in events[-1]["notes"]] == ["logit_bias", "custom", "reasoning_effort", "tools"]


def test_open_webui_ollama_and_its_returning_images(serve):
    pipeline = scripted_pipeline()
    server = serve(pipeline)
    assert all(part.isdigit() for part in server.get("/api/version").json()["version"].split("."))
    assert {"model", "name"} <= server.get("/api/tags").json()["models"][0].keys()
    assert {"name", "expires_at"} <= server.get("/api/ps").json()["models"][0].keys()
    messages = [{"role": "user", "images": [b64(picture(RED))]}]
    fields = {"tools": TOOLS, "keep_alive": "5m", "num_predict": 50, "options": {"num_gpu": 1, "mirostat": 2}}
    for expected in ("255,0,0", "255,0,0 Red. More?"):
        lines = list(map(json.loads, server.post("/api/chat", {"messages": messages, **fields}).text.splitlines()))
        assert "".join(line["message"]["content"] for line in lines) == expected
        assert lines[-1]["done"] and lines[-1]["eval_duration"] > 0 and lines[-1]["prompt_eval_duration"] > 0
        messages += [{"role": "assistant", "content": "Red."}, {"role": "user", "content": "More?"}]
    assert server.asked[1] == RequestDefaults(max_new_tokens=50, mirostat=2)
    assert pipeline.vision.encoder.calls == 3  # the views of one image, once
