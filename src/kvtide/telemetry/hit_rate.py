"""Estimates the hit rate that a larger pool would have had, from the reuse distances that eviction keeps anyway.

The policy in effect gives each kind of block a time to live. A life table of the distances says how many hits each
such time earns and how much room it takes, and the best mix for a given room follows greedily. That is a little better
than the policy does, so both ends are measured, the hit rate that was seen and the one that an endless pool would have
had, and the model only says how far from one to the other each size gets.

The history has only rows. Where a prompt also needs a snapshot, the rows get that much less of the room.
"""

from collections import deque
from collections.abc import Sequence
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.eviction.reuse import ReuseHistory, Waits

FACTORS = (2, 4)
_MAX_SAMPLES = 16384
_NUM_BINS = 32
_NUM_CHECKPOINTS = 64  # in the history's span

Floats = NDArray[np.float64]


class HitRates(NamedTuple):
    """Shares of prompt tokens that are found in the pool, over as much recent traffic as the history holds."""

    num_requests: int
    hit_rate: float
    estimates: dict[int, float]  # by the factor on the pool's size


class _Totals(NamedTuple):
    releases: int = 0
    requests: int = 0
    asked_tokens: int = 0
    found_tokens: int = 0
    known_tokens: int = 0  # found, or held once
    held_blocks: int = 0  # by others, summed over the requests
    row_blocks: int = 0  # of the prompts
    kept_blocks: int = 0  # that it takes to resume them


class HitRateEstimator:
    """The engine's thread counts, and any may ask."""

    def __init__(self, history: ReuseHistory, num_blocks: int) -> None:
        self._history = history
        self._num_blocks = num_blocks
        self._totals = _Totals()
        self._checkpoints = deque([self._totals], maxlen=_NUM_CHECKPOINTS + 1)
        self._last: tuple[int, HitRates] | None = None  # and the count of requests that it was made at

    def count(self, keys: Sequence[bytes], asked: int, found: int, held_blocks: int) -> None:
        """A prompt of `asked` tokens, whose blocks are not released yet, had `found` of them in the pool."""
        known = min(found + self._history.count_known(keys[found // BLOCK_TOKENS :]) * BLOCK_TOKENS, asked - 1)
        self.count_resumable(known, asked, found, held_blocks, asked // BLOCK_TOKENS)

    def count_resumable(self, known: int, asked: int, found: int, held_blocks: int, kept_blocks: int) -> None:
        """As `count`, given the tokens that an endless pool would have had, and the blocks that a return needs."""
        releases = self._history.num_releases
        counts = 1, asked, found, max(found, known), held_blocks, asked // BLOCK_TOKENS, kept_blocks
        self._totals = _Totals(releases, *map(add, self._totals[1:], counts))
        if releases - self._checkpoints[-1].releases >= self._history.capacity // _NUM_CHECKPOINTS:
            self._checkpoints.append(self._totals)

    def estimate(self) -> HitRates | None:
        """None until a request has been served. It takes a few milliseconds, so it waits for 1% of new requests."""
        start, totals, last = self._checkpoints[0], self._totals, self._last
        if totals.requests == start.requests:
            return None
        if last is None or 100 * (totals.requests - last[0]) > last[1].num_requests:
            last = self._last = totals.requests, self._estimate(start, totals)
        return last[1]

    def _estimate(self, start: _Totals, totals: _Totals) -> HitRates:
        history = self._history
        _, requests, asked, found, known, held, rows, kept = (
            now - then for now, then in zip(totals, start, strict=True)
        )
        rate = found / asked
        waits, stride = history.waits(_MAX_SAMPLES)
        if not waits.has_returned.any():
            return HitRates(requests, rate, dict.fromkeys(FACTORS, rate))
        rooms = np.array([max(0, factor * self._num_blocks - held / requests) for factor in (1, *FACTORS)])
        rooms = rooms * max(1, rows) / max(1, kept)
        is_whole = history.num_releases <= history.capacity
        if is_whole:
            rooms = _mean_fill(waits, stride, rooms)
        hits = _hits_per_release(waits, np.append(rooms, np.inf), is_whole)
        misses = (hits[-1] - hits[:-1]) * (totals.releases - start.releases) * BLOCK_TOKENS
        left = misses[1:].clip(0) / misses[0] if misses[0] > 0 else np.zeros(len(FACTORS))
        # In replays, the policy stays about as far behind the model at every size, until nearly everything fits.
        shortfalls = (known - found - misses[0]) * left**0.25
        estimates = (known - misses[1:] - shortfalls).clip(found, known) / asked
        return HitRates(requests, rate, dict(zip(FACTORS, estimates.tolist(), strict=True)))


def _mean_fill(waits: Waits, stride: int, rooms: Floats) -> Floats:
    """How many blocks each room holds on average, since a pool starts empty."""
    ends = np.sort((waits.starts + waits.lengths)[waits.has_returned])
    away = (np.arange(len(waits.starts)) + 1 - ends.searchsorted(waits.starts, side="right")) * stride
    fills: Floats = np.minimum(away, rooms[:, None]).mean(axis=1)
    return np.where(rooms >= away.max(), np.inf, fills)


def _hits_per_release(waits: Waits, rooms: Floats, is_whole: bool) -> Floats:
    """By Little's law, a room of R blocks keeps each released block for R releases on average."""
    hits, stays = _life_table(waits, is_whole)
    # At a price on room, each kind keeps its blocks for as long as pays best. Falling prices trace the curve.
    prices = np.geomspace(1, 0.01 / waits.lengths.max(), 256)
    best = (hits - prices[:, None, None] * stays).argmax(axis=2)
    kinds = np.arange(len(hits))
    return np.asarray(np.interp(rooms, stays[kinds, best].sum(axis=1), hits[kinds, best].sum(axis=1)))


def _life_table(waits: Waits, is_whole: bool) -> tuple[Floats, Floats]:
    """For each kind and time to live, the hits earned and the time stayed, for one release of any kind."""
    edges = np.unique(np.geomspace(1, waits.lengths.max() + 1, 2 * _NUM_BINS).round())
    edges = np.concatenate(([0], edges[-_NUM_BINS:]))
    _, kinds = np.unique(waits.kinds, return_inverse=True)
    shape = (kinds.max() + 1, len(edges) - 1)
    bins = edges.searchsorted(waits.lengths, side="right") - 1
    ended, hits, overhang = (
        np.bincount(kinds * shape[1] + bins, weights, shape[0] * shape[1]).reshape(shape)
        for weights in (np.ones(len(bins)), waits.has_returned, waits.lengths - edges[bins])
    )
    reached = ended[:, ::-1].cumsum(axis=1)[:, ::-1]
    stays = (reached - ended) * np.diff(edges) + overhang
    if not is_whole:
        # Blocks that are still away will be followed to their return, as those before the history's start were.
        survivors = (1 - hits / np.maximum(reached, 1)).cumprod(axis=1)
        entering = reached[:, :1] * np.pad(survivors[:, :-1], ((0, 0), (1, 0)), constant_values=1)
        hits, stays = (column * entering / np.maximum(reached, 1) for column in (hits, stays))
    hits, stays = (np.pad(column.cumsum(axis=1), ((0, 0), (1, 0))) / len(bins) for column in (hits, stays))
    return hits, stays
