"""The routes of llama.cpp's server that Frigate uses."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import numpy as np
from fastapi import APIRouter
from pydantic import BeforeValidator, Field
from starlette.responses import Response

from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.ui.server.failures import Json, json_response
from vlm_pipeline.ui.server.fields import Body, OneOrMany
from vlm_pipeline.ui.server.fitting import RequestImages
from vlm_pipeline.ui.server.lifecycle import ModelResponse
from vlm_pipeline.ui.server.pictures import Picture, load_files
from vlm_pipeline.ui.server.service import AdmittedRequest, Service

MEDIA_MARKER = "<__media__>"
MAX_EMBEDDINGS = 256  # in one request


class Item(Body):
    prompt_string: str
    multimodal_data: tuple[str, ...] = ()

    def content(self) -> str | Picture:
        if not self.multimodal_data:
            return self.prompt_string
        if len(self.multimodal_data) > 1 or self.prompt_string.strip() != MEDIA_MARKER:
            raise InputError(f"An embedding is of text or of one image. With an image, send only {MEDIA_MARKER}.")
        return Picture(self.multimodal_data[0], "low")


class EmbeddingsRequest(Body):
    content: Annotated[
        list[Annotated[Item, BeforeValidator(lambda item: {"prompt_string": item} if isinstance(item, str) else item)]],
        Field(min_length=1, max_length=MAX_EMBEDDINGS),
        OneOrMany,
    ]


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/props")
    @router.get("/upstream/{name:path}/props")
    async def properties() -> Json:
        return {
            "model_alias": service.name,
            "total_slots": service.pipeline.decoder.batch_size,
            "default_generation_settings": {"n_ctx": service.context_length},
            "modalities": {"vision": service.pipeline.vision is not None, "audio": False},
            "chat_template": "",
            "chat_template_caps": {"supports_tools": False},
            "media_marker": MEDIA_MARKER,
        }

    @router.post("/embeddings")
    async def embeddings() -> Response:
        return ModelResponse(service, _embeddings)

    return router


async def _embeddings(admitted: AdmittedRequest, body: Json) -> Response:
    items = [item.content() for item in EmbeddingsRequest.read(body).content]
    files = await load_files([item for item in items if isinstance(item, Picture)], admitted)
    vectors = [vector async for vector in admitted.service.run(lambda: _embed(admitted, items, files))]
    return json_response([{"index": index, "embedding": [vector]} for index, vector in enumerate(vectors)])


def _embed(
    admitted: AdmittedRequest, items: Sequence[str | Picture], files: Mapping[Picture, bytes]
) -> Iterator[list[float]]:
    """The mean of the decoder's last hidden layer, at unit length."""
    images = RequestImages(files, admitted)
    for item in items:
        admitted.raise_if_over()
        prompt = RawPrompt(item if isinstance(item, str) else _rows(admitted, images, item))
        mean = admitted.service.pipeline.decoder.forward(prompt, "hidden").mean(axis=0)
        yield (mean / (np.linalg.norm(mean) or 1)).tolist()


def _rows(admitted: AdmittedRequest, images: RequestImages, picture: Picture) -> Embeddings:
    return np.concatenate([admitted.service.pipeline.embed(image) for image in images.pages(picture)])
