"""Which rows a compaction keeps, and how it deals pages out to heads.

A head keeps a whole number of pages. So no slot is wasted, packed blocks are full and stay as they are until the next
boundary, and the rows that follow fill ordinary blocks:

    table  |-- packed blocks: any page for any head --|-- a page for each head, as in a dense table --|
"""

import struct
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvtide.contract.blocks import Repacking
from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS
from kvtide.contract.step import Floats, Ints, Longs
from kvtide.kv.retention.base import Schedule, least_pages

VERSION = 1  # raise it whenever the same policy and budget come to keep other rows, or the stored form changes
MAX_SHARE = 16  # of one head, in average heads; it bounds the arrays here, however long the sequence is

_HEADER = struct.Struct("<HQ")  # version, rows dropped
_LARGEST = np.finfo(np.float32).max

Mask = NDArray[np.bool_]


class _Selection(NamedTuple):
    """What a compaction does, wherever the blocks are."""

    counts: Ints
    pages: Ints
    rows: Ints  # as in Repacking, of the pages of the grid
    runs: Ints


@dataclass(frozen=True, eq=False)
class Packing:
    """Heads are numbered through all layers. Page p is page p % heads of the table's block p // heads."""

    schedule: Schedule
    num_dropped: int  # rows of the average head
    counts: Ints  # [heads] packed pages
    pages: Ints  # those of each head in turn
    gates: Floats | None = None  # of their rows, if the policy reads them
    ages: Ints | None = None  # likewise: at the boundary that packed them, where the newest row's is 1

    @classmethod
    def dense(cls, schedule: Schedule, num_heads: int) -> Self:
        """Before the first boundary."""
        pages = np.arange(schedule.num_packed * num_heads, dtype=np.int32).reshape(-1, num_heads).T.ravel()
        return cls(schedule, 0, np.full(num_heads, schedule.num_packed, np.int32), pages)

    @classmethod
    def from_bytes(cls, schedule: Schedule, num_heads: int, data: memoryview) -> Self:
        """Raises ValueError if these are not the bytes of such a packing."""
        num_pages = schedule.num_packed * num_heads
        num_gates = num_pages * BLOCK_TOKENS * (schedule.policy.evidence == "gate")
        num_ages = num_pages * BLOCK_TOKENS * (schedule.policy.decay is not None)
        if len(data) != _HEADER.size + 4 * (num_heads + num_pages + num_gates + num_ages):
            raise ValueError("a packing has the wrong size")
        version, num_dropped = _HEADER.unpack_from(data)
        words = np.frombuffer(bytes(data[_HEADER.size :]), "<i4")
        counts, pages, gates, ages = np.split(words, np.cumsum([num_heads, num_pages, num_gates]))
        is_dealt = counts.min() >= least_pages(schedule.policy) and counts.sum() == num_pages
        if version != VERSION or not is_dealt or not np.array_equal(np.sort(pages), np.arange(num_pages)):
            raise ValueError("a packing is damaged")
        return cls(
            schedule, num_dropped, counts, pages, gates.view("<f4") if num_gates else None, ages if num_ages else None
        )

    def to_bytes(self) -> bytes:
        arrays = (self.counts, "<i4"), (self.pages, "<i4"), (self.gates, "<f4"), (self.ages, "<i4")
        parts = (array.astype(kind).tobytes() for array, kind in arrays if array is not None)
        return _HEADER.pack(VERSION, self.num_dropped) + b"".join(parts)

    @cached_property
    def surplus(self) -> Ints:
        """[heads]: how many more rows each has than the average."""
        return (self.counts - self.schedule.num_packed) * np.int32(BLOCK_TOKENS)

    @cached_property
    def grid(self) -> Ints:
        """[heads, width]: each head's packed pages, then those that it fills up to the next boundary."""
        schedule, heads = self.schedule, np.arange(len(self.counts))[:, None]
        later = np.arange(schedule.num_blocks - schedule.num_packed)
        grid = np.zeros((len(heads), self.counts.max() + len(later)), np.int32)
        grid[np.arange(grid.shape[1]) < self.counts[:, None]] = self.pages
        grid[heads, self.counts[:, None] + later] = (schedule.num_packed + later) * len(heads) + heads
        return grid

    @cached_property
    def origins(self) -> Longs:
        """[heads]: where in the flat evidence a head has the table's row r, less r, if that is not a packed one."""
        origins: Longs = np.arange(len(self.counts)) * self.grid.shape[1] * BLOCK_TOKENS + self.surplus
        return origins

    @cached_property
    def is_dense(self) -> bool:
        """Whether a plain block table describes it."""
        return not self.surplus.any() and np.array_equal(self.pages, self.dense(self.schedule, len(self.counts)).pages)

    def new_evidence(self) -> Floats:
        """[heads, rows], with all that is known of the packed rows."""
        evidence = np.zeros((len(self.grid), self.grid.shape[1] * BLOCK_TOKENS), np.float32)
        if self.gates is not None:
            self._fill_packed(evidence, self.gates)
        return evidence

    def locate(self, pages: Ints, blocks: Longs) -> Longs:
        """The pool's numbers for these pages, given that of each block's first. Those beyond the blocks get any."""
        indices, within = np.divmod(pages, len(self.counts))
        located: Longs = blocks.take(indices, mode="clip") + within
        return located

    def compact(self, evidence: Floats, blocks: Longs) -> tuple["Packing", Repacking]:
        """What follows this packing once its table is full, and how to pack the first of `blocks` so."""
        schedule = self.schedule
        is_blind = schedule.policy.evidence == "none" and self.is_dense
        ages = None if schedule.policy.decay is None else self._ages_at_boundary()
        chosen = _select_blindly(schedule, len(self.counts)) if is_blind else self._select(evidence, ages)
        counts, pages, rows, runs = chosen
        gates = evidence.take(rows.ravel()) if schedule.policy.evidence == "gate" else None
        sources, targets = (self.locate(each, blocks).astype(np.int32) for each in (self.grid.ravel(), pages))
        ages = None if ages is None else ages.take(rows.ravel())
        packing = Packing(schedule, self.num_dropped + schedule.interval, counts, pages, gates, ages)
        return packing, Repacking(sources, rows, targets, runs)

    def _fill_packed(self, by_head: Floats | Ints, packed: Floats | Ints) -> None:
        is_packed = np.arange(self.grid.shape[1]) < self.counts[:, None]
        by_head.reshape(*self.grid.shape, BLOCK_TOKENS)[is_packed] = packed.reshape(-1, BLOCK_TOKENS)

    def _ages_at_boundary(self) -> Ints:
        """[heads, rows], as the evidence is."""
        rows = np.arange(self.grid.shape[1] * BLOCK_TOKENS, dtype=np.int32)
        ages: Ints = np.maximum((self.surplus + self.schedule.budget)[:, None] - rows, 1)
        if self.ages is not None:
            self._fill_packed(ages, self.ages + self.schedule.interval)
        return ages

    def _select(self, evidence: Floats, ages: Ints | None = None) -> _Selection:
        schedule, scores = self.schedule, self.schedule.policy.score(evidence)
        if ages is not None and schedule.policy.decay is not None:
            scores = scores - schedule.policy.decay[:, None] * np.log(ages, dtype=np.float32)
        kept = select(schedule, scores, self.surplus + schedule.budget)
        rows = np.flatnonzero(kept).astype(np.int32).reshape(-1, BLOCK_TOKENS)
        counts = np.bincount(rows[:, 0] // kept.shape[1]).astype(np.int32)

        # A head that shrinks gives its last pages to those that grow.
        columns = np.arange(self.grid.shape[1])
        had, has = columns < self.counts[:, None], columns < counts[:, None]
        grid = self.grid.copy()
        grid[has & ~had] = self.grid[had & ~has]

        # Rows move towards the front of their own pages, in order. Only then are the given pages free.
        ends = counts.cumsum()
        given = ends - np.maximum(counts - self.counts, 0)
        runs = np.array([[ends - counts, given], [given, ends]], np.int32).transpose(0, 2, 1)
        return _Selection(counts, grid[has], rows, runs)


@lru_cache(4)
def _select_blindly(schedule: Schedule, num_heads: int) -> _Selection:
    """A policy without evidence does the same at every boundary."""
    packing = Packing.dense(schedule, num_heads)
    return packing._select(packing.new_evidence())


def select(schedule: Schedule, scores: Floats, row_counts: Ints) -> Mask:
    """The rows to keep, of [heads, rows]. A head ranks its rows and fills pages with them, best first.

    Of all heads' pages, those with the best first rows stay: so all rows above some score stay, and the next best fill
    their pages up. Rounding to the nearest page instead would never let a head grow that gains few rows at a time.
    Among equal rows the later stays, and equal pages are dealt out evenly.
    """
    num_heads, columns = len(scores), np.arange(scores.shape[1] // BLOCK_TOKENS)
    ranks = np.array(scores, order="C")
    if not (ranks.min() >= -_LARGEST and ranks.max() <= _LARGEST):
        ranks = np.fmax(ranks.clip(max=_LARGEST), -_LARGEST)  # finite, and NaN is lowest
    ranks[:, :FIRST_ROWS] = np.inf
    ranks[np.arange(num_heads)[:, None], row_counts[:, None] - np.arange(1, schedule.policy.recent + 1)] = np.inf
    ranks.reshape(num_heads, -1, BLOCK_TOKENS)[columns >= row_counts[:, None] // BLOCK_TOKENS] = -np.inf
    best_first = np.sort(ranks, axis=1)[:, ::-1]

    worth = best_first[:, ::BLOCK_TOKENS][:, : MAX_SHARE * schedule.num_packed].T.copy()
    num_pages = schedule.num_packed * num_heads
    least = np.partition(worth, -num_pages, axis=None)[-num_pages]
    is_chosen = worth > least
    is_chosen.flat[np.flatnonzero(worth == least)[: num_pages - np.count_nonzero(is_chosen)]] = True
    num_kept = is_chosen.sum(axis=0) * BLOCK_TOKENS

    # Where equal rows straddle a head's cut, the latest of them fill its pages up.
    cut = best_first[np.arange(num_heads), num_kept - 1][:, None]
    kept: Mask = ranks > cut
    tied = np.flatnonzero(ranks == cut)
    heads = tied // ranks.shape[1]
    firsts = np.bincount(heads, minlength=num_heads).cumsum() - num_kept + kept.sum(axis=1, dtype=np.int32)
    kept.flat[tied[np.arange(len(tied)) >= firsts[heads]]] = True
    return kept
