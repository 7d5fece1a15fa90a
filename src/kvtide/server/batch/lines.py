"""The lines of a batch's input and output, as OpenAI's format has them."""

from collections.abc import Iterator
from functools import partial
from io import IncrementalNewlineDecoder
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
import webencodings
from xxhash import xxh3_128_hexdigest

from kvtide.server.apis import anthropic, responses
from kvtide.server.apis.openai import chat, completions
from kvtide.server.http.body import Fields
from kvtide.server.http.errors import Problem
from kvtide.server.reply import Job
from kvtide.server.service import Service, Translate
from kvtide.support.errors import InvalidRequestError, KvtideError

ROW_START = b'{"id":"batch_req_'
_ROUTES: dict[str, Translate[Job]] = {
    "/v1/chat/completions": chat.translate,
    "/v1/completions": completions.translate,
    "/v1/responses": responses.translate,
    "/v1/messages": anthropic.translate,
}


class Line(NamedTuple):
    number: int
    id: str  # of its row
    custom_id: str | None
    text: bytes


class _Call(Fields):
    custom_id: str
    method: Literal["POST", "post"] = "POST"
    url: str
    body: dict[str, Any]


def read_lines(path: Path, limit: float) -> Iterator[tuple[int, bytes]]:
    """Those that are not empty, in UTF-8, with their numbers. One that passes the limit is cut off soon after it."""
    number, line, newlines = 0, bytearray(), IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        texts, _ = webencodings.iter_decode(iter(partial(file.read, 2**16), b""), "utf-8", "surrogateescape")
        try:
            for text in chain(texts, ["\n"]):
                *ends, rest = newlines.decode(text).encode(errors="surrogateescape").split(b"\n")
                for end in ends:
                    number += 1
                    if whole := bytes(line + end).strip():
                        yield number, whole
                    line.clear()
                if len(line) <= limit:
                    line += rest
        except UnicodeError as error:
            raise KvtideError(f"{path} is not text after line {number}; save it as UTF-8") from error


def row_id(model: str, text: bytes) -> str:
    """It ties a row to what it answers, wherever that line stands. So a batch needs no other record to resume from."""
    return f"batch_req_v1_{xxh3_128_hexdigest(orjson.dumps(model) + text)}"


def translate(service: Service, line: dict[str, Any]) -> Job:
    call = _Call.read(line)
    if call.url not in _ROUTES:
        raise InvalidRequestError(f"url must be one of {', '.join(_ROUTES)}, not {call.url[:200]!r}", "url")
    return _ROUTES[call.url](service, call.body | {"stream": False}, "")


def answer_row(line: Line, body: bytes) -> bytes:
    return _row(line, 200, orjson.Fragment(body), None)


def error_row(line: Line, problem: Problem) -> bytes:
    """OpenAI has the cause in `response`, and vLLM in `error`."""
    body = orjson.loads(problem.response().body)
    error = body["error"] | {"message": f"line {line.number}: {body['error']['message']}", "line": line.number}
    return _row(line, problem.status, body, error)


def _row(line: Line, status: int, body: object, error: object) -> bytes:
    response = {"status_code": status, "request_id": line.id, "body": body}
    return orjson.dumps({"id": line.id, "custom_id": line.custom_id, "response": response, "error": error})
