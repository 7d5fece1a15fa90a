"""From a request's bytes to checked fields. Each limit is applied before the work that it bounds."""

import asyncio
import re
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import orjson
import webencodings
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request

from kvtide.support.errors import InvalidRequestError
from kvtide.support.sizes import format_size

# A larger body is parsed and tokenized on a worker thread, so that the streams of others keep flowing.
INLINE_BYTES = 4096
MEDIA = ("image", "audio", "video", "file", "document")  # in the type of a part that is no text
_SLICE_BYTES = 2**18
BODY_SECONDS = 120.0  # without a byte
_REASONS = {"missing": "is required", "extra_forbidden": "is not a known field; check its spelling, or leave it out"}

# As int8: +1 for an opening bracket, -1 for a closing one, 0 for a quote, 2 for a comma.
_STEPS = bytes.maketrans(b'[{]}",', b"\x01\x01\xff\xff\x00\x02")
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}",')
_HIGH, _LOW = rb"\\ud[89ab][0-9a-f]{2}", rb"\\ud[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW), re.IGNORECASE)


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
        raise InvalidRequestError(f"{field} {_REASONS.get(fault['type'], reason)}", field)


async def read_body(request: Request, max_bytes: int) -> bytes:
    declared = int(request.headers.get("content-length", 0))  # the HTTP parser has checked that it is a number
    parts, size = [], 0
    if declared <= max_bytes:
        try:
            async with asyncio.timeout(BODY_SECONDS) as deadline:
                async for part in request.stream():
                    parts.append(part)
                    size += len(part)
                    if size > max_bytes:
                        break
                    deadline.reschedule(asyncio.get_running_loop().time() + BODY_SECONDS)
        except TimeoutError:
            raise HTTPException(
                408, f"the request body stalled after {size:,} bytes", {"Connection": "close"}
            ) from None
    if max(declared, size) > max_bytes:
        message = f"the request body is larger than {format_size(max_bytes)} (--max-body-bytes)"
        raise InvalidRequestError(message, code="request_too_large")
    if not size and "upgrade" in request.headers:  # the HTTP parser takes the body for the new protocol's bytes
        raise InvalidRequestError("a request with an Upgrade header loses its body; set the client to HTTP/1.1")
    return b"".join(parts)


def parse_object(data: bytes, max_depth: int, max_values: int = 2**20, what: str = "request body") -> dict[str, Any]:
    """No string in the result holds a lone surrogate, and no number is NaN or infinite. Errors call the data `what`."""
    try:
        # `curl --data-binary @file` sends a file as it was saved: perhaps with a byte order mark, or as UTF-16.
        data = b"".join([text.encode() for text in webencodings.iter_decode(_slices(data), "utf-8", "strict")[0]])
        _check_shape(data, max_depth, max_values, what)
        body = _parse(data)
    except UnicodeError as error:
        raise InvalidRequestError(f"the {what} is not text; send JSON as UTF-8") from error
    except orjson.JSONDecodeError as error:
        # The parser's "line 1" would contradict the number of a batch's line.
        cause = str(error) if b"\n" in data else f"{error.msg}: column {error.colno}"
        raise InvalidRequestError(f"the {what} is not valid JSON: {cause}") from error
    if not isinstance(body, dict):
        raise InvalidRequestError(f"the {what} must be a JSON object")
    return body


def _slices(data: bytes) -> Iterator[bytes]:
    """Between two, other threads get the GIL."""
    return (data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))


def _check_shape(data: bytes, max_depth: int, max_values: int, what: str) -> None:
    """Parsing holds the GIL, and a value of two bytes becomes an object of sixty."""
    if len(data) <= max_values and data.count(b"[") + data.count(b"{") <= max_depth:
        return
    found, escape = [], b""
    for piece in _slices(data):
        unescaped = (escape + piece).replace(b"\\\\", b"")
        escape = b"\\" * unescaped.endswith(b"\\")
        found.append(unescaped.replace(b'\\"', b"").translate(_STEPS, _OTHER_BYTES))
    marks = np.frombuffer(b"".join(found), np.int8)
    marks = marks[~np.logical_xor.accumulate(marks == 0)]  # those outside strings
    brackets = marks[(marks & 1).view(bool)]
    if np.cumsum(brackets[: 2 * max_values], dtype=np.int32).max(initial=0) > max_depth:
        raise InvalidRequestError(f"the {what} nests deeper than {max_depth} levels (--max-json-depth)")
    if np.count_nonzero(marks > 0) > max_values:  # each value follows a comma or an opening bracket
        message = f"the {what} holds more than {max_values:,} values (--max-json-values)"
        raise InvalidRequestError(message, code="request_too_large")


def _parse(data: bytes) -> object:
    """JavaScript cuts strings between the halves of an emoji, and the half then stays in that chat's history."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    # With escaped backslashes respelled, each backslash that is left begins an escape.
    return orjson.loads(_LONE_SURROGATE.sub(rb"\\ufffd", data.replace(rb"\\", rb"\u005c")))
