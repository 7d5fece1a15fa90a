"""Gives every failure a status and a body in the shape of the API that was called."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from kvtide.support.errors import (
    DiskFullError,
    EngineDeadError,
    InvalidRequestError,
    KVRangeError,
    OverloadedError,
    StepMemoryError,
)

_STATUS_OF_CODE = {"invalid_api_key": 401, "model_not_found": 404, "request_too_large": 413}
_OPENAI_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = {**_OPENAI_KINDS, 404: "not_found_error", 413: "request_too_large"}
_MESSAGES, _RESPONSES = "/v1/messages", "/v1/responses"
_CLIENT_ROUTES = "/completions", "/messages", "/count_tokens", "/responses", "/models"

# Those that are no fault of the server's code, and so are answered without a traceback in the log.
EXPECTED = (
    InvalidRequestError,
    OverloadedError,
    DiskFullError,
    KVRangeError,
    StepMemoryError,
    EngineDeadError,
    HTTPException,
    ClientDisconnect,
)


class Problem(NamedTuple):
    status: int
    message: str
    field: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def response(self, path: str = "") -> Response:
        """`path` is the request's. It says which API the client speaks."""
        return Response(orjson.dumps(self._body(path)), self.status, self.headers, "application/json")

    def last_events(self, path: str) -> bytes:
        """End a broken stream so that its client raises: one that just ends is taken for complete."""
        body = self._body(path)
        if path.startswith(_MESSAGES):
            return named_event(body)
        if path.startswith(_RESPONSES):  # the reference has these fields at the top; the SDK raises for an `error`
            return named_event({**body["error"], "type": "error", **body})
        return b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(body)

    def _body(self, path: str) -> dict[str, Any]:
        message = self.message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
        if path.startswith(_MESSAGES):
            kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
            if self.code == "context_length_exceeded":  # agents shorten their history when they read these words
                message = f"prompt is too long: {message}"
            elif self.field and self.field not in message:  # this shape has no other place for it
                message = f"{self.field}: {message}"
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = _OPENAI_KINDS.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "param": self.field, "code": self.code}}


def named_event(event: dict[str, Any]) -> bytes:
    """A frame of a Messages or Responses stream."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))


def not_served(problem: Problem, method: str, path: str) -> Problem:
    """The base URL is to blame only outside /v1, or where a client's route follows the wrong beginning."""
    if problem.status == 404 and (not path.startswith("/v1/") or path.endswith(_CLIENT_ROUTES)):
        return problem
    message = f"this server does not serve {method} {path[:200]}; /openapi.json lists its routes"
    return problem._replace(message=message, code="unsupported_endpoint")


def describe(error: Exception) -> Problem:
    match error:
        case InvalidRequestError():
            status = _STATUS_OF_CODE.get(error.code or "", 400)
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            return Problem(status, str(error), error.field, error.code, headers)
        case OverloadedError():
            return Problem(429, f"{error}; try again shortly", code="rate_limit_exceeded", headers={"Retry-After": "1"})
        case DiskFullError():
            return Problem(507, str(error), code="insufficient_storage")
        case KVRangeError():  # OpenAI's and Anthropic's SDKs obey the header
            return Problem(500, str(error), code="kv_out_of_range", headers={"X-Should-Retry": "false"})
        case StepMemoryError():
            return Problem(503, str(error), code="out_of_memory", headers={"Retry-After": "1"})
        case EngineDeadError():
            return Problem(503, str(error), code="service_unavailable")
        case HTTPException(status_code=404):
            advice = "an OpenAI client's base URL should end in /v1, and an Anthropic client's should not"
            return Problem(404, f"there is no such route; {advice}", code="unknown_url")
        case HTTPException():
            return Problem(error.status_code, error.detail, headers=error.headers)
        case ClientDisconnect():
            return Problem(400, "the connection closed before the body was complete")
    return Problem(500, "the server failed on this request; its log has the cause")
