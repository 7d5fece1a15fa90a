"""A tier in a folder: a file for each record, and an index that can be rebuilt from them.

Readers go straight to the files. Writers take turns, and enter a record in the index before its file exists, so
that whatever a killed one leaves is already counted. One that finds the disk full evicts, and tries again.
"""

import errno
import fcntl
import itertools
import logging
import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from kvtide.kv.tiers.base import Bytes, Entry, Item, Key, TierError, Usage, require_room
from kvtide.kv.tiers.disk_index import DiskIndex, is_damaged
from kvtide.kv.tiers.index import Index
from kvtide.kv.tiers.naming import NAMESPACE, is_note, key_of, note_name, record_name
from kvtide.kv.tiers.url import TierURL

DEFAULT_SIZE = 10 * 2**30
LOCK_SECONDS = 10
AUDIT_TIME_SHARE = 0.01
_SHARDS = range(256)  # a subfolder for each first byte of a digest
_READ_AHEAD = 16  # files
_MIN_ROOM = 2**16  # bytes; about what a small change to the index needs

logger = logging.getLogger(__name__)


class DiskTier:
    parallelism = 2
    is_durable = True

    def __init__(self, url: TierURL) -> None:
        self.name, self.codec = url.name, url.codec
        self._size = url.size(DEFAULT_SIZE)
        self.capacity: int | None = self._size
        self._root = Path(url.path, NAMESPACE)
        self._prefix = f"{self._root}/"
        self._partial_file = self._root / "partial"
        self._lock = threading.Lock()
        self._index_file = DiskIndex(self._root / "index.sqlite", self._size, self._audit)
        self._is_index_verified = False
        self._evicted: set[Key] = set()  # in this turn
        # A power cut can make the index forget files. Writes audit shard after shard, so that the start need not.
        self._unaudited = random.sample(_SHARDS, len(_SHARDS))
        self._next_audit = 0.0
        try:
            with self._turn():
                self._root.chmod(0o700)
                self._probe(0)
                with self._transaction():  # rebuilds a lost index
                    pass
        except TierError as error:
            if not _is_full(error):
                raise TierError(f"{error}; name a folder that this user can write to") from error
            logger.warning("%s; new blocks will take the place of its old ones", error)

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        return [os.access(self._file_name(key), os.F_OK) for key in keys]

    def get(self, keys: Sequence[Key], into: Sequence[memoryview] | None = None) -> list[memoryview | None]:
        records: list[memoryview | None] = []
        with self._reporting():
            for start in range(0, len(keys), _READ_AHEAD):
                some = slice(start, start + _READ_AHEAD)
                records += _read_files(map(self._file_name, keys[some]), into[some] if into else ())
        return records

    def peek(self, keys: Sequence[Key], num_bytes: int) -> list[bytes | None]:
        with self._reporting():
            return [_read_start(self._file_name(key), num_bytes) for key in keys]

    def put(self, items: Sequence[Item]) -> int:
        require_room(self, items)
        with self._turn():
            self._with_room(partial(self._admit, items))
            for num_written, item in enumerate(items):
                rest = [later for later in items[num_written:] if later.key not in self._evicted]
                try:
                    self._with_room(partial(self._write_record, item), sum(later.size for later in rest))
                except OSError:
                    shards = list({lost.key.digest[0] for lost in rest})
                    self._unaudited = list({*self._unaudited, *shards})
                    with suppress(OSError, sqlite3.Error), self._transaction() as index:  # this may fail too
                        self._audit(index, shards)
                    raise
            return len(self._evicted)

    def touch(self, keys: Sequence[Key]) -> None:
        with self._turn():
            self._update_index(lambda index: index.touch(keys))

    def delete(self, keys: Sequence[Key]) -> None:
        with self._turn(), _unless_full():  # then neither a record nor the index is left
            self._unlink(keys)
            self._update_index(lambda index: index.remove(keys))

    def entries(self) -> Iterator[Entry]:
        with _unless_full():
            for shard in _SHARDS:  # a turn each, so that a server's writes go on
                with self._turn(), self._transaction() as index:
                    self._audit(index, [shard])
            with self._turn(), self._transaction() as index:
                return iter(index.entries())
        with self._reporting(), self._index_in_memory() as index:
            return iter(index.entries())

    def usage(self) -> Usage:
        with _unless_full(), self._turn(), self._transaction() as index:
            return index.usage()
        with self._reporting(), self._index_in_memory() as index:
            return index.usage()

    def read_note(self, name: str) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            return (self._root / note_name(name)).read_bytes()
        return None

    def write_note(self, name: str, data: bytes) -> None:
        with self._turn():
            self._with_room(partial(self._write, self._root / note_name(name, len(data)), [data]), len(data))

    def clear(self) -> int:
        # Without opening the index, which a full disk may not allow.
        with self._turn():
            self._index_file.discard()
            keys = [key for shard in _SHARDS for key in self._scan(shard)]
            self._unlink(keys)
            for path in self._root.iterdir():
                if is_note(path.name):
                    path.unlink()
        return len(keys)

    def close(self) -> None:
        """Nothing stays open between turns."""

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TierError(f"tier {self.name}: {error.strerror or error}") from error
        except sqlite3.Error as error:
            raise TierError(f"tier {self.name}: its index failed: {error}") from error

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Be the only writer, among threads and processes."""
        with self._reporting(), self._lock, ExitStack() as stack:
            if not self._root.is_dir():
                self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._root.mkdir(0o700, exist_ok=True)
            folder = os.open(self._root, os.O_RDONLY)
            stack.callback(os.close, folder)
            _wait_for_lock(folder)
            stack.callback(self._index_file.close)
            self._evicted.clear()
            try:
                yield
            except sqlite3.DatabaseError as error:
                if is_damaged(error):
                    self._index_file.discard()
                raise

    @contextmanager
    def _transaction(self) -> Iterator[Index]:
        with self._finding_cause(), self._index_file.transaction() as index:
            yield index

    @contextmanager
    def _finding_cause(self) -> Iterator[None]:
        """To SQLite, a spent quota or a lack of inodes is just a failure. A write of our own tells which."""
        try:
            yield
        except sqlite3.OperationalError as error:
            if not _is_full(error):
                self._probe(_MIN_ROOM)
            raise

    @contextmanager
    def _index_in_memory(self) -> Iterator[Index]:
        """For when the disk has no room for the index. It knows sizes, but no uses."""
        with closing(sqlite3.connect(":memory:")) as database:
            index = Index(database, self._size)
            self._audit(index)
            yield index

    def _admit(self, items: Sequence[Item]) -> None:
        if not self._is_index_verified:  # here, so that the start need not
            with self._finding_cause():
                self._index_file.verify()
            self._is_index_verified = True
        with self._transaction() as index:
            self._audit_if_due(index)
            self._evicted.difference_update(item.key for item in items)  # an earlier try may have chosen otherwise
            self._evict(index.admit(items))

    def _update_index(self, change: Callable[[Index], None]) -> None:
        def commit() -> None:
            with self._transaction() as index:
                change(index)

        self._with_room(commit)

    def _with_room(self, write: Callable[[], None], num_bytes: int = 0) -> None:
        """While the disk is full, evict `num_bytes`, then twice as much, and so on until no record is left."""
        for attempt in itertools.count():
            try:
                if attempt:  # the eviction itself may have found no room to commit
                    with self._transaction() as index:
                        index.remove(self._evicted)
                write()
                return
            except (OSError, sqlite3.Error) as error:
                if not _is_full(error):
                    raise
                if not self._make_room(max(num_bytes, _MIN_ROOM) << attempt):
                    self._index_file.discard()  # there may be no room even to note that it is empty
                    raise

    def _make_room(self, num_bytes: int) -> int:
        """Returns how many bytes are left."""

        def shrink(index: Index) -> int:
            self._evict(index.shrink(max(0, index.usage().num_bytes - num_bytes)))
            return index.usage().num_bytes

        num_left = None
        with _unless_full(), self._transaction() as index:
            num_left = shrink(index)  # the files go before the commit, which needs their room
        if num_left is None:
            with self._index_in_memory() as index:
                num_left = shrink(index)
        return num_left

    def _evict(self, keys: Sequence[Key]) -> None:
        self._evicted.update(keys)
        self._unlink(keys)

    def _audit_if_due(self, index: Index) -> None:
        if self._unaudited and (start := time.monotonic()) >= self._next_audit:
            self._audit(index, [self._unaudited.pop()])
            self._next_audit = start + (time.monotonic() - start) / AUDIT_TIME_SHARE

    def _audit(self, index: Index, shards: Sequence[int] = _SHARDS) -> None:
        for shard in shards:
            index.reconcile(shard, self._scan(shard))

    def _scan(self, shard: int) -> dict[Key, int]:
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(self._root / f"{shard:02x}") as files:
            for file in files:
                if (key := key_of(file.name)) and key.digest[0] == shard and file.is_file():
                    with suppress(FileNotFoundError):  # a scan without the turn
                        sizes[key] = file.stat().st_size
        return sizes

    def _file_name(self, key: Key) -> str:
        """Readers do without a Path, which would be most of their time in Python."""
        return f"{self._prefix}{key.digest[0]:02x}/{record_name(key)}"

    def _path(self, key: Key) -> Path:
        return Path(self._file_name(key))

    def _unlink(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)

    def _probe(self, num_bytes: int) -> None:
        """Raises unless the folder takes a file of this size."""
        self._write(self._partial_file, [bytes(num_bytes)])
        self._partial_file.unlink()

    def _write_record(self, item: Item) -> None:
        if item.key not in self._evicted:
            self._write(self._path(item.key), item.parts)

    def _write(self, path: Path, parts: Sequence[Bytes]) -> None:
        # No fsync: a record that a power cut tears fails its checksum, and is computed again.
        try:
            with open(self._partial_file, "wb", opener=_open_private) as file:
                file.writelines(parts)
            try:
                self._partial_file.replace(path)
            except FileNotFoundError:
                path.parent.mkdir(0o700)
                self._partial_file.replace(path)
        except OSError:
            self._partial_file.unlink(missing_ok=True)
            raise


def _wait_for_lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.001)
    raise TimeoutError(f"another process has kept it locked for {LOCK_SECONDS} s")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _read_files(paths: Iterable[str], buffers: Sequence[memoryview]) -> list[memoryview | None]:
    files: list[int | None] = []
    try:
        for path in paths:
            try:
                files.append(file := os.open(path, os.O_RDONLY))
            except FileNotFoundError:
                files.append(None)
                continue
            if len(files) > 1 and hasattr(os, "posix_fadvise"):  # the disk then works on several files at once
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_WILLNEED)
        return [None if one is None else _read(one, buffer) for one, buffer in itertools.zip_longest(files, buffers)]
    finally:
        for one in files:
            if one is not None:
                os.close(one)


def _read_start(path: str, num_bytes: int) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(num_bytes)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return b""  # one bad sector must not hide the other records


def _read(file: int, buffer: memoryview | None) -> memoryview:
    """Each system call lets go of the GIL and then queues for it, so a record that fits takes only one."""
    try:
        # A byte beyond the buffer tells that the record is longer.
        if buffer is None or (size := os.preadv(file, [buffer, bytearray(1)], 0)) > len(buffer):
            buffer = np.empty(os.fstat(file).st_size, np.uint8).data  # a bytearray would be zeroed first
            size = os.preadv(file, [buffer], 0)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return memoryview(b"")  # fails its check and is deleted, where an error would recur for ever
    return buffer[:size]


@contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, TierError) as error:
        if not _is_full(error):
            raise


def _is_full(error: BaseException | None) -> bool:
    if isinstance(error, TierError):
        return _is_full(error.__cause__)
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
