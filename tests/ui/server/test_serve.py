"""`vlm serve` as a process, with real weights and with the stand-in for RKLLM."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import ollama
import openai
import pytest

from tests.decoders.rkllm.stand_in import StandIn
from tests.encoders.exported import install_rknnlite
from tests.memory import resident_megabytes
from tests.ui.server.review import REVIEW_FORMAT, REVIEW_SCHEMA
from tests.ui.server.serving import (
    CHAT,
    PATIENCE,
    b64,
    error_of,
    image,
    question,
    text_of,
    vlm_serve,
    wait_until,
)
from vlm_pipeline.ui.server.protocols.embeddings import MAX_EMBEDDINGS


@pytest.fixture(scope="module")
def real(vlm_home):
    with vlm_serve("--model", "smolvlm-256m", "--threads", 1, "--max-context-len", 1200) as served:
        yield served


@pytest.fixture(scope="module")
def cat(samples):
    return (samples / "chelsea.png").read_bytes()


def test_both_clients_get_the_same_real_answer(real, cat):
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
        asked = question(image(cat, detail="low"), "What animal is this?", max_tokens=12)
        chunks = list(client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    with ollama.Client(real.url) as client:
        reply = client.generate("llava", "What animal is this?", images=[cat], options={"num_predict": 12})
    assert "cat" in text.lower() and "cat" in reply.response.lower()
    assert reply.prompt_eval_count == chunks[-1].usage.prompt_tokens > 64
    assert "Warning" not in real.said


def test_seed_and_stop(real):
    def tell(**fields):
        return text_of(real.chat("Tell a story.", temperature=1.5, max_tokens=8, **fields))

    tell(seed=-5)  # also fills the prefix cache, so that the rest do the same arithmetic
    story = tell(seed=1)
    assert story == tell(seed=1) != tell(seed=2)
    assert tell(seed=1, stop=" ") == story.split(" ")[0]


def test_real_logprobs_in_each_dialect(real):
    with openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
        (chat,) = client.chat.completions.create(
            **question("Hello", max_tokens=3), logprobs=True, top_logprobs=2
        ).choices
        raw = client.completions.create(model="any", prompt="One, two,", max_tokens=2, logprobs=2)
        pieces = client.completions.create(model="any", prompt=["One, two,"], max_tokens=2, stream=True)
        assert "".join(each.choices[0].text for each in pieces) == raw.choices[0].text == " three,"
        vectors = [
            each.embedding for each in client.embeddings.create(model="smolvlm-256m", input=["a cat", "tax"]).data
        ]
    assert openai.types.Completion.model_validate(raw.to_dict()).choices[0].logprobs.tokens == [" three", ","]
    assert "".join(each.token for each in chat.logprobs.content).strip() == chat.message.content
    with ollama.Client(real.url) as client:
        first = client.generate("any", "Hello", logprobs=True, top_logprobs=2, options={"num_predict": 3}).logprobs[0]
        assert client.embed("smolvlm-256m", "a cat").embeddings[0] == pytest.approx(vectors[0], abs=1e-3)
        assert client.embeddings("smolvlm-256m", "a cat").embedding == pytest.approx(vectors[0], abs=1e-3)
        assert client.embeddings("smolvlm-256m").embedding == []
    assert first.logprob == pytest.approx(chat.logprobs.content[0].top_logprobs[0].logprob, abs=0.05)


def test_real_choices_continuation_and_forced_calls(real, cat):
    seen = image(cat, detail="low")
    shares = real.chat(seen, "What animal is this?", guided_choice=["dog", "cat"]).json()["probabilities"]
    assert shares["cat"] > 0.9 > 0.1 > shares["dog"]
    begun = [*question(seen, "What is this?")["messages"], {"role": "assistant", "content": "The animal is a"}]
    assert text_of(real.post(CHAT, {"messages": begun, "continue_final_message": True, "max_tokens": 4})).startswith(
        " "
    )
    parameters = {
        "properties": {"animal": {"enum": ["dog", "cat"]}},
        "required": ["animal"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in ("log", "feed")]
    for choice in ("required", {"type": "function", "function": {"name": "feed"}}):
        (call,) = real.chat(seen, "Feed it.", tools=tools, tool_choice=choice).json()["choices"][0]["message"][
            "tool_calls"
        ]
        jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)
    assert call["function"] == {"name": "feed", "arguments": '{"animal": "cat"}'}


@pytest.mark.linux
def test_huge_prompts_are_refused_before_they_take_memory(real):
    before = resident_megabytes(real.process.pid, peak=True)
    text = "".join(chr(0x4E00 + 7 * at % 20_000) for at in range(1_999_000))
    with ThreadPoolExecutor(3) as pool:
        assert all("context holds" in error_of(reply) for reply in pool.map(real.chat, [text] * 3))
    assert resident_megabytes(real.process.pid, peak=True) - before < 200


def test_frigate_search_embeddings(real, cat):
    marker = real.get("/props").json()["media_marker"]
    pictured = {"prompt_string": f"{marker}\n", "multimodal_data": [b64(cat)]}
    items = real.post("/embeddings", {"content": [{"prompt_string": "a cat"}, pictured, "a cat"]}).json()
    text, photo, again = (np.mean(item["embedding"], axis=0) for item in items)
    assert text.shape == photo.shape == (576,)
    assert text @ again == pytest.approx(1, abs=1e-3) and text @ photo < 0.99
    assert "only" in error_of(real.post("/embeddings", {"content": pictured | {"prompt_string": f"a {marker}"}}))
    assert str(MAX_EMBEDDINGS) in error_of(real.post("/embeddings", {"content": ["a"] * (MAX_EMBEDDINGS + 1)}))


@pytest.mark.full
def test_a_port_in_use_is_reported_before_the_model_is_loaded(run_vlm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_vlm("serve", "--model", "missing.gguf", "--port", taken.getsockname()[1])
    assert done.returncode == 2 and "--port" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("key", ["", "sesame"])
def test_a_warning_beyond_loopback_without_a_key(run_vlm, key):
    """The missing model ends it before it listens."""
    done = run_vlm("serve", "--model", "missing.gguf", "--host", "0.0.0.0", "--port", 0, env={"VLM_API_KEY": key})
    assert "missing.gguf" in done.stderr
    assert ("Add --api-key" in done.stderr) == (not key)


@pytest.mark.full
def test_frigate_review_with_frames_that_need_less_detail(real, cat):
    frames = [image(cat, detail="high")] * 6
    # Whether so small a model ever closes an unbounded list or number turns on the CPU's rounding.
    bounded = {name: REVIEW_SCHEMA["properties"][name] for name in ("title", "shortSummary", "potential_threat_level")}
    schema = REVIEW_SCHEMA | {"properties": bounded, "required": list(bounded)}
    wanted = REVIEW_FORMAT | {"json_schema": {"name": "review", "strict": True, "schema": schema}}
    reply = real.chat("Describe the scene as JSON.", *frames, response_format=wanted, repeat_penalty=1.05)
    jsonschema.validate(json.loads(text_of(reply)), schema)
    assert "lowered for 6 of 6 images" in reply.json()["notes"][0]
    assert "holds 1200" in error_of(real.chat(*[image(cat, detail="low")] * 20))


@pytest.mark.full
@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_on_rkllm(tmp_path, monkeypatch, samples, how, status):
    board = StandIn("1.3.1", tmp_path, monkeypatch)
    board.set_width(32)
    install_rknnlite(tmp_path, monkeypatch)
    files = ["--model", board.model, "--vision-encoder", board.file("v.rknn")]
    env = {"PYTHONPATH": str(tmp_path / "site"), "VLM_API_KEY": "sesame"}
    with vlm_serve(*files, "--family", "qwen3-vl", "--embedding-width", 8, **env) as server:
        error_of(server.chat("Hi"), 401)
        server.http.headers["Authorization"] = "Bearer sesame"
        with ThreadPoolExecutor(3) as pool:
            photo = image((samples / "rocket.jpg").read_bytes(), detail="high")
            replies = list(pool.map(lambda n: server.chat(f"{n}?", photo, seed=1), range(3)))
        assert [text_of(reply) for reply in replies] == ["A fine day."] * 3
        assert [note.split(" was")[0] for note in replies[0].json()["notes"]] == ["High detail", "`seed`"]
        assert "crashed" in error_of(server.chat("@segfault"), 500)
        assert text_of(server.chat("Again")) == "A fine day."
        assert len(server.post("/embeddings", {"content": "a cat"}).json()[0]["embedding"][0]) > 1
        wait_until(lambda: server.metric("vlm_requests_running") == 0)
        server.process.send_signal(how)
        assert "Traceback" not in server.process.communicate(timeout=PATIENCE)[1]
        assert server.process.returncode == status
    assert board.calls()[-1]["call"] == "destroy"


@pytest.mark.parametrize("order", [1, -1])
def test_each_tool_keeps_its_own_definitions(real, order):
    def tool(name, values):
        properties = {"a": {"$ref": "#/$defs/Value"}, "b": {"$ref": "#/properties/a"}}
        parameters = {"properties": properties, "required": ["a", "b"], "additionalProperties": False}
        parameters |= {"$defs": {"Value": {"enum": values}}, "$schema": "http://json-schema.org/draft-07/schema#"}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    values = {"first": [1], "second": ["two"]}
    reply = real.chat("Go.", tools=[tool(*each) for each in values.items()][::order], tool_choice="required")
    (call,) = reply.json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == dict.fromkeys("ab", *values[call["function"]["name"]])


def test_the_real_log_is_escaped(real):
    real.chat("hi", max_tokens=1, **{"\x1b[2J\nFAKE": 1})
    assert r"`\x1b[2J\nFAKE` was not applied" in next(line for line in real.process.stderr if "[2J" in line)
