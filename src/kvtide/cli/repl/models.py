"""Whom `kvtide chat` talks to: a model in this process, or a server."""

import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvtide.sampling_params import SamplingParams
from kvtide.support.endpoint import Endpoint
from kvtide.support.errors import KvtideError

if TYPE_CHECKING:
    from kvtide.llm import LLM

Message = dict[str, str]
Pieces = Generator[tuple[str, str], None, None]  # of reasoning and of text


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


@dataclass
class LocalModel:
    llm: "LLM"
    name: str
    params: SamplingParams

    def reply(self, messages: list[Message], usage: Usage) -> Pieces:
        with closing(self.llm.chat_stream(messages, self.params)) as updates:
            for update in updates:
                [new] = update.outputs
                usage.prompt_tokens, usage.cached_tokens = len(update.prompt_token_ids), update.num_cached_tokens
                usage.output_tokens += len(new.token_ids)
                yield new.reasoning, new.text


@dataclass
class RemoteModel:
    endpoint: Endpoint
    name: str
    params: SamplingParams

    def reply(self, messages: list[Message], usage: Usage) -> Pieces:
        body = {
            "model": self.name,
            "messages": messages,
            "max_tokens": self.params.max_tokens,
            "temperature": self.params.temperature,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        with self.endpoint.call("/chat/completions", body) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                event = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "error" in event:
                    raise KvtideError(f"the server failed: {event['error']['message']}")
                if counts := event.get("usage"):
                    usage.prompt_tokens, usage.output_tokens = counts["prompt_tokens"], counts["completion_tokens"]
                    usage.cached_tokens = (counts.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                for choice in event.get("choices", ()):
                    yield choice["delta"].get("reasoning_content") or "", choice["delta"].get("content") or ""
        raise KvtideError(f"{self.endpoint.root} broke off its reply")
