"""Keeps repacked weights in KVTIDE_HOME, so that a later start only maps them, and replicas share their memory.

A copy is NAME.bin, which never changes once it has that name, and NAME.json, which has its checksum and says which
file was last found to match it. The second is written last and removed first, and its time is that of the last use.
"""

import errno
import fcntl
import json
import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import psutil
from xxhash import xxh3_128

from kvtide.backends.cpu.repacking import Bytes
from kvtide.support.artifacts import home
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import format_size, parse_size

logger = logging.getLogger(__name__)

Make = Callable[[], Iterable[Bytes]]  # gives a copy's bytes in order

VERSION = 1
MIN_BYTES = 16 << 20  # less is repacked in the time that it takes to write it
SPARE_BYTES = 1 << 30  # of the disk, for everyone else
_HUGE_PAGE = 2 << 20


class Copy:
    """Repacked weights in private memory, which nothing else can change."""

    def __init__(self, mapping: mmap.mmap) -> None:
        with suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.data: Bytes = np.frombuffer(mapping, np.uint8)

    def check(self) -> None:
        """Raises if the weights are no longer those that were repacked."""


class MappedCopy(Copy):
    """Whoever writes to the file changes the weights under a running model. Seeing that costs one system call."""

    def __init__(self, path: Path, file: BinaryIO, size: int, checksum: str, mtime: int) -> None:
        super().__init__(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
        self._path, self._checksum, self._mtime, self._descriptor = path, checksum, mtime, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def matches_checksum(self) -> bool:
        return xxh3_128(self.data.data).hexdigest() == self._checksum

    def check(self) -> None:
        status = os.fstat(self._descriptor)
        if status.st_size != len(self.data) or (status.st_mtime_ns != self._mtime and not self.matches_checksum()):
            raise KvtideError(f"{self._path} was changed while in use; start kvtide again, which repacks the weights")
        self._mtime = status.st_mtime_ns


def cached(name: str, size: int, make: Make) -> Copy:
    """The bytes that `make` gives, mapped from the cache. If it cannot have them, they are in private memory."""
    limit = _limit()
    if MIN_BYTES <= size <= limit:
        try:
            path = home() / "weights" / f"v{VERSION}-{name}.bin"
            return _open(path, size) or _create(path, size, make, limit)
        except (OSError, RuntimeError) as error:  # the last, for a user with no home
            logger.warning(
                "cannot keep %s of repacked weights (%s); set KVTIDE_HOME to a writable folder with room, "
                "or each start will repack them",
                format_size(size),
                error,
            )
    return in_memory(size, make)


def in_memory(size: int, make: Make) -> Copy:
    copy, at = Copy(mmap.mmap(-1, size, mmap.MAP_PRIVATE)), 0
    for piece in make():
        copy.data[at : at + len(piece)] = piece
        at += len(piece)
    return copy


def _limit() -> int:
    text = os.environ.get("KVTIDE_WEIGHT_CACHE_BYTES", "").strip() or "64GiB"
    try:
        return parse_size(text)
    except ValueError as error:
        raise KvtideError(f"KVTIDE_WEIGHT_CACHE_BYTES is {text!r} but {error}") from error


def _open(path: Path, size: int) -> Copy | None:
    """None if the copy is absent or damaged. It is read through only if it may have changed."""
    try:
        note = json.loads(path.with_suffix(".json").read_bytes())
        with path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != size:
                return None
            mtime, identity = os.fstat(file.fileno()).st_mtime_ns, _identity(file)
            copy = MappedCopy(path, file, size, note["checksum"], mtime)
            is_known = note["identity"] == identity
            if not is_known and not copy.matches_checksum():
                return None
    except (OSError, ValueError, LookupError, TypeError):
        return None
    with suppress(OSError):  # a read-only home still serves what it has
        os.utime(path.with_suffix(".json")) if is_known else _write_note(path, note["checksum"], identity)
    return copy


def _identity(file: BinaryIO) -> list[int]:
    """Any write changes the times. A disk's own damage does not, so the first start after a boot checks again."""
    status = os.fstat(file.fileno())
    return [status.st_ino, status.st_mtime_ns, status.st_ctime_ns, round(psutil.boot_time() / 60)]


def _write_note(path: Path, checksum: str, identity: list[int]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="draft-", ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "note")
        draft.write_text(json.dumps({"checksum": checksum, "identity": identity}))
        draft.replace(path.with_suffix(".json"))


def _create(path: Path, size: int, make: Make, limit: int) -> Copy:
    """One process writes at a time. The others wait for it, and may then find their copy made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if copy := _open(path, size):
            return copy
        _remove(path)
        _make_room(path.parent, limit - size)
        if shutil.disk_usage(path.parent).free < size + SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path.parent))
        draft, checksum = path.with_suffix(".draft"), xxh3_128()
        try:
            with draft.open("x+b") as file:
                for page in _in_huge_pages(make()):
                    checksum.update(page.data)
                    file.write(page.data)
                file.flush()
                os.utime(draft, (0, 0))  # so that a write within the clock's present tick changes it too
                os.fsync(file.fileno())
                draft.replace(path)
                _write_note(path, checksum.hexdigest(), _identity(file))
                return MappedCopy(path, file, size, checksum.hexdigest(), 0)
        finally:
            draft.unlink(missing_ok=True)


def _in_huge_pages(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """The page cache holds what is written in such pieces in huge pages, on file systems that can."""
    page, used = np.empty(_HUGE_PAGE, np.uint8), 0
    for piece in pieces:
        for part in np.split(piece, range(_HUGE_PAGE - used, len(piece), _HUGE_PAGE)):
            page[used : used + len(part)] = part
            used += len(part)
            if used == _HUGE_PAGE:
                yield page
                used = 0
    yield page[:used]


def _make_room(folder: Path, room: int) -> None:
    """Removes what a crash has left, and the least recently used copies. Whoever has one mapped keeps it."""
    for draft in folder.glob("*.draft"):
        draft.unlink()
    for draft in folder.glob("draft-*"):
        shutil.rmtree(draft, ignore_errors=True)
    last_uses = {note.with_suffix(".bin"): note.stat().st_mtime_ns for note in folder.glob("*.json")}
    sizes = {copy: copy.stat().st_size for copy in folder.glob("*.bin")}
    for copy in last_uses.keys() ^ sizes.keys():
        _remove(copy)
    for copy in sorted(last_uses.keys() & sizes.keys(), key=last_uses.__getitem__, reverse=True):
        room -= sizes[copy]
        if room < 0:
            _remove(copy)


def _remove(copy: Path) -> None:
    copy.with_suffix(".json").unlink(missing_ok=True)
    copy.unlink(missing_ok=True)
