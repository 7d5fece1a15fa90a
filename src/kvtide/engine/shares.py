"""The queue and the seats, by tenant and by API call."""

import itertools
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from kvtide.engine.request import Request

# One level of priority is worth this many places in the tenant's queue, and no more, so that no request starves.
PLACES_PER_PRIORITY = 1024
_SURE_PART = 4  # a call is sure of a quarter of its tenant's seats

by_rank, _by_place = attrgetter("rank"), attrgetter("place", "rank")


class Runner(Protocol):
    """A sequence, as far as scheduling knows it. A simulation has its own."""

    call: "Call[Self]"
    rank: tuple[int, int, int, int]  # its call's, then its request's arrival and its index; lower first
    is_running: bool
    last_token_time: float | None

    @property
    def num_pending(self) -> int:
        """Known tokens that are not computed yet."""

    @property
    def num_ready(self) -> int:
        """How many of those the next step could compute."""

    @property
    def num_uncached(self) -> int:
        """Of its prompt, when it was admitted."""

    @property
    def num_computed(self) -> int: ...

    @property
    def num_drawn(self) -> int: ...

    @property
    def num_to_draw(self) -> int | None:
        """How many more tokens it will draw, if nothing can end it sooner."""


R = TypeVar("R", bound=Runner)


class Account(NamedTuple):
    """Warming is kept apart from what clients wait for, so that it takes nothing from them."""

    tenant: str
    is_warming: bool

    @classmethod
    def of(cls, request: Request) -> "Account":
        return cls(request.tenant, request.is_warming)


@dataclass(slots=True, eq=False)
class Share(Generic[R]):
    """What one account has in the engine."""

    account: Account
    turn: int  # when it came, or was last given a seat
    queue: list["Call[R]"] = field(default_factory=list)  # those that wait for a seat and are not paused, by place
    num_arrivals: int = 0
    num_running: int = 0
    num_waiting: int = 0

    @property
    def sure_seats(self) -> int:
        """For each of its calls."""
        return max(1, self.num_running // _SURE_PART)


@dataclass(slots=True, eq=False)
class Call(Generic[R]):
    """The sequences of one API call: the samples of all its prompts."""

    name: object
    share: Share[R]
    priority: int
    rank: tuple[int, int]  # within its share; lower first
    place: float  # in its share's queue: its rank, with its handicap until it has run
    waiting: list[R] = field(default_factory=list)  # by rank
    num_running: int = 0
    is_paused: bool = False  # its client is behind with reading

    @property
    def has_surplus(self) -> bool:
        return self.num_running > 1 and self.num_running > self.share.sure_seats


class Shares(Generic[R]):
    """For the engine's thread, except that any may call `queue_lengths`."""

    def __init__(self) -> None:
        self.running: list[R] = []  # by rank
        self.num_waiting = 0
        self.by_account: dict[Account, Share[R]] = {}
        self._calls: dict[object, Call[R]] = {}
        self._turns = itertools.count()

    @property
    def waiting(self) -> list[R]:
        return [sequence for call in self._calls.values() for sequence in call.waiting]

    @property
    def are_all_paused(self) -> bool:
        return all(call.is_paused for call in self._calls.values())

    @property
    def has_waiting_client(self) -> bool:
        return any(share.queue for share in self.by_account.values() if not share.account.is_warming)

    def queue_lengths(self) -> Counter[Account]:
        """Each account that has anything in the engine is listed, if only with 0."""
        return Counter({account: share.num_waiting for account, share in self.by_account.copy().items()})

    def call_of(self, request: Request, handicap: float = 0) -> Call[R]:
        """It lasts for as long as it has a sequence."""
        name, account = request.call or request, Account.of(request)
        if name not in self._calls:
            share = self.by_account.setdefault(account, Share(account, next(self._turns)))
            priority, share.num_arrivals = int(request.priority), share.num_arrivals + 1
            rank = share.num_arrivals + priority * PLACES_PER_PRIORITY, share.num_arrivals
            self._calls[name] = Call(name, share, priority, rank, rank[0] + handicap)
        return self._calls[name]

    def set_paused(self, name: object, is_paused: bool) -> None:
        if (call := self._calls.get(name)) and call.is_paused != is_paused:
            call.is_paused = is_paused
            if call.waiting and is_paused:
                call.share.queue.remove(call)
            elif call.waiting:
                insort(call.share.queue, call, key=_by_place)

    def enqueue(self, sequence: R) -> None:
        call = sequence.call
        if not call.waiting and not call.is_paused:
            insort(call.share.queue, call, key=_by_place)
        insort(call.waiting, sequence, key=by_rank)
        call.share.num_waiting += 1
        self.num_waiting += 1

    def seat(self, sequence: R) -> None:
        self.dequeue(sequence)
        insort(self.running, sequence, key=by_rank)
        sequence.is_running = True
        sequence.call.num_running += 1
        sequence.call.share.num_running += 1
        sequence.call.share.turn = next(self._turns)

    def dequeue(self, sequence: R) -> None:
        call = sequence.call
        call.waiting.remove(sequence)
        if not call.waiting and not call.is_paused:
            call.share.queue.remove(call)
        call.share.num_waiting -= 1
        self.num_waiting -= 1

    def unseat(self, sequence: R) -> None:
        self.running.remove(sequence)
        if not sequence.call.waiting:
            sequence.call.place = sequence.call.rank[0]
        sequence.is_running = False
        sequence.call.num_running -= 1
        sequence.call.share.num_running -= 1

    def drop_if_empty(self, call: Call[R]) -> None:
        if not (call.waiting or call.num_running):
            del self._calls[call.name]
        if not (call.share.num_waiting or call.share.num_running):
            del self.by_account[call.share.account]

    def check(self) -> None:
        assert self.num_waiting == len(self.waiting) == self.queue_lengths().total(), "the queue is miscounted"
        assert Counter(runner.call for runner in self.running) == Counter(
            {call: call.num_running for call in self._calls.values()}
        ), "seats are miscounted"
        for share in self.by_account.values():
            calls = [call for call in self._calls.values() if call.share is share]
            assert calls and share.num_running == sum(call.num_running for call in calls), "a share is miscounted"
            assert share.queue == sorted((call for call in calls if call.waiting and not call.is_paused), key=_by_place)
