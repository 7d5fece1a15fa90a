"""One running sequence's windows and state, and the snapshots that it leaves behind."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.kv.blocks import BlockManager
from kvtide.kv.eviction.reuse import is_shared
from kvtide.kv.groups.base import Allocation
from kvtide.kv.groups.bounded import BoundedGroup
from kvtide.kv.groups.state import StateBlocks
from kvtide.kv.groups.window import WindowRows
from kvtide.kv.keys import inexact, is_inexact
from kvtide.kv.pool import BlockKind
from kvtide.kv.resuming.search import Finder
from kvtide.kv.snapshots.layout import SnapshotLayout
from kvtide.kv.snapshots.places import Place, weigh
from kvtide.kv.table import Piece


class Trail:
    """Every window block that it fills stays cached, but those that no snapshot needs are the first to be evicted."""

    def __init__(
        self, layout: SnapshotLayout, blocks: BlockManager, allocation: Allocation, counts: Counter[str]
    ) -> None:
        self.finder = Finder(layout, blocks, allocation)
        self.windows = [WindowRows(part, window, self) for part, window in layout.windows.items()]
        self.state = StateBlocks(layout.state_parts, self) if layout.state_parts else None
        self.places: dict[int, Place] = {}  # where it is to leave a snapshot
        self.kept_keys: list[bytes] = []  # in the pool, of its snapshots' pieces
        self.num_computed = 0
        self._layout, self._blocks, self._allocation, self._counts = layout, blocks, allocation, counts
        self._groups: list[BoundedGroup] = [*self.windows, *filter(None, [self.state])]
        self._planned = 0  # the known tokens of the steps that have been reserved
        self._kept: dict[int, Place] = {}
        self._parents: dict[int, bytes] = {}  # the last block of rows that each snapshot needs
        self._fresh: set[bytes] = set()  # inexact keys whose blocks have never been through a lossy codec

    @property
    def held(self) -> list[int]:
        return [block for group in self._groups for block in group.held]

    @property
    def anchor(self) -> int:
        """While it runs: the snapshot that the next turn can use, whatever its template does to the reply."""
        return max(self._common(), key=lambda at: (self._kept[at] == "turn", at), default=0)

    def blocks_to_start(self, boundary: int) -> int:
        return sum(group.blocks_to_start(boundary, len(self._allocation.tokens)) for group in self._groups)

    def start(self, boundary: int, places: dict[int, Place]) -> None:
        self.places, self._planned, self.num_computed = places, boundary * BLOCK_TOKENS, 0
        for group in self._groups:
            group.start(boundary, len(self._allocation.tokens))

    def resume(self, boundary: int, snapshot: Mapping[Piece, int]) -> None:
        """Take over a reference to each block of a snapshot. The table has its rows up to there."""
        table, by_place = self._allocation.table, {(one.part, one.depth): block for one, block in snapshot.items()}
        if any(is_inexact(self._blocks.pool.key_of(block)) for block in snapshot.values()):
            table.lossy_until = table.num_computed
        for group in self._groups:
            group.resume(boundary, by_place)
        self.num_computed = boundary * BLOCK_TOKENS
        if boundary:
            self._keep(boundary, self.places[boundary], uses=2)
            if self._blocks.tiers and table.is_first_run:
                self._blocks.tiers.touch(table, [piece.key for piece in snapshot])

    def blocks_to_grow(self) -> int:
        return sum(window.blocks_missing(len(self._allocation.tokens)) for window in self.windows)

    def grow(self) -> None:
        for window in self.windows:
            window.extend(window.blocks_missing(len(self._allocation.tokens)))

    def reserve(self, num_tokens: int, spare: Callable[[], int]) -> int:
        """Make room in the windows for up to this many more tokens, and return for how many there is."""
        stop = self.num_computed + num_tokens
        if self.windows and (had := min(len(window.blocks) for window in self.windows)) < blocks_for(stop):
            count = min(blocks_for(stop), had + max(0, self.num_free - spare()) // len(self.windows))
            for window in self.windows:
                window.extend(count - len(window.blocks))
            stop = min(stop, count * BLOCK_TOKENS)
        return stop - self.num_computed

    def plan(self, num_known: int, spare: Callable[[], int]) -> None:
        """The next step computes this many known tokens. Its snapshots must leave `spare` blocks free."""
        first, self._planned = self._planned // BLOCK_TOKENS, max(self._planned, self.num_computed + num_known)
        last = self._planned // BLOCK_TOKENS
        if self.state and last > first and self._blocks.prefix_caching:
            for boundary in range(first + 1, last + 1):
                if boundary in self.places or boundary == last:
                    self.state.plan(boundary, spare())

    def advance(self, num_computed: int) -> None:
        """The table has come as far."""
        first, self.num_computed = self.num_computed // BLOCK_TOKENS, num_computed
        for group in self._groups:
            group.advance(num_computed, len(self._allocation.tokens))
        if num_computed // BLOCK_TOKENS > first:
            passed = range(first + 1, num_computed // BLOCK_TOKENS + 1)
            last = self._allocation.whole.num_common_blocks  # under a read budget, as far as a next turn can use it
            if last in passed and self._blocks.prefix_caching:
                self.places.setdefault(last, "reply")
            if count := sum(self._take(boundary) for boundary in passed if boundary in self.places):
                self._rate(self._kinds(), list(self._kept)[-count - 1 :])  # the one before them is the last no more
            for group in self._groups:
                group.trim()

    def release(self, *, for_good: bool) -> None:
        """Of the table too: its rows stay cached for as long as a snapshot that needs them."""
        allocation, boundary = self._allocation, self.num_computed // BLOCK_TOKENS
        if for_good and boundary > allocation.whole.num_common_blocks:
            self._kept = self._common()
        elif boundary and boundary not in self._kept and self._blocks.prefix_caching:
            self.places[boundary] = "reply"
            self._take(boundary)
        kinds = self._kinds()
        allocation.group.release(allocation, for_good=for_good)
        self._note_parents()  # a table that drops rows may only now have published them
        self._rate(kinds, self._kept)
        for group in self._groups:
            group.release()
        self.places, self._kept, self._parents, self._fresh, self.num_computed = {}, {}, {}, set(), 0
        self.kept_keys = []

    # As a Lender.

    @property
    def num_free(self) -> int:
        return self._blocks.num_free

    def take(self, count: int, kind: BlockKind) -> list[int]:
        return self._blocks.pool.allocate(count, self._allocation.whole.tenant, kind)

    def publish(self, part: int, index: int, block: int) -> int:
        if not self._blocks.prefix_caching:
            return block
        key_at = self._allocation.key_at
        piece = self._layout.piece(key_at(index), part, index)
        key = inexact(piece.key) if self._allocation.is_inexact else piece.key
        if (held := self._blocks.pool.publish(block, key)) == block and is_inexact(key):
            self._fresh.add(key)
        if part == 0:  # the first group's rows are all stored: they show where a later prompt departs
            self._store(piece._replace(parent=key_at(index - 1) if index else None), held, uses=1)
        return held

    def give_back(self, blocks: Iterable[int]) -> None:
        self._blocks.pool.release_pieces(blocks)

    def _common(self) -> dict[int, Place]:
        """The snapshots that a prompt can find."""
        return {at: place for at, place in self._kept.items() if at <= self._allocation.whole.num_common_blocks}

    def _take(self, boundary: int) -> bool:
        if is_whole := all(group.keep(boundary) for group in self._groups):
            self._counts["taken"] += 1
            self._keep(boundary, self.places[boundary], uses=1)
        return is_whole

    def _keep(self, boundary: int, place: Place, uses: int) -> None:
        self._kept[boundary] = place
        self._note_parents()
        for piece in reversed(self.finder.pieces(boundary)):
            if (block := self.finder.find(piece)) is not None:
                self.kept_keys.append(self._blocks.pool.key_of(block) or piece.key)
                self._store(piece, block, uses)

    def _note_parents(self) -> None:
        if self._layout.has_table:
            self._parents |= {at: key for at in self._kept if (key := self._allocation.last_row_key(at))}

    def _store(self, piece: Piece, block: int, uses: int) -> None:
        key = self._blocks.pool.key_of(block)
        if self._blocks.tiers and (not is_inexact(key) or key in self._fresh):
            self._blocks.tiers.store(self._allocation.table, piece, block, is_exact=not is_inexact(key), uses=uses)

    def _kinds(self) -> dict[int, int]:
        """Of the traffic that comes back to each snapshot."""
        keys = self._allocation.whole.keys()[: self.num_computed // BLOCK_TOKENS] if self._kept else []
        kinds = self._blocks.policy.history.kinds_of(keys)
        return {boundary: kinds[boundary - 1] for boundary in self._kept}

    def _rate(self, kinds: Mapping[int, int], boundaries: Iterable[int]) -> None:
        places: dict[int, Place] = {at: "system" if is_shared(kinds[at]) else one for at, one in self._kept.items()}
        weights = weigh(places, {at: self._layout.size(at) for at in places})
        for boundary in sorted(boundaries, key=weights.__getitem__):  # where windows overlap, the best one counts
            keys = [piece.key for piece in self.finder.pieces(boundary)]
            self._blocks.rate(keys, self._parents.get(boundary, b""), kinds[boundary], weights[boundary])
