"""The SQLite file in which a disk tier keeps its index.

SQLite maps a `-shm` file into each process that shares a database, and dies of SIGBUS if that file shrinks. Writers
take turns anyway, so each opens the index for its turn alone and in exclusive mode, which needs no such file.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kvtide.kv.tiers.index import Index

# Closing would otherwise sync at every turn. A power cut can thus tear the index, which `verify` finds. And with no
# spill, a transaction needs no room on the disk before it commits, so it can choose what to delete first.
_SETTINGS = "PRAGMA synchronous = OFF; PRAGMA cache_spill = OFF; PRAGMA journal_mode = WAL"


class DiskIndex:
    """For whoever has the turn, who closes it at the end. `rebuild` enters every file into an empty index."""

    def __init__(self, path: Path, capacity: int, rebuild: Callable[[Index], None]) -> None:
        self._path = path
        self._capacity = capacity
        self._rebuild = rebuild
        self._opened: tuple[sqlite3.Connection, Index] | None = None

    @contextmanager
    def transaction(self) -> Iterator[Index]:
        if not self._opened:
            try:
                self._opened = self._open()
            except sqlite3.DatabaseError as error:
                if not is_damaged(error):
                    raise
                self.discard()
                self._opened = self._open()
        database, index = self._opened
        with database:
            yield index

    def verify(self) -> None:
        """Read the whole index, and discard it unless it is sound."""
        try:
            with self.transaction() as index:
                if index.is_sound():
                    return
        except sqlite3.DatabaseError as error:
            if not is_damaged(error):
                raise
        self.discard()

    def discard(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        if self._opened:
            self._opened[0].close()
            self._opened = None

    def _open(self, locking_mode: str = "EXCLUSIVE") -> tuple[sqlite3.Connection, Index]:
        if not self._path.exists():
            self.discard()
            self._path.touch(0o600)  # SQLite gives its other files the same mode
        database = sqlite3.connect(self._path, timeout=0 if locking_mode == "EXCLUSIVE" else 5)
        try:
            database.executescript(f"PRAGMA locking_mode = {locking_mode}; {_SETTINGS}")
            index = Index(database, self._capacity)
            if not database.execute("PRAGMA user_version").fetchone()[0]:  # which marks a rebuild as complete
                with database:
                    self._rebuild(index)
                database.execute("PRAGMA user_version = 1")
        except BaseException as error:
            database.close()
            if locking_mode == "EXCLUSIVE" and _name(error) == "SQLITE_BUSY":  # another program keeps it open
                return self._open("NORMAL")
            raise
        return database, index


def is_damaged(error: sqlite3.Error) -> bool:
    return _name(error).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _name(error: BaseException) -> str:
    return getattr(error, "sqlite_errorname", "")
