"""Errors as HTTP replies, in the shape that each route's clients read."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from vlm_pipeline.errors import ContextOverflowError, ImageError, InputError, VlmError

log = logging.getLogger("vlm.server")
Json = dict[str, Any]


class RequestError(VlmError):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers

    @classmethod
    def of(cls, error: BaseException) -> "RequestError":
        if isinstance(error, cls):
            return error
        if isinstance(error, ContextOverflowError):
            return cls(
                400,
                "context_length_exceeded",
                f"The prompt takes {error.prompt_tokens} tokens but the context holds {error.context_length}, "
                "answer included. Send less text or fewer images, or raise the server's --max-context-len.",
            )
        if isinstance(error, InputError):
            return cls(400, "invalid_image" if isinstance(error, ImageError) else "invalid_request", str(error))
        if isinstance(error, VlmError):
            return cls(500, "model_failed", str(error))
        log.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "internal_error", f"The server failed with {type(error).__name__}. See its log.")

    def body(self, path: str) -> Json:
        if path.startswith("/api/"):
            return {"error": str(self)}
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status, self.headers)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a lone surrogate that UTF-8 cannot hold."""
    return Response(json.dumps(value), status, headers, "application/json")
