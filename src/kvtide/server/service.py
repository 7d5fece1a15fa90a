"""What all routes share: the model, the limits, and the way from a body to a reply."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from kvtide.kv.table import CacheOptions
from kvtide.runtime import Runtime
from kvtide.runtime.intake import Intake
from kvtide.server.bridge import Bridge
from kvtide.server.handover import Prefill, prefill_elsewhere
from kvtide.server.http.body import INLINE_BYTES, MEDIA, parse_object, read_body
from kvtide.server.journal import Journal
from kvtide.server.limits import within_limits
from kvtide.server.reply import Job, Reply
from kvtide.server.response_store import ResponseStore
from kvtide.settings import ServerSettings
from kvtide.support import host
from kvtide.support.errors import InvalidRequestError
from kvtide.support.executor import FairExecutor
from kvtide.text.chat.conversation import Chat
from kvtide.text.tokenizer import max_chars

T = TypeVar("T")
Translate = Callable[["Service", dict[str, Any], str], T]  # given a body and its tenant

_BULKY_BYTES = 2**19  # a tenant's larger bodies are prepared one at a time, or a burst would take all the cores
_OTHER_TEXTS = "system", "instructions", "chat_template_kwargs"
_MIN_COUNTABLE = 2**17  # tokens; a client asks for a count to learn whether a text fits, so it may well not
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def while_wanted(items: Iterable[T]) -> Iterator[T]:
    """For a translation's long loops, which end once the client has left."""
    for item in items:
        if (event := _abandoned.get()) and event.is_set():
            raise ClientDisconnect
        yield item


class _NeedsWorkerError(Exception):
    pass


def leave_event_loop() -> None:
    """For a translation that has far more to do than its body is long. It begins again on a worker."""
    with suppress(RuntimeError):  # no loop runs on this thread
        asyncio.get_running_loop()
        raise _NeedsWorkerError


@dataclass(frozen=True)
class Service:
    runtime: Runtime
    settings: ServerSettings
    bridge: Bridge
    intake: Intake
    prefill: Prefill | None = None

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.settings.request_log)

    @cached_property
    def responses(self) -> ResponseStore:
        return ResponseStore(self.settings.max_stored_response_bytes)

    @cached_property
    def _inline_turns(self) -> defaultdict[str, asyncio.Lock]:
        return defaultdict(asyncio.Lock)

    @cached_property
    def _workers(self) -> FairExecutor:
        return FairExecutor("kvtide-request", host.usable_threads() + 2)

    @cached_property
    def _writers(self) -> FairExecutor:
        return FairExecutor("kvtide-reply", 1)  # they hold the GIL, so more would gain nothing

    @cached_property
    def _bulk_workers(self) -> FairExecutor:
        return FairExecutor("kvtide-bulk", 1)

    @property
    def model_names(self) -> list[str]:
        """Without the patterns, such as `claude-*`, that stand for many."""
        return [name for name in self.settings.served_model_name if "*" not in name] or [self.settings.model]

    @property
    def context_length(self) -> int:
        return self.runtime.engine.context_length(CacheOptions())

    @property
    def max_countable(self) -> int:
        return max(_MIN_COUNTABLE, 2 * self.runtime.engine.config.max_model_len)

    def model_name(self, requested: str | None) -> str:
        """The name to answer under. A request need not give one."""
        patterns = self.settings.served_model_name
        if requested and requested not in self.model_names and not any(fnmatchcase(requested, p) for p in patterns):
            served = ", ".join(map(repr, self.model_names))
            message = f"The model {requested[:200]!r} does not exist. This server has {served} (--served-model-name)."
            raise InvalidRequestError(message, "model", "model_not_found")
        return requested or self.model_names[0]

    def check_counts(self, body: dict[str, Any], *fields: str) -> None:
        """Each entry of these lists takes a token at least. This comes before the work of checking each."""
        limit = self.max_countable if body.get("kv_cache") else min(self.context_length, self.max_countable)
        for field in fields:
            if (count := _count_entries(body.get(field), limit)) > limit:
                message = f"This model's maximum context length is {self.context_length} tokens, but {field} has"
                raise InvalidRequestError(
                    f"{message} {count:,} entries or more. Send fewer.", field, "context_length_exceeded"
                )
        # A template copies the text several times, and JSON within it is parsed.
        if _count_chars([body.get(field) for field in (*fields, *_OTHER_TEXTS)]) > (most := max_chars(limit)):
            message = f"This model's maximum context length is {self.context_length} tokens, but the prompt has more"
            raise InvalidRequestError(
                f"{message} (over {most:,} characters). Shorten it.", fields[0], "context_length_exceeded"
            )

    def count(self, given: str | Chat, field: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenize a text or a chat that will not be run."""
        tokenizer = self.runtime.tokenizer
        text = given if isinstance(given, str) else self.intake.render(given)
        try:
            if isinstance(given, str):
                return tokenizer.encode(text, add_special_tokens, context_length=self.max_countable)
            tokens = tokenizer.encode_rendered(text, self.max_countable)
        except InvalidRequestError as error:
            message = (
                f"{field} has more than {self.max_countable:,} tokens, the most that are counted; send it in parts"
            )
            raise InvalidRequestError(message, field, error.code) from error
        return tokenizer.with_special_tokens(tokens) if add_special_tokens else tokens

    async def read(self, http: HttpRequest, translate: Translate[T]) -> T:
        data = [await read_body(http, self.settings.max_body_bytes)]
        size, tenant, limits = len(data[0]), http.state.tenant, self.settings
        is_abandoned, context = threading.Event(), Context()
        context.run(_abandoned.set, is_abandoned)

        def prepare() -> T:
            try:
                return translate(self, parse_object(data.pop(), limits.max_json_depth, limits.max_json_values), tenant)
            except (InvalidRequestError, ClientDisconnect) as error:
                # Its frames hold the body, and through the future they form a cycle, which is seldom collected.
                error.__cause__ = error.__context__ = error.__traceback__ = None
                raise
            finally:
                if size > _BULKY_BYTES:
                    host.return_free_memory()

        if size <= INLINE_BYTES:
            data *= 2  # it may be prepared twice
            # One of each tenant's in each pass of the loop, so that a burst stalls no stream, probe or other tenant.
            async with self._inline_turns[tenant]:
                await asyncio.sleep(0)
                with suppress(_NeedsWorkerError):
                    return prepare()
        workers = self._bulk_workers if size > _BULKY_BYTES else self._workers
        prepared = asyncio.wrap_future(workers.submit(tenant, partial(context.run, prepare)))
        hang_up = asyncio.ensure_future(http.receive())
        try:
            await asyncio.wait((prepared, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if not prepared.done():
                raise ClientDisconnect
            return prepared.result()
        finally:
            is_abandoned.set()
            prepared.cancel()
            hang_up.cancel()

    async def constrain(self, job: Job) -> None:
        """Refuse a job beyond the limits, and give its requests their grammar."""
        within_limits(job.requests, self.settings, job.streamed, job.constraint)
        grammar = await asyncio.wrap_future(self.intake.compile(job.constraint)) if job.constraint else None
        for request in job.requests:
            request.grammar = grammar

    async def answer(self, http: HttpRequest, translate: Translate[Job]) -> Response:
        arrival_time = time.monotonic()
        try:
            job = await self.read(http, translate)
            await self.constrain(job)
        except (InvalidRequestError, ClientDisconnect) as error:
            self.journal.refuse(http.scope, error)
            raise
        for request in job.requests:
            request.arrival_time = arrival_time  # the latencies include tokenizing
        if self.prefill:
            await prefill_elsewhere(self.runtime.engine, job.requests, self.settings.min_split_tokens, self.prefill)
        return Reply(self.bridge, self.journal, self.intake, self._writers, job)


def _count_chars(given: object) -> int:
    """Media are left out, so that they are refused by name."""
    if isinstance(given, dict):
        is_media = any(medium in str(given.get("type"))[:20] for medium in MEDIA)
        return 0 if is_media else sum(map(len, given)) + sum(map(_count_chars, given.values()))
    return sum(map(_count_chars, given)) if isinstance(given, list) else len(given) if isinstance(given, str) else 0


def _count_entries(given: object, limit: int) -> int:
    """Messages or tools, with their parts and calls. It stops soon after the limit."""
    entries = given if isinstance(given, list) else []
    count = len(entries)
    for entry in entries:
        if count > limit:
            break
        if isinstance(entry, dict):
            count += sum(
                _count_entries(entry.get(name), limit) for name in ("content", "tool_calls", "output", "tools")
            )
    return count
