"""Whose turn it is: which waiting sequence is admitted next, and which runner gives way.

Seats are shared on two levels. Between tenants, the one with the fewest goes first. Within a tenant, sequences go by
rank, except that one API call with many samples keeps only a part of the tenant's seats while others want them.
"""

import itertools
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from kvtide.engine.request import Request

if TYPE_CHECKING:
    from kvtide.engine.sequence import Sequence

# One level of priority is worth this many places in the tenant's queue, and no more, so that no request starves.
PLACES_PER_PRIORITY = 1024
_SURE_PART = 4  # a call is sure of a quarter of its tenant's seats
# Sequences that one round of admission may pass over. They keep a step's cost apart from the length of the queue.
_MAX_PASSED, _MAX_PASSED_IN_CALL = 32, 8

by_rank = attrgetter("rank")


class Account(NamedTuple):
    """Warming is kept apart from what clients wait for, so that it takes nothing from them."""

    tenant: str
    is_warming: bool

    @classmethod
    def of(cls, request: Request) -> "Account":
        return cls(request.tenant, request.is_warming)


@dataclass(slots=True, eq=False)
class Share:
    """What one account has in the engine."""

    account: Account
    turn: int  # when it came, or was last given a seat
    queue: list["Call"] = field(default_factory=list)  # those that wait for a seat and are not paused, by rank
    num_arrivals: int = 0
    num_running: int = 0
    num_waiting: int = 0

    @property
    def sure_seats(self) -> int:
        """For each of its calls."""
        return max(1, self.num_running // _SURE_PART)


@dataclass(slots=True, eq=False)
class Call:
    """The sequences of one API call: the samples of all its prompts."""

    name: object
    share: Share
    priority: int
    rank: tuple[int, int]  # within its share; lower first
    waiting: list["Sequence"] = field(default_factory=list)  # by rank
    num_running: int = 0
    is_paused: bool = False  # its client is behind with reading

    @property
    def has_surplus(self) -> bool:
        return self.num_running > 1 and self.num_running > self.share.sure_seats


class Shares:
    """For the engine's thread, except that any may call `queue_lengths`."""

    def __init__(self) -> None:
        self.running: list[Sequence] = []  # by rank
        self.num_waiting = 0
        self._shares: dict[Account, Share] = {}
        self._calls: dict[object, Call] = {}
        self._turns = itertools.count()

    @property
    def waiting(self) -> list["Sequence"]:
        return [sequence for call in self._calls.values() for sequence in call.waiting]

    @property
    def are_all_paused(self) -> bool:
        return all(call.is_paused for call in self._calls.values())

    @property
    def has_waiting_client(self) -> bool:
        return any(share.queue for share in self._shares.values() if not share.account.is_warming)

    def queue_lengths(self) -> Counter[Account]:
        """Each account that has anything in the engine is listed, if only with 0."""
        return Counter({account: share.num_waiting for account, share in self._shares.copy().items()})

    def call_of(self, request: Request) -> Call:
        """It lasts for as long as it has a sequence."""
        name, account = request.call or request, Account.of(request)
        if name not in self._calls:
            share = self._shares.setdefault(account, Share(account, next(self._turns)))
            priority, share.num_arrivals = int(request.priority), share.num_arrivals + 1
            rank = share.num_arrivals + priority * PLACES_PER_PRIORITY, share.num_arrivals
            self._calls[name] = Call(name, share, priority, rank)
        return self._calls[name]

    def set_paused(self, name: object, is_paused: bool) -> None:
        if (call := self._calls.get(name)) and call.is_paused != is_paused:
            call.is_paused = is_paused
            if call.waiting and is_paused:
                call.share.queue.remove(call)
            elif call.waiting:
                insort(call.share.queue, call, key=by_rank)

    def enqueue(self, sequence: "Sequence") -> None:
        call = sequence.call
        if not call.waiting and not call.is_paused:
            insort(call.share.queue, call, key=by_rank)
        insort(call.waiting, sequence, key=by_rank)
        call.share.num_waiting += 1
        self.num_waiting += 1

    def seat(self, sequence: "Sequence") -> None:
        self.dequeue(sequence)
        insort(self.running, sequence, key=by_rank)
        sequence.call.num_running += 1
        sequence.call.share.num_running += 1
        sequence.call.share.turn = next(self._turns)

    def dequeue(self, sequence: "Sequence") -> None:
        call = sequence.call
        call.waiting.remove(sequence)
        if not call.waiting and not call.is_paused:
            call.share.queue.remove(call)
        call.share.num_waiting -= 1
        self.num_waiting -= 1

    def unseat(self, sequence: "Sequence") -> None:
        self.running.remove(sequence)
        sequence.call.num_running -= 1
        sequence.call.share.num_running -= 1

    def drop_if_empty(self, call: Call) -> None:
        if not (call.waiting or call.num_running):
            del self._calls[call.name]
        if not (call.share.num_waiting or call.share.num_running):
            del self._shares[call.share.account]

    def candidates(self) -> Iterator["Sequence"]:
        """One round of admission. A sequence that is left waiting is passed over, with its request's other samples."""
        passed: dict[Call, tuple[int, ...]] = {}  # the rank up to which
        counts: Counter[Share | Call] = Counter()

        def first_in(call: Call) -> "Sequence | None":
            at = bisect_right(call.waiting, passed[call], key=by_rank) if call in passed else 0
            return call.waiting[at] if at < len(call.waiting) and counts[call] < _MAX_PASSED_IN_CALL else None

        def first_of(share: Share) -> "Sequence | None":
            surplus = None
            for sequence in filter(None, map(first_in, share.queue)):
                if surplus and sequence.call.priority > surplus.call.priority:
                    break
                if not sequence.call.has_surplus:
                    return sequence
                surplus = surplus or sequence
            return surplus

        while True:
            shares = [share for share in self._shares.values() if share.queue and counts[share] < _MAX_PASSED]
            shares.sort(key=attrgetter("account.is_warming", "num_running", "turn"))
            if (sequence := next(filter(None, map(first_of, shares)), None)) is None:
                return
            yield sequence
            if not sequence.is_running:
                passed[sequence.call] = (*sequence.rank[:-1], sequence.params.n)
                counts.update((sequence.call, sequence.call.share))

    def victims(self, newcomer: "Sequence | None" = None) -> list["Sequence"]:
        """Runners in the order in which they give way: to another that grows, or only those that do to a newcomer.

        The last of all is the same from step to step, so it always makes progress. A newcomer takes only from a tenant
        or a call that is left with no fewer seats than its own, so two cannot take a seat from each other in turn.
        """
        seats: Counter[Share | Call] = Counter()
        nth_of_call = {}
        for runner in self.running:
            nth_of_call[runner] = seats[runner.call] = seats[runner.call] + 1

        def within_share(runner: "Sequence") -> tuple[bool, int, bool]:
            return runner.call.is_paused, runner.call.priority, nth_of_call[runner] > runner.call.share.sure_seats

        def gives_way(runner: "Sequence", to: Call) -> bool:
            call = runner.call
            if call.is_paused or call.share is not to.share:
                return call.is_paused or seats[call.share] > to.share.num_running + 1
            if call.priority != to.priority:
                return call.priority > to.priority and call.rank > to.rank
            return not to.has_surplus and nth_of_call[runner] > max(to.share.sure_seats, to.num_running + 1)

        standings = {}
        for runner in sorted(self.running, key=within_share):
            seats[runner.call.share] += 1
            if newcomer is None or gives_way(runner, newcomer.call):
                standings[runner] = runner.call.is_paused, seats[runner.call.share], runner.group.arrival
        return sorted(standings, key=standings.__getitem__, reverse=True)

    def check(self) -> None:
        assert self.num_waiting == len(self.waiting) == self.queue_lengths().total(), "the queue is miscounted"
        assert Counter(runner.call for runner in self.running) == Counter(
            {call: call.num_running for call in self._calls.values()}
        ), "seats are miscounted"
        for share in self._shares.values():
            calls = [call for call in self._calls.values() if call.share is share]
            assert calls and share.num_running == sum(call.num_running for call in calls), "a share is miscounted"
            assert share.queue == sorted((call for call in calls if call.waiting and not call.is_paused), key=by_rank)
