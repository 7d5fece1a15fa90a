"""Starts each sequence from the longest prefix that its table, its windows and its state all accept."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.kv.blocks import WAIT, BlockManager, Match
from kvtide.kv.groups.base import Allocation
from kvtide.kv.offload.transfers.connector import Connector
from kvtide.kv.offload.transfers.cost_model import Wait
from kvtide.kv.resuming.search import Stored
from kvtide.kv.resuming.trail import Trail
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.snapshots.places import Place, choose_places
from kvtide.kv.table import BlockTable, Piece


@dataclass(slots=True)
class _Search:
    least: int
    wait: Wait
    answers: list[tuple[Connector, Future[Stored]]]


@dataclass(slots=True)
class _Start:
    """A sequence's way from the queue to its first step. Boundaries count blocks."""

    given: Sequence[tuple[int, Place]]
    boundary: int = 0
    in_pool: int = 0  # the furthest boundary that needs no tier
    num_rows: int = 0  # the blocks of rows that could be had, were there a snapshot
    ceiling: int = 2**31  # the tiers have failed it beyond here
    wanted: list[bytes] = field(default_factory=list)  # the pool's keys of the snapshot at `in_pool`
    search: _Search | None = None
    found: dict[Piece, int] = field(default_factory=dict)  # and held, once it is admitted
    load: BlockTable | None = None  # the other pieces
    wait: Wait | None = None


class Resumer:
    """Whatever the tiers hold of a start must all arrive, since nothing before a snapshot can be computed.

    If it does not, the sequence queues again, for an earlier one.
    """

    def __init__(self, layout: SnapshotLayout, blocks: BlockManager) -> None:
        self.layout = layout
        self.counts: Counter[str] = Counter()  # of snapshots: taken, resumed, loaded, missed and absent
        self.deadline = math.inf  # when a sequence that waits for a tier will stop waiting
        self.running: dict[Allocation, Trail] = {}
        self._blocks = blocks
        self._reserved: int | None = None  # until something changes it
        self._starts: dict[Allocation, _Start] = {}

    def open(self, allocation: Allocation, places: Sequence[tuple[int, Place]]) -> Trail:
        self._starts[allocation] = _Start(places)
        return Trail(self.layout, self._blocks, allocation, self.counts)

    def match(self, allocation: Allocation, trail: Trail, limit: int) -> Match:
        """The table's match, which ends at a snapshot."""
        start, group = self._starts[allocation], allocation.group
        allocation.whole.keys()  # here, so that the tiers' threads only read them
        most = boundary = limit // BLOCK_TOKENS * self._blocks.prefix_caching
        while True:  # a table that drops rows may have to go back further than the snapshot, and then so must that
            if not group.seek(allocation, boundary * BLOCK_TOKENS):
                return WAIT
            match, dropped = group.match(allocation, boundary * BLOCK_TOKENS, None), allocation.table.num_dropped
            num_rows = (dropped + match.num_tokens) // BLOCK_TOKENS
            found = in_pool = trail.finder.in_pool(num_rows)
            if boundary == most:
                if not allocation.computed_before:  # one that was preempted was to give up its room
                    self._want(start, map(trail.finder.find, trail.finder.pieces(in_pool)))
                start.in_pool, start.num_rows = in_pool, num_rows if self.layout.has_table else in_pool
                if self._waits_for_another(allocation, in_pool, most):
                    return WAIT
            reach = min(max(num_rows, (dropped + match.limit) // BLOCK_TOKENS), start.ceiling)
            if self._blocks.tiers and reach > in_pool:
                if (stored := self._in_tiers(allocation, trail, start, reach)) is None:
                    return WAIT
                found = max(found, stored)
            if found == boundary and not self._would_not_fit(allocation, match):
                break
            boundary = min(found, boundary - 1)
        if start.boundary != boundary and self._blocks.tiers:
            self._blocks.tiers.cancel(allocation.table)
        start.boundary = boundary
        self._blocks.prefetch(allocation.table, match)
        return match

    def blocks_needed(self, allocation: Allocation, trail: Trail) -> int:
        """Beside its table's."""
        boundary = self._starts[allocation].boundary
        blocks = map(trail.finder.find, trail.finder.pieces(boundary))
        return trail.blocks_to_start(boundary) + sum(
            one is None or not self._blocks.pool.is_held(one) for one in blocks
        )

    def reserved_blocks(self) -> int:
        """Cached ones that count as held, as a runner's rows do: of its snapshots, those that the queue waits for."""
        if self._reserved is None:
            keys = chain.from_iterable(trail.kept_keys for trail in self.running.values())
            self._reserved = self._blocks.policy.count_wanted(keys)
        return self._reserved

    def admit(self, allocation: Allocation, trail: Trail, match: Match) -> None:
        start, pool, whole = self._starts[allocation], self._blocks.pool, allocation.whole
        pieces = trail.finder.pieces(start.boundary)
        start.found = {piece: block for piece in pieces if (block := trail.finder.find(piece)) is not None}
        for block in (*start.found.values(), *match.blocks):  # before any of them can be evicted for room
            pool.ref(block)
        self._blocks.prove(() if whole.is_warming else start.found.values())
        self._want(start, ())
        trail.start(start.boundary, self._choose_places(allocation, start))
        if missing := [piece for piece in pieces if piece not in start.found]:
            start.load = self._blocks.load(missing, whole.tenant, whole.options, is_warming=whole.is_warming)
        allocation.group.admit(allocation, match)
        pool.release(match.blocks, whole.tenant)
        self.running[allocation], allocation.is_resuming = trail, True
        start.wait = Wait(self._blocks.clock(), self._seconds_for(start.boundary - start.in_pool))
        self._poll(allocation)

    def begin_round(self) -> list[Allocation]:
        """Return the runners whose start has not arrived, and will not."""
        self.deadline, self._reserved = math.inf, None
        return [allocation for allocation in self.running if allocation.is_resuming and not self._poll(allocation)]

    def receive(self) -> None:
        """The block manager has taken in what the tiers delivered."""
        for allocation in self.running:
            if allocation.is_resuming and not self._poll(allocation):
                self.deadline = -math.inf

    def release(self, allocation: Allocation, *, for_good: bool) -> None:
        start, is_first_run, self._reserved = self._starts[allocation], allocation.table.is_first_run, None
        if allocation.is_resuming and not for_good and not self._poll(allocation):
            self.counts["missed"] += 1
            has_gap = not (self._blocks.tiers and self._blocks.tiers.brings_next_block(allocation.table))
            reached = allocation.num_computed // BLOCK_TOKENS if has_gap else start.boundary
            start.ceiling = min(start.boundary - 1, reached) if self._is_patient(start) else 0
        if trail := self.running.pop(allocation, None):
            trail.release(for_good=for_good)
        else:
            allocation.group.release(allocation, for_good=for_good)
        if allocation.is_resuming:  # a part of a start is of no use
            self._blocks.pool.release_pieces(start.found.values())
            if start.load:
                self._blocks.release(start.load)
            if is_first_run:
                allocation.table.is_first_run, allocation.table.num_reused, allocation.table.num_loaded = True, 0, {}
            allocation.is_resuming = False
        self._want(start, ())
        self._starts[allocation] = _Start(start.given, ceiling=start.ceiling)
        if for_good:
            del self._starts[allocation]

    def held_by(self, allocation: Allocation) -> list[int]:
        """Beside its table's."""
        start = self._starts[allocation]
        return [*self.running[allocation].held, *start.found.values(), *(start.load.blocks if start.load else ())]

    def check(self, running: Collection[Allocation], waiting: Collection[Allocation]) -> None:
        assert set(self.running) == set(running) and set(self._starts) == {*running, *waiting}, "a sequence is lost"
        for allocation, trail in self.running.items():
            assert allocation.is_resuming or trail.num_computed == allocation.num_computed, "the groups are apart"

    def _want(self, start: _Start, blocks: Iterable[int | None]) -> None:
        keys = [key for block in blocks if block is not None and (key := self._blocks.pool.key_of(block))]
        if keys != start.wanted:
            self._blocks.policy.want(keys, instead_of=start.wanted)
            start.wanted, self._reserved = keys, None

    def _waits_for_another(self, allocation: Allocation, in_pool: int, most: int) -> bool:
        """Have a runner that is about to compute or load more of the same prompt leave a snapshot where they part."""
        for other, trail in self.running.items():
            passed, end = max(in_pool, trail.num_computed // BLOCK_TOKENS), min(most, len(other.tokens) // BLOCK_TOKENS)
            if passed < end and other.key_at(passed) == allocation.key_at(passed):
                common = bisect_left(range(end), True, passed, key=partial(_differ, allocation, other))
                trail.places.setdefault(common, "fork")
                other.keep_rows(common)
                return True
        return False

    def _in_tiers(self, allocation: Allocation, trail: Trail, start: _Start, most: int) -> int | None:
        """The furthest boundary that is worth loading, or None while it pays to wait for the tiers' answers."""
        assert self._blocks.tiers
        if start.search is None or start.in_pool < start.search.least:
            # Only a table that keeps every row has the keys that the tiers can be asked for.
            num_rows = min(start.num_rows, most) if allocation.is_dense else most
            readers = [one for one in self._blocks.tiers.readers if one.is_answering]
            readers = [one for one in readers if not (one.connector.is_lossy and allocation.whole.options.exact)]
            answers = [
                (one.connector, one.call(partial(_ask, one.connector, trail, start.in_pool, num_rows, most)))
                for one in readers
            ]
            stake = self._seconds_for(most - start.in_pool)
            start.search = _Search(start.in_pool, Wait(self._blocks.clock(), stake), answers)
        search, best = start.search, 0
        silent = [connector for connector, answer in search.answers if not answer.done()]
        if self._waits(max((search.wait.patience(connector.cost, False, 1) for connector in silent), default=0)):
            return None
        for connector, answer in search.answers:
            if connector not in silent:
                boundary = answer.result().boundary
                if boundary <= most and (self._pays(connector, start, boundary) or connector.cost.is_due_a_retry):
                    best = max(best, boundary)
        return best

    def _pays(self, connector: Connector, start: _Start, boundary: int) -> bool:
        count = self.layout.size(boundary) + max(0, boundary - start.num_rows) * self.layout.has_table
        return connector.cost.beats(count, self._seconds_for(boundary - start.in_pool))

    def _would_not_fit(self, allocation: Allocation, match: Match) -> bool:
        """A table that overflows may find more of its rows in the pool than leaves room for the rest."""
        in_pool = sum(block < self._blocks.num_blocks for block in match.blocks) if self._blocks.overflow_blocks else 0
        return bool(in_pool) and in_pool + self.layout.most_blocks(len(allocation.tokens)) > self._blocks.num_blocks

    def _choose_places(self, allocation: Allocation, start: _Start) -> dict[int, Place]:
        if not self._blocks.prefix_caching:
            return {}
        asked = start.search.answers if start.search else ()
        answers = {connector: answer.result() for connector, answer in asked if answer.done()}
        for connector, (_, boundary) in answers.items():
            if boundary:
                connector.cost.count_verdict(self._pays(connector, start, boundary))
        num_rows = max([start.num_rows, *(answer.num_rows for answer in answers.values() if allocation.is_dense)])
        if any(answer.boundary > start.boundary for answer in answers.values()):
            self.counts["missed"] += 1
        elif num_rows > start.boundary + 1 and allocation.table.is_first_run:
            self.counts["absent"] += 1
        departure = max(num_rows, self._blocks.policy.history.count_known(allocation.whole.keys()))
        given = list(start.given)
        if self._blocks.tiers and not all(one.takes_compacted for one in self._blocks.tiers.connectors):
            given.append((allocation.last_whole * BLOCK_TOKENS, "interval"))
        places = choose_places(given, allocation.prompt_len, start.boundary, departure, self.layout.interval)
        for boundary, place in places.items():
            if place != "interval":
                allocation.keep_rows(boundary)
        return places

    def _poll(self, allocation: Allocation) -> bool:
        """Follow a start's loads, and resume once they have ended. False if they have failed."""
        start, tiers, table = self._starts[allocation], self._blocks.tiers, allocation.table
        pending = [table] if allocation.num_computed < start.boundary * BLOCK_TOKENS else []
        pending += [start.load] if start.load and start.load.num_computed < len(start.load.tokens) else []
        if pending:
            return bool(tiers and all(map(tiers.brings_next_block, pending)) and self._is_patient(start))
        if start.load:
            if table.is_first_run:  # without the tier, it would have computed all these
                spared = (start.boundary - start.in_pool) * BLOCK_TOKENS - sum(table.num_loaded.values())
                level = max(start.load.num_loaded)
                table.num_loaded[level] = table.num_loaded.get(level, 0) + max(0, spared)
            start.found |= self._blocks.unload(start.load)
        self.counts.update(resumed=start.boundary > 0, loaded=bool(start.load))
        self.running[allocation].resume(start.boundary, start.found)
        self._starts[allocation], allocation.is_resuming = _Start(start.given), False
        return True

    def _is_patient(self, start: _Start) -> bool:
        assert start.wait and self._blocks.tiers
        return self._waits(self._blocks.tiers.patience(start.wait))

    def _seconds_for(self, num_blocks: int) -> float:
        return num_blocks * self._blocks.tiers.compute_per_block.seconds if self._blocks.tiers else 0

    def _waits(self, patience: float) -> bool:
        if patience > 0:
            self.deadline = min(self.deadline, self._blocks.clock() + patience)
        return patience > 0


def _differ(first: Allocation, second: Allocation, index: int) -> bool:
    return first.key_at(index) != second.key_at(index)


def _ask(connector: Connector, trail: Trail, least: int, num_rows: int, most: int) -> Stored:
    with connector.reads.guard(is_light=True):
        return trail.finder.in_tier(connector, least, num_rows, most)
    return Stored(0, 0)
