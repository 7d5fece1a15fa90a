"""A tier in a folder: a file for each record, and an index that can be rebuilt from them.

Readers go straight to the files. Writers take turns, and enter a record in the index before its file exists, so
that whatever a killed one leaves is already counted.
"""

import errno
import fcntl
import logging
import os
import random
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from kvtide.kv.tiers.base import Bytes, Entry, Item, Key, TierError, Usage, read_record, require_room
from kvtide.kv.tiers.ledger import Ledger
from kvtide.kv.tiers.naming import NAMESPACE, is_note, key_of, note_name, record_name
from kvtide.kv.tiers.url import TierURL

DEFAULT_SIZE = 10 * 2**30
LOCK_SECONDS = 10
AUDIT_TIME_SHARE = 0.01
_SHARDS = range(256)  # a subfolder for each first byte of a digest
_READ_AHEAD = 16  # files

logger = logging.getLogger(__name__)


class DiskTier:
    parallelism = 2
    is_durable = True

    def __init__(self, url: TierURL) -> None:
        self.name, self.codec = url.name, url.codec
        self._size = url.size(DEFAULT_SIZE)
        self.capacity: int | None = self._size
        self._root = Path(url.path, NAMESPACE)
        self._index_file = self._root / "index.sqlite"
        self._partial_file = self._root / "partial"
        self._lock = threading.Lock()
        self._index: _Index | None = None
        # A power cut can make the index forget files. Writes audit shard after shard, so that the start need not.
        self._unaudited = random.sample(_SHARDS, len(_SHARDS))
        self._next_audit = 0.0
        try:
            with self._turn():
                self._root.chmod(0o700)
                self._write(self._partial_file, [])  # proves the folder writable
                self._partial_file.unlink()
                self._open_index()
        except TierError as error:
            if not _is_full(error.__cause__):
                raise TierError(f"{error}; name a folder that this user can write to") from error
            logger.warning("%s; it is read-only until there is room", error)

    def contains(self, keys: Sequence[Key]) -> list[bool]:
        return [os.access(self._path(key), os.F_OK) for key in keys]

    def get(self, keys: Sequence[Key], into: Sequence[memoryview] | None = None) -> list[memoryview | None]:
        records: list[memoryview | None] = []
        for start in range(0, len(keys), _READ_AHEAD):
            with self._reporting(), ExitStack() as stack:
                files = [_start_reading(self._path(key), stack) for key in keys[start : start + _READ_AHEAD]]
                for index, file in enumerate(files, start):
                    records.append(_read(file, into[index] if into else None) if file else None)
        return records

    def put(self, items: Sequence[Item]) -> int:
        require_room(self, items)
        with self._turn():
            index = self._open_index()
            with index.database:
                self._audit_if_due(index.ledger)
                victims = set(index.ledger.admit(items))
                self._unlink(list(victims))
            admitted = [item for item in items if item.key not in victims]
            for num_written, item in enumerate(admitted):
                try:
                    self._write(self._path(item.key), item.parts)
                except OSError:
                    shards = list({lost.key.digest[0] for lost in admitted[num_written:]})
                    self._unaudited = list({*self._unaudited, *shards})
                    with suppress(OSError, sqlite3.Error), index.database:  # a full disk may refuse this too
                        self._audit(index.ledger, shards)
                    raise
        return len(victims)

    def touch(self, keys: Sequence[Key]) -> None:
        with self._transaction() as ledger:
            ledger.touch(keys)

    def delete(self, keys: Sequence[Key]) -> None:
        with self._transaction() as ledger:
            self._unlink(keys)
            ledger.remove(keys)

    def entries(self) -> Iterator[Entry]:
        for shard in _SHARDS:  # a turn each, so that a server's writes go on
            with self._transaction() as ledger:
                self._audit(ledger, [shard])
        with self._transaction() as ledger:
            return iter(ledger.entries())

    def usage(self) -> Usage:
        with self._transaction() as ledger:
            return ledger.usage()

    def read_note(self, name: str) -> bytes | None:
        with self._reporting(), suppress(FileNotFoundError):
            return (self._root / note_name(name)).read_bytes()
        return None

    def write_note(self, name: str, data: bytes) -> None:
        with self._turn():
            self._write(self._root / note_name(name, len(data)), [data])

    def clear(self) -> int:
        # Without opening the index, which a full disk may not allow.
        with self._turn():
            self._discard_index()
            keys = [key for shard in _SHARDS for key in self._scan(shard)]
            self._unlink(keys)
            for path in self._root.iterdir():
                if is_note(path.name):
                    path.unlink()
        return len(keys)

    def close(self) -> None:
        if self._index:
            self._index.database.close()
            self._index = None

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
            try:
                yield
            except sqlite3.DatabaseError as error:
                if _is_damaged(error):
                    self._discard_index()
                raise

    @contextmanager
    def _transaction(self) -> Iterator[Ledger]:
        with self._turn():
            index = self._open_index()
            with index.database:
                yield index.ledger

    def _open_index(self) -> "_Index":
        """The open index, unless someone has deleted its file since."""
        if self._index is None or not self._index.is_current():
            self.close()
            try:
                self._index = _Index(self._index_file, self._size)
            except sqlite3.DatabaseError as error:
                if not _is_damaged(error):
                    raise
                self._discard_index()
                self._index = _Index(self._index_file, self._size)
        if not self._index.is_complete:
            with self._index.database:
                self._audit(self._index.ledger, _SHARDS)
            self._index.mark_complete()
        return self._index

    def _discard_index(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._index_file}{suffix}").unlink(missing_ok=True)

    def _audit_if_due(self, ledger: Ledger) -> None:
        if self._unaudited and (start := time.monotonic()) >= self._next_audit:
            self._audit(ledger, [self._unaudited.pop()])
            self._next_audit = start + (time.monotonic() - start) / AUDIT_TIME_SHARE

    def _audit(self, ledger: Ledger, shards: Sequence[int]) -> None:
        for shard in shards:
            ledger.reconcile(shard, self._scan(shard))

    def _scan(self, shard: int) -> dict[Key, int]:
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(self._root / f"{shard:02x}") as files:
            for file in files:
                if (key := key_of(file.name)) and key.digest[0] == shard and file.is_file():
                    sizes[key] = file.stat().st_size
        return sizes

    def _path(self, key: Key) -> Path:
        return self._root / f"{key.digest[0]:02x}/{record_name(key)}"

    def _unlink(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)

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


class _Index:
    def __init__(self, path: Path, capacity: int) -> None:
        self._path = path
        # Closing any descriptor of a file drops this process's SQLite locks on it, so never open one that exists.
        if not path.exists():
            for suffix in ("-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            path.touch(0o600)  # SQLite gives its other files the same mode
        self._stat = path.stat()
        self.database = sqlite3.connect(path, timeout=LOCK_SECONDS, check_same_thread=False)
        try:
            self.database.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_mode = WAL")
            self.ledger = Ledger(self.database, capacity)
            self.is_complete = bool(self.database.execute("PRAGMA user_version").fetchone()[0])
        except sqlite3.Error:
            self.database.close()
            raise

    def is_current(self) -> bool:
        return self._path.exists() and os.path.samestat(self._stat, self._path.stat())

    def mark_complete(self) -> None:
        self.database.execute("PRAGMA user_version = 1")
        self.is_complete = True


def _wait_for_lock(descriptor: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.001)
    raise TimeoutError(f"another process has kept it locked for {LOCK_SECONDS} s")


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _start_reading(path: Path, stack: ExitStack) -> FileIO | None:
    try:
        file = stack.enter_context(FileIO(path))
    except FileNotFoundError:
        return None
    if hasattr(os, "posix_fadvise"):  # the disk then works on several files at once
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
    return file


def _read(file: FileIO, buffer: memoryview | None) -> memoryview:
    try:
        return read_record(file, os.fstat(file.fileno()).st_size, buffer)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return memoryview(b"")  # fails its check and is deleted, where an error would recur for ever


def _is_damaged(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _is_full(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
