"""Embeddings, as llama.cpp's, OpenAI's and Ollama's clients ask for them."""

import asyncio
import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from vlm_pipeline.embedder import Embedder, unit_mean
from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import PromptImage, RawPrompt
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.ui.server.failures import Json, json_response
from vlm_pipeline.ui.server.fitting import RequestImages
from vlm_pipeline.ui.server.lifecycle import ModelRoute
from vlm_pipeline.ui.server.models import ServedModel
from vlm_pipeline.ui.server.pictures import Picture, load_files
from vlm_pipeline.ui.server.protocols.fields import Body, OneOrMany
from vlm_pipeline.ui.server.protocols.openai_completions import RawPrompts
from vlm_pipeline.ui.server.service import AdmittedRequest

MEDIA_MARKER = "<__media__>"
MAX_EMBEDDINGS = 256  # in one request
_HOW_MANY = Field(min_length=1, max_length=MAX_EMBEDDINGS)


class EmbeddedItem(Body):
    prompt_string: str
    multimodal_data: tuple[str, ...] = ()

    def content(self) -> str | Picture:
        if not self.multimodal_data:
            return self.prompt_string
        if len(self.multimodal_data) > 1 or self.prompt_string.strip() != MEDIA_MARKER:
            raise InputError(f"An embedding is of text or of one image. With an image, send only {MEDIA_MARKER}.")
        return Picture(self.multimodal_data[0], "low")


def _as_item(given: object) -> object:
    return {"prompt_string": given} if isinstance(given, str) else given


class LlamaCppRequest(Body):
    model: str | None = None
    content: Annotated[list[Annotated[EmbeddedItem, BeforeValidator(_as_item)]], _HOW_MANY, OneOrMany]


class InputRequest(Body):
    misplaced = ("images", "messages")

    model: str | None = None
    input: Annotated[RawPrompts, _HOW_MANY]
    encoding_format: Literal["float", "base64"] = "float"


class PromptRequest(Body):
    """The body of Ollama's older route."""

    misplaced = ("input", "images", "messages")

    model: str | None = None
    prompt: str = ""


Content = str | tuple[int, ...] | Picture


async def _llama_cpp(admitted: AdmittedRequest, body: Json) -> Response:
    if "input" in body:  # An OpenAI client whose base URL lacks /v1.
        return await _openai(admitted, body)
    request = LlamaCppRequest.read(body)
    notes = {"notes": unread} if (unread := request.notes()) else {}
    served = await _model(admitted, request.model)
    vectors, _ = await _vectors(admitted, served, [item.content() for item in request.content])
    return json_response([{"index": at, "embedding": [each.tolist()], **notes} for at, each in enumerate(vectors)])


async def _openai(admitted: AdmittedRequest, body: Json) -> Response:
    notes = (request := InputRequest.read(body)).notes()
    served = await _model(admitted, request.model)
    vectors, tokens = await _vectors(admitted, served, request.input)
    is_packed = request.encoding_format == "base64"
    written = [base64.b64encode(each.astype("<f4").data).decode() if is_packed else each.tolist() for each in vectors]
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": served.name, "data": data, "usage": usage, "notes": notes})


async def _ollama(admitted: AdmittedRequest, body: Json) -> Response:
    notes = (request := InputRequest.read(body)).notes()
    served = await _model(admitted, request.model)
    vectors, tokens = await _vectors(admitted, served, request.input)
    said = {"embeddings": [each.tolist() for each in vectors], "prompt_eval_count": tokens, "notes": notes}
    return json_response({"model": served.name} | said)


async def _older_ollama(admitted: AdmittedRequest, body: Json) -> Response:
    request = PromptRequest.read(body)
    notes = request.notes()
    served = await _model(admitted, request.model)
    if not request.prompt:  # how clients load a model
        return json_response({"embedding": [], "notes": notes})
    (vector,), _ = await _vectors(admitted, served, [request.prompt])
    return json_response({"embedding": vector.tolist(), "notes": notes})


async def _model(admitted: AdmittedRequest, name: str | None) -> ServedModel:
    return await asyncio.to_thread(admitted.service.menu.for_vectors, name)


async def _vectors(
    admitted: AdmittedRequest, served: ServedModel, items: Sequence[Content]
) -> tuple[list[Embeddings], int]:
    """And how many tokens they took."""
    files = await load_files([item for item in items if isinstance(item, Picture)], admitted)
    embedded = admitted.run(served.options, lambda models: _embed(admitted, served, models, items, files))
    results = [each async for each in embedded]
    return [vector for vector, _ in results], sum(tokens for _, tokens in results)


def _embed(
    admitted: AdmittedRequest,
    served: ServedModel,
    models: Models,
    items: Sequence[Content],
    files: Mapping[Picture, bytes],
) -> Iterator[tuple[Embeddings, int]]:
    images = RequestImages(files, admitted, served, models)
    for item in items:
        admitted.raise_if_over()
        rows = _rows(served.load(models), list(images.pages(item)) if isinstance(item, Picture) else item)
        yield unit_mean(rows), len(rows)


def _rows(model: Pipeline | Embedder, content: str | tuple[int, ...] | list[PromptImage]) -> Embeddings:
    """Return a row for each token. Only a search model's are made for comparing; others give their last layer."""
    if isinstance(model, Pipeline):
        prompt = np.concatenate([model.embed(page) for page in content]) if isinstance(content, list) else content
        return model.decoder.forward(RawPrompt(prompt), "hidden")
    if isinstance(content, tuple):
        raise InputError("A search model takes text or an image, and gives a vector. Send no token ids.")
    if isinstance(content, str):
        return model.text_tower.encode(content)
    return np.stack([model.embed_image(page) for page in content])


ROUTES = [
    ModelRoute("/embeddings", _llama_cpp, LlamaCppRequest),
    ModelRoute("/v1/embeddings", _openai, InputRequest),
    ModelRoute("/api/embed", _ollama, InputRequest),
    ModelRoute("/api/embeddings", _older_ollama, PromptRequest),
]
