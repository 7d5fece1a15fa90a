"""One engine in a Ray Serve replica. It answers the gateway's calls with the plain server's own routes."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import Message

from kvtide.cluster import split
from kvtide.cluster.wire import Answer, Call, Head, Part
from kvtide.runtime.intake import Intake
from kvtide.runtime.loading import load_server
from kvtide.server.app import create_routes
from kvtide.server.bridge import Bridge
from kvtide.server.run import calm_collector, say
from kvtide.server.service import Service
from kvtide.settings import ServerSettings
from kvtide.support import host
from kvtide.support.errors import EngineDeadError, KvtideError
from kvtide.telemetry.block_kinds import pool_capacity

logger = logging.getLogger(__name__)
REFUSAL = "kvtide cannot start: "  # Serve reports a failed start only as a traceback's text
_WINDOW_BYTES = 2**20  # of a reply, between two receipts
_MAX_MESSAGES = 16


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: ServerSettings, first_rank: int, prefills: "DeploymentHandle[Any] | None"
    ) -> None:
        self._first_rank = first_rank
        settings = settings.model_copy(update={"max_stored_response_bytes": 0})  # a follow-up may go to another replica
        if settings.seed is not None:  # or all replicas would draw the same samples
            settings = settings.model_copy(update={"seed": settings.seed + self._rank})
        if settings.profile:
            path = Path(settings.profile)
            settings = settings.model_copy(update={"profile": str(path.with_stem(f"{path.stem}-{self._rank}"))})
        memory_share = min(1, (settings.threads or 1) / host.usable_threads())
        try:
            self._runtime = load_server(settings, memory_share=memory_share, rank=self._rank)
        except KvtideError as error:
            raise RuntimeError(REFUSAL + str(error)) from None
        self._bridge = Bridge(self._runtime.engine, settings.max_request_logprobs, self._on_death)
        intake = Intake(self._runtime)
        if self._rank == 0 and (notice := intake.dialect.notice):
            say(f"Tools: {notice}")
        prefill = partial(split.ask, prefills.options(method_name="prefill", stream=True)) if prefills else None
        self._app = create_routes(Service(self._runtime, settings, self._bridge, intake, prefill))
        self._running: set[asyncio.Task[None]] = set()
        self._receipts: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        calm_collector()
        place = f"process {os.getpid()} on {socket.gethostname()}"
        say(f"Replica {self._rank} is {place}, with a pool of {pool_capacity(self._runtime.engine.cache)}")

    @property
    def _rank(self) -> int:
        return self._first_rank + int(serve.get_replica_context().rank.rank)

    async def prefill(self, prompt: split.Prompt) -> AsyncIterator[int | None]:
        """It yields once it has taken the call, and once the prompt is stored."""
        yield None
        yield await split.store(self._bridge, prompt)

    async def stream(self, call: Call) -> AsyncIterator[Part]:
        """Ray takes parts as fast as they come, so a slow client is felt only through the receipts."""
        num_unconfirmed = 0
        async with aclosing(self._exchange(call)) as parts:
            async for part in parts:
                num_unconfirmed += len(part.body)
                if part.is_last or num_unconfirmed < _WINDOW_BYTES:
                    yield part
                    continue
                receipt, num_unconfirmed = secrets.token_hex(8), 0
                confirmed = self._receipts[receipt] = asyncio.Event()
                yield part._replace(receipt=receipt)
                await confirmed.wait()

    async def confirm(self, receipt: str) -> None:
        if confirmed := self._receipts.get(receipt):
            confirmed.set()

    async def answer(self, call: Call, rank: int | None) -> Answer | None:
        """For a call that is sent to all replicas. With a rank, only that one runs it."""
        if rank not in (None, self._rank):
            return None
        parts = [part async for part in self._exchange(call)]
        assert parts[0].head
        return Answer(self._rank, parts[0].head, b"".join(part.body for part in parts))

    def check_health(self) -> None:
        self._bridge.check_health()

    def __del__(self) -> None:
        """Serve calls this once the replica has drained: the tiers get what they still lack."""
        if hasattr(self, "_bridge"):
            self._bridge.thread.stop()
            self._runtime.close()
            del self._bridge

    async def _exchange(self, call: Call) -> AsyncGenerator[Part, None]:
        messages: asyncio.Queue[Message | None] = asyncio.Queue(_MAX_MESSAGES)
        has_left = asyncio.Event()
        task = asyncio.create_task(self._run(call, messages, has_left))
        self._running.add(task)  # it may outlive this generator, and the loop holds tasks weakly
        task.add_done_callback(self._running.discard)
        try:
            head, is_last = None, False
            while not is_last:
                # All that is ready goes in one part, since each costs Ray about as much as a small model's token.
                ready = [await messages.get(), *(messages.get_nowait() for _ in range(messages.qsize()))]
                body = b"".join(message.get("body", b"") for message in ready if message)
                for message in ready:
                    if message and message["type"] == "http.response.start":
                        head = Head(message["status"], [*message["headers"], (b"x-kvtide-replica", b"%d" % self._rank)])
                    else:
                        is_last = not (message and message.get("more_body"))
                yield Part(head, body, is_last)
                head = None
        finally:
            has_left.set()
            while not messages.empty():  # or the reply would wait for room for ever
                messages.get_nowait()

    async def _run(self, call: Call, messages: asyncio.Queue[Message | None], has_left: asyncio.Event) -> None:
        unread = [{"type": "http.request", "body": call.body}]

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await has_left.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message | None) -> None:
            if not has_left.is_set():
                await messages.put(message)

        scope = {
            "type": "http",
            "http_version": "1.1",
            "scheme": "http",
            "method": call.method,
            "path": call.path,
            "query_string": call.query,
            "headers": call.headers,
            "state": {"tenant": call.tenant, "is_local": call.is_local},
        }
        try:
            await self._app(scope, receive, send)
        except Exception:
            logger.exception("a request failed")
        finally:
            await send(None)

    def _on_death(self, error: EngineDeadError) -> None:
        self._bridge.fail(error)
