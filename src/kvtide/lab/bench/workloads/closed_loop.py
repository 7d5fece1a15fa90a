"""The named workloads: fixed work for a fixed number of clients, each summed up in one figure."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Self

import numpy as np

from kvtide.lab.bench.client import Client, Tokens
from kvtide.lab.bench.replies import Failure, Outcome, Reply
from kvtide.lab.bench.results import MEAN_LATENCY, Metric, Run, measure, summarize
from kvtide.lab.bench.workloads.arrivals import scale_length
from kvtide.lab.bench.workloads.messages import EDITS, QUESTIONS
from kvtide.lab.bench.workloads.prompts import Prompts


def _pooled_decode_speed(replies: Sequence[Reply]) -> float | None:
    """Tokens after the first chunk, over their time. None if each reply came in one piece."""
    seconds = sum(reply.latency_s - reply.ttft_s for reply in replies)
    return sum(sum(reply.chunk_tokens[1:]) for reply in replies) / seconds if seconds else None


def _median_decode_speed(replies: Sequence[Reply]) -> float | None:
    speeds = [speed for reply in replies if (speed := _pooled_decode_speed([reply]))]
    return median(speeds) if len(speeds) == len(replies) else None


_DECODE = Metric("decoded tokens/s", _median_decode_speed)
_POOLED_DECODE = Metric("decoded tokens/s", _pooled_decode_speed)
_PREFILL = Metric("prompt tokens/s", lambda replies: median(each.prompt_tokens / each.ttft_s for each in replies))
_THROUGHPUT = Metric("output tokens/s", lambda replies: measure(replies).output_tokens_per_s)
_TTFT = Metric("s to first token", lambda replies: measure(replies).ttft_s.mean)


@dataclass(frozen=True, kw_only=True)
class TokenWorkload:
    """Each chat starts with `history` tokens, sent once untimed. Each turn adds `added` tokens to every chat."""

    chats: int
    clients: int
    history: int = 0
    shared: bool = False
    """Whether all chats have the same history."""
    turns: int = 1
    added: int
    output: int
    metric: Metric

    @property
    def num_requests(self) -> int:
        return self._num_histories + self.chats * self.turns

    @property
    def _num_histories(self) -> int:
        return 0 if not self.history else 1 if self.shared else self.chats

    def scaled(self, factor: float) -> Self:
        history, added, output = (n and scale_length(n, factor) for n in (self.history, self.added, self.output))
        return replace(self, history=history, added=added, output=output)

    async def run(self, name: str, client: Client, prompts: Prompts) -> Run:
        free_clients = asyncio.Semaphore(self.clients)

        async def in_turn(chat: Tokens, output_tokens: int) -> Outcome:
            async with free_clients:
                return await client.complete(chat, output_tokens)

        histories = [prompts.fresh(self.history) for _ in range(self._num_histories)]
        untimed = await asyncio.gather(*(in_turn(history, 1) for history in histories))
        outcomes: list[Outcome] = [
            Failure(f"filling the cache: {each.cause}") for each in untimed if isinstance(each, Failure)
        ]
        chats = histories * (self.chats // len(histories)) if histories else [prompts.fresh(0)] * self.chats
        for _ in range(0 if outcomes else self.turns):
            chats = [np.concatenate([chat, prompts.fresh(self.added)]) for chat in chats]
            outcomes += await asyncio.gather(*(in_turn(chat, self.output) for chat in chats))
        return summarize(name, outcomes, self.metric)


@dataclass(frozen=True)
class TextWorkload:
    """One chat at a time in natural text, which random tokens cannot stand in for when a server speculates."""

    messages: Sequence[str]
    max_output: int
    metric: Metric = _POOLED_DECODE

    @property
    def num_requests(self) -> int:
        return len(self.messages)

    def scaled(self, factor: float) -> Self:
        return replace(self, max_output=scale_length(self.max_output, factor))

    async def run(self, name: str, client: Client, prompts: Prompts) -> Run:
        return summarize(name, [await client.complete(text, self.max_output) for text in self.messages], self.metric)


WORKLOADS: dict[str, TokenWorkload | TextWorkload] = {
    "solo": TokenWorkload(chats=3, clients=1, added=64, output=128, metric=_DECODE),
    "prefill": TokenWorkload(chats=3, clients=1, added=2048, output=1, metric=_PREFILL),
    "crowd": TokenWorkload(chats=16, clients=16, added=128, output=128, metric=_THROUGHPUT),
    "deep": TokenWorkload(chats=8, clients=8, history=2048, added=1, output=128, metric=_THROUGHPUT),
    "return": TokenWorkload(chats=12, clients=4, history=1024, turns=2, added=64, output=32, metric=MEAN_LATENCY),
    "document": TokenWorkload(chats=1, clients=1, added=4096, output=1, metric=_TTFT),
    "shared": TokenWorkload(chats=16, clients=16, history=4096, shared=True, added=4, output=128, metric=_THROUGHPUT),
    "edit": TextWorkload(EDITS, max_output=192),
    "prose": TextWorkload(QUESTIONS, max_output=128),
}
