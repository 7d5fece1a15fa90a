"""How many threads and how much memory this process may use, in a container too."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# For each cgroup version: the file with the limit, the file with the use, and memory.stat's lines for page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def usable_threads(root: Path = Path("/")) -> int:
    """One for each physical core that we may run on, within the CPU quota. `root` holds proc and sys."""
    quotas = [_cpu_quota(group) for group in _cgroups(root, "cpu")]
    # Rounded down: threads that work in lockstep all stall when the quota throttles one of them.
    return max(1, int(min([_physical_cores(root), *quotas])))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that we can still take without swapping or passing a limit. `root` holds proc and sys."""
    rooms = [room for group in _cgroups(root, "memory") for room in _memory_rooms(group)]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def _physical_cores(root: Path) -> int:
    # SMT siblings share the vector units, which one thread already keeps busy.
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    return len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in os.sched_getaffinity(0)})


def _cpu_quota(group: Path) -> float:
    quota, _, period = _read(group / "cpu.max").partition(" ")
    if not quota:
        quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else math.inf


def _memory_rooms(group: Path) -> Iterator[int]:
    for limit_file, usage_file, cache_lines in _MEMORY_FILES:
        limit = _read(group / limit_file)
        if limit.isdigit():
            stat = (line.partition(" ") for line in _read(group / "memory.stat").splitlines())
            reclaimable = sum(int(value) for name, _, value in stat if name in cache_lines)
            yield int(limit) - max(0, int(_read(group / usage_file) or 0) - reclaimable)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our cgroup's folder and those above it, whose limits bind us too.

    A container often mounts its own group as the top, so the deeper folders may not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def return_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so each worker would stay as large as its largest job."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
