"""A file without a name, mapped right behind the pool, so that the kernels see one array of blocks."""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from kvtide.support.errors import KvtideError

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x40086602, 0x00800000
_COPY_ON_WRITE = {0x9123683E: "Btrfs", 0x2FC12FC1: "ZFS", 0xCA451A4E: "bcachefs"}  # by statfs's f_type


def folder_for(path: str) -> Path:
    given = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return given if os.path.lexists(given) else given.parent


class OverflowFile:
    """Room for up to `num_blocks` blocks. Only the first `num_reserved` exist, and only those may be touched.

    A write to a mapped page that has no space on the disk is a SIGBUS. So the file has no holes: it is as long as what
    has been reserved. It has no name either, so the system takes the space back however the process ends.
    """

    def __init__(self, path: str, num_blocks: int, block_bytes: int) -> None:
        if sys.platform != "linux":
            raise KvtideError("--kv-overflow needs Linux; raise --kv-cache-memory-bytes instead")
        self.folder = folder_for(path)
        self.num_blocks = num_blocks
        self.num_reserved = 0
        self._block_bytes = block_bytes
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None
        self._start = 0  # of the file in that
        try:
            with tempfile.TemporaryFile(dir=self.folder, prefix="kvtide-overflow-") as file:
                self.descriptor = os.dup(file.fileno())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise KvtideError(f"--kv-overflow cannot use {path} ({cause}); give a folder that you can write") from error
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._require_writes_in_place()

    def map_behind(self, pool_bytes: int) -> memoryview:
        """`pool_bytes` of private memory, and then the file."""
        padding, file_bytes = -pool_bytes % mmap.PAGESIZE, self.num_blocks * self._block_bytes
        start, libc = padding + pool_bytes, ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
        try:
            memory = mmap.mmap(-1, start + file_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
            # Python's mmap cannot place a mapping. It still unmaps this one, as part of its own range.
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory, start))
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            if libc.mmap(address, file_bytes, access, flags, self.descriptor, 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError as error:
            raise KvtideError(
                f"--kv-overflow cannot map a file in {self.folder} ({error.strerror}); "
                "use a local disk, or lower --kv-overflow-bytes"
            ) from error
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, 0, start)
            memory.madvise(mmap.MADV_RANDOM, start, file_bytes)
        self._mapping, self._start = weakref.ref(memory), start
        return memoryview(memory)[padding:]

    def drop_page_cache(self) -> None:
        """Make the file cold, for a measurement. Call it between steps."""
        os.fsync(self.descriptor)
        if memory := self._mapping():  # mapped pages stay cached whatever the advice
            memory.madvise(mmap.MADV_DONTNEED, self._start)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def resize(self, num_blocks: int) -> None:
        """Reserve or give back disk space. After an OSError, nothing has changed."""
        old, new = self.num_reserved * self._block_bytes, num_blocks * self._block_bytes
        if new > old:
            # Asked first, because a reservation that fails has filled the disk for everybody until it is undone.
            disk = os.fstatvfs(self.descriptor)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < new - old:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            try:
                os.posix_fallocate(self.descriptor, old, new - old)
            except OSError:
                os.ftruncate(self.descriptor, old)
                raise
        else:
            os.ftruncate(self.descriptor, new)
        self.num_reserved = num_blocks

    def _require_writes_in_place(self) -> None:
        """Where each write takes new space, a reservation promises nothing."""
        import fcntl

        status = (ctypes.c_ulong * 32)()
        ctypes.CDLL(None).fstatfs(self.descriptor, status)
        if name := _COPY_ON_WRITE.get(status[0] & 0xFFFFFFFF):
            try:
                fcntl.ioctl(self.descriptor, _FS_IOC_SETFLAGS, bytes(ctypes.c_long(_FS_NOCOW_FL)))
            except OSError as error:
                raise KvtideError(
                    f"--kv-overflow cannot reserve space in {self.folder}, which is on {name}; use ext4 or XFS"
                ) from error
