from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from kvtide.kv.eviction.policy import EvictionPolicy


class BlockKind(IntEnum):
    """What a block that is not empty holds."""

    full = 0  # rows of a table
    window = 1
    state = 2  # of a running sequence
    snapshot = 3  # state that no longer changes


class BlockPool:
    """Reference counts, and the index from keys to blocks.

    A block is held (referenced), cached (unreferenced, but findable by its key until it is reused) or empty.
    """

    def __init__(self, num_blocks: int, policy: EvictionPolicy, on_evict: Callable[[int, bytes], None]) -> None:
        """`on_evict` gets each block that loses its key, while its contents are still there."""
        self.num_blocks = num_blocks
        self._cached = policy
        self._on_evict = on_evict
        self.references = array("i", [0]) * num_blocks
        self.kinds = bytearray(num_blocks)
        self._keys: list[bytes | None] = [None] * num_blocks
        self._tenants = [b""] * num_blocks
        self._by_key: dict[bytes, int] = {}
        # A stack, lowest block on top: memory that was never needed is never touched, and so never resident.
        self._empty = list(reversed(range(num_blocks)))

    @property
    def num_empty(self) -> int:
        return len(self._empty)

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def key_of(self, block: int) -> bytes | None:
        return self._keys[block]

    def is_held(self, block: int) -> bool:
        return self.references[block] > 0

    def allocate(self, count: int, tenant: bytes, kind: BlockKind = BlockKind.full) -> list[int]:
        blocks = [self._empty.pop() for _ in range(min(count, len(self._empty)))]
        if len(blocks) < count:
            blocks += map(self._forget, self._cached.evict(count - len(blocks), tenant.hex()))
        for block in blocks:
            self.references[block], self.kinds[block] = 1, kind
            self._tenants[block] = tenant
        return blocks

    def ref(self, block: int) -> None:
        if self.references[block] == 0:
            self._cached.remove(block)
        self.references[block] += 1

    def release(self, blocks: Sequence[int], tenant: bytes) -> None:
        """Drop a reference to each block. Those with keys must be a chain from its first block on."""
        keys: list[bytes] = []
        freed: list[int | None] = []
        for block in blocks:
            self.references[block] -= 1
            if key := self._keys[block]:
                keys.append(key)
                freed.append(None if self.references[block] else block)
            elif not self.references[block]:
                self._empty.append(block)
        if keys:
            self._cached.release(keys, freed, tenant.hex())

    def release_pieces(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each of these blocks, which form no chain and are all one tenant's."""
        cached = {}
        for block in blocks:
            self.references[block] -= 1
            if not self.references[block]:
                if key := self._keys[block]:
                    cached[block] = key
                else:
                    self._empty.append(block)
        if cached:
            self._cached.release_pieces(cached, self._tenants[next(iter(cached))].hex())

    def publish(self, block: int, key: bytes) -> int:
        """Make a written block findable, and return the block that the caller holds from now on.

        If another already has the key, the caller's reference moves to that one.
        """
        twin = self._by_key.setdefault(key, block)
        if twin == block:
            self._keys[block] = key
        else:
            self.ref(twin)
            self.release([block], self._tenants[block])
        return twin

    def withdraw(self, block: int) -> None:
        """Take the key, if it has one, from a block that only the caller holds."""
        if self._keys[block]:
            self._forget(block)

    def share_of(self, tenant: bytes) -> int:
        return self.num_blocks // len({tenant, *(self._tenants[block] for block in self._cached)})

    def evict_one(self, tenant: bytes) -> None:
        self._empty += map(self._forget, self._cached.evict(1, tenant.hex()))

    def clear(self, tenant: bytes) -> int:
        """Empty a tenant's cached blocks, and return their number."""
        blocks = [block for block in self._cached if self._tenants[block] == tenant]
        for block in blocks:
            self._cached.remove(block)
            self._empty.append(self._forget(block))
        return len(blocks)

    def check(self, references: Counter[int]) -> None:
        assert list(self.references) == [references[block] for block in range(self.num_blocks)], "a count is wrong"
        assert sorted([*references, *self._cached, *self._empty]) == list(range(self.num_blocks)), "a block is lost"
        assert self._by_key == {key: block for block, key in enumerate(self._keys) if key}, "the index is stale"
        assert all(self._keys[block] for block in self._cached), "a cached block has no key"
        assert not any(self._keys[block] for block in self._empty), "an empty block has a key"

    def _forget(self, block: int) -> int:
        key, self._keys[block] = self._keys[block], None
        assert key
        del self._by_key[key]
        self._on_evict(block, key)
        return block
