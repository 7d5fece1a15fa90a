"""What a retention policy decides, and when."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

from kvtide.contract.layout import BLOCK_TOKENS, FIRST_ROWS, blocks_for
from kvtide.contract.step import Floats

# What a policy is told about each row: nothing, the attention that it has lately drawn, or its gate's logit.
Evidence = Literal["none", "attention", "gate"]

_MAX_INTERVAL = 256
_NUM_OBSERVERS = 16  # twice as many choose no better, and none of them may be a draft


class Retention(Protocol):
    """Scores rows. Shared code protects the first and the latest, selects and packs."""

    name: str
    identity: str  # all that decides its scores, for the keys of compacted state
    evidence: Evidence
    recent: int  # this many of a head's last rows always stay
    slides: bool  # it keeps no old row but the first few, so a sequence may outgrow the model's trained length
    decay: Floats | None  # [heads]: a row's score falls by this, times the log of its age

    def score(self, evidence: Floats) -> Floats:
        """[heads, rows], oldest row first and padded with zeros, to the same. All heads share one scale."""


def least_pages(policy: Retention) -> int:
    """What a head's protected rows take."""
    return blocks_for(FIRST_ROWS + policy.recent)


@dataclass(frozen=True)
class Schedule:
    """A policy with a budget. Whenever a sequence has `budget` rows and needs another, `interval` of them go.

    So the boundaries are fixed by position, and neither chunks, batches nor caches can move them.
    """

    policy: Retention
    budget: int  # a multiple of BLOCK_TOKENS

    @cached_property
    def interval(self) -> int:
        """It also bounds a prompt's chunks, so a larger budget has a longer one."""
        return min(max(1, self.num_blocks // 8) * BLOCK_TOKENS, _MAX_INTERVAL)

    @cached_property
    def num_blocks(self) -> int:
        return self.budget // BLOCK_TOKENS

    @cached_property
    def num_packed(self) -> int:
        """The blocks that a compaction leaves."""
        return (self.budget - self.interval) // BLOCK_TOKENS

    @cached_property
    def num_observers(self) -> int:
        """The tokens before each boundary whose attention the policy is told."""
        return _NUM_OBSERVERS if self.policy.evidence == "attention" else 0

    def compactions_before(self, position: int) -> int:
        return max(0, (position - self.budget) // self.interval + 1)

    def stages_within(self, length: int) -> int:
        """How many stretches between two boundaries end within `length` tokens, the first included."""
        return max(1, self.compactions_before(length))
