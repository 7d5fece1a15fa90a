"""Runs a job and writes its reply, streamed or whole, for as long as the client stays."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvtide.engine.request import Delta, Request
from kvtide.runtime.intake import Intake, Turn
from kvtide.server.bridge import BATCH_ENTRIES, Bridge, Generation
from kvtide.server.handover import wait_for_tiers, with_transfer_params
from kvtide.server.http.errors import EXPECTED, Problem, describe
from kvtide.server.journal import Entry, Journal
from kvtide.support.errors import EngineDeadError, OverloadedError
from kvtide.support.executor import FairExecutor
from kvtide.text.grammar.source import Constraint

PING_SECONDS = 5.0  # proxies and clients give up on a stream that stays silent
_WRITE_BYTES = 2**18
_JSON = b"content-type", b"application/json"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


class Wire(Protocol):
    """How an API writes one reply. The keys of `deltas` number the samples; `generation` has the token counts."""

    id: str  # as the client is told it

    def whole(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        """The JSON body of a reply that is not streamed, in pieces that are made as they are taken, on any thread."""

    def events(self, deltas: dict[int, Delta], generation: Generation) -> Iterator[bytes]:
        """Server-sent events for what is new, likewise. This runs for each token."""

    def ping(self) -> bytes:
        """What shows the client that a silent stream is alive."""

    def closing_events(self, generation: Generation) -> bytes: ...

    def error_events(self, problem: Problem) -> bytes: ...


@dataclass(frozen=True)
class Job:
    """What every API's request comes down to."""

    requests: Sequence[Request]
    wire: Wire
    streamed: bool
    constraint: Constraint | None = None  # for all of the requests
    turn: Turn | None = None

    @classmethod
    def of_turn(cls, turn: Turn, wire: Wire, streamed: bool) -> Self:
        return cls([turn.request], wire, streamed, turn.constraint, turn)

    def check_grammar(self) -> None:
        if (grammar := self.requests[0].grammar) and grammar.failure:
            raise grammar.failure


class Reply(Response):
    def __init__(self, bridge: Bridge, journal: Journal, intake: Intake, workers: FairExecutor, job: Job) -> None:
        super().__init__()
        self._bridge = bridge
        self._journal = journal
        self._intake = intake
        self._workers = workers
        self._job = job
        self._said: list[Delta] | None = [] if job.turn and intake.wants_next_turn(job.turn) else None
        self._num_writes = 0
        self._is_between_events = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Queued here and not in the route, so that nothing can come between the start and the abort that ends it.
        with (
            self._journal.follow(self._job.wire.id, self._job.requests, scope) as entry,
            self._bridge.generate(self._job.requests, self._job.streamed) as generation,
        ):
            watcher = asyncio.create_task(_fail_on_disconnect(receive, generation))
            try:
                await (self._stream if self._job.streamed else self._whole)(generation, entry, send)
            finally:
                watcher.cancel()

    async def _whole(self, generation: Generation, entry: Entry, send: Send) -> None:
        """A large body is spelled out as it is sent, and so has no length."""
        deltas = await self._take(generation)
        await self._prefill_next_turn()
        pieces = self._job.wire.whole(deltas, generation)
        if self._job.requests[0].is_handed_over:
            is_stored = self._job.requests[0].kv_cache.store and await wait_for_tiers(self._bridge.thread.engine)
            pieces = with_transfer_params(pieces, is_stored, generation.cached_tokens)
        is_large = generation.output_tokens > BATCH_ENTRIES or any(
            delta.logprobs is not None for delta in deltas.values()
        )
        body = await self._gather(pieces, is_large)
        length = [] if len(body) >= _WRITE_BYTES else [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": [_JSON, *length]})
        try:
            await send({"type": "http.response.body", "body": await self._write(body, pieces, generation, send)})
        except EXPECTED as error:  # the connection closes in mid-body, which tells the client
            entry.error = error

    async def _stream(self, generation: Generation, entry: Entry, send: Send) -> None:
        wire = self._job.wire
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        pinger = asyncio.create_task(self._ping_while_silent(send))
        ending = b""
        try:
            while deltas := await self._take(generation):
                pieces = wire.events(deltas, generation)
                body = await self._gather(pieces, any(delta.prompt_logprobs for delta in deltas.values()))
                self._is_between_events = False
                if body := await self._write(body, pieces, generation, send):
                    self._num_writes += 1
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                self._is_between_events = True
            await self._prefill_next_turn()
            if self._job.requests[0].is_handed_over:
                await wait_for_tiers(self._bridge.thread.engine)
            ending = wire.closing_events(generation)
        except Exception as error:
            entry.error = error
            # The status has gone out, and clients take a stream that just ends for a complete one.
            ending = b"\n\n" * (not self._is_between_events) + wire.error_events(describe(error))
            if not isinstance(error, EXPECTED):
                raise
        finally:
            pinger.cancel()
            if ending:
                await send({"type": "http.response.body", "body": ending})

    async def _write(self, body: bytes, pieces: Iterator[bytes], generation: Generation, send: Send) -> bytes:
        """Send full writes, each once the client has taken the one before. Return the last part, which is short."""
        while len(body) >= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body = await self._gather(pieces, is_large=True)
            generation.check()
        return body

    async def _gather(self, pieces: Iterator[bytes], is_large: bool) -> bytes:
        """The next write. Spelling out much on the event loop would stall the other streams."""
        if not is_large:
            return _next_write(pieces)
        return await asyncio.wrap_future(
            self._workers.submit(self._job.requests[0].tenant, partial(_next_write, pieces))
        )

    async def _take(self, generation: Generation) -> dict[int, Delta]:
        deltas = await generation.take()
        self._job.check_grammar()
        if self._said is not None:
            self._said += deltas.values()
        return deltas

    async def _prefill_next_turn(self) -> None:
        """Before the reply ends, so that this is ahead of the next turn however soon that comes."""
        if self._job.turn and self._said:
            with suppress(OverloadedError, EngineDeadError):
                if request := await asyncio.to_thread(self._intake.next_turn, self._job.turn, self._said):
                    self._bridge.thread.submit([request])

    async def _ping_while_silent(self, send: Send) -> None:
        while True:
            num_before = self._num_writes
            await asyncio.sleep(PING_SECONDS)
            if self._num_writes == num_before and self._is_between_events:
                await send({"type": "http.response.body", "body": self._job.wire.ping(), "more_body": True})


def _next_write(pieces: Iterator[bytes]) -> bytes:
    """Shorter than _WRITE_BYTES only at the end."""
    parts, size = [], 0
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) >= _WRITE_BYTES:
            break
    return b"".join(parts)


async def _fail_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(ClientDisconnect())
