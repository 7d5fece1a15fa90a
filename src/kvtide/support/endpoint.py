"""The OpenAI-compatible server that a command's --url names. No proxy or redirect is followed with the key."""

import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlsplit

from kvtide.support.errors import InvalidRequestError, KvtideError, OverloadedError

_OTHER_SCHEME = "check that --url begins with https:// if the server has a certificate, and with http:// if not"
_ADVICE = {
    ssl.SSLCertVerificationError: "check --url, and set SSL_CERT_FILE to the certificate or its issuer's",
    ssl.SSLError: _OTHER_SCHEME,
    ConnectionResetError: f"see the server's log, and {_OTHER_SCHEME}",
    OSError: "start the server with `kvtide serve MODEL`, or check --url",
}


class Endpoint:
    def __init__(self, url: str, api_key: str | None, timeout_s: float | None = None) -> None:
        """`url` may lack its scheme and its /v1. `timeout_s` is the longest silence to wait through."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username is not None or parts.query:
            raise KvtideError(
                "--url must look like http://127.0.0.1:8000, with no password or query; keys go in --api-key"
            )
        if api_key and not api_key.isprintable():
            raise KvtideError("--api-key holds a line break or a control character; give the key alone")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self.root = f"{parts.scheme}://{parts.netloc}{path}/v1"
        self.headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.timeout_s = timeout_s

    def first_model(self) -> str:
        with self.call("/models") as response:
            return str(json.load(response)["data"][0]["id"])

    @contextmanager
    def call(self, route: str, body: object = None) -> Iterator[HTTPResponse]:
        """POST the body, or GET without one. A reply of the wrong shape is reported as the caller trips over it."""
        parts = urlsplit(url := self.root + route)
        connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(connect(parts.netloc, timeout=self.timeout_s)) as connection:
                connection.request(method, parts.path, data, {k: text.encode() for k, text in self.headers.items()})
                if (response := connection.getresponse()).status != 200:
                    raise _refusal(url, response.status, response.read())
                yield response
        except KvtideError:
            raise
        except TimeoutError:
            raise KvtideError(f"{url} did not answer in time; raise --timeout if the server is busy") from None
        except OSError as error:
            advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
            raise KvtideError(f"cannot reach {url} ({error.strerror or error}); {advice}") from error
        except (HTTPException, ValueError, LookupError, TypeError) as error:
            raise KvtideError(f"{url} does not answer as an OpenAI-compatible server does; check --url") from error


def _refusal(url: str, status: int, body: bytes) -> KvtideError:
    if status in (400, 413) or b"model_not_found" in body:
        return InvalidRequestError(error_message(body))
    if status == 429:
        return OverloadedError(error_message(body))
    advice = "check --api-key" if status in (401, 403) else "check --url and the server's log"
    return KvtideError(f"{url} answered HTTP {status} ({error_message(body)}); {advice}")


def error_message(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return printable(str(error["message"] if isinstance(error, dict) else error)[:400])
    except (ValueError, TypeError, LookupError, RecursionError):
        return printable(body[:400].decode(errors="replace"))


def printable(text: str) -> str:
    """Someone else's words, made safe for one line of a terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))
