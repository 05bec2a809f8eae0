"""Ollama's API."""

import asyncio
import hashlib
import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from time import perf_counter
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import BeforeValidator
from starlette.responses import Response

from vlm_pipeline import __version__
from vlm_pipeline.answers import Answer, Chunk
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import RawPrompt, ToolCall
from vlm_pipeline.ui.server.answering import (
    Question,
    ResponseFormat,
    answer,
    answering_model,
    assessment,
    logprob_entries,
    protocol_reason,
)
from vlm_pipeline.ui.server.failures import Json, json_response
from vlm_pipeline.ui.server.fitting import RequestMessage
from vlm_pipeline.ui.server.lifecycle import ModelRoute, read_short_json
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture
from vlm_pipeline.ui.server.protocols.fields import ANY_OBJECT, BaseMessage, Body, SamplingFields
from vlm_pipeline.ui.server.service import AdmittedRequest, Service
from vlm_pipeline.ui.server.tools import Tools, calls_of

API_VERSION = "0.9.0"  # clients compare this with Ollama's releases, and parse it as dotted integers
_LEVELS = ("minimal", "low", "medium", "high", "max")  # of thinking; each turns it on
NEVER = "2999-01-01T00:00:00Z"
_DETAILS = {"family": "vlm", "families": ["vlm"]}
_DETAILS |= dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")


def _schema(given: Any) -> Any:
    """Any other string fails as not being an object; it could name a file."""
    return ANY_OBJECT if given == "json" else given or None


class OllamaOptions(SamplingFields):
    num_predict: int | None = None
    num_ctx: int | None = None


class OllamaMessage(BaseMessage):
    content: str = ""
    images: tuple[str, ...] = ()


class ShowRequest(Body):
    model: str | None = None
    name: str | None = None  # as older clients call it


class BaseRequest(Body):
    model: str | None = None
    system: str = ""
    images: tuple[str, ...] = ()
    stream: bool = True
    format: Annotated[Json | None, BeforeValidator(_schema)] = None
    think: Annotated[bool | None, BeforeValidator(lambda level: level in _LEVELS or level)] = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: tuple[Json, ...] = ()
    options: OllamaOptions = OllamaOptions()
    num_predict: int | None = None  # where Open WebUI puts it

    def with_system(self, turns: list[RequestMessage]) -> list[RequestMessage]:
        said = RequestMessage("system", (self.system,))
        return [said, *turns] if self.system and turns and said not in turns else turns


class OllamaChatRequest(BaseRequest):
    misplaced = ("prompt",)

    messages: tuple[OllamaMessage, ...] = ()

    def question(self) -> list[RequestMessage]:
        # LLM Vision repeats a message's images at the top level.
        shown = {image for message in self.messages for image in message.images}
        turns = [message.turn(*map(Picture, message.images), message.content) for message in self.messages]
        if others := [Picture(image) for image in self.images if image not in shown]:
            asked = turns.pop().parts if turns and turns[-1].role == "user" else ()
            turns.append(RequestMessage("user", (*others, *asked)))
        return self.with_system(turns)


class GenerateRequest(BaseRequest):
    misplaced = ("messages",)

    prompt: str = ""
    raw: bool = False

    def question(self) -> list[RequestMessage] | RawPrompt:
        if self.raw and (self.images or self.system or self.tools):
            raise InputError("A raw prompt skips the template that places `images` and `system`. Leave `raw` out.")
        if self.raw and self.prompt:
            return RawPrompt(self.prompt)
        parts: tuple[str | Picture, ...] = (*map(Picture, self.images), *filter(None, [self.prompt]))
        return self.with_system([RequestMessage("user", parts)] if parts else [])


class OllamaFormat(ResponseFormat):
    media_type = "application/x-ndjson"
    trailer = ""

    def __init__(self, model: str, path: str) -> None:
        self.path = path
        self._model = model
        self._started = perf_counter()

    def frame(self, value: Json) -> str:
        return f"{json.dumps(value)}\n"

    def whole(self, answer: Answer) -> Json:
        everything = Chunk(answer.text, None, answer.thinking, answer.logprobs)
        return self.piece(everything, calls_of(answer)) | self._totals(answer)

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        yield self.piece(chunk)

    def ending(self, answer: Answer) -> Iterator[Json]:
        if calls := calls_of(answer):
            yield self.piece(Chunk(""), calls)
        yield self.piece(Chunk("")) | self._totals(answer)

    def piece(self, chunk: Chunk, calls: Sequence[ToolCall] = ()) -> Json:
        others: Json = {"thinking": chunk.thinking} if chunk.thinking else {}
        others |= {"tool_calls": [{"function": vars(call)} for call in calls]} if calls else {}
        said: Json = {"response": chunk.text, **others}
        if self.path == "/api/chat":
            said = {"message": {"role": "assistant", "content": chunk.text, **others}}
        logprobs = {"logprobs": logprob_entries(chunk.logprobs)} if chunk.logprobs else {}
        return {"model": self._model, "created_at": datetime.now(UTC).isoformat(), **said, **logprobs, "done": False}

    def _totals(self, answer: Answer) -> Json:
        spent = answer.timings
        return {
            "done": True,
            "done_reason": protocol_reason(answer),
            "total_duration": _nanoseconds(perf_counter() - self._started),
            "load_duration": 0,
            "prompt_eval_count": answer.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(spent.read + spent.encode + spent.prefill),
            "eval_count": answer.completion_tokens,
            "eval_duration": _nanoseconds(spent.decode),
            **assessment(answer),
        }


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    modified = datetime.fromtimestamp(service.started, UTC).isoformat()

    def entries(served: ServedModel) -> list[Json]:
        digest = hashlib.sha256(served.name.encode(errors="replace")).hexdigest()
        return [
            {"name": name, "model": name, "modified_at": modified, "size": 0, "digest": digest, "details": _DETAILS}
            for name in dict.fromkeys((served.name, *served.aliases))
        ]

    @router.get("/version")
    async def version() -> Json:
        return {"version": API_VERSION, "vlm_version": __version__}

    @router.get("/tags")
    def tags() -> Json:
        return {"models": [entry for served in service.menu.all() for entry in entries(served)]}

    @router.get("/ps")
    def loaded() -> Json:
        """List the models that are in memory now."""
        in_memory = service.pool.loaded()
        models = [
            entry | {"expires_at": NEVER, "size_vram": 0, "context_length": served.card.context_length}
            for served in service.menu.all()
            if served.options in in_memory
            for entry in entries(served)
        ]
        return {"models": models}

    @router.post("/show")
    async def show(request: Request) -> Json:
        asked = ShowRequest.read(await read_short_json(request))
        card = (await asyncio.to_thread(service.menu.find, asked.model or asked.name) or service.menu.default).card
        abilities = {"vision": card.has_vision, "tools": card.tool_format, "thinking": card.thinks}
        kind = "embedding" if card.is_search_model else "completion"
        return {
            "modified_at": modified,
            "details": _DETAILS,
            "model_info": {"general.architecture": "vlm", "vlm.context_length": card.context_length},
            "capabilities": [kind, *(name for name, has in abilities.items() if has)],
            **dict.fromkeys(("modelfile", "parameters", "template"), ""),
        }

    return router


async def _chat(admitted: AdmittedRequest, body: Json) -> Response:
    return await _reply(admitted, OllamaChatRequest.read(body), "/api/chat")


async def _generate(admitted: AdmittedRequest, body: Json) -> Response:
    return await _reply(admitted, GenerateRequest.read(body), "/api/generate")


async def _reply(admitted: AdmittedRequest, request: OllamaChatRequest | GenerateRequest, path: str) -> Response:
    served = await answering_model(admitted, request.model)
    given = request.options
    response_format, prompt = OllamaFormat(served.name, path), request.question()
    if not prompt:  # how clients load and unload a model
        return json_response(response_format.piece(Chunk("")) | {"done": True, "done_reason": "load"})
    notes = request.notes()
    if given.num_ctx not in (None, served.card.context_length):
        notes.append(f"`num_ctx` was not applied: the context is {served.card.context_length} tokens.")
    options = given.over_defaults(
        served,
        given.num_predict or request.num_predict or None,
        schema=request.format,
        enable_thinking=request.think,
        logprobs=request.top_logprobs if request.logprobs or request.top_logprobs else None,
    )
    tools = Tools.read(request.tools, "auto", True, served.card.tool_format, notes)
    return await answer(admitted, Question(served, prompt, options, notes, request.stream, tools), response_format)


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


ROUTES = [ModelRoute("/api/chat", _chat, OllamaChatRequest), ModelRoute("/api/generate", _generate, GenerateRequest)]
