"""Learns from the traffic how soon, and how surely, each kind of released block is asked for again.

Blocks are ranked by hit density, as in LHD (Beckmann, Chen and Cidon, 2018). Unlike LHD, this follows keys beyond
their eviction, so what it learns does not depend on what the pool happened to keep.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.kv.keys import inexact

# Ages are binned geometrically, from a microsecond to half a year, so that no pace of traffic is special.
_EDGES = [0.0, *(2 ** (third / 3) for third in range(-60, 73))]
_WIDTHS = np.diff(_EDGES)
_NUM_BINS = len(_WIDTHS)

# Kinds of block: a conversation's, by its turn and by how much the turn added; then a shared prefix's, by popularity.
_TURN_LEVELS = 4  # it has come back 0, 1, 2 or 3, or more times
_GROWTH_LEVELS = 7  # by powers of four, up to thousands of blocks
_FORK_LEVELS = 4  # by powers of two
_FIRST_SHARED_KIND = _TURN_LEVELS * _GROWTH_LEVELS
_NUM_KINDS = _FIRST_SHARED_KIND + _FORK_LEVELS

_MAX_SAMPLES = 8192  # keeps a refit near a millisecond, however long the history is
_PRIOR_SEQUENCES = 8  # how much evidence a kind needs before it counts as much as all kinds together
_PRIOR_HAZARD = 1e-6  # the same in every bin: without evidence, density then falls with age, which is LRU
_LATE_HAZARD = 0.1  # until shown otherwise, a kind that mostly returns may also return later than it ever has
_MAX_HAZARD = 0.98  # no return is certain, and a sum of hazards must stay below 1


class Forecast(NamedTuple):
    """When to have a released block ready."""

    at: float  # never in the past; three in four of the returns still to come are later
    probability: float  # that it returns at all


class Release(NamedTuple):
    """All that a block is ranked by."""

    at: float
    kind: int

    @property
    def was_reused(self) -> bool:
        return self.kind >= _GROWTH_LEVELS


class Waits(NamedTuple):
    """How long released blocks stayed away. Time is counted in releases, so that a lull changes nothing."""

    kinds: NDArray[np.intp]
    lengths: NDArray[np.intp]  # so far, if it has not returned
    has_returned: NDArray[np.bool_]
    starts: NDArray[np.intp]  # from the oldest release that is remembered


class ReuseHistory:
    """The last `capacity` releases of a block, in a ring, and what became of each."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[bytes, int] = {}  # each key's latest release
        self._keys = [b""] * capacity
        self._kinds = array("b", [0]) * capacity
        self._turns = [0] * capacity  # how often its conversation had come back
        self._forks = [0] * capacity  # how many requests knew the way up to this key, and no further
        self._released = array("d", [0.0]) * capacity
        self._returned = array("d", [math.inf]) * capacity
        self.num_releases = 0
        self._blocks_per_sequence = 1.0
        self._next_fit = 0
        # By kind and bin of age: the chance that a block which is still away returns at that age.
        self._hazard = np.zeros((_NUM_KINDS, _NUM_BINS))
        self._doubt = np.full_like(self._hazard, _PRIOR_HAZARD)  # added to it for ranking; fades with evidence
        self._densities: dict[tuple[int, int], float] = {}

    def __len__(self) -> int:
        return len(self._slots)

    def count_known(self, keys: Iterable[bytes]) -> int:
        """How many of the keys, from the first on, the pool is remembered to have held. Any thread may ask."""
        return sum(1 for _ in takewhile(lambda key: key in self._slots or inexact(key) in self._slots, keys))

    def waits(self, most: int) -> tuple[Waits, int]:
        """An even sample of the releases, and how many each stands for. Any thread may ask."""
        count = self.num_releases
        size = min(count, self.capacity)
        oldest = (count - size) % self.capacity
        released = np.roll(np.asarray(self._released)[:size], -oldest)
        stride = size // most + 1
        # The engine may have gone on to replace the oldest.
        starts = np.arange(min(size, self.num_releases - count) if count >= self.capacity else 0, size, stride)
        slots = (starts + oldest) % self.capacity
        returned = np.asarray(self._returned)[slots]
        lengths = np.maximum(released.searchsorted(returned, side="right") - starts, 1)
        return Waits(np.asarray(self._kinds)[slots].astype(np.intp), lengths, returned < math.inf, starts), stride

    def record_use(self, keys: Sequence[bytes], now: float) -> None:
        known = [slot for slot in map(self._slots.get, keys) if slot is not None]
        for slot in known:
            if self._returned[slot] == math.inf:
                self._returned[slot] = now
        if known:
            self._forks[known[-1]] += 1

    def record_release(self, keys: Sequence[bytes], freed: Collection[int], now: float) -> list[Release]:
        """Remember the keys at the indices `freed`, and return the release that each of them now waits under."""
        slots, forks, turn, kinds = self._survey(keys)
        new = {kind: Release(now, kind) for kind in set(kinds)}
        releases = []
        for index in freed:
            # A key that was warmed or resumed has not been asked for again: the wait for its return goes on.
            if slots[index] is None or (release := self.find(keys[index])) is None:
                release = new[kinds[index]]
                self._append(keys[index], release, turn, forks[index])
            releases.append(release)
        self._blocks_per_sequence += (len(freed) - self._blocks_per_sequence) / 32
        if self.num_releases >= self._next_fit:
            self._fit(now)
        return releases

    def kinds_of(self, keys: Sequence[bytes]) -> list[int]:
        """That a sequence's blocks would have, were it released now."""
        return self._survey(keys)[3]

    def find(self, key: bytes) -> Release | None:
        """The key's last release, unless it has returned since or is forgotten."""
        slot = self._slots.get(key)
        if slot is None or self._returned[slot] < math.inf:
            return None
        return Release(self._released[slot], self._kinds[slot])

    def density(self, release: Release, now: float) -> float:
        """The hits a second that such a block earns from now on, if it is kept for as long as pays best."""
        kind, first = release.kind, _bin(now - release.at)
        if (density := self._densities.get((kind, first))) is None:
            hazard = np.minimum(self._hazard[kind, first:] + self._doubt[kind, first:], _MAX_HAZARD)
            away = (1 - hazard).cumprod()
            seconds = ((away / (1 - hazard) + away) / 2 * _WIDTHS[first:]).cumsum()
            density = self._densities[kind, first] = float(((1 - away) / seconds).max())
        return density

    def forecast(self, key: bytes, now: float) -> Forecast | None:
        if (release := self.find(key)) is None:
            return None
        first = _bin(now - release.at)
        back = 1 - (1 - self._hazard[release.kind, first:]).cumprod()
        if not back[-1]:
            return None
        age = _EDGES[first + int(back.searchsorted(back[-1] / 4))]
        return Forecast(max(now, release.at + age), float(back[-1]))

    def _append(self, key: bytes, release: Release, turn: int, num_forks: int) -> None:
        slot = self.num_releases % self.capacity
        self.num_releases += 1
        if self._slots.get(self._keys[slot]) == slot:
            del self._slots[self._keys[slot]]
        self._slots[key] = slot
        self._keys[slot], self._turns[slot], self._forks[slot] = key, turn, num_forks
        self._kinds[slot], self._released[slot], self._returned[slot] = release.kind, release.at, math.inf

    def _survey(self, keys: Sequence[bytes]) -> tuple[list[int | None], list[int], int, list[int]]:
        slots = list(map(self._slots.get, keys))
        forks = [0 if slot is None else self._forks[slot] for slot in slots]
        turn, num_new = self._find_turn(slots)
        return slots, forks, turn, _classify(turn, num_new, forks)

    def _find_turn(self, slots: list[int | None]) -> tuple[int, int]:
        """How often this conversation has come back, and how many of its blocks are new."""
        for num_new, slot in enumerate(reversed(slots)):
            if slot is not None:
                if self._forks[slot] > 1:
                    return 0, num_new  # one more conversation on a shared prefix
                return self._turns[slot] + (self._returned[slot] < math.inf), num_new
        return 0, len(slots)

    def _fit(self, now: float) -> None:
        """Estimate the hazards from a life table, in which a key that is still away counts only up to its age."""
        size = min(self.num_releases, self.capacity)
        self._next_fit = self.num_releases + max(32, size // 16)
        stride = size // _MAX_SAMPLES + 1
        sample = slice(0, size, stride)
        returned = np.asarray(self._returned)[sample]
        ages = np.minimum(returned, now) - np.asarray(self._released)[sample]
        kinds = np.asarray(self._kinds)[sample].astype(int)
        cells = kinds * _NUM_BINS + np.searchsorted(_EDGES[1:-1], ages, side="right")
        ended, hits = (
            np.bincount(some, minlength=self._hazard.size).reshape(self._hazard.shape)
            for some in (cells, cells[returned < math.inf])
        )
        at_risk = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - (ended - hits) / 2
        # A sequence's blocks return together, so evidence is counted in sequences.
        prior = _PRIOR_SEQUENCES * max(1, self._blocks_per_sequence / stride)
        pooled = hits.sum(axis=0) / (at_risk.sum(axis=0) + prior)
        totals = ended.sum(axis=1, keepdims=True)
        returned_by = hits.cumsum(axis=1) / (totals + prior)
        self._doubt = (_PRIOR_HAZARD + _LATE_HAZARD * returned_by) * prior / (at_risk + prior)
        # A burst of one-off prompts can flush the pool before any is old enough to be judged. So a first turn counts
        # as lost until it returns: steady traffic hardly notices, and a burst lowers its own rank as it grows.
        first_turns = slice(_GROWTH_LEVELS)
        at_risk[first_turns] = (totals - hits.cumsum(axis=1) + hits)[first_turns]
        self._hazard = (hits + prior * pooled) / (at_risk + prior)
        self._densities.clear()


def is_shared(kind: int) -> bool:
    """Whether several conversations go on from such a block."""
    return kind >= _FIRST_SHARED_KIND


def _classify(turn: int, num_new: int, forks: list[int]) -> list[int]:
    """The kind of each block of a sequence. What lies before a key that several requests forked from is shared."""
    growth = min(num_new.bit_length() // 2, _GROWTH_LEVELS - 1)
    kind = min(turn.bit_length(), _TURN_LEVELS - 1) * _GROWTH_LEVELS + growth
    kinds = []
    for num_forks in reversed(forks):
        if num_forks > 1:
            kind = max(kind, _FIRST_SHARED_KIND + min(num_forks.bit_length() - 2, _FORK_LEVELS - 1))
        kinds.append(kind)
    return kinds[::-1]


def _bin(age: float) -> int:
    return bisect_right(_EDGES, age, 1, _NUM_BINS) - 1
