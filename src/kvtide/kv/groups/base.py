"""What every kind of state promises."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from kvtide.contract.step import Floats, PageLists
from kvtide.kv.blocks import Match
from kvtide.kv.table import BlockTable

if TYPE_CHECKING:  # it builds on allocations
    from kvtide.kv.resuming.trail import Trail


class Allocation:
    """What one sequence has in the cache. Its owner appends to `tokens`; all else is the group's to change."""

    is_dense = True  # a token's row is its position, and a step's results hold nothing for the group
    wants_gates = False
    is_resuming = False  # it is admitted, and waits for the snapshot that it starts from
    trail: "Trail | None" = None  # its windows and state, if the model has any
    reach: int | None = None  # how many of its last tokens it can still attend to, if not all

    def __init__(self, group: "CacheGroup[Any]", table: BlockTable) -> None:
        self.group = group
        self.table = table  # of the rows that it holds, or will once it is admitted
        self.whole = table  # with the keys of all its tokens
        self.tokens = table.tokens
        self.prompt_len = len(table.tokens)
        self.computed_before = 0  # the furthest that it had come when it was preempted
        self.num_ahead = 0  # while a step is planned under a running one: its tokens in that, which are not recorded

    @property
    def num_computed(self) -> int:
        return self.table.num_computed + self.table.num_dropped

    @property
    def mean_rows(self) -> float:
        """That a head holds."""
        return self.table.num_computed

    @property
    def has_whole_prompt(self) -> bool:
        """Whether its prompt's blocks are those that any other sequence would compute."""
        return True

    @property
    def max_draft(self) -> int:
        return 2**31

    @property
    def is_at_boundary(self) -> bool:
        """Whether the running step must be recorded before it can take another token."""
        return False

    @property
    def recomputes_drafts(self) -> bool:
        """State is not kept after a guess, so a model that has some computes the right ones again in its next step."""
        return bool(self.trail and self.trail.state)

    @property
    def is_inexact(self) -> bool:
        """Whether it has read a lossily stored block."""
        return bool(self.table.lossy_until)

    def key_at(self, index: int) -> bytes:
        """Names all that it computes up to the end of a block of tokens."""
        return self.whole.key_at(index)

    def last_row_key(self, boundary: int) -> bytes | None:
        """Of its table's last block at a boundary, if others can find that."""
        return self.table.key_at(boundary - 1)

    @property
    def last_whole(self) -> int:
        """If it drops rows, the last boundary at which it can resume with all of them."""
        return 0

    def keep_rows(self, boundary: int) -> None:
        """Others will want to resume at this boundary."""

    def page_lists(self, index: int, rows: range) -> PageLists | None:
        """For a step in which sequence `index` computes these rows. None if its block table will do."""
        return None


A = TypeVar("A", bound=Allocation, contravariant=True)


class CacheGroup(Protocol[A]):
    """How the first group's rows are kept. All methods but `match` are for the engine's thread."""

    def seek(self, allocation: A, limit: int, /) -> bool:
        """Choose where a queued sequence starts, within `limit` tokens. False while it had better wait."""

    def match(self, allocation: A, limit: int, sibling: A | None, /) -> Match:
        """What it need not compute from there. A sibling is running, and has computed the same prompt."""

    def blocks_needed(self, allocation: A, match: Match, /) -> int:
        """How many free blocks `admit` would take."""

    def headroom(self, allocation: A, match: Match, /) -> int:
        """Blocks that it will need soon, beyond those that it is admitted with."""

    def admit(self, allocation: A, match: Match, /) -> None: ...

    def grow(self, allocation: A, /) -> bool:
        """Make room for all its tokens. False if the pool lacks it."""

    def computable(self, allocation: A, /) -> int:
        """How many tokens the next step may compute."""

    def reserve(self, allocation: A, num_tokens: int, /) -> bool:
        """The next step computes this many tokens, guessed ones included. False if there is no room for those."""

    def advance(self, allocation: A, num_computed: int, gates: Floats | None, /) -> None:
        """Record a step. `gates` are the step's, from this sequence's first token on."""

    def release(self, allocation: A, /, *, for_good: bool) -> None:
        """Take back its blocks. Unless it is for good, it can be admitted again."""

    def check(self, running: Collection[A], waiting: Collection[A]) -> None: ...
