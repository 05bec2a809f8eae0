import base64
import json

import openai
import pytest

from tests.scripted import VIEW_TOKENS, scripted_pipeline
from tests.ui.server.serving import BLUE, CHAT, GREEN, RED, b64, error_of, image, picture, question, text_of
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.ui.server.pictures import MAX_IMAGES
from vlm_pipeline.ui.server.settings import RequestDefaults


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def test_models(client, server):
    assert [model.id for model in client.models.list()] == ["scripted"]
    assert client.models.retrieve("org/other").max_model_len == 512
    assert server.get("/models").json() == server.get("/v1/models").json()


def test_a_completion_is_valid_and_counts_image_tokens(client):
    raw = client.chat.completions.with_raw_response.create(**question("what is", image(picture(RED), detail="low")))
    reply = openai.types.chat.ChatCompletion.model_validate_json(raw.text)
    (choice,) = reply.choices
    assert (reply.model, choice.message.content, choice.finish_reason) == ("scripted", "255,0,0 what is", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 3, 9)


def test_a_stream_adds_up_to_the_completion(client):
    asked = question("a b c", max_tokens=2, stream_options={"include_usage": True})
    with client.chat.completions.stream(**asked) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        whole = stream.current_completion_snapshot
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "a b", "length")
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens, len(chunks)) == ([], 2, 4)


def test_errors_reach_the_client_as_its_own(client):
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*holds 512") as caught:
        client.chat.completions.create(**question("word " * 600), stream=True)
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.moderations.create(model="any", input="hi")


def test_failures_before_and_after_the_first_chunk(serve):
    def script(prompt, options):
        (word,) = prompt[0].parts
        if word == "late":
            yield "so far"
        raise {"refused": InputError("Not so."), "bug": KeyError("secret")}.get(word, VlmError("It broke."))

    server = serve(scripted_pipeline(script, batch_size=1))
    assert error_of(server.chat("refused", stream=True)) == "Not so."
    assert "secret" not in error_of(server.chat("bug"), 500)
    with client_of(server) as client, pytest.raises(openai.APIError, match="It broke"):
        stream = client.chat.completions.create(**question("late"), stream=True)
        assert next(stream).choices[0].delta.content == "so far"
        next(stream)
    lines = server.post("/api/generate", {"prompt": "late"}).text.splitlines()
    assert json.loads(lines[-1]) == {"error": "It broke."}
    assert server.metric("vlm_requests_total", status="500") == 3


def test_flags_are_defaults_that_requests_override(serve):
    generation = RequestDefaults(temperature=0.7, seed=3, stop=("x",), choices=("a",), max_new_tokens=9)
    server = serve(image_options=ImageOptions(detail="low"), generation=generation)
    assert server.chat(image(picture(RED), detail="auto"), seed=None).json()["usage"]["prompt_tokens"] == VIEW_TOKENS
    assert server.asked[1] == generation
    sent = {"temperature": 0, "top_p": 0.5, "frequency_penalty": 1, "stop": "END"}
    special = {"seed": -1, "top_k": -1, "max_tokens": -1, "response_format": {"type": "json_object"}}
    reply = server.chat(image(picture(RED), detail="high"), **sent, **special)
    assert reply.json()["usage"]["prompt_tokens"] == 3 * VIEW_TOKENS
    assert server.asked[1] == RequestDefaults(**sent, schema={"type": "object"})


def test_a_schema_beside_json_object_is_used(server):
    schema = {"type": "array"}
    server.chat("[]", response_format={"type": "json_object"}, json_schema=schema)
    assert server.asked[1].schema == schema


def test_a_question_in_the_other_routes_field_is_refused(server):
    assert "`prompt`" in error_of(server.post("/api/chat", {"prompt": "what", "images": [b64(picture(RED))]}))
    assert "`messages`" in error_of(server.post("/api/generate", {"prompt": "what", **question("hi")}))


def test_a_cut_off_schema_answer_is_not_a_server_error(server):
    reply = server.chat("a b c", max_tokens=1, response_format={"type": "json_object"})
    assert "cut off" in error_of(reply, 422)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages: Field required"),
        ({"messages": []}, "nothing to answer"),
        ({"messages": ["hi"]}, "messages.0: Input should be an object"),
        ({"messages": [{"role": "wizard"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": 3}]}, "should be a list"),
        (question({"type": "input_audio"}), "content.0.type"),
        (question({"type": "image_url"}), "no `image_url`"),
        (question(image(picture(RED), detail="huge")), "detail"),
        (question(image(picture(RED)), image(picture(RED)[:50])), "Image 2"),
        (question(image("data:image/png;base64,")), "empty"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "cannot be 0"),
        ({"images": [b64(picture(RED))]}, "does not read `images`"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "json_schema.schema"),
        ({"n": 2}, "`n`"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice"),
        ({"top_logprobs": 99}, "logprobs"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "both shape"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
        ({"continue_final_message": True}, "assistant's text"),
        ({"grammar": "root ::= 'a'"}, "grammar"),
    ],
)
def test_bad_requests_fail_before_the_stream(server, fields, cause):
    assert cause in error_of(server.post(CHAT, question("hi", stream=True) | fields))


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_bodies_that_are_not_json_objects(server, body):
    assert "JSON" in error_of(server.http.post(CHAT, content=body))


def test_no_request_reads_a_local_file(server, tmp_path):
    (photo := tmp_path / "a.png").write_bytes(picture(RED))
    (schema := tmp_path / "a.json").write_text('{"type": "object"}')
    before = len(server.pipeline.decoder.requests)
    for path in (str(photo), photo.as_uri(), f"data:,{photo}"):
        assert "reads no paths" in error_of(server.chat(image(path)))
        assert "reads no paths" in error_of(server.post("/api/generate", {"images": [path]}))
    wanted = {"type": "json_schema", "json_schema": {"schema": str(schema)}}
    assert "an object" in error_of(server.chat("hi", response_format=wanted))
    assert "an object" in error_of(server.chat("hi", json_schema=str(schema)))
    assert "an object" in error_of(server.post("/api/generate", {"prompt": "hi", "format": str(schema)}))
    assert "vlm pull" in error_of(server.post("/api/pull", {"model": "other"}), 404)
    assert len(server.pipeline.decoder.requests) == before


def test_every_spelling_of_an_image(server):
    data = picture((255, 250, 254), format="BMP")
    plain = b64(data)
    assert "+" in plain or "/" in plain
    wrapped, url_safe = base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")
    escaped = "DATA:;base64," + plain.replace("/", "%2F")
    for part in (*map(image, (plain, wrapped, url_safe, escaped)), {"type": "image_url", "image_url": plain}):
        assert text_of(server.chat(part)) == "255,250,254"


def test_every_page_is_shown_and_counted(server):
    pages = picture(RED, GREEN, BLUE, format="TIFF")
    assert text_of(server.chat(image(pages))) == "255,0,0 0,255,0 0,0,255"
    pdf = {"type": "file", "file": {"file_data": b64(picture(RED, BLUE, format="PDF"))}}
    assert len(text_of(server.chat(pdf)).split()) == 2
    one = image(picture(RED), detail="low")
    assert f"{MAX_IMAGES + 1} images" in error_of(server.chat(*[one] * (MAX_IMAGES + 1)))
    assert f"{MAX_IMAGES + 1} images" in error_of(server.chat(*[one] * (MAX_IMAGES - 2), image(pages)))


def test_odd_text_and_roles(server):
    call, shown = {"function": {"name": "look", "arguments": ""}}, {"name": "look", "arguments": {}}
    messages = [
        {"role": "developer", "content": "{rules}"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "猫\ud83d"},
    ]
    assert text_of(server.post(CHAT, {"messages": messages})) == f"{{rules}} {json.dumps(shown)} 猫\ud83d"
    assert [message.role for message in server.asked[0]] == ["system", "assistant", "tool"]
