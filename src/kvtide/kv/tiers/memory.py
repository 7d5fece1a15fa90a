"""A tier in this process's memory."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence

from kvtide.contract.blocks import SavedBlock
from kvtide.kv.tiers.base import Entry, Item, Key, Usage, require_room
from kvtide.kv.tiers.index import Index
from kvtide.kv.tiers.naming import note_name
from kvtide.kv.tiers.url import TierURL

DEFAULT_SIZE = 2**30


class MemoryTier:
    is_durable = False

    def __init__(self, url: TierURL) -> None:
        self.name, self.codec = url.name, url.codec
        self.parallelism = 1 if self.codec.name == "raw" else 2  # only decoding gains by a second thread
        self.is_on_gpu = url.is_on_gpu
        size = url.size(DEFAULT_SIZE)
        self.capacity: int | None = size
        self._records: dict[Key, bytes | SavedBlock] = {}  # immutable, so readers need neither the lock nor a copy
        self._notes: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self._index = Index(self._database, size)

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        return [key in self._records for key in keys]

    def get(self, keys: Sequence[Key], into: Sequence[memoryview] | None = None) -> list[memoryview | None]:
        return [memoryview(record) if isinstance(record, bytes) else None for record in map(self._records.get, keys)]

    def get_saved(self, keys: Sequence[Key]) -> list[SavedBlock | None]:
        return [record if isinstance(record, SavedBlock) else None for record in map(self._records.get, keys)]

    def peek(self, keys: Sequence[Key], num_bytes: int) -> list[bytes | None]:
        return [None if record is None else bytes(record[:num_bytes]) for record in self.get(keys)]

    def put(self, items: Sequence[Item]) -> int:
        require_room(self, items)
        with self._lock:
            victims = set(self._index.admit(items))
            for key in victims:
                self._records.pop(key, None)
            self._records |= {item.key: item.saved or b"".join(item.parts) for item in items if item.key not in victims}
        return len(victims)

    def touch(self, keys: Sequence[Key]) -> None:
        with self._lock:
            self._index.touch(keys)

    def delete(self, keys: Sequence[Key]) -> None:
        with self._lock:
            self._index.remove(keys)
            for key in keys:
                self._records.pop(key, None)

    def entries(self) -> Iterator[Entry]:
        with self._lock:
            return iter(self._index.entries())

    def usage(self) -> Usage:
        with self._lock:
            return self._index.usage()

    def read_note(self, name: str) -> bytes | None:
        return self._notes.get(note_name(name))

    def write_note(self, name: str, data: bytes) -> None:
        self._notes[note_name(name, len(data))] = data

    def clear(self) -> int:
        keys = list(self._records)
        self.delete(keys)
        self._notes.clear()
        return len(keys)

    def close(self) -> None:
        with self._lock:
            self._records.clear()
            self._database.close()
