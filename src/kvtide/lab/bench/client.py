"""Stream completions from an OpenAI-compatible server, at the least cost to a machine that may also be serving."""

import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter
from urllib.parse import urlsplit

import aiohttp
import orjson

from kvtide.lab.bench.prompts import Prompt
from kvtide.lab.bench.replies import Asked, Failure, Outcome, error_message, read_reply
from kvtide.support.errors import KvtideError


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(repr=False)
    model: str | None
    """By default, the first that the server lists."""
    timeout_s: float
    """The longest silence to wait through."""


class Client:
    def __init__(self, session: aiohttp.ClientSession, api_root: str, model: str) -> None:
        self._session = session
        self.api_root = api_root
        self.model = model

    async def complete(self, prompt: Prompt, output_tokens: int, start: float | None = None) -> Outcome:
        """Times count from `start`, the moment at which the request was due; by default, from now."""
        work: dict[str, object]
        if isinstance(prompt, str):
            # A chat ends where the model ends it. Forced on, it repeats itself, which would flatter speculation.
            route, work = "chat/completions", {"messages": [{"role": "user", "content": prompt}]}
            asked = Asked(None, output_tokens, may_stop=True)
        else:
            route, work = "completions", {"prompt": prompt, "ignore_eos": True}
            asked = Asked(len(prompt), output_tokens)
        request = {
            "model": self.model,
            **work,
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        body = aiohttp.BytesPayload(
            orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY), content_type="application/json"
        )
        start = perf_counter() if start is None else start
        try:
            async with self._session.post(f"{self.api_root}/{route}", data=body, allow_redirects=False) as response:
                if response.status != 200:
                    return Failure(f"HTTP {response.status}: {error_message(await response.read())}")
                if response.content_type != "text/event-stream":
                    return Failure(f"the server did not stream: {error_message(await response.read())}")
                # While tokens flow, only read the clock. Parsing waits until the reply is whole.
                reads = [(perf_counter(), data) async for data in response.content.iter_any()]
        except (aiohttp.ClientError, TimeoutError) as error:
            return Failure(_describe(error))
        return read_reply(reads, start, asked)


@asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[Client]:
    api_root = _api_root(endpoint.url)
    if endpoint.api_key and not endpoint.api_key.isprintable():
        raise KvtideError("--api-key holds a line break or a control character; give the key alone")
    _raise_open_file_limit()
    async with aiohttp.ClientSession(
        # A cap would queue requests here and hide the server's overload. A connection for each request avoids the
        # race with a server that closes idle ones, which would read as a failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=endpoint.timeout_s, sock_read=endpoint.timeout_s),
    ) as session:
        yield Client(session, api_root, endpoint.model or await _first_model(session, api_root))


def _api_root(url: str) -> str:
    """Accept a server's address with or without its scheme and its /v1."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host = (parts.hostname or "").encode("idna")
        valid = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.username is not None or parts.query:
        raise KvtideError("--url must look like http://127.0.0.1:8000, with no password or query; keys go in --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}/v1"


async def _first_model(session: aiohttp.ClientSession, api_root: str) -> str:
    url = f"{api_root}/models"
    try:
        async with session.get(url, allow_redirects=False) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise KvtideError(f"cannot reach {url} ({_describe(error)}); start the server or check --url") from error
    if response.status != 200:
        advice = "check --api-key" if response.status in (401, 403) else "check --url, or name the model with --model"
        raise KvtideError(f"{url} answered HTTP {response.status} ({error_message(body)}); {advice}")
    try:
        return str(orjson.loads(body)["data"][0]["id"])
    except (ValueError, TypeError, LookupError) as error:
        raise KvtideError(f"{url} lists no model; check --url, or name the model with --model") from error


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the server was silent for longer than --timeout"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the stream was cut off: the connection closed in mid-reply"
    return f"the connection failed: {error_message(str(error).encode())}"


def _raise_open_file_limit() -> None:
    """Each waiting request holds a socket, and the usual soft limit is 1,024 or less."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if hard == resource.RLIM_INFINITY else hard, hard))
