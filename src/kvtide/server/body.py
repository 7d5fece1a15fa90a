"""From a request's bytes to checked fields. Each limit is applied before the work that it bounds."""

import json
from contextlib import suppress
from typing import Any, Self

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import Request

from kvtide.errors import InvalidRequestError
from kvtide.sizes import format_size

# As int8: +1 for an opening bracket, -1 for a closing one, 0 for a quote.
_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}"')


class Fields(BaseModel):
    """A JSON object of a request. A null is an absent field, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            fault = error.errors(include_input=False, include_url=False)[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise InvalidRequestError(f"{field} {'is required' if fault['type'] == 'missing' else reason}", field)


async def read_body(request: Request, max_bytes: int) -> bytes:
    declared = int(request.headers.get("content-length", 0))  # the HTTP parser has checked that it is a number
    parts, size = [], 0
    if declared <= max_bytes:
        async for part in request.stream():
            parts.append(part)
            size += len(part)
            if size > max_bytes:
                break
    if max(declared, size) > max_bytes:
        message = f"the request body is larger than {format_size(max_bytes)} (--max-body-bytes)"
        raise InvalidRequestError(message, code="request_too_large")
    if not size and "upgrade" in request.headers:  # the HTTP parser takes the body for the new protocol's bytes
        raise InvalidRequestError("a request with an Upgrade header loses its body; set the client to HTTP/1.1")
    return b"".join(parts)


def parse_object(data: bytes, max_depth: int) -> dict[str, Any]:
    """No string in the result holds a lone surrogate, and no number is NaN or infinite."""
    data = _as_utf8(data)
    if data.count(b"[") + data.count(b"{") > max_depth and _depth(data) > max_depth:
        raise InvalidRequestError(f"the request body nests deeper than {max_depth} levels (--max-json-depth)")
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" in error.msg and (field := _field_with_surrogate(data)):
            message = f"{field} is not valid Unicode: it holds a lone surrogate; send whole characters"
            raise InvalidRequestError(message, field) from error
        raise InvalidRequestError(f"the request body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise InvalidRequestError("the request body must be a JSON object")
    return body


def _as_utf8(data: bytes) -> bytes:
    """`curl --data-binary @file` sends a file as it was saved: perhaps with a byte order mark, or as UTF-16."""
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else data.decode(encoding).encode()
    except UnicodeError as error:
        raise InvalidRequestError("the request body is not text; send JSON as UTF-8") from error


def _depth(data: bytes) -> int:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(unescaped.translate(_STEPS, _OTHER_BYTES), np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    return int(np.cumsum(steps[~in_string], dtype=np.int16).max(initial=0))  # it wraps far beyond what orjson parses


def _field_with_surrogate(data: bytes) -> str | None:
    """orjson refuses a lone surrogate but cannot say where; the standard parser lets it through."""
    with suppress(ValueError, RecursionError, AttributeError):
        for name, value in json.loads(data).items():
            try:
                json.dumps([name, value], ensure_ascii=False).encode()
            except UnicodeEncodeError:
                return str(name.encode(errors="backslashreplace").decode())
    return None
