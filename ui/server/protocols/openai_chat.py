"""OpenAI's chat completions, with the fields that llama.cpp and vLLM add to them."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import time
from typing import Annotated, Literal
from uuid import uuid4

from fastapi import APIRouter
from pydantic import BeforeValidator

from vlm_pipeline.answers import Answer, Chunk, TokenLogprob
from vlm_pipeline.errors import InputError
from vlm_pipeline.options.image import Detail
from vlm_pipeline.ui.server.answering import Question, ResponseFormat, assessment, logprob_entries, protocol_reason
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture
from vlm_pipeline.ui.server.protocols.fields import BaseMessage, Body, thinking_asked
from vlm_pipeline.ui.server.protocols.shaping import ShapingFields, Switches
from vlm_pipeline.ui.server.service import Service
from vlm_pipeline.ui.server.tools import Tools, calls_of

DETAILS: dict[str, Detail] = {"low": "low", "high": "high", "original": "high"}
DetailName = Literal["auto", "low", "high", "original"]


class Link(Body):
    url: str
    detail: DetailName = "auto"


class File(Body):
    labels = ("filename",)

    file_data: str


LinkOrUrl = Annotated[Link | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class Part(Body):
    type: Literal["text", "refusal", "image_url", "video_url", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: LinkOrUrl = None
    video_url: LinkOrUrl = None
    file: File | None = None

    def content(self) -> str | Picture:
        match getattr(self, self.type):
            case Link(url=url, detail=detail):
                return Picture(url, DETAILS.get(detail), is_video=self.type == "video_url")
            case File(file_data=data):
                return Picture(data)
            case str(text):
                return text
        raise InputError(f"A content part of type {self.type} has no `{self.type}` field. Add it.")


class ChatMessage(BaseMessage):
    content: Annotated[
        tuple[Part, ...],
        BeforeValidator(lambda text: [{"type": "text", "text": text}] if isinstance(text, str) else text),
    ] = ()
    refusal: str = ""
    images: tuple[str, ...] = ()  # Ollama's way, which some clients use on either route


class Prediction(Body):
    labels = ("type",)

    content: str | tuple[Part, ...]

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text or "" for part in self.content)


class ChatRequest(ShapingFields):
    misplaced = ("images", "prompt")

    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: tuple[Json, ...] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Switches = Switches()
    prediction: Prediction | None = None

    def question(self, served: ServedModel) -> Question:
        notes, start = self.notes(), None
        turns = [
            each.turn(*map(Picture, each.images), *(part.content() for part in each.content), each.refusal)
            for each in self.messages
        ]
        if self.continue_final_message:
            if not turns or turns[-1].role != "assistant" or not all(isinstance(part, str) for part in turns[-1].parts):
                raise InputError("`continue_final_message` needs the assistant's text as the last message. Add it.")
            start = "".join(map(str, turns.pop().parts))
        elif not self.add_generation_prompt:
            notes.append("`add_generation_prompt` was not applied: without `continue_final_message` a new turn begins.")
        switches = (
            thinking_asked(served, "reasoning_effort", self.reasoning_effort, notes),
            thinking_asked(served, "enable_thinking", self.enable_thinking, notes),
        )
        thinking = next(
            (each for each in (self.chat_template_kwargs.enable_thinking, *switches[::-1]) if each is not None), None
        )
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        options = self.over_defaults(
            served,
            self.limit,
            **self.shape(),
            enable_thinking=thinking,
            logprobs=logprobs,
            answer_start=start,
            draft=self.prediction and self.prediction.text(),
        )
        tools = Tools.read(self.tools, self.tool_choice, self.parallel_tool_calls, served.card.tool_format, notes)
        return Question(served, turns, options, notes, self.stream, tools)

    def reply_format(self, model: str) -> ResponseFormat:
        return ChatCompletionFormat(model, "chatcmpl", self.stream_options.include_usage)


class ChoicesFormat(ResponseFormat):
    """What the two kinds of completion share."""

    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, prefix: str, include_usage: bool) -> None:
        self._head = {"id": f"{prefix}-{uuid4().hex}", "created": int(time()), "model": model}
        self._include_usage = include_usage

    @abstractmethod
    def said(self, answer: Answer) -> Json:
        """The choice's text and log-probabilities."""

    @abstractmethod
    def newly_said(self, chunk: Chunk) -> Json: ...

    def whole(self, answer: Answer) -> Json:
        return self._wrap(self.whole_kind, self.said(answer), answer) | {"usage": _usage(answer)} | _extras(answer)

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        yield self._wrap(self.chunk_kind, self.newly_said(replace(chunk, answer=None)))

    def ending(self, answer: Answer) -> Iterator[Json]:
        last = self._wrap(self.chunk_kind, self.newly_said(Chunk("", answer)), answer) | _extras(answer)
        yield last
        if self._include_usage:
            yield last | {"choices": [], "usage": _usage(answer)}

    def _wrap(self, kind: str, said: Json, answer: Answer | None = None) -> Json:
        reason = answer and ("tool_calls" if calls_of(answer) else protocol_reason(answer))
        return self._head | {"object": kind, "choices": [{"index": 0, **said, "finish_reason": reason}]}


class ChatCompletionFormat(ChoicesFormat):
    path = "/v1/chat/completions"
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def said(self, answer: Answer) -> Json:
        text = answer.text or (None if calls_of(answer) else "")
        message = {"role": "assistant", "content": text, "refusal": None} | _thoughts(answer.thinking) | _calls(answer)
        return {"message": message, "logprobs": _logprobs(answer.logprobs)}

    def newly_said(self, chunk: Chunk) -> Json:
        # The role is in the first chunk only: clients join the deltas' strings.
        delta: Json = ({} if self._has_begun else {"role": "assistant"}) | _thoughts(chunk.thinking)
        delta |= {"content": chunk.text} if chunk.text else _calls(chunk.answer) if chunk.answer else {}
        self._has_begun = True
        return {"delta": delta, "logprobs": _logprobs(chunk.logprobs)}


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/models")
    def list_models() -> Json:
        """List the server's own model, then those in its store."""
        return {"object": "list", "data": [_listed(each, service.started) for each in service.menu.all()]}

    @router.get("/models/{name:path}")
    def describe_model(name: str) -> Json:
        return _listed(service.menu.find(name) or service.menu.default, service.started)

    return router


def _listed(served: ServedModel, created: float) -> Json:
    return {
        "id": served.name,
        "object": "model",
        "created": int(created),
        "owned_by": "vlm",
        "aliases": served.aliases,
        "max_model_len": served.card.context_length,
        "meta": {"n_ctx": served.card.context_length},
        "architecture": {
            "input_modalities": ["text", "image"] if served.card.has_vision else ["text"],
            "output_modalities": ["embeddings" if served.card.is_search_model else "text"],
        },
    }


def _thoughts(text: str) -> Json:
    """llama.cpp's name, and vLLM's."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _calls(answer: Answer) -> Json:
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in calls_of(answer)]
    calls = [
        {"index": index, "id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
    return {"tool_calls": calls} if calls else {}


def _logprobs(logprobs: Sequence[TokenLogprob]) -> Json | None:
    return {"content": logprob_entries(logprobs), "refusal": None} if logprobs else None


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }


def _extras(answer: Answer) -> Json:
    spent = answer.timings
    timings = {
        "prompt_n": answer.prompt_tokens,
        "prompt_ms": 1000 * (spent.encode + spent.prefill),
        "predicted_n": answer.completion_tokens,
        "predicted_ms": 1000 * spent.decode,
        # The first token comes with the prefill.
        "predicted_per_second": max(answer.completion_tokens - 1, 0) / spent.decode if spent.decode else 0.0,
    }
    return {"timings": timings} | assessment(answer)


ROUTE = ModelRoute(ChatCompletionFormat.path, ChatRequest.respond, ChatRequest)
