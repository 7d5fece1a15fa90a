"""Makes an overflow file cold."""

import mmap
import os


def drop_page_cache(file, pool):
    """Mapped pages stay cached whatever the advice, so they are unmapped first."""
    memory = pool
    while not isinstance(memory, mmap.mmap):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    os.fsync(file.descriptor)
    memory.madvise(mmap.MADV_DONTNEED, len(memory) - file.num_blocks * pool[0].nbytes)
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
