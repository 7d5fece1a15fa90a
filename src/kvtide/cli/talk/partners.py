"""Whom `kvtide chat` talks to: a model in this process, or a server."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import InvalidRequestError, KvtideError

if TYPE_CHECKING:
    from kvtide.llm import LLM

Message = dict[str, str]
Pieces = Generator[tuple[str, str], None, None]  # of reasoning and of text


@dataclass
class Tally:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Partner(Protocol):
    name: str

    def reply(self, messages: list[Message], tally: Tally) -> Pieces: ...


@dataclass
class LocalModel:
    llm: "LLM"
    name: str
    params: SamplingParams

    def reply(self, messages: list[Message], tally: Tally) -> Pieces:
        with closing(self.llm.chat_stream(messages, self.params)) as updates:
            for update in updates:
                [new] = update.outputs
                tally.prompt_tokens, tally.cached_tokens = len(update.prompt_token_ids), update.num_cached_tokens
                tally.output_tokens += len(new.token_ids)
                yield new.reasoning, new.text


class RemoteModel:
    def __init__(self, url: str, key: str, name: str | None, params: SamplingParams) -> None:
        self._url = url if "://" in url else f"http://{url}"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._params = params
        with self._call("/models") as response:
            self.name = name or str(json.load(response)["data"][0]["id"])

    def reply(self, messages: list[Message], tally: Tally) -> Pieces:
        body = {
            "model": self.name,
            "messages": messages,
            "max_tokens": self._params.max_tokens,
            "temperature": self._params.temperature,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        with self._call("/chat/completions", json.dumps(body).encode()) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                event = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "error" in event:
                    raise KvtideError(f"the server failed: {event['error']['message']}")
                if usage := event.get("usage"):
                    tally.prompt_tokens, tally.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
                    tally.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                for choice in event.get("choices", ()):
                    yield choice["delta"].get("reasoning_content") or "", choice["delta"].get("content") or ""
        raise KvtideError(f"{self._url} broke off its reply")

    @contextmanager
    def _call(self, path: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        try:
            parts = urlsplit(self._url)
            with closing({"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme](parts.netloc)) as connection:
                base = parts.path.rstrip("/").removesuffix("/v1")
                connection.request("POST" if body else "GET", f"{base}/v1{path}", body, self._headers)
                response = connection.getresponse()
                if response.status == 401:
                    raise KvtideError(f"{self._url} wants another key; give it with --api-key")
                if response.status != 200:
                    message = json.load(response)["error"]["message"]
                    raise (InvalidRequestError if response.status in (400, 429) else KvtideError)(message)
                yield response
        except KvtideError:
            raise
        except OSError as error:
            advice = "start a server with `kvtide serve MODEL`, or load one here with `kvtide chat MODEL`"
            raise KvtideError(f"cannot reach {self._url} ({error.strerror or error}); {advice}") from error
        except (HTTPException, ValueError, LookupError, TypeError) as error:
            raise KvtideError(f"{self._url} does not answer as an OpenAI-compatible server; check --url") from error
