"""Holds samples to their grammars. Masks are computed on other threads, so a costly one delays only its own sample."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol

from kvtide.contract.step import Ints
from kvtide.support.executor import FairExecutor

# A mask takes tens of microseconds as a rule. A step waits this long for all that are new, and then goes without.
PATIENCE_SECONDS = 0.002
_NUM_THREADS = 2  # for each tenant


class Grammar(Protocol):
    """What the samples of one request may write. A mask is a row of `Masks.allowed`.

    Once the text is complete, it allows the model's end tokens.
    """

    first_mask: Ints
    failure: Exception | None  # set if a sample could not go on; its last mask allows only the end tokens

    def start(self) -> Callable[[int], Ints]:
        """A function for one sample, from each drawn token to the next mask. It may be called on any thread."""


class Guide:
    """One sample's place in its grammar. It follows tokens and not blocks, so preemption leaves it as it is."""

    def __init__(self, grammar: Grammar) -> None:
        self.mask: Ints | None = grammar.first_mask  # None while it is being computed
        self.advance = grammar.start()


class Masker:
    def __init__(self) -> None:
        self._threads = FairExecutor("kvtide-grammar", _NUM_THREADS)
        self._pending: dict[Guide, Future[Ints]] = {}
        self._new: list[Future[Ints]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def follow(self, guide: Guide, token: int, tenant: str) -> None:
        guide.mask = None
        future = self._pending[guide] = self._threads.submit(tenant, partial(guide.advance, token))
        self._new.append(future)

    def collect(self) -> None:
        """Hand out the masks that are ready. A late one is not waited for again."""
        if self._new:
            wait(self._new, PATIENCE_SECONDS)
            self._new.clear()
        for guide in [guide for guide, future in self._pending.items() if future.done()]:
            guide.mask = self._pending.pop(guide).result()
