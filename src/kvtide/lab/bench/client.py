"""Stream completions from an OpenAI-compatible server, at the least cost to a machine that may also be serving."""

import resource
from asyncio import Event
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

import aiohttp
import numpy as np
import orjson
from numpy.typing import NDArray

from kvtide.lab.bench.replies import ExpectedCounts, Failure, Outcome, read_reply
from kvtide.support.endpoint import Endpoint, error_message

Tokens = NDArray[np.int64]


class Client:
    def __init__(self, session: aiohttp.ClientSession, api_root: str, model: str) -> None:
        self._session = session
        self._api_root = api_root
        self._model = model
        self.on_reply: Callable[[], object] = lambda: None

    async def complete(
        self, prompt: Tokens | str, output_tokens: int, start: float | None = None, begun: Event | None = None
    ) -> Outcome:
        """Text is sent as a user's message. Times count from `start`, when the request was due, or else from now.

        `begun` is set once the reply has begun, or the request has failed.
        """
        work: dict[str, object]
        if isinstance(prompt, str):
            # A chat ends where the model ends it. Forced on, it repeats itself, which would flatter speculation.
            # So would a reply that the server had stored from an earlier run.
            route, work = "chat/completions", {"messages": [{"role": "user", "content": prompt}], "store": False}
            expected = ExpectedCounts(None, output_tokens, may_stop=True)
        else:
            route, work = "completions", {"prompt": prompt, "ignore_eos": True}
            expected = ExpectedCounts(len(prompt), output_tokens)
        request = {
            "model": self._model,
            **work,
            "max_tokens": output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        body = aiohttp.BytesPayload(orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY))
        start = perf_counter() if start is None else start
        try:
            async with self._session.post(f"{self._api_root}/{route}", data=body, allow_redirects=False) as response:
                if response.status != 200:
                    return Failure(f"HTTP {response.status}: {error_message(await response.read())}")
                if response.content_type != "text/event-stream":
                    return Failure(f"the server did not stream: {error_message(await response.read())}")
                # While tokens flow, only read the clock. Parsing waits until the reply is whole.
                reads = []
                async for data in response.content.iter_any():
                    reads.append((perf_counter(), data))
                    if begun and b"data:" in data:
                        begun.set()
        except (aiohttp.ClientError, TimeoutError) as error:
            return Failure(_describe(error))
        finally:
            self.on_reply()
            if begun:
                begun.set()
        return read_reply(reads, start, expected)


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    # Each waiting request holds a socket, and the usual soft limit is 1,024 or less.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 16 if hard == resource.RLIM_INFINITY else hard, hard))
    return aiohttp.ClientSession(
        # A cap would queue requests here and hide the server's overload. A connection for each request avoids the
        # race with a server that closes idle ones, which would read as a failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers=endpoint.headers,
        timeout=aiohttp.ClientTimeout(sock_connect=endpoint.timeout_s, sock_read=endpoint.timeout_s),
    )


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the server was silent for longer than --timeout"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the stream was cut off: the connection closed in mid-reply"
    return f"the connection failed: {error_message(str(error).encode())}"
