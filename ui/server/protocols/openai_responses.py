"""OpenAI's responses. Nothing is stored, so each request carries its whole conversation."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from time import time
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import BeforeValidator, Field

from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import ToolCall
from vlm_pipeline.ui.server.answering import Question, ResponseFormat, assessment, logprob_entries
from vlm_pipeline.ui.server.failures import Json, RequestError
from vlm_pipeline.ui.server.fitting import RequestMessage
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture
from vlm_pipeline.ui.server.protocols.fields import BaseMessage, Body, JsonOrItsText, thinking_asked
from vlm_pipeline.ui.server.protocols.openai_chat import DETAILS, DetailName
from vlm_pipeline.ui.server.protocols.shaping import RequestedFormat, ShapingFields
from vlm_pipeline.ui.server.tools import Tools, calls_of

_LOGPROBS = "message.output_text.logprobs"
_ROLES = {"function_call_output": "tool", "function_call": "assistant", "reasoning": "assistant"}


class InputPart(Body):
    labels = ("filename", "annotations", "logprobs", "parsed")

    type: Literal["input_text", "output_text", "reasoning_text", "refusal", "input_image", "input_file", "input_video"]
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    video_url: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    detail: DetailName = "auto"

    def content(self) -> str | Picture:
        if source := self.image_url or self.video_url or self.file_data or self.file_url:
            return Picture(source, DETAILS.get(self.detail), is_video=source == self.video_url)
        if (text := self.refusal or self.text) is None or self.type in ("input_image", "input_file", "input_video"):
            raise InputError(f"A content part of type {self.type} has no content. Send its text, or a data URI.")
        return text


Parts = Annotated[
    tuple[InputPart, ...],
    BeforeValidator(lambda text: [{"type": "input_text", "text": text}] if isinstance(text, str) else text),
]


class InputItem(BaseMessage):
    labels = ("id", "call_id", "status", "summary", "parsed_arguments")

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    content: Parts = ()
    output: Parts = ()
    name: str = ""
    arguments: JsonOrItsText = Field(default_factory=dict)


def _items(given: Any) -> Any:
    """Return the input as a list in which each item has a role."""
    if not isinstance(given, list):
        return [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [{"role": _ROLES.get(str(item.get("type")))} | item if isinstance(item, dict) else item for item in given]


class TextSettings(Body):
    format: RequestedFormat = RequestedFormat()


class ReasoningSettings(Body):
    effort: str | None = None


class ResponseRequest(ShapingFields):
    misplaced = ("messages", "images", "prompt")

    input: Annotated[list[InputItem], BeforeValidator(_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: int = 0
    include: tuple[str, ...] = ()

    def question(self, served: ServedModel) -> Question:
        notes = self.notes() + [
            f"`include` of {each[:80]} was not applied." for each in self.include[:9] if each != _LOGPROBS
        ]
        if self.text.format.type != "text":
            self.response_format = self.text.format
        options = self.over_defaults(
            served,
            self.limit if self.max_output_tokens is None else self.max_output_tokens,
            **self.shape(),
            enable_thinking=thinking_asked(served, "reasoning.effort", self.reasoning.effort, notes),
            logprobs=self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None,
        )
        tools = Tools.read(self.tools, self.tool_choice, self.parallel_tool_calls, served.card.tool_format, notes)
        return Question(served, self._turns(), options, notes, self.stream, tools)

    def reply_format(self, model: str) -> ResponseFormat:
        return ResponsesFormat(model, self)

    def _turns(self) -> list[RequestMessage]:
        turns = [RequestMessage("system", (self.instructions,))] if self.instructions else []
        for item in self.input:
            if item.type == "function_call":
                last = turns.pop() if turns and turns[-1].role == "assistant" else RequestMessage("assistant", ())
                turns.append(replace(last, calls=(*last.calls, ToolCall(item.name, item.arguments))))
            elif item.type != "reasoning":  # templates leave out earlier thoughts
                turns.append(item.turn(*(part.content() for part in (*item.content, *item.output))))
        return turns


class ResponsesFormat(ResponseFormat):
    """The output is up to three kinds of item, in this order: reasoning, a message, and function calls."""

    path = "/v1/responses"
    trailer = ""

    def __init__(self, model: str, request: ResponseRequest) -> None:
        self._id, self._numbers = uuid4().hex, count()
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time()), "model": model}
        self._head |= request.model_dump(
            include={"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"}
        )
        self._begun: list[str] = []  # the kinds of text item that a stream has opened
        self._thought = ""

    def frame(self, value: Json) -> str:
        return f"event: {value['type']}\n{super().frame(value | {'sequence_number': next(self._numbers)})}"

    def whole(self, answer: Answer) -> Json:
        output = [self._item("reasoning", answer.thinking)] if answer.thinking else []
        if answer.text or not calls_of(answer):
            output.append(self._item("message", answer.text, answer))
        for number, call in enumerate(calls_of(answer)):
            ids = {"id": f"fc_{self._id}{number}", "call_id": f"call_{self._id}{number}"}
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            output.append({"type": "function_call", **ids, "status": "completed", **function})
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        state: Json = {"status": "completed", "incomplete_details": None}
        if answer.finish_reason != "stop":
            state = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._head | state | {"output": output, "usage": usage, "error": None} | assessment(answer)

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.thinking:
            self._thought += chunk.thinking
            yield from self._begin("reasoning")
            yield self._event("reasoning_text.delta", "reasoning", delta=chunk.thinking)
        if chunk.text or chunk.logprobs:
            yield from self._begin("message")
            yield self._event(
                "output_text.delta", "message", delta=chunk.text, logprobs=logprob_entries(chunk.logprobs)
            )

    def ending(self, answer: Answer) -> Iterator[Json]:
        whole = self.whole(answer)
        if any(item["type"] == "message" for item in whole["output"]):
            yield from self._begin("message")
            yield from self._end(self._item("message", answer.text, answer))
        else:
            yield from self._end(self._item("reasoning", self._thought)) if self._begun else self._start()
        for at, item in enumerate(whole["output"]):
            if item["type"] == "function_call":
                place = {"item_id": item["id"], "output_index": at}
                function = {"name": item["name"], "arguments": item["arguments"]}
                empty = item | {"arguments": "", "status": "in_progress"}
                yield {"type": "response.output_item.added", "output_index": at, "item": empty}
                yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
                yield {"type": "response.function_call_arguments.done", **place, **function}
                yield {"type": "response.output_item.done", "output_index": at, "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}

    def failure(self, error: RequestError) -> Json:
        body = error.body(self.path)
        return {**body, **body["error"], "type": "error"}

    def _start(self) -> Iterator[Json]:
        for event in ("created", "in_progress"):
            yield {"type": f"response.{event}", "response": self._head | {"status": "in_progress", "output": []}}

    def _begin(self, kind: str) -> Iterator[Json]:
        if kind in self._begun:
            return
        yield from self._end(self._item("reasoning", self._thought)) if self._begun else self._start()
        self._begun.append(kind)
        item = self._item(kind, "")
        empty = item | {"content": [], "status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": len(self._begun) - 1, "item": empty}
        yield self._event("content_part.added", kind, part=item["content"][0])

    def _end(self, item: Json) -> Iterator[Json]:
        kind, (part,) = item["type"], item["content"]
        yield self._event(
            f"{part['type']}.done", kind, **{key: part[key] for key in ("text", "logprobs") if key in part}
        )
        yield self._event("content_part.done", kind, part=part)
        yield {"type": "response.output_item.done", "output_index": self._begun.index(kind), "item": item}

    def _event(self, name: str, kind: str, **fields: Any) -> Json:
        place = {"item_id": f"{kind}_{self._id}", "output_index": self._begun.index(kind), "content_index": 0}
        return {"type": f"response.{name}", **place, **fields}

    def _item(self, kind: str, text: str, answer: Answer | None = None) -> Json:
        is_cut = answer and answer.finish_reason != "stop"
        item = {"type": kind, "id": f"{kind}_{self._id}", "status": "incomplete" if is_cut else "completed"}
        if kind == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        logprobs = logprob_entries(answer.logprobs if answer else ())
        return item | {
            "role": "assistant",
            "content": [{"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}],
        }


ROUTE = ModelRoute(ResponsesFormat.path, ResponseRequest.respond, ResponseRequest)
