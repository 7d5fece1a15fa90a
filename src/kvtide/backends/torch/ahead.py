"""Guessing the next step, so that the device computes it while the host is still preparing it.

After a step in which every sequence decodes one token, the next is most likely the same sequences, one token on. Its
forward pass needs only the tokens just drawn, which are on the device already. It writes each sequence's next slot,
which holds nothing yet, or a spare block where that slot's block is still to be allotted. Sampling waits for the real
step, so penalties and grammars need no guess.
"""

from typing import NamedTuple

import numpy as np

from kvtide.backends.torch.plan import ragged, starts_of
from kvtide.backends.torch.pool import Pool
from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Ints, Longs, Step

# A right guess saves the host's time, and a wrong one wastes a forward pass, which is about three times as long.
LEAST_TRUST = 0.75
_MEMORY = 0.9


class Match(NamedTuple):
    rows: Longs  # of the guess, for each of the step's sequences
    spares: Longs  # blocks that the guess began,
    targets: Longs  # and those that the engine has allotted in their place


class Guess:
    """The step after `last`, which must be one that `only_decodes`."""

    def __init__(self, last: Step, pool: Pool) -> None:
        self._pool = pool
        self.reads, self.writes = last.block_tables, last.slots // BLOCK_TOKENS
        self._versions = pool.versions[self.reads]
        is_full = last.row_counts % BLOCK_TOKENS == 0
        spares = pool.num_blocks + np.arange(is_full.sum(), dtype=np.int32)
        self.fits = len(spares) <= pool.num_spare
        slots = last.slots + 1
        slots[is_full] = spares * BLOCK_TOKENS
        ends = np.cumsum(_widths(last))
        self.step = last._replace(
            tokens=np.zeros_like(last.tokens),  # the caller fills them in, once they have come back
            positions=last.positions + 1,
            slots=slots,
            row_counts=last.row_counts + 1,
            block_tables=np.insert(last.block_tables, ends[is_full], spares),
        )
        self.writes, self._last_blocks = self.writes[~is_full], self.writes
        self.was_run = False

    def match(self, step: Step) -> Match | None:
        """If the step has only guessed sequences, in any order, and nothing has changed their blocks."""
        guess = self.step
        if not only_decodes(step) or step.row_counts.min() < 2:
            return None
        # A sequence is known by the block of its last row, which no other could write.
        widths = _widths(step)
        last_blocks = step.block_tables[starts_of(widths) + (step.row_counts - 2) // BLOCK_TOKENS]
        order = np.argsort(self._last_blocks)
        rows = order[np.searchsorted(self._last_blocks, last_blocks, sorter=order).clip(max=len(order) - 1)]
        if any(
            (getattr(guess, name)[rows] != getattr(step, name)).any() for name in ("tokens", "positions", "row_counts")
        ):
            return None
        owners, places = ragged(widths)
        guessed = guess.block_tables[starts_of(_widths(guess))[rows][owners] + places]
        is_spare = guessed >= self._pool.num_blocks
        if (guessed != step.block_tables)[~is_spare].any() or step.block_tables.max() >= self._pool.num_blocks:
            return None
        changed = self.reads[self._pool.versions[self.reads] != self._versions]
        if len(changed) and np.isin(guessed, changed).any():
            return None
        return Match(rows, guessed[is_spare].astype(np.int64), step.block_tables[is_spare].astype(np.int64))


class Trust:
    """How often guesses have been right of late, whether they were run or not."""

    def __init__(self) -> None:
        self._share = 1.0

    @property
    def is_enough(self) -> bool:
        return self._share >= LEAST_TRUST

    def observe(self, was_right: bool) -> None:
        self._share = _MEMORY * self._share + (1 - _MEMORY) * was_right


def only_decodes(step: Step) -> bool:
    """Whether each sequence is dense, adds one token in its last row's slot, and draws the next."""
    count = len(step.token_counts)
    if step.page_lists or step.wants_gates or not len(step.tokens) == len(step.draws) == count:
        return False
    last_slots = step.block_tables[np.cumsum(_widths(step)) - 1] * BLOCK_TOKENS + (step.row_counts - 1) % BLOCK_TOKENS
    is_plain = (step.draws["token_index"] == np.arange(count)) & (step.draws["forced"] < 0) & (step.slots == last_slots)
    return bool(is_plain.all())


def _widths(step: Step) -> Ints:
    widths: Ints = -(-step.row_counts // BLOCK_TOKENS)
    return widths
