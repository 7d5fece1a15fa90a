"""What the engine reports about itself. Only the engine's thread writes; any thread may read."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, get_args

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.step import Ints, OverflowReads
from kvtide.support.histogram import TOKEN_BOUNDS, Histogram
from kvtide.telemetry.prompt_history import Cause, Comparison

Phase = Literal["schedule", "prepare", "model", "output"]
# Why blocks came back from a sequence, or left the cache. Eviction and compaction count their own.
Reclaim = Literal["finished", "aborted", "preempted", "reset"]


@dataclass(slots=True)
class Trace:
    """What became of one request. Its times are those of time.monotonic."""

    started_at: float | None = None  # of its first step
    first_token_at: float | None = None
    finished_at: float | None = None
    load_seconds: float = 0.0  # before its first token, admitted and with nothing to do but wait for a tier
    early_load_seconds: float = 0.0  # the part of that before its first step
    pool_tokens: int = 0  # of the prompt
    tier_tokens: dict[int, int] = field(default_factory=dict)  # by level
    comparison: Comparison | None = None  # as of its first step
    resumable: int | None = None  # likewise; see Comparison
    boundaries: Collection[int] = ()  # in blocks: where it is to leave snapshots
    miss: Cause | None = None  # why the rest of the prompt was not cached
    public_miss: Cause | None = None  # likewise, as far as its sender may know
    output_tokens: int = 0
    preemptions: int = 0
    is_ours: bool = False  # no client sent it


@dataclass(slots=True)
class BudgetStats:
    """Of the tokens that skipped pages, drafts included."""

    tokens: int = 0
    pages_read: int = 0  # by the average KV head of one layer
    pages_skipped: int = 0
    overflow_hits: int = 0  # in pages, of all layers and heads
    overflow_misses: int = 0
    overflow_bytes: int = 0

    def count(self, positions: Ints, pages: Ints, overflow: OverflowReads | None) -> None:
        """A step, with its `ReadBudgets.pages`."""
        skips = pages > 0
        self.tokens += int(skips.sum())
        self.pages_read += int(pages.sum())
        self.pages_skipped += int((positions // BLOCK_TOKENS + 1 - pages)[skips].sum())
        if overflow:
            self.overflow_hits += overflow.hits
            self.overflow_misses += overflow.misses
            self.overflow_bytes += overflow.num_bytes


@dataclass(slots=True)
class Stats:
    num_blocks: int
    held_blocks: int = 0  # by live sequences
    cached_blocks: int = 0  # free, but findable until they are reused
    running: int = 0
    waiting: int = 0
    prefix_hits: int = 0  # in tokens
    preemptions: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0))
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)
    end_to_end: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)
    step_time: Histogram = field(default_factory=Histogram)
    prompt_lengths: Histogram = field(default_factory=lambda: Histogram(bounds=TOKEN_BOUNDS))
    output_lengths: Histogram = field(default_factory=lambda: Histogram(bounds=TOKEN_BOUNDS))
    phase_seconds: dict[Phase, float] = field(default_factory=lambda: dict.fromkeys(get_args(Phase), 0.0))
    reclaimed: dict[Reclaim, int] = field(default_factory=lambda: dict.fromkeys(get_args(Reclaim), 0))
    # These three split prompt_tokens. A difference of two counts, read between their updates, could fall.
    missed_tokens: int = 0
    pool_tokens: int = 0
    tier_tokens: Counter[int] = field(default_factory=Counter)  # by level
    misses: dict[Cause, int] = field(default_factory=lambda: dict.fromkeys(get_args(Cause), 0))  # in prompts
    recomputed_after_eviction: int = 0  # in tokens
    recomputed_after_preemption: int = 0
    budget: BudgetStats = field(default_factory=BudgetStats)
