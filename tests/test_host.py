"""Limits, read from made-up /proc and /sys trees on a host with 16 CPUs and 64 GiB free."""

import os
from types import SimpleNamespace

import psutil
import pytest

from kvtide.support.host import available_memory, usable_threads

GIB = 2**30
V2 = "0::/pods/ours\n"
V1 = "5:memory:/pods/ours\n4:cpu,cpuacct:/pods/ours\n1:name=systemd:/other\n0::/other\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def make(membership, files, under="sys/fs/cgroup"):
        tree = {"proc/self/cgroup": membership} | {f"{under}/{name}": f"{text}\n" for name, text in files.items()}
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 16),
        (V2, {"pods/ours/cpu.max": "max 100000"}, 16),
        (V2, {"pods/ours/cpu.max": "250000 100000"}, 2),
        (V2, {"pods/ours/cpu.max": "10000 100000"}, 1),
        (V2, {"pods/ours/cpu.max": "6400000 100000"}, 16),
        (V2, {"pods/ours/cpu.max": "800000 100000", "pods/cpu.max": "150000 50000"}, 3),
        (V2, {"pods/theirs/cpu.max": "100000 100000"}, 16),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        (V1, {"cpu/pods/ours/cpu.cfs_quota_us": -1, "cpu/pods/ours/cpu.cfs_period_us": 100000}, 16),
        (V1, {"cpu/pods/ours/cpu.cfs_quota_us": 500000, "cpu/pods/ours/cpu.cfs_period_us": 100000}, 5),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),  # our group, mounted as the top
    ],
)
def test_threads_follow_the_tightest_cpu_quota(host, membership, files, threads):
    assert usable_threads(host(membership, files)) == threads


def test_threads_count_physical_cores_within_the_affinity(host, monkeypatch):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    root = host("", siblings, under="sys/devices/system/cpu")
    assert usable_threads(root) == 8
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 3})
    assert usable_threads(root) == 2


@pytest.mark.parametrize(
    ("membership", "files", "gibibytes"),
    [
        ("", {}, 64),
        (V2, {"pods/ours/memory.max": "max", "pods/ours/memory.current": GIB}, 64),
        (V2, {"pods/ours/memory.max": 4 * GIB, "pods/ours/memory.current": GIB}, 3),
        (V2, {"pods/ours/memory.max": 4 * GIB, "pods/ours/memory.high": 2 * GIB}, 2),
        (V2, {"pods/ours/memory.max": 4 * GIB, "pods/memory.max": 8 * GIB, "pods/memory.current": 7 * GIB}, 1),
        (V2, {"memory.high": GIB, "memory.current": 2 * GIB}, 0),
        (V1, {"memory/pods/ours/memory.limit_in_bytes": 2**63 - 4096}, 64),
        (V1, {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB}, 3),
    ],
)
def test_memory_follows_the_tightest_limit(host, membership, files, gibibytes):
    assert available_memory(host(membership, files)) == gibibytes * GIB


@pytest.mark.parametrize(
    ("membership", "limit", "usage", "under"),
    [(V2, "memory.max", "memory.current", ""), (V1, "memory.limit_in_bytes", "memory.usage_in_bytes", "memory")],
)
def test_page_cache_from_a_download_counts_as_free(host, membership, limit, usage, under):
    prefix = "total_" if under else ""
    stat = f"anon {GIB}\n{prefix}active_file {GIB}\n{prefix}inactive_file {2 * GIB}"
    root = host(membership, {limit: 4 * GIB, usage: 4 * GIB, "memory.stat": stat}, f"sys/fs/cgroup/{under}")
    assert available_memory(root) == 3 * GIB
