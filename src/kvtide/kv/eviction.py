"""Which cached block the pool gives up next."""

import time
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from kvtide.kv.reuse import ReuseHistory


class Forecast(NamedTuple):
    """When to have a released block ready."""

    at: float  # on the policy's clock, never in the past; three in four of the returns still to come are later
    probability: float  # that it returns at all


class _Cached(NamedTuple):
    order: int  # of release; unique, so it alone decides how two of these compare
    block: int
    key: bytes
    parent: bytes
    tenant: str
    kind: int
    released_at: float


@dataclass(slots=True)
class _Tenant:
    num_cached: int = 0
    tails: defaultdict[int, list[_Cached]] = field(default_factory=lambda: defaultdict(list))  # by kind, oldest first


class EvictionPolicy:
    """The cached blocks (those with a key and no reference), and the order in which they leave."""

    def __init__(self, num_blocks: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._num_blocks = num_blocks
        self._clock = clock
        self._history = ReuseHistory(min(max(32 * num_blocks, 1 << 13), 1 << 18))
        self._by_block: dict[int, _Cached] = {}
        self._by_key: dict[bytes, _Cached] = {}
        self._num_children: dict[bytes, int] = {}
        self._tenants: dict[str, _Tenant] = {}
        self._order = count()

    def __len__(self) -> int:
        return len(self._by_block)

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_block)

    def touch(self, keys: Sequence[bytes]) -> None:
        """A new request asks for these keys, first block first, whether or not they are still cached."""
        self._history.record_use(keys, self._clock())

    def release(self, keys: Sequence[bytes], blocks: Sequence[int | None], tenant: str) -> None:
        """A sequence lets go of its full blocks, first block first. None stands for one that is not freed by this."""
        now = self._clock()
        kinds = self._history.record_release(keys, blocks, now)
        for index in reversed(range(len(keys))):
            if (block := blocks[index]) is not None:
                parent = keys[index - 1] if index else b""
                self._add(_Cached(next(self._order), block, keys[index], parent, tenant, kinds[index], now))

    def remove(self, block: int) -> None:
        """A cached block is referenced again, or dropped."""
        cached = self._by_block.pop(block)
        del self._by_key[cached.key]
        if cached.key not in self._num_children:
            self._unlist(cached)
        self._num_children[cached.parent] -= 1
        if not self._num_children[cached.parent]:
            del self._num_children[cached.parent]
            if parent := self._by_key.get(cached.parent):
                insort(self._tails(parent), parent)
        self._tenants[cached.tenant].num_cached -= 1
        if not self._tenants[cached.tenant].num_cached:
            del self._tenants[cached.tenant]

    def evict(self, count: int, tenant: str) -> list[int]:
        """Remove and return `count` blocks, to make room for `tenant`. That many must be cached."""
        now = self._clock()
        victims: list[int] = []
        while len(victims) < count:
            donors, floor = self._donors(tenant)
            ends = (end for donor in donors for tails in donor.tails.values() for end in tails[:1] + tails[-1:])
            tail = min(ends, key=lambda end: (self._history.density(end.kind, now - end.released_at), end.order))
            # The blocks released with it rank as it does, so they follow without another search.
            for _ in range(min(count - len(victims), self._tenants[tail.tenant].num_cached - floor)):
                self.remove(tail.block)
                victims.append(tail.block)
                parent = self._by_key.get(tail.parent)
                if not parent or parent.order != tail.order + 1 or parent.kind != tail.kind:
                    break
                if parent.key in self._num_children:
                    break
                tail = parent
        return victims

    def expected_return(self, key: bytes) -> Forecast | None:
        """When a released key, cached or not, will be asked for. None if in use, forgotten or not expected."""
        forecast = self._history.expected_return(key, self._clock())
        return Forecast(*forecast) if forecast else None

    def _donors(self, tenant: str) -> tuple[list[_Tenant], int]:
        """Whose blocks may make room for `tenant`, and how many each of them keeps."""
        share = self._num_blocks // (len(self._tenants) + (tenant not in self._tenants))
        if above := [other for other in self._tenants.values() if other.num_cached > share]:
            return above, share
        if tenant in self._tenants:
            return [self._tenants[tenant]], 0
        # Running requests hold all the rest. They must go on, so whoever has most gives way.
        richest = max(self._tenants.values(), key=lambda other: other.num_cached)
        return [richest], richest.num_cached - 1

    def _add(self, cached: _Cached) -> None:
        self._by_block[cached.block] = self._by_key[cached.key] = cached
        if cached.tenant not in self._tenants:
            self._tenants[cached.tenant] = _Tenant()
        self._tenants[cached.tenant].num_cached += 1
        if cached.key not in self._num_children:
            self._tails(cached).append(cached)
        siblings = self._num_children.get(cached.parent, 0)
        self._num_children[cached.parent] = siblings + 1
        if not siblings and (parent := self._by_key.get(cached.parent)):
            self._unlist(parent)

    def _tails(self, cached: _Cached) -> list[_Cached]:
        return self._tenants[cached.tenant].tails[cached.kind]

    def _unlist(self, cached: _Cached) -> None:
        tails = self._tails(cached)
        del tails[bisect_left(tails, cached)]
