"""The OpenAPI document. Routes read their own bodies, so FastAPI must be told what those are."""

from collections.abc import Mapping
from typing import Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from vlm_pipeline import __version__
from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.guard import OPEN_PATHS

_SCHEMAS = "#/components/schemas/{model}"
_DESCRIPTION = (
    "Answers about images, with the text and fields of documents, embeddings and search. "
    "Replies whose shape is not given here are those of OpenAI's, Ollama's or llama.cpp's API."
)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


class OllamaErrorReply(BaseModel):
    error: str


def openapi_document(app: FastAPI, bodies: Mapping[str, type[BaseModel]], needs_key: bool) -> Json:
    """Describe the application's routes. `bodies` has what each POST route takes, by its path."""
    document = get_openapi(title="vlm", version=__version__, description=_DESCRIPTION, routes=app.routes)
    mode: Literal["validation"] = "validation"
    models: list[type[BaseModel]] = [*bodies.values(), ErrorReply, OllamaErrorReply]
    references, schemas = models_json_schema([(model, mode) for model in models], ref_template=_SCHEMAS)
    components = document["components"]
    components["schemas"] |= schemas["$defs"]

    def content(model: type[BaseModel]) -> Json:
        return {"content": {"application/json": {"schema": references[model, mode]}}}

    for path, operations in document["paths"].items():
        failure = content(OllamaErrorReply if path.startswith("/api/") else ErrorReply)
        for method, operation in operations.items():
            operation["responses"]["default"] = {"description": "An error, with its cause and remedy."} | failure
            if method == "post":
                operation["requestBody"] = {"required": True} | content(bodies[path])
            if needs_key and path not in OPEN_PATHS:
                operation["security"] = [{"key": []}]
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document
