"""Responses, tools, thoughts and vLLM's fields, read by the clients' own types."""

import json
from dataclasses import replace

import ollama
import openai
import pydantic
import pytest

from tests.images.test_video import film
from tests.scripted import ScriptedDecoder, echo, scripted_pipeline
from tests.ui.server.serving import CHAT, RED, b64, error_of, picture, question, text_of
from vlm_pipeline.answers import Chunk
from vlm_pipeline.messages import ToolCall

PARAMETERS = {"type": "object", "properties": {"room": {"type": "string"}, "level": {"type": "integer"}}}
DIM = {"name": "dim", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": DIM}]
CALLS = {
    "json": 'Sure.\n<tool_call>\n{"name": "dim", "arguments": {"room": "12", "level": 3}}\n</tool_call>',
    "xml": "Sure.\n\n<tool_call>\n<function=dim>\n<parameter=room>\n12\n</parameter>\n"
    "<parameter=level>\n3\n</parameter>\n</function>\n</tool_call>",
}
ARGUMENTS = {"room": "12", "level": 3}


class ThinkingDecoder(ScriptedDecoder):
    thinks = True

    def _run(self, prompt, options, cancel, length):
        thought = "Hm." if options.enable_thinking else ""
        yield Chunk("", thinking=thought)
        for chunk in super()._run(prompt, options, cancel, length):
            yield replace(chunk, answer=chunk.answer and replace(chunk.answer, thinking=thought))


@pytest.fixture
def capable(serve):
    def start(script=echo, tool_format="json"):
        pipeline = scripted_pipeline()
        pipeline.decoder = ThinkingDecoder(script)
        pipeline.decoder.tool_format = tool_format
        server = serve(pipeline)
        return server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)

    return start


@pytest.mark.parametrize("form", CALLS)
def test_a_call_reaches_each_client_whole_and_streamed(capable, form):
    server, client = capable(lambda *_: CALLS[form], form)  # a character at a time
    (choice,) = client.chat.completions.create(**question("Dim it."), tools=TOOLS).choices
    with client.chat.completions.stream(**question("Dim it."), tools=TOOLS) as stream:
        (streamed,) = stream.get_final_completion().choices
    for each in (choice, streamed):
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content, call.function.name) == ("tool_calls", "Sure.", "dim")
        assert json.loads(call.function.arguments) == ARGUMENTS
    assert server.asked[0][-1].tools == tuple(TOOLS)
    with ollama.Client(server.url) as other:
        assert other.show("any").capabilities == ["completion", "vision", "tools", "thinking"]
        parts = other.chat("any", [{"role": "user", "content": "Dim it."}], tools=TOOLS, stream=True)
        assert [call.function.arguments for part in parts for call in part.message.tool_calls or ()] == [ARGUMENTS]
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    again = server.post(CHAT, {"messages": [*question("Dim it.")["messages"], choice.message.to_dict(), result]})
    assert (server.asked[0][1].calls, again.json()["notes"]) == ((ToolCall("dim", ARGUMENTS),), [])


def test_a_call_that_cannot_be_read_stays_in_the_text(capable):
    server, _ = capable(lambda *_: ['<tool_call>{"name": "other"}</tool_call>'])
    reply = server.chat("hi", tools=TOOLS)
    assert "other" in text_of(reply) and "cannot be read" in reply.json()["notes"][0]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_are_valid_with_thoughts_text_and_calls(capable, stream):
    server, client = capable(lambda *_: CALLS["json"])
    content = [{"type": "input_image", "image_url": f"data:image/png;base64,{b64(picture(RED))}", "detail": "low"}]
    asked = {"model": "any", "input": [{"role": "user", "content": content}], "instructions": "Rules"}
    asked |= {"tools": [{"type": "function", "strict": False, **DIM}], "reasoning": {"effort": "low"}}
    if stream:
        for event in client.responses.create(**asked, stream=True):
            pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event.to_dict())
        with client.responses.stream(**asked) as events:
            assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == "Sure."
            response = events.get_final_response()
    else:
        response = openai.types.responses.Response.model_validate(client.responses.create(**asked).to_dict())
    thought, _, call = response.output
    assert (thought.content[0].text, response.output_text, json.loads(call.arguments)) == ("Hm.", "Sure.", ARGUMENTS)
    history = [*asked["input"], *(item.to_dict() for item in response.output)]
    history.append({"type": "function_call_output", "call_id": call.call_id, "output": "Done"})
    assert server.post("/v1/responses", {"input": history}).json()["notes"] == []
    assert [(each.role, len(each.calls)) for each in server.asked[0]] == [("user", 0), ("assistant", 1), ("tool", 0)]


def test_responses_that_are_cut_or_refused(server):
    cut = server.post("/v1/responses", {"input": "a b c", "max_output_tokens": 1}).json()
    assert (cut["status"], cut["output"][0]["content"][0]["text"]) == ("incomplete", "a")
    assert "previous_response_id" in error_of(server.post("/v1/responses", {"input": "a", "previous_response_id": "1"}))


def test_thoughts_come_apart_from_the_answer(capable):
    server, _ = capable()
    for switch in ({"enable_thinking": True}, {"reasoning_effort": "high"}):
        message = server.chat("hi", **switch).json()["choices"][0]["message"]
        assert (message["content"], message["reasoning_content"]) == ("hi", "Hm.")
    reply = server.post("/api/generate", {"prompt": "{}", "think": "max", "format": "json", "stream": False}).json()
    assert (reply["response"], reply["thinking"]) == ("{}", "Hm.")


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"repetition_penalty": 1.2}, {"repeat_penalty": 1.2}),
        ({"guided_json": '{"type": "array"}'}, {"schema": {"type": "array"}}),
        ({"structured_outputs": {"json_object": True}}, {"schema": {"type": "object"}}),
        ({"structured_outputs": {"choice": ["a,b", "c"]}}, {"choices": ("a,b", "c")}),
        ({"guided_regex": "a+", "skip_special_tokens": False}, {"regex": "a+", "skip_special_token": False}),
    ],
)
def test_vllms_fields(server, fields, options):
    assert (server.chat("hi", **fields).json()["notes"], server.asked[1].changed()) == ([], options)


def test_every_unread_field_is_named(server):
    part = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}
    notes = server.chat(part, min_tokens=3, n=1, chat_template_kwargs={"mood": False}, enable_thinking=True).json()[
        "notes"
    ]
    names = {"min_tokens", "chat_template_kwargs.mood", "messages.content.cache_control", "enable_thinking"}
    assert {note.split("`")[1] for note in notes} == names


def test_refusal_and_video_parts(server, tmp_path):
    assert text_of(server.chat({"type": "refusal", "refusal": "No."})) == "No."
    video = {
        "type": "video_url",
        "video_url": {"url": f"data:video/mp4;base64,{b64(film(tmp_path / 'a.mp4').read_bytes())}"},
    }
    assert text_of(server.chat(video, "What?")).count("Frame at") == 8
    assert "Cannot read the video" in error_of(server.chat({"type": "video_url", "video_url": b64(b"#EXTM3U")}))


@pytest.mark.parametrize("key", ["$defs", "definitions"])
def test_definitions_that_are_no_object_are_refused(server, key):
    tools = [{"type": "function", "function": {"name": name, "parameters": {key: None}}} for name in "ab"]
    assert key in error_of(server.chat("hi", tools=tools, tool_choice="required"))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, question("hi")),
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/responses", {"input": "hi"}),
        ("/api/chat", {"messages": [{"role": "user", "content": "hi"}], "stream": False}),
        ("/api/generate", {"prompt": "hi", "stream": False}),
    ],
)
def test_without_a_token_limit_an_answer_runs_to_its_end(serve, path, body):
    server = serve(scripted_pipeline(lambda *_: [*"x" * 1500, "END"], context_length=2000))
    assert "x" * 1500 + "END" in server.post(path, body).text
