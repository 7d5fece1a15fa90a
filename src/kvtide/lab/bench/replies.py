"""Turn the timed bytes of a completion stream into a checked reply."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import orjson

from kvtide.support.endpoint import error_message


class ExpectedCounts(NamedTuple):
    prompt_tokens: int | None
    """None for text, which only the server can count."""
    output_tokens: int
    may_stop: bool = False
    """Whether the model may end its reply sooner."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A complete reply with the token counts that were asked for. Times are `time.perf_counter` readings."""

    start: float
    chunk_times: list[float]
    chunk_tokens: list[float]
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None

    @property
    def ttft_s(self) -> float:
        return self.chunk_times[0] - self.start

    @property
    def latency_s(self) -> float:
        return self.chunk_times[-1] - self.start


@dataclass(frozen=True, slots=True)
class Failure:
    cause: str


Outcome = Reply | Failure


class _Chunk(NamedTuple):
    time: float
    has_text: bool
    has_role: bool
    finish_reason: object
    tokens_so_far: int | None


def read_reply(reads: list[tuple[float, bytes]], start: float, expected: ExpectedCounts) -> Outcome:
    """`reads` holds each piece of the body with the time at which it came."""
    chunks: list[_Chunk] = []
    usage: dict[str, Any] = {}
    for time, data in _events(reads):
        if data == b"[DONE]":
            break
        try:
            event = orjson.loads(data)
            if event.get("error"):
                return Failure(f"the stream reported an error: {error_message(data)}")
            usage = dict(event.get("usage") or usage)
            if event.get("choices"):
                chunks.append(_read_chunk(time, event))
        except (ValueError, TypeError, AttributeError, LookupError):
            return Failure(f"the stream held something other than a completion chunk: {error_message(data)}")
    else:
        return Failure("the stream was cut off before [DONE]")

    if not chunks:
        return Failure("the reply had no tokens")
    details = usage.get("prompt_tokens_details")
    cached = details.get("cached_tokens") if isinstance(details, dict) else None
    stopped = expected.may_stop and any(chunk.finish_reason == "stop" for chunk in chunks)
    if fault := _miscount(usage, cached, expected, stopped):
        return Failure(fault)
    times, tokens = _deal_tokens(chunks, usage["completion_tokens"])
    return Reply(start, times, tokens, usage["prompt_tokens"], usage["completion_tokens"], cached)


def _read_chunk(time: float, event: dict[str, Any]) -> _Chunk:
    choice = event["choices"][0]
    delta = choice.get("delta") or {}
    has_text = any((choice.get("text"), *map(delta.get, ("content", "reasoning", "reasoning_content"))))
    tokens_so_far = int(event["usage"]["completion_tokens"]) if event.get("usage") else None
    return _Chunk(time, has_text, bool(delta.get("role")), choice.get("finish_reason"), tokens_so_far)


def _miscount(usage: dict[str, Any], cached: object, expected: ExpectedCounts, stopped: bool) -> str | None:
    prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not isinstance(prompt, int) or not isinstance(output, int):
        return "the reply had no token counts; the server must support stream_options.include_usage"
    if prompt < 1 or expected.prompt_tokens not in (None, prompt):
        return f"sent {expected.prompt_tokens or 'some'} prompt tokens but the server counted {prompt}"
    if output != expected.output_tokens and not (stopped and 0 < output < expected.output_tokens):
        return f"asked for {expected.output_tokens} output tokens but got {output}"
    if cached is not None and not (isinstance(cached, int) and 0 <= cached <= prompt):
        return f"the server counted {cached!r:.20} cached tokens in a prompt of {prompt}"
    return None


def _events(reads: list[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    """The data of each server-sent event, timed by the read that completed it."""
    rest = b""
    for time, data in [*reads, *((time, b"\n") for time, _ in reads[-1:])]:  # The last line may lack its end.
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield time, line[5:].strip()


def _deal_tokens(chunks: list[_Chunk], total: int) -> tuple[list[float], list[float]]:
    """The time and the number of tokens of each chunk that carried any."""
    counts = [chunk.tokens_so_far for chunk in chunks if chunk.tokens_so_far is not None]
    if len(counts) == len(chunks) and [0, *counts] == sorted([0, *counts]) and counts[-1] == total:
        added = [after - before for before, after in pairwise([0, *counts])]
        return [chunk.time for chunk, count in zip(chunks, added, strict=True) if count], [n for n in added if n]

    # Without running counts, deal the tokens out evenly. A role may be announced long before the first token.
    if len(chunks) > 1 and chunks[0].has_role and not chunks[0].has_text:
        chunks = chunks[1:]
    # A token may have no text, so an empty chunk is a closing or an opening one only while chunks outnumber tokens.
    for end in (-1, 0):
        if len(chunks) > total and not chunks[end].has_text:
            chunks.pop(end)
    return [chunk.time for chunk in chunks], [total / len(chunks)] * len(chunks)
