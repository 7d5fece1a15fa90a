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


def cached(name: str, size: int, make: Make) -> Bytes:
    """The bytes that `make` gives, mapped from the cache. If it cannot have them, they are in private memory."""
    limit = _limit()
    if MIN_BYTES <= size <= limit:
        try:
            path = home() / "weights" / f"v{VERSION}-{name}.bin"
            return _view(_open(path, size) or _create(path, size, make, limit))
        except (OSError, RuntimeError) as error:  # the last, for a user with no home
            logger.warning(
                "cannot keep %s of repacked weights (%s); set KVTIDE_HOME to a writable folder with room, "
                "or each start will repack them",
                format_size(size),
                error,
            )
    return in_memory(size, make)


def in_memory(size: int, make: Make) -> Bytes:
    data, at = _view(mmap.mmap(-1, size, mmap.MAP_PRIVATE)), 0
    for piece in make():
        data[at : at + len(piece)] = piece
        at += len(piece)
    return data


def _limit() -> int:
    text = os.environ.get("KVTIDE_WEIGHT_CACHE_BYTES", "").strip() or "64GiB"
    try:
        return parse_size(text)
    except ValueError as error:
        raise KvtideError(f"KVTIDE_WEIGHT_CACHE_BYTES is {text!r} but {error}") from error


def _view(mapping: mmap.mmap) -> Bytes:
    with suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _open(path: Path, size: int) -> mmap.mmap | None:
    """None if the copy is absent or damaged. It is read through only if it may have changed."""
    try:
        note = json.loads(path.with_suffix(".json").read_bytes())
        with path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != size:
                return None
            identity, mapping = _identity(file), mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
            is_known = note["identity"] == identity
            if not is_known and xxh3_128(_view(mapping).data).hexdigest() != note["checksum"]:
                return None
    except (OSError, ValueError, LookupError, TypeError):
        return None
    with suppress(OSError):  # a read-only home still serves what it has
        os.utime(path.with_suffix(".json")) if is_known else _write_note(path, note["checksum"], identity)
    return mapping


def _identity(file: BinaryIO) -> list[int]:
    """Any write changes the times. A disk's own damage does not, so the first start after a boot checks again."""
    status = os.fstat(file.fileno())
    return [status.st_ino, status.st_mtime_ns, status.st_ctime_ns, round(psutil.boot_time() / 60)]


def _write_note(path: Path, checksum: str, identity: list[int]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="draft-", ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "note")
        draft.write_text(json.dumps({"checksum": checksum, "identity": identity}))
        draft.replace(path.with_suffix(".json"))


def _create(path: Path, size: int, make: Make, limit: int) -> mmap.mmap:
    """One process writes at a time. The others wait for it, and may then find their copy made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if mapping := _open(path, size):
            return mapping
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
                return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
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
