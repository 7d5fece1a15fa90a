"""The one address of all replicas: checks keys and sizes, has Ray's router choose, and relays the reply."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from itertools import chain
from typing import Any, cast

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from kvtide.cluster import split
from kvtide.cluster.fingerprint import fingerprint
from kvtide.cluster.merge import merge_metrics, merge_resets
from kvtide.cluster.wire import Answer, Call, Part
from kvtide.server.http.body import INLINE_BYTES, parse_object, read_body
from kvtide.server.http.errors import EXPECTED, describe
from kvtide.settings import ServerSettings
from kvtide.support.errors import EngineDeadError, InvalidRequestError

_MERGES = {"/metrics": merge_metrics, "/reset_prefix_cache": merge_resets}
_PROBES = "/health", "/ready"
_PRIVATE_HEADERS = (b"authorization", b"x-api-key", b"cookie")
_ROLL_CALL_SECONDS = 10
_LOST = "the replica that served this request has stopped; send the request again"


class Gateway:
    def __init__(self, replicas: "DeploymentHandle[Any]", settings: ServerSettings) -> None:
        self._replicas = replicas
        self._streams = replicas.options(method_name="stream", stream=True)
        self._settings = settings
        self._all = [replicas]
        if settings.prefill_replicas:
            self._all.append(serve.get_deployment_handle(split.DEPLOYMENT, replicas.app_name))
        self._endings: set[asyncio.Future[Exception | None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relay = _Relay(scope, receive, send)
        try:
            call = await self._read(Request(scope, receive))
            await self._while_wanted(self._dispatch(call, relay), receive)
        except (RayError, RayServeException):
            await relay.fail(EngineDeadError(_LOST))
        except Exception as error:
            await relay.fail(error)
            if not isinstance(error, EXPECTED):
                raise

    def fail(self, error: EngineDeadError) -> None:
        """End every reply in progress with the error."""
        for ending in self._endings:
            if not ending.done():
                ending.set_result(error)

    async def _read(self, http: Request) -> Call:
        limits = self._settings
        body, tenant = await read_body(http, limits.max_body_bytes), http.state.tenant

        def mark() -> str:
            with suppress(InvalidRequestError):  # the route that reads it says what is wrong
                return fingerprint(parse_object(body, limits.max_json_depth, limits.max_json_values), tenant)
            return ""

        prompt = mark() if len(body) <= INLINE_BYTES else await asyncio.to_thread(mark)
        headers = [(name, value) for name, value in http.headers.raw if name not in _PRIVATE_HEADERS]
        path, query = http.scope["path"], http.scope["query_string"]
        return Call(http.method, path, query, headers, body, tenant, http.state.is_local, prompt)

    async def _while_wanted(self, work: Awaitable[None], receive: Receive) -> None:
        """Cancel the work when the client leaves, or on `fail`."""
        ending: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        task, watcher = asyncio.ensure_future(work), asyncio.ensure_future(receive())
        self._endings.add(ending)
        try:
            await asyncio.wait((task, watcher, ending), return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            elif ending.done() and (error := ending.result()):
                raise error
        finally:
            self._endings.remove(ending)
            task.cancel()
            watcher.cancel()

    async def _dispatch(self, call: Call, relay: "_Relay") -> None:
        if merge := _MERGES.get(call.path):
            answers = await self._ask(call, None, needs_all=call.method == "POST")
            failed = next((answer for answer in answers if answer.head.status != 200), None)
            await relay.send_whole(failed or answers[0]._replace(body=merge(answers)))
        elif call.path in _PROBES:
            await relay.send_whole(min(await self._ask(call, None), key=lambda answer: answer.head.status))
        elif call.path.startswith("/v1/cache") and (call.method == "GET" or b"replica=" in call.query):
            await relay.send_whole(
                (await self._ask(call, _chosen_rank(relay.scope), needs_all=call.method == "POST"))[0]
            )
        else:
            try:
                await self._forward(call, relay)
            except RayActorError:
                if relay.has_begun:
                    raise
                await self._forward(call, relay)  # the client has seen nothing, so another replica can start afresh

    async def _forward(self, call: Call, relay: "_Relay") -> None:
        parts = cast("DeploymentResponseGenerator[Part]", self._streams.remote(call))
        try:
            async for part in parts:
                await relay.send(part)
                if part.receipt:  # Ray sends a broadcast only once its results are asked for
                    sent = self._replicas.broadcast("confirm", part.receipt).results_async(return_exceptions=True)
                    with suppress(TimeoutError):  # another replica is stuck
                        async with asyncio.timeout(_ROLL_CALL_SECONDS):
                            await sent
        except BaseException:
            parts.cancel()
            raise

    async def _ask(self, call: Call, rank: int | None, *, needs_all: bool = False) -> list[Answer]:
        """The answers of the replicas that give one, by rank."""

        async def ask(replicas: "DeploymentHandle[Any]") -> list[object]:
            with suppress(TimeoutError, DeploymentUnavailableError):
                async with asyncio.timeout(None if needs_all else _ROLL_CALL_SECONDS):
                    return await replicas.broadcast("answer", call, rank).results_async(return_exceptions=not needs_all)
            return []

        asked = self._all[:1] if call.path in _PROBES else self._all  # prefill replicas alone answer no request
        results = [*chain.from_iterable(await asyncio.gather(*map(ask, asked)))]
        if answers := sorted(result for result in results if isinstance(result, Answer)):
            return answers
        if rank is not None and results:
            raise InvalidRequestError(f"replica {rank} is not running; choose another with ?replica=N", "replica")
        raise EngineDeadError("no replica is running; Ray is starting new ones")


def _chosen_rank(scope: Scope) -> int:
    given = Request(scope).query_params.get("replica", "0")
    if not (given.isascii() and given.isdigit() and len(given) < 10):
        raise InvalidRequestError("replica must be a replica's number, from 0", "replica")
    return int(given)


class _Relay:
    """The client's side of one reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self.has_begun = self._has_ended = False

    async def send(self, part: Part) -> None:
        if part.head:
            self.has_begun = True
            await self._send({"type": "http.response.start", "status": part.head.status, "headers": part.head.headers})
        self._has_ended = part.is_last
        await self._send({"type": "http.response.body", "body": part.body, "more_body": not part.is_last})

    async def send_whole(self, answer: Answer) -> None:
        headers = [(name, value) for name, value in answer.head.headers if name != b"content-length"]
        await self.send(Part(answer.head._replace(headers=headers), answer.body, is_last=True))

    async def fail(self, error: Exception) -> None:
        problem, path = describe(error), self.scope["path"]
        if not self.has_begun:
            await problem.response(path)(self.scope, self._receive, self._send)
        elif not self._has_ended:  # clients take a stream that just ends for a complete one
            await self.send(Part(None, problem.last_events(path), is_last=True))
