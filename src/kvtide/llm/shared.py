"""One engine for all of a program's threads."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from kvtide.engine.core import Engine
from kvtide.engine.request import Delta, Request
from kvtide.engine.thread import EngineThread
from kvtide.runtime import Runtime
from kvtide.runtime.intake import Intake
from kvtide.support.errors import EngineDeadError

CLOSED = "this LLM is closed; make a new one"
_Inbox = SimpleQueue[Delta | Exception]


class _Inboxes:
    """Where each request's deltas go. Apart from `SharedEngine`, so that no reference cycle holds the weights."""

    def __init__(self) -> None:
        self._inboxes: dict[Request, _Inbox] = {}
        self._failure: str | None = None

    @contextmanager
    def open(self, requests: list[Request]) -> Iterator[_Inbox]:
        inbox: _Inbox = SimpleQueue()
        try:
            # Registered before the check, so that a failure either shows here or finds this inbox.
            self._inboxes.update(dict.fromkeys(requests, inbox))
            if self._failure:
                raise EngineDeadError(self._failure)
            yield inbox
        finally:
            for request in requests:
                self._inboxes.pop(request, None)

    def deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if inbox := self._inboxes.get(delta.request):
                inbox.put(delta.error or delta)

    def fail(self, error: EngineDeadError) -> None:
        self._failure = str(error)
        for inbox in set(self._inboxes.copy().values()):
            inbox.put(EngineDeadError(self._failure))


class SharedEngine:
    """Deals the engine's deltas out to the calls that wait for them.

    The engine has its own thread, so Ctrl-C interrupts a waiting caller and never a step. Nothing here takes a lock:
    the garbage collector may close a stream, or the LLM, on any thread at any moment.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.intake = Intake(runtime)
        self._runtime = runtime
        self._inboxes = _Inboxes()
        self._thread = EngineThread(runtime.engine, self._inboxes.deliver, self._inboxes.fail)
        self._thread_id = self._thread.call(lambda _: threading.get_ident()).result()

    def start(self, request: Request) -> None:
        """Run a request that nobody waits for."""
        self._thread.call(lambda engine: engine.add(request))

    def reset_cache(self, *, tiers: bool) -> None:
        _, erasures = self._thread.call(lambda engine: engine.reset_cache("", tiers=tiers)).result()
        for erasure in erasures:
            erasure.result()

    def run(self, requests: list[Request]) -> Generator[Delta, None, None]:
        unfinished = {request: request.params.n for request in requests}

        def add(engine: Engine) -> None:
            try:
                for request in requests:
                    engine.add(request)
            except Exception as error:
                inbox.put(error)

        with self._inboxes.open(requests) as inbox:
            try:
                # Not `submit`: its bound on the queue protects a server, and a batch here may be of any size.
                self._thread.call(add)
                while unfinished:
                    delta = inbox.get()
                    if isinstance(delta, Exception):
                        raise delta
                    if delta.request.grammar and delta.request.grammar.failure:
                        raise delta.request.grammar.failure
                    if delta.finish_reason:
                        unfinished[delta.request] -= 1
                        if not unfinished[delta.request]:
                            del unfinished[delta.request]
                    yield delta
            finally:
                for request in unfinished:
                    self._thread.abort(request)

    def close(self) -> None:
        if threading.get_ident() == self._thread_id:  # a thread cannot wait for its own end
            threading.Thread(target=self.close).start()
            return
        self._inboxes.fail(EngineDeadError(CLOSED))
        self._thread.stop()
        self._runtime.close()
        self.intake.close()
