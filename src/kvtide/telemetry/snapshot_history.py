"""Remembers where snapshots were due, to tell one that was evicted from one that was never taken."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvtide.contract.layout import BLOCK_TOKENS


class SnapshotHistory:
    """The engine's thread adds, and any may ask. A snapshot that the pool had no room for counts as evicted."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def add(self, keys: Sequence[bytes], boundaries: Iterable[int]) -> None:
        """`keys` are a sequence's, and boundaries count its blocks."""
        for key in (keys[boundary - 1] for boundary in boundaries if 0 < boundary <= len(keys)):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)

    def furthest(self, keys: Sequence[bytes], prompt_len: int) -> int:
        """The tokens that a prompt could skip, had nothing been evicted."""
        boundaries = range((prompt_len - 1) // BLOCK_TOKENS, 0, -1)
        return next((boundary for boundary in boundaries if keys[boundary - 1] in self._keys), 0) * BLOCK_TOKENS
