from collections import Counter, OrderedDict


class BlockPool:
    """Reference counts, and the index from keys to blocks.

    A block is held (referenced), cached (unreferenced, but findable by its key until it is reused) or empty.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references = [0] * num_blocks
        self._keys: list[bytes | None] = [None] * num_blocks
        self._by_key: dict[bytes, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # in eviction order
        # A stack, lowest block on top: memory that was never needed is never touched, and so never resident.
        self._empty = list(reversed(range(num_blocks)))

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, block: int) -> bool:
        return self._references[block] > 0

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            self._forget(block)
        self._references[block] = 1
        return block

    def ref(self, block: int) -> None:
        if self._references[block] == 0:
            del self._cached[block]
        self._references[block] += 1

    def unref(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            if self._keys[block] is None:
                self._empty.append(block)
            else:
                self._cached[block] = None

    def publish(self, block: int, key: bytes) -> int:
        """Make a written block findable, and return the block that the caller holds from now on.

        If another already has the key, the caller's reference moves to that one.
        """
        twin = self._by_key.setdefault(key, block)
        if twin == block:
            self._keys[block] = key
        else:
            self.ref(twin)
            self.unref(block)
        return twin

    def check(self, references: Counter[int]) -> None:
        assert self._references == [references[block] for block in range(self.num_blocks)], "a count is wrong"
        assert sorted([*references, *self._cached, *self._empty]) == list(range(self.num_blocks)), "a block is lost"
        assert self._by_key == {key: block for block, key in enumerate(self._keys) if key}, "the index is stale"
        assert all(self._keys[block] for block in self._cached), "a cached block has no key"
        assert not any(self._keys[block] for block in self._empty), "an empty block has a key"

    def _forget(self, block: int) -> None:
        if (key := self._keys[block]) is not None:
            del self._by_key[key]
            self._keys[block] = None
