"""Carries deltas from the engine's thread to the event loop: one wake-up a step, however many requests run."""

import asyncio
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from kvtide.engine.core import Engine
from kvtide.engine.request import Delta, Request
from kvtide.engine.thread import EngineThread
from kvtide.server.limits import too_many_logprobs
from kvtide.support.errors import EngineDeadError

# Tokens and their top logprobs in one write to a stream: few enough to be spelled out without stalling the others.
BATCH_ENTRIES = 1024
MAX_BACKLOG = 8  # batches; a stream that is further behind is paused until it has caught up


class Generation:
    """The samples of one HTTP request, numbered by prompt and then by sample. Deltas that wait to be taken merge."""

    def __init__(
        self, requests: Sequence[Request], streamed: bool, max_logprobs: int, set_paused: Callable[[bool], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._streamed = streamed
        self._set_paused = set_paused
        self._is_paused = False
        self._first_index: dict[Request, int] = {}
        self.num_unfinished = 0
        for request in requests:
            self._first_index[request] = self.num_unfinished
            self.num_unfinished += request.params.n
        self._max_logprobs = None if streamed or self.num_unfinished == 1 else max_logprobs
        self._untaken: deque[dict[int, Delta]] = deque()
        self._num_entries = 0  # in the last batch
        self._waiter: asyncio.Future[None] | None = None
        self._error: Exception | None = None
        self._unstarted = set(requests)
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.cached_tokens = 0
        self.output_tokens = 0
        self.reasoning_tokens = 0

    def add(self, delta: Delta) -> None:
        if self._error or delta.error:
            self._error = self._error or delta.error  # raised once all that came before it is taken
            self._wake()
            return
        if self._unstarted and delta.request in self._unstarted:
            self._unstarted.remove(delta.request)
            most = delta.request.max_cached_tokens
            self.cached_tokens += delta.cached_tokens if most is None else min(most, delta.cached_tokens)
        self.output_tokens += len(delta.tokens)
        self.reasoning_tokens += delta.reasoning_tokens
        if not self._untaken or (self._streamed and self._num_entries >= BATCH_ENTRIES):
            self._untaken.append({})
            self._num_entries = 0
            if len(self._untaken) > MAX_BACKLOG:
                self._pause(True)
        self._num_entries += len(delta.tokens) * (1 + (delta.request.params.num_logprobs or 0))
        self._merge(delta)
        if delta.logprobs and self._max_logprobs and self._num_entries > self._max_logprobs:
            self.fail(too_many_logprobs(self._max_logprobs))  # without max_tokens, that was not known ahead
        if delta.finish_reason:
            self.num_unfinished -= 1
        if self._streamed or not self.num_unfinished:
            self._wake()

    def fail(self, error: Exception) -> None:
        """End it now, and drop what has not been taken."""
        self._error = self._error or error
        self._untaken.clear()
        self._wake()

    def check(self) -> None:
        if self._error and not (self._streamed and self._untaken):
            raise self._error

    async def take(self) -> dict[int, Delta]:
        """The next batch of what is new, or nothing once all is taken. If not streamed, it waits for whole samples."""
        if len(self._untaken) > 1:
            await asyncio.sleep(0)  # catching up must not keep the loop from others
        elif self._is_paused:
            self._pause(False)
        while self.num_unfinished and not self._error and not (self._streamed and self._untaken):
            self._waiter = self._loop.create_future()
            await self._waiter
        self.check()
        return self._untaken.popleft() if self._untaken else {}

    def close(self) -> None:
        self._error = None  # once raised, its traceback refers to this generation

    def _merge(self, delta: Delta) -> None:
        earlier = self._untaken[-1].setdefault(self._first_index[delta.request] + delta.index, delta)
        if earlier is delta:
            delta.tokens = array("i", delta.tokens)  # a tenth of a list's size
            return
        earlier.tokens.extend(delta.tokens)
        earlier.text += delta.text
        for piece in delta.pieces:
            if earlier.pieces and earlier.pieces[-1].kind == piece.kind != "call":  # a piece a token would be large
                piece = piece._replace(text=earlier.pieces.pop().text + piece.text)
            earlier.pieces.append(piece)
        earlier.finish_reason, earlier.stop_string = delta.finish_reason, delta.stop_string
        if earlier.logprobs is not None and delta.logprobs:
            earlier.logprobs.extend(delta.logprobs)

    def _pause(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._set_paused(is_paused)

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Bridge:
    """Owns the engine's thread. It is made and used on the event loop, where `on_death` is called too."""

    def __init__(self, engine: Engine, max_logprobs: int, on_death: Callable[[EngineDeadError], None]) -> None:
        self._max_logprobs = max_logprobs
        post: Callable[..., Any] = asyncio.get_running_loop().call_soon_threadsafe
        self._generations: dict[Request, Generation] = {}
        self.failure: EngineDeadError | None = None
        self.thread = EngineThread(engine, partial(post, self._deal), partial(post, on_death))

    @contextmanager
    def generate(self, requests: Sequence[Request], streamed: bool) -> Iterator[Generation]:
        """Queue all of the requests or none. Leaving aborts those that are unfinished."""
        self.check_health()
        call = object()
        for request in requests:
            request.call = call
        generation = Generation(requests, streamed, self._max_logprobs, partial(self.thread.set_paused, call))
        self.thread.submit(requests)
        self._generations.update(dict.fromkeys(requests, generation))
        try:
            yield generation
        finally:
            generation.close()
            for request in requests:
                del self._generations[request]
                if generation.num_unfinished:
                    self.thread.abort(request)

    def check_health(self) -> None:
        if self.failure:
            raise EngineDeadError(str(self.failure))

    def fail(self, error: EngineDeadError) -> None:
        """End every generation with the error, and refuse new ones."""
        self.failure = self.failure or error
        for generation in self._generations.values():
            generation.fail(EngineDeadError(str(self.failure)))

    def _deal(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if generation := self._generations.get(delta.request):
                generation.add(delta)
