"""The envelope that completions and chats share: ids, usage, and the framing of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar

import orjson

from kvtide.engine.request import Delta
from kvtide.server.apis.openai.fields import ChoicesFields
from kvtide.server.bridge import Generation
from kvtide.server.http.errors import Problem

_DONE = b"data: [DONE]\n\n"
_USAGE = (
    b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d,'
    b'"prompt_tokens_details":{"cached_tokens":%d}%b}'
)
_REASONING = b',"completion_tokens_details":{"reasoning_tokens":%d}'
_TOKENS_AT_ONCE = 128
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in: JSON has no -inf


class OpenAIWire(ABC):
    """All but the choice is rendered once, so a token costs one call of orjson."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    counts_reasoning: ClassVar[bool] = False

    def __init__(self, fields: ChoicesFields, model: str) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        head = {
            "id": self.id,
            "object": self.chunk_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._head = orjson.dumps(head).removesuffix(b"}")
        self._usage_at_end = fields.stream_options.include_usage
        self._usage_always = fields.stream_options.continuous_usage_stats
        self._no_usage = b',"usage":null' if self._usage_at_end else b""

    @abstractmethod
    def choice(self, index: int, delta: Delta) -> dict[str, Any]:
        """An entry of `choices`. A sample's deltas come in order; if the reply is not streamed, it has one.

        What has an entry for each logprob is an iterator, so that a long reply is never in memory as objects.
        """

    def whole(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        yield b'%b,"choices":[' % self._head
        for index in sorted(deltas):
            yield b"," * bool(index)
            yield from self._spell(index, deltas[index])
        yield b"]%b}" % self._usage(generation)

    def events(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        ending = b"]%b}\n\n" % (self._usage(generation) if self._usage_always else self._no_usage)
        for index, delta in deltas.items():
            yield b'data: %b,"choices":[' % self._head
            yield from self._spell(index, delta)
            yield ending

    def ping(self) -> bytes:
        return b": ping\n\n"

    def closing_events(self, generation: Generation) -> bytes:
        if self._usage_at_end:
            return b'data: %b,"choices":[]%b}\n\n%b' % (self._head, self._usage(generation), _DONE)
        return _DONE

    def error_events(self, problem: Problem) -> bytes:
        return problem.last_events("")

    def _usage(self, generation: Generation) -> bytes:
        prompt, output = generation.prompt_tokens, generation.output_tokens
        details = _REASONING % generation.reasoning_tokens if self.counts_reasoning else b""
        return _USAGE % (prompt, output, prompt + output, generation.cached_tokens, details)

    def _spell(self, index: int, delta: Delta) -> Iterable[bytes]:
        choice = self.choice(index, delta)
        is_short = delta.logprobs is None or (len(delta.logprobs) <= _TOKENS_AT_ONCE and not delta.prompt_logprobs)
        return (orjson.dumps(choice, default=list),) if is_short else _dump_in_pieces(choice)


def _dump_in_pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for at, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," * bool(at), orjson.dumps(name))
            yield from _dump_in_pieces(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for at, items in enumerate(iter(lambda: [*islice(value, _TOKENS_AT_ONCE)], [])):
            yield b"," * bool(at) + orjson.dumps(items)[1:-1]
        yield b"]"
    else:
        yield orjson.dumps(value)


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB  # NaN fails the comparison too


def token_label(spelling: bytes) -> str:
    """A token's text, or its bytes as OpenAI writes them if it is only a part of a character."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
