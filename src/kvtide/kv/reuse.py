"""Learns from the traffic how soon, and how surely, each kind of released block is asked for again."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

# Ages are binned geometrically, from a microsecond to half a year, so no pace of traffic is special.
_EDGES = np.concatenate([[0.0], 2.0 ** np.arange(-20, 24, 1 / 3)])
_STARTS: list[float] = _EDGES[:-1].tolist()
_WIDTHS = np.diff(_EDGES)
_NUM_BINS = len(_STARTS)

_LEVELS = 4
_NUM_KINDS = 2 * _LEVELS
_VOID = _NUM_KINDS
_PRIOR = 64.0


class ReuseHistory:
    """The last `capacity` releases of a block, evicted since or not, and what became of each."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._slots: dict[bytes, int] = {}
        self._keys = [b""] * capacity
        self._kinds = array("b", [_VOID]) * capacity
        self._turns = [0] * capacity
        self._forks = [0] * capacity
        self._released = array("d", [0.0]) * capacity
        self._returned = array("d", [math.inf]) * capacity
        self._count = 0
        self._next_fit = 0
        self._density = [[0.0] * _NUM_BINS] * _NUM_KINDS
        self._hazard = np.zeros((_NUM_KINDS, _NUM_BINS))

    def record_use(self, keys: Sequence[bytes], now: float) -> None:
        known = [slot for slot in map(self._slots.get, keys) if slot is not None]
        for slot in known:
            if self._returned[slot] == math.inf:
                self._returned[slot] = now
        if known:
            self._forks[known[-1]] += 1

    def record_release(self, keys: Sequence[bytes], blocks: Sequence[int | None], now: float) -> list[int]:
        slots = list(map(self._slots.get, keys))
        forks = [0 if slot is None else self._forks[slot] for slot in slots]
        last = next((slot for slot in reversed(slots) if slot is not None), None)
        turn = 0
        if last is not None and self._forks[last] < 2:
            turn = self._turns[last] + (self._returned[last] < math.inf)
        kind = min(turn.bit_length(), _LEVELS - 1)
        kinds = [0] * len(keys)
        for index in reversed(range(len(keys))):
            if forks[index] >= 2:
                kind = max(kind, _LEVELS + min(forks[index].bit_length() - 2, _LEVELS - 1))
            kinds[index] = kind
            if blocks[index] is None:
                continue
            slot = self._count % self._capacity
            self._count += 1
            if self._slots.get(self._keys[slot]) == slot:
                del self._slots[self._keys[slot]]
            self._slots[keys[index]] = slot
            self._keys[slot], self._kinds[slot], self._turns[slot] = keys[index], kind, turn
            self._forks[slot], self._released[slot], self._returned[slot] = forks[index], now, math.inf
        if self._count >= self._next_fit:
            self._fit(now)
        return kinds

    def density(self, kind: int, age: float) -> float:
        return self._density[kind][bisect_right(_STARTS, age) - 1]

    def expected_return(self, key: bytes, now: float) -> tuple[float, float] | None:
        slot = self._slots.get(key)
        if slot is None or self._returned[slot] < math.inf:
            return None
        first = bisect_right(_STARTS, now - self._released[slot]) - 1
        back = 1 - np.cumprod(1 - self._hazard[self._kinds[slot], first:])
        if back[-1] <= 0:
            return None
        age = _STARTS[first + int(np.searchsorted(back, back[-1] / 4))]
        return max(now, self._released[slot] + age), float(back[-1])

    def _fit(self, now: float) -> None:
        size = min(self._count, self._capacity)
        self._next_fit = self._count + max(32, size // 32)
        sample = slice(0, size, size // 16384 + 1)
        returned = np.frombuffer(self._returned)[sample]
        ages = np.minimum(returned, now) - np.frombuffer(self._released)[sample]
        cells = np.frombuffer(self._kinds, np.int8)[sample].astype(int) * _NUM_BINS
        cells += np.searchsorted(_EDGES[1:-1], ages, side="right")
        ended = np.bincount(cells, minlength=_NUM_KINDS * _NUM_BINS).reshape(_NUM_KINDS, -1)
        hits = np.bincount(cells[returned < math.inf], minlength=_NUM_KINDS * _NUM_BINS).reshape(_NUM_KINDS, -1)
        at_risk = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - (ended - hits) / 2
        pooled = hits.sum(axis=0) / (at_risk.sum(axis=0) + _PRIOR)
        self._hazard = (hits + _PRIOR * pooled) / (at_risk + _PRIOR)
        hazard = self._hazard + 0.01 * _PRIOR / (at_risk + _PRIOR)
        survival = np.cumprod(1 - hazard, axis=1) / (1 - hazard)
        gain, cost = survival * hazard, survival * (1 - hazard / 2) * _WIDTHS
        ahead = np.triu(np.ones((_NUM_BINS, _NUM_BINS)))
        gains, costs = (gain[:, None] * ahead).cumsum(axis=2), (cost[:, None] * ahead).cumsum(axis=2)
        self._density = (gains / (costs + 1e-300)).max(axis=2).tolist()
