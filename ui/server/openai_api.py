"""OpenAI's chat completions, with the fields that llama.cpp adds to them."""

from collections.abc import Iterator
from time import time
from typing import Annotated, Literal
from uuid import uuid4

from fastapi import APIRouter
from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import Response

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import InputError
from vlm_pipeline.options.image import Detail
from vlm_pipeline.ui.server.answering import Question, answer, protocol_reason
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.fields import ANY_OBJECT, BaseMessage, Body, SamplingFields, check_unsupported
from vlm_pipeline.ui.server.lifecycle import ModelResponse
from vlm_pipeline.ui.server.pictures import Picture
from vlm_pipeline.ui.server.service import AdmittedRequest, Service

_DETAILS: dict[str, Detail] = {"low": "low", "high": "high", "original": "high"}


class ImageUrl(Body):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class File(Body):
    file_data: str


class Part(Body):
    type: Literal["text", "image_url", "file"]
    text: str | None = None
    image_url: Annotated[
        ImageUrl | None, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)
    ] = None
    file: File | None = None

    def content(self) -> str | Picture:
        match getattr(self, self.type):
            case ImageUrl(url=url, detail=detail):
                return Picture(url, _DETAILS.get(detail))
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
    images: tuple[str, ...] = ()  # Ollama's way, which some clients use on either route


class Schema(Body):
    value: Json | None = Field(default=None, alias="schema")  # never a string, which could name a file


class RequestedFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


class Switches(Body):
    include_usage: bool = False
    enable_thinking: bool | None = None


class ChatRequest(SamplingFields):
    misplaced = ("images", "prompt")

    messages: list[ChatMessage]
    stream: bool = False
    limit: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"))
    response_format: RequestedFormat = RequestedFormat()
    json_schema: Json | None = None
    stream_options: Switches = Switches()
    chat_template_kwargs: Switches = Switches()

    def wanted_schema(self) -> Json | None:
        wanted = self.response_format
        if wanted.type == "text":
            return self.json_schema
        given = (wanted.json_schema and wanted.json_schema.value, wanted.value, self.json_schema)
        schema = next((each for each in given if isinstance(each, dict)), None)
        if schema is None and wanted.type == "json_schema":
            raise InputError("`response_format` has no schema. Put it in `json_schema.schema`.")
        return ANY_OBJECT if schema is None else schema


class ChatCompletionFormat:
    path = "/v1/chat/completions"
    media_type = "text/event-stream"
    frame = "data: {}\n\n"
    trailer = "data: [DONE]\n\n"

    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time()), "model": model}
        self._include_usage = include_usage
        self._role: Json = {"role": "assistant"}  # in the first chunk only: clients join the deltas' strings

    def whole(self, answer: Answer) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": protocol_reason(answer)}
        return (
            self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(answer)} | _extras(answer)
        )

    def piece(self, text: str) -> Json:
        return self._chunk({"content": text}, None)

    def ending(self, answer: Answer) -> Iterator[Json]:
        last = self._chunk({}, protocol_reason(answer)) | _extras(answer)
        yield last
        if self._include_usage:
            yield last | {"choices": [], "usage": _usage(answer)}

    def _chunk(self, delta: Json, reason: str | None) -> Json:
        choice = {"index": 0, "delta": self._role | delta, "logprobs": None, "finish_reason": reason}
        self._role = {}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    model = {
        "id": service.name,
        "object": "model",
        "created": int(service.started),
        "owned_by": "vlm",
        "aliases": service.options.alias,
        "max_model_len": service.context_length,
        "meta": {"n_ctx": service.context_length},
        "architecture": {
            "input_modalities": ["text", "image"] if service.pipeline.vision else ["text"],
            "output_modalities": ["text"],
        },
    }

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @router.get("/models/{name:path}")
    async def describe_model() -> Json:
        return model

    @router.post("/chat/completions")
    async def chat() -> Response:
        return ModelResponse(service, _chat)

    return router


async def _chat(admitted: AdmittedRequest, body: Json) -> Response:
    request, notes = ChatRequest.read(body), check_unsupported(body)
    turns = [
        message.turn(*map(Picture, message.images), *(part.content() for part in message.content))
        for message in request.messages
    ]
    thinking = request.chat_template_kwargs.enable_thinking
    options = request.over_defaults(admitted.service, request.limit, request.wanted_schema(), thinking)
    response_format = ChatCompletionFormat(admitted.service.name, request.stream_options.include_usage)
    return await answer(admitted, Question(turns, options, notes, request.stream), response_format)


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
    chosen = {} if answer.probability is None else {"probability": answer.probability}
    return {"timings": timings, "notes": answer.notes} | chosen
