"""Compiles grammars and computes their masks, in a process that starts with the first of them.

In the server's own process, llguidance would hold the GIL while it indexes the vocabulary, which pauses every stream
for tenths of a second; and a grammar that overflowed its stack would end them all.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from kvtide.contract.step import Ints
from kvtide.support.errors import InvalidRequestError
from kvtide.support.executor import FairExecutor
from kvtide.text.grammar.messages import FAILED, MASK, UNKNOWN
from kvtide.text.grammar.source import Constraint

_NUM_COMPILERS = 2  # for each tenant
_NUM_CHANNELS = 8  # one for each thread that compiles, and for each of the engine's for masks
_NO_THREAD_POOLS = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}  # they count against its memory
_PATIENCE_SECONDS = 60  # llguidance bounds its own work; this is for what it overlooks
_NUM_TRIES = 3  # the process may have died of another request's grammar

_Ahead = tuple[Ints, list[int], list[int]]


class Matchers:
    """Safe to share between threads."""

    def __init__(self, folder: Path, vocab_size: int, end_tokens: Collection[int]) -> None:
        self.end_tokens = frozenset(token for token in end_tokens if token < vocab_size)
        self.end_mask = np.zeros(-(-vocab_size // 32), np.int32)
        for token in self.end_tokens:
            self.end_mask.view(np.uint32)[token // 32] |= 1 << token % 32
        self._arguments = [str(folder), str(vocab_size), json.dumps(sorted(self.end_tokens))]
        self._compilers = FairExecutor("kvtide-compile", _NUM_COMPILERS)
        self._lock = threading.Lock()
        self._process: _Process | None = None
        self._numbers = itertools.count(1)
        self._ended: deque[int] = deque()

    def compile(self, constraint: Constraint) -> Future["CompiledGrammar"]:
        return self._compilers.submit(constraint.tenant, partial(CompiledGrammar, self, constraint))

    def close(self) -> None:
        if self._process:
            self._process.end()

    def new_sample(self, owner: object) -> int:
        """A number under which the process keeps a sample's state, for as long as its owner lives."""
        sample = next(self._numbers)
        weakref.finalize(owner, self._ended.append, sample)
        return sample

    def first_mask(self, constraint: Constraint) -> Ints:
        masks, _, _ = self.follow(constraint, None, [], 0, [], 0)
        return masks.ravel()

    def follow(
        self, constraint: Constraint, sample: int | None, tokens: list[int], num_old: int, guess: list[int], limit: int
    ) -> _Ahead:
        """What may follow the tokens, as `Grammar.start` says. The first `num_old` were given for it before."""
        if not self.end_tokens:
            raise _refusal(constraint, "this model has no end token, and so could not end its reply")
        answer = FAILED + b"it is too large or too deeply nested"
        for _ in range(_NUM_TRIES if tokens else 2):  # a grammar that has not compiled yet is the likely cause
            process = self._running()
            try:
                ask = partial(process.ask, self._take_ended(), sample)
                known = ask(None, tokens[num_old:], guess, limit) if num_old else UNKNOWN
                answer = ask(constraint[1:], tokens, guess, limit) if known == UNKNOWN else known
                break
            except (EOFError, OSError) as error:
                process.end()
                if isinstance(error, TimeoutError):
                    break
        if not answer.startswith(MASK):
            raise _refusal(constraint, answer[1:].decode())
        words = np.frombuffer(answer[1:], np.int32)
        count = words.item(0)
        masks = words[1 + 2 * count :].reshape(count + 1, -1)[:, : len(self.end_mask)]
        return masks, words[1 : 1 + count].tolist(), words[1 + count : 1 + 2 * count].tolist()

    def _running(self) -> "_Process":
        with self._lock:
            if self._process is None or not self._process.end.alive:
                self._process = _Process(self._arguments)
            return self._process

    def _take_ended(self) -> list[int]:
        with self._lock:
            return [self._ended.popleft() for _ in range(len(self._ended))]


class CompiledGrammar:
    """The engine's `Grammar`."""

    def __init__(self, matchers: Matchers, constraint: Constraint) -> None:
        self._matchers = matchers
        self._constraint = constraint
        self.first_mask = matchers.first_mask(constraint)
        self.failure: Exception | None = None

    def start(self) -> Callable[[list[int], list[int], int], _Ahead]:
        tokens: list[int] = []

        def advance(drawn: list[int], guess: list[int], limit: int) -> _Ahead:
            tokens.extend(drawn)
            try:
                return self._matchers.follow(self._constraint, sample, tokens, len(tokens) - len(drawn), guess, limit)
            except Exception as error:  # whatever it is, it is this request's and not the engine's
                self.failure = error
                return self._matchers.end_mask[None], [], []

        sample = self._matchers.new_sample(advance)
        return advance


class _Process:
    def __init__(self, arguments: list[str]) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(_NUM_CHANNELS)), strict=True)
        descriptors = [channel.fileno() for channel in theirs]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvtide.text.grammar.worker", *arguments, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            env={**os.environ, **_NO_THREAD_POOLS, "PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C is for the server, which may yet finish its requests
        )
        self.end = weakref.finalize(self, _end, process)
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        for channel, other_end in zip(ours, theirs, strict=True):
            self._idle.put(channel)
            other_end.close()

    def ask(self, *question: object) -> bytes:
        channel = self._idle.get()
        try:
            channel.send_bytes(json.dumps(question).encode())
            if not channel.poll(_PATIENCE_SECONDS):
                self.end()  # before the channel serves again: a late answer would be taken for the next one's
                raise TimeoutError
            return channel.recv_bytes()
        finally:
            self._idle.put(channel)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _refusal(constraint: Constraint, reason: str) -> InvalidRequestError:
    words = reason.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text can meet it").split()
    reason = " ".join(word if len(word) <= 60 else f"{word[:40]}..." for word in words)  # it quotes the grammar
    if len(reason) > 500:
        reason = f"{reason[:250]} ... {reason[-250:]}"
    return InvalidRequestError(f"{constraint.field} is not supported as given: {reason}", constraint.field.split()[0])
