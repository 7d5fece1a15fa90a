"""Gives every failure a status and a body in OpenAI's shape."""

from collections.abc import Mapping
from typing import NamedTuple

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from kvtide.errors import EngineDeadError, InvalidRequestError, OverloadedError

_STATUS_OF_CODE = {"invalid_api_key": 401, "model_not_found": 404, "request_too_large": 413}

# Those that are no fault of the server's code, and so are answered without a traceback in the log.
EXPECTED = (InvalidRequestError, OverloadedError, EngineDeadError, HTTPException, ClientDisconnect)


class Problem(NamedTuple):
    status: int
    message: str
    field: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def json(self) -> bytes:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = self.message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
        return orjson.dumps({"error": {"message": message, "type": kind, "param": self.field, "code": self.code}})

    def response(self) -> Response:
        return Response(self.json(), self.status, self.headers, "application/json")


def describe(error: Exception) -> Problem:
    match error:
        case InvalidRequestError():
            status = _STATUS_OF_CODE.get(error.code or "", 400)
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            return Problem(status, str(error), error.field, error.code, headers)
        case OverloadedError():
            return Problem(429, f"{error}; try again shortly", code="rate_limit_exceeded", headers={"Retry-After": "1"})
        case EngineDeadError():
            return Problem(503, str(error), code="service_unavailable")
        case HTTPException(status_code=404):
            return Problem(404, "there is no such route; a client's base URL should end in /v1", code="unknown_url")
        case HTTPException():
            return Problem(error.status_code, error.detail, headers=error.headers)
        case ClientDisconnect():
            return Problem(400, "the connection closed before the body was complete")
    return Problem(500, "the server failed on this request; its log has the cause")
