"""Remembers the tokens of recent sequences, to tell why a prompt is not cached. A key alone cannot say that."""

import threading
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.eviction.reuse import ReuseHistory
from kvtide.kv.keys import KEY_BYTES
from kvtide.kv.table import BlockTable

Cause = Literal["never_seen", "evicted", "changed", "no_snapshot"]

MAX_TOKENS = 2**21  # for each tenant, at four bytes each
MAX_SEQUENCES = 4096
_WIDTH = array("i").itemsize
_BLOCK_BYTES = BLOCK_TOKENS * _WIDTH
_NUM_PROBES = 16  # places in a prompt at which an earlier block is looked for


class Comparison(NamedTuple):
    """How a prompt compares with the earlier ones of its namespace.

    It tells how far a guess matches, and so lets whoever shares the namespace read them a token at a time.
    Its methods take `resumable` for a model that needs snapshots: the tokens up to the furthest that there has been.
    """

    num_seen: int  # of its first tokens
    is_changed: bool = False  # a whole block of an earlier sequence comes again, behind a change
    is_sequel: bool = False  # it carries an earlier sequence on

    def for_sender(self, salt: str) -> "Comparison":
        """Without a salt the earlier prompts may be other clients', so only what hits on whole blocks tell anyway."""
        return self if salt else Comparison(self.num_seen // BLOCK_TOKENS * BLOCK_TOKENS)

    def num_lost(self, prompt_len: int, num_found: int, resumable: int | None = None) -> int:
        """The tokens that would have been found too, had nothing been evicted."""
        return max(0, (_findable(self.num_seen, prompt_len) if resumable is None else resumable) - num_found)

    def cause(self, prompt_len: int, num_found: int, resumable: int | None = None) -> Cause | None:
        """Of the first token that was not found. None if all was found that ever can be."""
        most = _findable(prompt_len - (resumable is not None), prompt_len)
        if num_found >= most:
            return None
        if self.num_lost(prompt_len, num_found, resumable):
            return "evicted"
        # A snapshot may well lie a block before the place where a next turn departs.
        if _findable(self.num_seen, prompt_len) >= min(most, num_found + 2 * BLOCK_TOKENS):
            return "no_snapshot"
        return "changed" if self.is_changed else "never_seen"

    def miss(self, prompt_len: int, num_found: int, resumable: int | None = None) -> Cause | None:
        """As `cause`, but new text behind a hit is no miss: a next turn and a further question have that."""
        cause = self.cause(prompt_len, num_found, resumable)
        return None if cause == "never_seen" and num_found else cause


class PromptHistory:
    """Any thread may use it."""

    def __init__(self, history: ReuseHistory) -> None:
        self._history = history  # only keys, but it may reach further back
        self._lock = threading.Lock()
        self._by_tenant: dict[bytes, _TenantHistory] = {}

    def remember(self, table: BlockTable, num_tokens: int) -> None:
        if num_tokens <= MAX_TOKENS:
            text = _spell(table, num_tokens)
            with self._lock:
                self._by_tenant.setdefault(table.tenant, _TenantHistory()).add(text)

    def forget(self, tenant: bytes) -> None:
        with self._lock:
            self._by_tenant.pop(tenant, None)

    def compare(self, table: BlockTable, num_tokens: int) -> Comparison:
        text = _spell(table, num_tokens)
        with self._lock:
            own = self._by_tenant.get(table.tenant) or _TenantHistory()
            near = [other for other in own.around(text) if other.startswith(table.root)]
            common = max(((_common_bytes(text, other) - KEY_BYTES) // _WIDTH for other in near), default=0)
            num_blocks = common // BLOCK_TOKENS
            if known := self._history.count_known(table.keys()[num_blocks : num_tokens // BLOCK_TOKENS]):
                return Comparison((num_blocks + known) * BLOCK_TOKENS)
            is_changed = own.is_edit(text, KEY_BYTES + num_blocks * _BLOCK_BYTES)
        return Comparison(common, is_changed, any(map(text.startswith, near)))


class _TenantHistory:
    """None of its texts begins with another, so the one with most in common with any text sorts right beside it."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._by_age: dict[bytes, None] = {}
        self._num_bytes = 0
        self._blocks: dict[int, tuple[bytes, int]] = {}  # by a hash of its tokens: the latest text with it, and where
        self._endings: deque[int] = deque(maxlen=MAX_SEQUENCES)  # of texts that have no second block to be known by

    def add(self, text: bytes) -> None:
        if _BLOCK_BYTES < len(text) - KEY_BYTES < 2 * _BLOCK_BYTES:
            self._endings.append(_ending(text))
        at = bisect_left(self._sorted, text)
        if at < len(self._sorted) and self._sorted[at].startswith(text):
            self._by_age[self._sorted[at]] = self._by_age.pop(self._sorted[at])
            return
        if at and text.startswith(self._sorted[at - 1]):
            at -= 1
            self._remove(self._sorted[at])
        self._sorted.insert(at, text)
        self._by_age[text] = None
        self._num_bytes += len(text)
        self._blocks.update((name, (text, start)) for start, name in _windows(text, KEY_BYTES, len(text), _BLOCK_BYTES))
        while self._num_bytes > MAX_TOKENS * _WIDTH or len(self._sorted) > MAX_SEQUENCES:
            self._remove(next(iter(self._by_age)))

    def around(self, text: bytes) -> list[bytes]:
        at = bisect_left(self._sorted, text)
        return self._sorted[max(0, at - 1) : at + 1]

    def is_edit(self, text: bytes, fork: int) -> bool:
        """Whether an earlier text is the same up to `fork`, and has blocks after that which this one has, anywhere.

        Behind a hit it takes two, since questions often end in the same instruction.
        """
        if fork == KEY_BYTES and _ending(text) in self._endings:
            return True
        stem, places, num_found = text[:fork], range(fork, len(text), _BLOCK_BYTES), 0
        for place in places[:: len(places) // _NUM_PROBES + 1]:
            earlier = filter(
                None, (self._blocks.get(name) for _, name in _windows(text, place, place + _BLOCK_BYTES, _WIDTH))
            )
            num_found += any(start >= fork and other.startswith(stem) for other, start in earlier)
        return num_found > (fork > KEY_BYTES)

    def _remove(self, text: bytes) -> None:
        del self._sorted[bisect_left(self._sorted, text)], self._by_age[text]
        self._num_bytes -= len(text)
        for _, name in _windows(text, KEY_BYTES, len(text), _BLOCK_BYTES):
            if (found := self._blocks.get(name)) and found[0] is text:
                del self._blocks[name]


def _ending(text: bytes) -> int:
    return hash(text[:KEY_BYTES] + text[-_BLOCK_BYTES:])


def _windows(text: bytes, first: int, stop: int, stride: int) -> Iterator[tuple[int, int]]:
    """Starts of runs as long as a block, each with a hash of the run and its namespace."""
    root = text[:KEY_BYTES]
    for start in range(first, min(stop, len(text) - _BLOCK_BYTES + 1), stride):
        yield start, hash(root + text[start : start + _BLOCK_BYTES])


def _findable(num_tokens: int, prompt_len: int) -> int:
    """Only full blocks are kept, and a prompt's last token is always computed."""
    return min(num_tokens // BLOCK_TOKENS * BLOCK_TOKENS, prompt_len - 1)


def _spell(table: BlockTable, num_tokens: int) -> bytes:
    return table.root + array("i", table.tokens[:num_tokens]).tobytes()


def _common_bytes(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    first = int(differs.argmax())
    return first if differs[first] else size
