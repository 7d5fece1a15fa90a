"""Which cached block the pool gives up next."""

import math
import time
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from kvtide.kv.eviction.reuse import Forecast, Release, ReuseHistory

CACHED, REUSED = 1, 2  # a block's mark; the latter if its conversation has returned before or its prefix is shared
_WANTED = 2.0**40  # the weight of a piece from which a queued sequence will start


class _Cached(NamedTuple):
    release: Release
    order: int  # unique, so these two fields decide which block is older
    block: int
    key: bytes
    parent: bytes
    tenant: str
    weight: float  # the blocks of computing that a hit on it saves
    is_piece: bool = False


class _Rating(NamedTuple):
    """Of a piece of a snapshot."""

    parent: bytes = b""
    kind: int = 0
    weight: float = 0.0


@dataclass(slots=True)
class _Tenant:
    num_cached: int = 0
    # By kind and weight, oldest first.
    tails: defaultdict[tuple[int, float], list[_Cached]] = field(default_factory=lambda: defaultdict(list))


class EvictionPolicy:
    """The cached blocks (those with a key and no reference), and the order in which they leave.

    Only a tail, a block that no cached block follows, can leave. Of the oldest and the newest tail of each kind, the
    one goes that promises the fewest hits for its room. The newest matters when chats take turns in too small a pool.

    A snapshot's pieces follow the last block of rows that it needs, and have a weight. Where rows are of no use without
    a snapshot, they weigh nothing, and so leave as soon as no snapshot follows them.
    """

    def __init__(self, num_blocks: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._num_blocks = num_blocks
        self._clock = clock
        self.history = ReuseHistory(_history_length(num_blocks))
        self.num_evicted = 0
        self.row_weight = 1.0
        self.marks = bytearray(num_blocks)  # for the pool's map, which another thread draws
        self._by_block: dict[int, _Cached] = {}
        self._by_key: dict[bytes, _Cached] = {}
        self._num_children: dict[bytes, int] = {}  # cached blocks that follow a key, if there are any
        self._tenants: dict[str, _Tenant] = {}  # those with cached blocks
        self._ratings: dict[bytes, _Rating] = {}  # for as long as the key is in the pool
        self._wanted: Counter[bytes] = Counter()
        self._order = count()

    def __len__(self) -> int:
        return len(self._by_block)

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_block)

    def count_wanted(self, keys: Iterable[bytes]) -> int:
        """Of these keys, those that are cached and that a queued sequence will start from."""
        return len({key for key in keys if key in self._wanted and key in self._by_key}) if self._wanted else 0

    def touch(self, keys: Sequence[bytes]) -> None:
        """A new request asks for these keys, first block first, whether or not they are still cached."""
        self.history.record_use(keys, self._clock())

    def release(self, keys: Sequence[bytes], blocks: Sequence[int | None], tenant: str) -> None:
        """A sequence lets go of its full blocks, first block first. None stands for one that this does not free.

        Blocks that were loaded ahead of need, with no `touch`, keep the kind and age that the history gives them.
        """
        freed = {index: block for index, block in enumerate(blocks) if block is not None}
        if not freed:
            return
        now = self._clock()
        releases = self.history.record_release(keys, freed, now)
        self._tenants.setdefault(tenant, _Tenant()).num_cached += len(freed)
        for (index, block), release in zip(reversed(freed.items()), reversed(releases), strict=True):
            parent = keys[index - 1] if index else b""
            self._add(_Cached(release, next(self._order), block, keys[index], parent, tenant, self.row_weight))

    def release_pieces(self, keys: Mapping[int, bytes], tenant: str) -> None:
        """These blocks have lost their last reference. They rank as they were last rated."""
        now = self._clock()
        self._tenants.setdefault(tenant, _Tenant()).num_cached += len(keys)
        for block, key in keys.items():
            parent, kind, weight = self._ratings.get(key) or _Rating()
            weight = _WANTED if key in self._wanted else weight
            self._add(_Cached(Release(now, kind), next(self._order), block, key, parent, tenant, weight, True))

    def rate(self, keys: Sequence[bytes], parent: bytes, kind: int, weight: float) -> None:
        """Of a snapshot's pieces, which are one tenant's and in the pool. Those that are cached count as just used."""
        rating = _Rating(parent, kind, 2.0 ** round(math.log2(weight)))  # few weights, so few lists of tails
        self._ratings.update(dict.fromkeys(keys, rating))
        self._relist(keys)

    def want(self, keys: Sequence[bytes], instead_of: Sequence[bytes]) -> None:
        """A queued sequence will start from these pieces, so they leave last."""
        self._wanted.update(keys)
        self._wanted.subtract(instead_of)
        for key in instead_of:
            if not self._wanted[key]:
                del self._wanted[key]
        self._relist(sorted({*keys} ^ {*instead_of}))

    def forget(self, key: bytes) -> None:
        """It has left the pool."""
        self._ratings.pop(key, None)

    def remove(self, block: int) -> None:
        """A cached block is referenced again, or dropped."""
        cached = self._by_block[block]
        if cached.key not in self._num_children:
            self._unlist_tail(cached)
        if parent := self._drop(cached):
            self._list_tail(parent)

    def evict(self, num_blocks: int, tenant: str) -> list[int]:
        """Remove and return `num_blocks` blocks, to make room for `tenant`. That many must be cached."""
        now = self._clock()
        victims: list[int] = []
        while len(victims) < num_blocks:
            donors, num_kept = self._find_donors(tenant)
            _, tail = self._find_victim(donors, now)
            limit = min(num_blocks - len(victims), self._tenants[tail.tenant].num_cached - num_kept)
            victims += (self._take_pieces if tail.is_piece else self._trim)(tail, limit)
        self.num_evicted += num_blocks
        return victims

    def ranked(self) -> list[int]:
        """The cached blocks, those that promise most first, but each after the blocks that it follows."""
        now, ranked = self._clock(), dict[int, None]()
        for one in sorted(self._by_block.values(), key=partial(self._promise, now), reverse=True):
            cached: _Cached | None = one
            chain = []
            while cached and cached.block not in ranked:
                chain.append(cached.block)
                cached = self._by_key.get(cached.parent)
            ranked |= dict.fromkeys(reversed(chain))
        return list(ranked)

    def expected_return(self, key: bytes) -> Forecast | None:
        """When a released key, cached or not, will be asked for. None if it is in use, forgotten or not expected."""
        return self.history.forecast(key, self._clock())

    def outranks_victim(self, key: bytes, tenant: str) -> bool:
        """Whether an evicted key promises more hits than the block that would leave to make room for it."""
        if not self._by_block or (release := self.history.find(key)) is None:
            return False
        now = self._clock()
        donors, _ = self._find_donors(tenant)
        lowest, _ = self._find_victim(donors, now)
        return self.history.density(release, now) > lowest

    def _find_victim(self, donors: list[_Tenant], now: float) -> tuple[float, _Cached]:
        ends = (tails[end] for donor in donors for tails in donor.tails.values() if tails for end in (0, -1))
        return min(self._promise(now, end) for end in ends)

    def _promise(self, now: float, cached: _Cached) -> tuple[float, _Cached]:
        return self.history.density(cached.release, now) * cached.weight, cached

    def _find_donors(self, tenant: str) -> tuple[list[_Tenant], int]:
        """Whose blocks may make room for `tenant`, and how many each of them keeps."""
        share = self._num_blocks // (len(self._tenants) + (tenant not in self._tenants))
        if above := [other for other in self._tenants.values() if other.num_cached > share]:
            return above, share
        if tenant in self._tenants:
            return [self._tenants[tenant]], 0
        # Running requests hold all the rest. They must go on, so whoever has most gives way.
        richest = max(self._tenants.values(), key=lambda other: other.num_cached)
        return [richest], richest.num_cached - 1

    def _trim(self, tail: _Cached, limit: int) -> list[int]:
        """Remove a tail, and the blocks before it that were released with it and so rank the same: `limit` at most."""
        self._unlist_tail(tail)
        blocks = [tail.block]
        while parent := self._drop(tail):
            if len(blocks) == limit or parent.order != tail.order + 1 or parent.release != tail.release:
                self._list_tail(parent)
                break
            blocks.append(parent.block)
            tail = parent
        return blocks

    def _relist(self, keys: Sequence[bytes]) -> None:
        if cached := [self._by_key[key] for key in keys if key in self._by_key]:
            for one in cached:
                self.remove(one.block)
            self.release_pieces({one.block: one.key for one in cached}, cached[0].tenant)

    def _take_pieces(self, tail: _Cached, limit: int) -> list[int]:
        """Remove a piece, and those that rank the same: `limit` at most."""
        tails = self._tails_like(tail)
        end = bisect_right(tails, tail.release, key=attrgetter("release"))
        alike = [one.block for one in tails[max(0, end - limit) : end] if one.release == tail.release]
        for block in alike:
            self.remove(block)
        return alike

    def _add(self, cached: _Cached) -> None:
        self._by_block[cached.block] = self._by_key[cached.key] = cached
        self.marks[cached.block] = REUSED if cached.release.was_reused else CACHED
        if cached.key not in self._num_children:
            self._list_tail(cached)
        num_siblings = self._num_children.get(cached.parent, 0)
        self._num_children[cached.parent] = num_siblings + 1
        if not num_siblings and (parent := self._by_key.get(cached.parent)):
            self._unlist_tail(parent)

    def _drop(self, cached: _Cached) -> _Cached | None:
        """Forget an unlisted block, and return its parent if that becomes a tail."""
        del self._by_block[cached.block], self._by_key[cached.key]
        self.marks[cached.block] = 0
        owner = self._tenants[cached.tenant]
        owner.num_cached -= 1
        if not owner.num_cached:
            del self._tenants[cached.tenant]
        if num_siblings := self._num_children.pop(cached.parent) - 1:
            self._num_children[cached.parent] = num_siblings
            return None
        return self._by_key.get(cached.parent)

    def _list_tail(self, cached: _Cached) -> None:
        insort(self._tails_like(cached), cached)

    def _unlist_tail(self, cached: _Cached) -> None:
        tails = self._tails_like(cached)
        del tails[bisect_left(tails, cached)]

    def _tails_like(self, cached: _Cached) -> list[_Cached]:
        return self._tenants[cached.tenant].tails[cached.release.kind, cached.weight]


def _history_length(num_blocks: int) -> int:
    # Many pools' worth, to see the returns that the pool is too small to wait for. An entry takes about 200 bytes.
    return max(1 << 15, min(32 * num_blocks, 1 << 18), 4 * num_blocks)
