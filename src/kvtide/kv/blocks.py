"""Which block holds what, for tables of any group."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.step import Floats
from kvtide.kv.events.tracker import EventTracker
from kvtide.kv.eviction.policy import EvictionPolicy
from kvtide.kv.eviction.thrash import ThrashGuard
from kvtide.kv.keys import inexact, is_inexact, root_key
from kvtide.kv.pool import BlockKind, BlockPool
from kvtide.kv.table import BlockTable, CacheOptions, Piece
from kvtide.kv.tiers.base import tenant_id
from kvtide.support.errors import KvtideError

if TYPE_CHECKING:  # it is handed its tiers, and warming and the overflow build on it
    from kvtide.kv.offload.offloader import Offloader
    from kvtide.kv.offload.transfers.connector import Connector


class Match(NamedTuple):
    """Blocks that already hold a table's first `num_tokens` tokens. Valid until the cache next changes."""

    blocks: list[int]
    num_tokens: int
    limit: int = 0  # the tiers may supply more tokens, up to here
    is_growing: bool = False  # a running sequence is about to compute the next block


WAIT = Match([], 0, is_growing=True)


class BlockManager:
    """Owns every block's state. It asks for copies, and performs none."""

    def __init__(
        self,
        num_blocks: int,
        *,
        prefix_caching: bool = True,
        model: str = "",
        tiers: "Offloader | None" = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`model` names all that decides a block's contents besides its tokens. Only keys in tiers need it."""
        self.num_blocks = num_blocks
        self.overflow_blocks = 0  # see OverflowManager
        self.blocks_beside: Callable[[int], int] = lambda num_tokens: 0  # that a table's windows and state take
        self.failures: dict[BlockTable, KvtideError] = {}  # tables that cannot go on; the engine ends them
        self.model = model
        self.tiers = tiers
        self.events: EventTracker | None = None
        self.clock = clock
        self.policy = EvictionPolicy(num_blocks, clock)
        self.thrash = ThrashGuard(num_blocks, clock)
        self.warmed = {"useful": 0, "wasted": 0}  # blocks that warming brought in, once their fate is known
        self.prefix_caching = prefix_caching
        self.pool = BlockPool(num_blocks, self.policy, self._on_evict)
        self._promised: dict[bytes, BlockTable] = {}  # keys that an admitted table has yet to compute
        self._gates: dict[bytes | None, Floats] = {}  # by key, if whoever computed the block asked for them
        self._copies: list[tuple[int, int]] = []
        self._unproven: set[int] = set()  # warmed, and not asked for yet

    @property
    def num_free(self) -> int:
        return self.pool.num_free

    @property
    def num_empty(self) -> int:
        return self.pool.num_empty

    @property
    def references(self) -> memoryview:
        """How many tables hold each block. Any thread may read it."""
        return memoryview(self.pool.references).toreadonly()

    def open(self, tokens: list[int], tenant: str, salt: str, options: CacheOptions | None = None) -> BlockTable:
        root = root_key(self.model, tenant, salt)
        return BlockTable(tokens, root, tenant_id(tenant), options or CacheOptions(), salt)

    def find(self, key: bytes, *, exact: bool = False) -> int | None:
        block = self.pool.find(key)
        return self.pool.find(inexact(key)) if block is None and not exact else block

    def match(self, table: BlockTable, limit: int) -> Match:
        """The longest prefix of at most `limit` tokens in the pool. It changes nothing, so any thread may ask."""
        blocks: list[int] = []
        for key in self._keys(table)[: blocks_for(limit)]:
            if (block := self.find(key, exact=table.options.exact)) is None:
                return Match(blocks, len(blocks) * BLOCK_TOKENS, limit, is_growing=key in self._promised)
            blocks.append(block)
        return Match(blocks, min(len(blocks) * BLOCK_TOKENS, limit))

    def prefetch(self, table: BlockTable, match: Match) -> None:
        """Have the tiers start on what the pool lacks of a table that is queued."""
        if self.tiers and match.limit and not match.is_growing:
            self.tiers.prefetch(table, _loadable(table, match))

    def blocks_needed(self, table: BlockTable, match: Match) -> int:
        """How many free blocks `admit` would take."""
        shared = match.blocks[: match.num_tokens // BLOCK_TOKENS]
        return blocks_for(len(table.tokens)) - sum(map(self.pool.is_held, shared))

    def admit(self, table: BlockTable, match: Match) -> None:
        """Give the table a block for every token that it has, sharing the matched ones."""
        num_shared = match.num_tokens // BLOCK_TOKENS
        self.count_use(table, match)
        self.reuse(table, match.num_tokens, is_lossy=any(is_inexact(self.pool.key_of(b)) for b in match.blocks))
        table.blocks = match.blocks[:num_shared]
        for block in table.blocks:
            self.pool.ref(block)
        if self.events:
            self.events.store(table, range(num_shared))
        self._extend(table, len(table.tokens))
        if match.num_tokens % BLOCK_TOKENS:
            # Copy on write: the next token lands in the last matched block. Its source needs no reference,
            # because copies run in order and before anything else is written.
            self._copies.append((match.blocks[num_shared], table.blocks[num_shared]))
        for key in self._keys(table)[num_shared:]:
            self._promised.setdefault(key, table)
        if not self.tiers:
            return
        if match.limit:
            self.tiers.admit(table, _loadable(table, match), match.limit)
        else:
            self.tiers.settle(table)
        for index, block in enumerate(table.blocks[:num_shared]):  # a tier may have been down when they were new
            if not is_inexact(self.pool.key_of(block)):
                self.tiers.store(table, table.piece(index), block, is_exact=True, uses=2)

    def prove(self, blocks: Collection[int]) -> None:
        """A request has a use for these, which warming may have brought in."""
        self.warmed["useful"] += len(self._unproven.intersection(blocks))
        self._unproven.difference_update(blocks)

    def count_use(self, table: BlockTable, match: Match) -> None:
        """A table is being admitted."""
        if table.is_warming:
            return
        self.prove(match.blocks)
        if table.is_first_run:
            keys = self._keys(table)
            is_lossy = self.tiers and self.tiers.is_lossy
            self.policy.touch([name for key in keys for name in (key, inexact(key))] if is_lossy else keys)

    def reuse(self, table: BlockTable, until: int, *, is_lossy: bool) -> None:
        """It has found its tokens up to here."""
        if table.is_first_run:
            table.num_reused += until - table.num_computed
        table.num_computed = table.reused_until = until
        if is_lossy:
            table.lossy_until = until

    def load(self, pieces: Sequence[Piece], tenant: bytes, options: CacheOptions, *, is_warming: bool) -> BlockTable:
        """Admit a table into which the tiers are to deliver these."""
        assert self.tiers
        table = BlockTable.for_pieces(tenant, pieces)
        table.options, table.is_warming = options, is_warming
        for piece in pieces:
            kind = BlockKind.window if piece.part < len(self.tiers.layout.groups) else BlockKind.snapshot
            table.blocks += self.pool.allocate(1, tenant, kind)
        self.tiers.admit(table, range(len(pieces)), len(table.tokens))
        return table

    def unload(self, table: BlockTable) -> dict[Piece, int]:
        """All pieces have arrived. The caller takes over the references."""
        blocks, table.blocks = table.blocks, []
        self.release(table)
        return dict(zip(table.pieces, blocks, strict=True))

    def rate(self, keys: Sequence[bytes], parent: bytes, kind: int, weight: float) -> None:
        """As `EvictionPolicy.rate`, for whatever the pool has under these keys, be it exact or not."""
        names = [*keys, *map(inexact, keys)] if self.tiers and self.tiers.is_lossy else keys
        parent = inexact(parent) if self.pool.find(parent) is None and self.find(parent) is not None else parent
        self.policy.rate([name for name in names if self.pool.find(name) is not None], parent, kind, weight)

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) copies to perform, in order, before `receive` and the next step."""
        copies, self._copies = self._copies, []
        return copies

    def spare_blocks(self) -> Sequence[int]:
        """For `Step.spare_blocks`, once the copies have been performed."""
        return ()

    def receive(self) -> None:
        """Take in the blocks that the tiers have delivered."""
        if not self.tiers:
            return
        for table, limit in self.tiers.start_round():
            for index, connector in self.tiers.landed(table):
                before, level = table.num_reused, self.tiers.connectors.index(connector)
                self.reuse(table, min((index + 1) * BLOCK_TOKENS, limit), is_lossy=connector.is_lossy)
                table.num_loaded[level] = table.num_loaded.get(level, 0) + table.num_reused - before
                if table.num_computed % BLOCK_TOKENS == 0:
                    self._publish(table, index, source=connector)
            if not self.tiers.is_loading(table):
                self.tiers.settle(table)

    def computable(self, table: BlockTable) -> int:
        """How many tokens the next step may compute. Those after them are better loaded."""
        horizon = self.tiers.horizon(table) if self.tiers else None
        return (len(table.tokens) if horizon is None else horizon * BLOCK_TOKENS) - table.num_computed

    def reserve(self, table: BlockTable, num_tokens: int) -> bool:
        """The next step computes this many tokens, so no tier may deliver them any more. False if they lack room."""
        if self.tiers:
            self.tiers.claim(table, blocks_for(table.num_computed + num_tokens))
        return self.grow(table, table.num_computed + num_tokens)

    def grow(self, table: BlockTable, num_tokens: int) -> bool:
        """Make room for `num_tokens` tokens in all, if the pool has it."""
        if num_tokens <= len(table.blocks) * BLOCK_TOKENS:
            return True
        if blocks_for(num_tokens) - len(table.blocks) > self.pool.num_free:
            return False
        self._extend(table, num_tokens)
        return True

    def advance(self, table: BlockTable, num_computed: int) -> None:
        """Record a step: publish the blocks that it filled, and take back those of rejected drafts."""
        if self.prefix_caching and not table.is_private:
            for index in range(table.num_computed // BLOCK_TOKENS, num_computed // BLOCK_TOKENS):
                self._publish(table, index, source=None)
        table.num_computed = num_computed
        while (len(table.blocks) - 1) * BLOCK_TOKENS >= len(table.tokens):
            self.pool.release([table.blocks.pop()], table.tenant)

    def publish(self, table: BlockTable, packed_keys: list[bytes]) -> None:
        """Make a private table's blocks findable, now and as they fill."""
        table.name_packed_blocks(packed_keys)
        for index in range(table.num_computed // BLOCK_TOKENS):
            self._publish(table, index, source=None)

    def gates_of(self, block: int) -> Floats | None:
        return self._gates.get(self.pool.key_of(block))

    def keep_gates(self, block: int, gates: Floats) -> None:
        """Of a published block's rows, for as long as it is cached."""
        self._gates[self.pool.key_of(block)] = gates

    def is_own(self, block: int) -> bool:
        """Whether one table alone holds it, in the pool itself."""
        return block < self.num_blocks and self.pool.references[block] == 1

    def make_writable(self, table: BlockTable, count: int) -> list[int] | None:
        """Blocks for `succeed` with what the table's first `count` hold, or None if there is no room.

        A shared block is copied. So is a published one, unless the pool is too full to keep it cached anyway.
        """
        blocks, pool = table.blocks[:count], self.pool
        shared = [block for block in blocks if not self.is_own(block)]
        findable = [block for block in blocks if not self.is_own(block) or pool.key_of(block)]
        sources = findable if len(findable) <= pool.num_free else shared
        if len(sources) > pool.num_free:
            return None
        copies = dict(zip(sources, pool.allocate(len(sources), table.tenant), strict=True))
        self._copies += copies.items()
        for block in blocks:
            if block not in copies:
                pool.withdraw(block)
                pool.ref(block)
        return [copies.get(block, block) for block in blocks]

    def succeed(self, table: BlockTable, successor: BlockTable, blocks: list[int]) -> None:
        """Release a table, and admit another to the blocks of `make_writable`, which are full."""
        self.release(table)
        successor.blocks, successor.num_computed = blocks, len(blocks) * BLOCK_TOKENS

    def release(self, table: BlockTable) -> None:
        """Take back whatever the table has, be it admitted or only queued."""
        if self.tiers:
            self.tiers.cancel(table)
        if table.blocks:
            for key in self._keys(table)[table.num_computed // BLOCK_TOKENS :]:
                if self._promised.get(key) is table:
                    del self._promised[key]
            if table.pieces:
                self.pool.release_pieces(table.blocks)
            else:
                self.pool.release(table.blocks, table.tenant)
            table.restart()

    def withdraw_own(self, table: BlockTable) -> None:
        """A table is about to end. No prompt can find the rows that it computed under a read budget, so they go too."""
        for block in table.blocks[table.num_common_blocks :]:
            if self.pool.references[block] == 1:
                self.pool.withdraw(block)

    def make_room(self, key: bytes, tenant: bytes, num_blocks: int) -> None:
        """Have this many blocks empty for an evicted key's chain, as far as each one that leaves promises less."""
        # Beyond its own share, the policy could take from a tenant who has no more than that.
        wanted = min(num_blocks, self.pool.share_of(tenant))
        while self.pool.num_empty < wanted and any(
            self.policy.outranks_victim(name, tenant.hex()) for name in (key, inexact(key))
        ):
            self.pool.evict_one(tenant)

    def clear(self, tenant: str) -> int:
        """Drop a tenant's cached blocks from the pool, and return their number."""
        num_dropped = self.pool.clear(tenant_id(tenant))
        self.thrash.forget_evictions()
        if self.events:
            self.events.note_reset()
        return num_dropped

    def close(self) -> None:
        if self.events:
            self.events.clear()
            self.events.flush()
        if self.tiers:
            self.tiers.close(self.policy.ranked())

    def check(self, tables: Iterable[BlockTable], others: Iterable[int] = ()) -> None:
        """Prove that every block is accounted for, given all admitted tables and all other references."""
        tables = list(tables)
        references = Counter(block for table in tables for block in table.blocks) + Counter(others)
        self.pool.check(references)
        if self.events:
            self.events.check()
        assert set(self._promised.values()) <= set(tables), "a promise has outlived its table"
        assert all(map(self.pool.key_of, self._unproven)), "a warmed block has left unnoticed"
        assert all(key and self.pool.find(key) is not None for key in self._gates), "gates have outlived their block"
        for table in tables:
            num_full = table.num_computed // BLOCK_TOKENS
            assert len(table.blocks) <= blocks_for(len(table.tokens)), "a table wastes a whole block"
            assert all(references[block] == 1 for block in table.blocks[num_full:]), "a writable block is shared"
            assert not any(map(self.pool.key_of, table.blocks[num_full:])), "a writable block is published"
            for key, block in zip(self._keys(table), table.blocks[:num_full], strict=False):
                allowed = (key, inexact(key)) if table.lossy_until else (key,)
                assert self.pool.key_of(block) in allowed, "a full block is not published"

    def _keys(self, table: BlockTable) -> list[bytes]:
        return table.keys() if self.prefix_caching and not table.is_private else []

    def _extend(self, table: BlockTable, num_tokens: int) -> None:
        table.blocks += self.pool.allocate(blocks_for(num_tokens) - len(table.blocks), table.tenant)

    def _publish(self, table: BlockTable, index: int, source: "Connector | None") -> None:
        """Make a full block findable, and offer it to the tiers. It was computed, unless it has a source."""
        key, block, start = table.keys()[index], table.blocks[index], index * BLOCK_TOKENS
        is_exact = not (source.is_lossy if source else table.lossy_until)
        table.blocks[index] = self.pool.publish(block, key if is_exact else inexact(key))
        self._promised.pop(key, None)
        if self.events:
            self.events.store(table, range(index, index + 1))
        is_new = table.blocks[index] == block
        if table.is_warming and is_new:
            self._unproven.add(block)
        if start >= table.reused_until:
            self.thrash.computed(key)
        # An inexact twin, or a block with inexact rows, may have been encoded before. That is never done twice.
        if self.tiers and (is_exact or (is_new and start >= table.lossy_until)):
            piece, uses = table.piece(index), 2 if source else 1
            self.tiers.store(table, piece, table.blocks[index], is_exact=is_exact, uses=uses, source=source)

    def _on_evict(self, block: int, key: bytes) -> None:
        self.thrash.evicted(key)
        self.policy.forget(key)
        self._gates.pop(key, None)
        if self.events:
            self.events.remove(key)
        if block in self._unproven:
            self._unproven.remove(block)
            self.warmed["wasted"] += 1
        if self.tiers:
            self.tiers.let_go(block)


def _loadable(table: BlockTable, match: Match) -> range:
    return range(len(match.blocks), min(blocks_for(match.limit), len(table.keys())))
