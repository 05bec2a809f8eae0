"""Errors as HTTP replies, in the shape that each route's clients read."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from vlm_pipeline.errors import (
    ContextOverflowError,
    ImageError,
    IncompleteAnswerError,
    InputError,
    VlmError,
    WrongDocumentError,
    as_flag,
    as_keyword,
    spell,
)
from vlm_pipeline.options.fields import declared
from vlm_pipeline.options.generation import GenerationOptions

log = logging.getLogger("vlm.server")
Json = dict[str, Any]
_CODES = {
    ContextOverflowError: (400, "context_length_exceeded"),
    ImageError: (400, "invalid_image"),
    WrongDocumentError: (422, "wrong_document"),
    InputError: (400, "invalid_request"),
    IncompleteAnswerError: (422, "incomplete_answer"),  # clients retry a 5xx, and would miss the schema again
    VlmError: (500, "model_failed"),
}
_OPENAI_FIELDS = {
    "max_new_tokens": "max_tokens",
    "schema": "response_format",
    "choices": "guided_choice",
    "regex": "guided_regex",
}
_OPENAI_FIELDS |= {"answer_start": "continue_final_message", "skip_special_token": "skip_special_tokens"}
_OLLAMA_FIELDS = {"max_new_tokens": "num_predict", "schema": "format", "enable_thinking": "think"}
_OWN_FIELDS = {
    "/v1/read": ("pages", "prompt", "text_layer", "model"),
    "/v1/extract": ("pages", "prompt", "schema", "model"),
    "/v1/search": ("like", "limit"),
}


def in_request_terms(message: object, path: str) -> str:
    """An option that a request cannot set was given to `vlm serve`."""
    renamed = _OLLAMA_FIELDS if path.startswith("/api/") else _OPENAI_FIELDS
    if path.endswith("/responses"):
        renamed = renamed | {"max_new_tokens": "max_output_tokens", "schema": "text.format"}
    own_fields = _OWN_FIELDS.get(path, ())

    def as_field(option: str, value: str | None) -> str:
        if option in own_fields:
            return as_keyword(option, value)
        is_field = option in declared(GenerationOptions) or option == "detail"
        return as_keyword(renamed.get(option, option), value) if is_field else as_flag(option, value)

    return spell(message, as_field)


class RequestError(VlmError):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    @classmethod
    def of(cls, error: BaseException) -> "RequestError":
        if isinstance(error, cls):
            return error
        if isinstance(error, VlmError):
            return cls(*next(code for kind, code in _CODES.items() if isinstance(error, kind)), error.template)
        log.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "internal_error", f"The server failed with {type(error).__name__}. See its log.")

    def body(self, path: str) -> Json:
        if path.startswith("/api/"):
            return {"error": in_request_terms(self, path)}
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": in_request_terms(self, path), "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status, self.headers)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a lone surrogate that UTF-8 cannot hold."""
    return Response(json.dumps(value), status, headers, "application/json")
