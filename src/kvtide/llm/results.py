"""What the library's calls return."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

from kvtide.engine.logprobs import TokenLogprobs
from kvtide.engine.request import Delta, FinishReason, Request
from kvtide.runtime.intake import Turn
from kvtide.text.chat.conversation import Call, assistant_message
from kvtide.text.chat.parser import Piece, assemble
from kvtide.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token outside the likeliest that were asked for
    decoded_token: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class CompletionOutput:
    index: int  # which of the prompt's n samples
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself, then the likeliest
    finish_reason: FinishReason | Literal["tool_calls"] | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_reason: str | int | None = None  # the one of `stop` or `stop_token_ids` that ended it

    @property
    def cumulative_logprob(self) -> float | None:
        """Of `token_ids`, if logprobs were asked for."""
        if self.logprobs is None:
            return None
        return sum(next(iter(entry.values())).logprob for entry in self.logprobs)

    @property
    def message(self) -> dict[str, Any]:
        """To append to the conversation."""
        calls = [Call(call.id, call.name, call.arguments) for call in self.tool_calls]
        return assistant_message(self.text, self.reasoning, calls)


@dataclass(slots=True)
class RequestOutput:
    """All samples of one prompt; in a stream, what is new in one of them."""

    index: int  # which of the call's prompts
    prompt: str | None
    prompt_token_ids: list[int] = field(repr=False)
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    request_id: str = field(compare=False)  # a number, which counts the prompts of one LLM
    finished: bool  # whether all samples are


Stream = Generator[RequestOutput, None, None]


class TurnReader:
    """Takes the samples of one chat apart. A call is given once it is complete."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._num_calls = [0] * turn.request.params.n

    def split(self, output: CompletionOutput, pieces: list[Piece]) -> None:
        sample = output.index
        answer = assemble(pieces, lambda number: self._turn.call_id(sample, self._num_calls[sample] + number))
        self._num_calls[sample] += len(answer.calls)
        output.reasoning, output.text = answer.reasoning, answer.text
        output.tool_calls = [ToolCall(call.id, call.name, json.loads(str(call.arguments))) for call in answer.calls]
        if self._num_calls[sample] and output.finish_reason == "stop":
            output.finish_reason = "tool_calls"


class OutputWriter:
    """Turns the deltas of one call into results."""

    def __init__(self, requests: Sequence[Request], ids: Iterator[int], tokenizer: Tokenizer) -> None:
        self._indices = {request: index for index, request in enumerate(requests)}
        self._ids = [str(next(ids)) for _ in requests]
        self._num_unfinished = [request.params.n for request in requests]
        self._tokenizer = tokenizer

    def write(self, delta: Delta) -> RequestOutput:
        index, params = self._indices[delta.request], delta.request.params
        is_ranked = not params.logprob_token_ids
        logprobs = None if delta.logprobs is None else [self._entry(entry, is_ranked) for entry in delta.logprobs]
        sample = CompletionOutput(delta.index, delta.text, list(delta.tokens), logprobs, delta.finish_reason)
        sample.stop_reason = delta.stop_reason
        self._num_unfinished[index] -= bool(delta.finish_reason)
        return RequestOutput(
            index=index,
            prompt=None,
            prompt_token_ids=delta.request.prompt,
            prompt_logprobs=None if delta.prompt_logprobs is None else [None, *map(self._entry, delta.prompt_logprobs)],
            num_cached_tokens=delta.cached_tokens,
            outputs=[sample],
            request_id=self._ids[index],
            finished=not self._num_unfinished[index],
        )

    def _entry(self, entry: TokenLogprobs, is_ranked: bool = True) -> dict[int, Logprob]:
        return {
            token: Logprob(
                logprob,
                rank if rank and is_ranked else None,
                self._tokenizer.token_bytes(token).decode(errors="replace"),
            )
            for rank, (token, logprob) in enumerate(((entry.token, entry.logprob), *entry.top))
        }


def gather(stream: Stream) -> list[RequestOutput]:
    results: dict[int, RequestOutput] = {}
    samples: dict[tuple[int, int], CompletionOutput] = {}
    with closing(stream):
        for update in stream:
            new = update.outputs.pop()
            results.setdefault(update.index, update).finished = update.finished
            sample = samples.setdefault((update.index, new.index), new)
            if sample is not new:
                sample.text += new.text
                sample.reasoning += new.reasoning
                sample.tool_calls += new.tool_calls
                sample.token_ids += new.token_ids
                sample.finish_reason, sample.stop_reason = new.finish_reason, new.stop_reason
                if sample.logprobs is not None:
                    sample.logprobs += new.logprobs or []
    for (index, _), sample in sorted(samples.items()):
        results[index].outputs.append(sample)
    return [results[index] for index in sorted(results)]
