"""Holds samples to their grammars. Masks are computed on other threads, so a costly one delays only its own sample."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from itertools import zip_longest
from typing import Protocol

from kvtide.contract.step import Ints
from kvtide.engine.speculation.drafter import NO_GUESS, Guess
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

    def start(self) -> Callable[[list[int], list[int], int], tuple[Ints, list[int], list[int]]]:
        """A function for one sample, which may be called on any thread.

        It takes the newly drawn tokens, a guess at the next, and the most tokens to draft. A draft has the tokens that
        the grammar forces, and follows the guess for as long as it may. The function returns the masks before the draft
        and after each of its tokens, the draft, and whether each of its tokens is forced.
        """


class Guide:
    """One sample's place in its grammar. It follows tokens and not blocks, so preemption leaves it as it is."""

    def __init__(self, grammar: Grammar) -> None:
        # For the next token, and after each of the draft's. None while they are being computed.
        self.masks: Ints | None = grammar.first_mask[None]
        self.draft = NO_GUESS
        self._advance = grammar.start()

    def advance(self, tokens: list[int], guess: Guess, limit: int) -> tuple[Ints, Guess]:
        masks, draft, forced = self._advance(tokens, guess.tokens, limit)
        pairs = zip_longest(forced, guess.odds[: len(draft)])
        return masks, Guess(draft, [1.0 if is_forced else odds for is_forced, odds in pairs])


class Masker:
    def __init__(self) -> None:
        self._threads = FairExecutor("kvtide-grammar", _NUM_THREADS)
        self._pending: dict[Guide, Future[tuple[Ints, Guess]]] = {}
        self._new: list[Future[tuple[Ints, Guess]]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def follow(self, guide: Guide, tokens: list[int], guess: Guess, limit: int, tenant: str) -> None:
        guide.masks = None
        future = self._pending[guide] = self._threads.submit(tenant, partial(guide.advance, tokens, guess, limit))
        self._new.append(future)

    def collect(self) -> None:
        """Hand out the masks that are ready. A late one is not waited for again."""
        if self._new:
            wait(self._new, PATIENCE_SECONDS)
            self._new.clear()
        for guide in [guide for guide, future in self._pending.items() if future.done()]:
            guide.masks, guide.draft = self._pending.pop(guide).result()
