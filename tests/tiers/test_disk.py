import errno
import fcntl
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from kvtide.kv.tiers import disk, open_tier
from kvtide.kv.tiers.base import TierError
from kvtide.kv.tiers.naming import NAMESPACE, record_name
from kvtide.support.errors import KvtideError
from tests.tiers.items import SIZE, chain, contents, held, singles, stored

WRITER = """
import os, signal, sys
from kvtide.kv.tiers import open_tier
from tests.tiers.items import chain, singles

class Fatal(list):
    def __iter__(self):
        yield from super().__iter__()
        if os.path.exists(os.path.join(folder, "kvtide-v1/partial")):
            os.kill(os.getpid(), signal.SIGKILL)

folder, name = sys.argv[1:]
tier = open_tier(folder + "?size=200000")
if name == "die":
    whole, torn = chain("a", 2, size=50_000)
    tier.put([whole, torn._replace(parts=Fatal(torn.parts))])
for item in singles(name, 60, size=10_000):
    tier.put([item])
"""


def start_writer(folder, name):
    return subprocess.Popen([sys.executable, "-c", WRITER, folder, name], cwd=Path(__file__).parents[2])


def data_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and "index" not in path.name)


@contextmanager
def files_limited_to(size):
    """Writes beyond it fail in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_everything_is_private_whatever_the_umask(opened, tmp_path):
    umask = os.umask(0)
    try:
        tier = opened(str(tmp_path / "new"))
        tier.put(chain("a", 2))
        tier.write_note("hot", b"x")
    finally:
        os.umask(umask)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")} == {
        (True, 0o700),
        (False, 0o600),
    }


def test_eviction_and_clear_spare_other_files(opened, tmp_path):
    tier = opened(f"{tmp_path}?size={2 * SIZE}")
    (item,) = chain("a", 1)
    tier.put([item])
    shard = next(tmp_path.rglob("*.kv")).parent
    others = [tmp_path / record_name(item.key), tmp_path / "my.note", shard / "my.kv", shard.parent / "notes.txt"]
    for path in others:
        path.write_text("mine")
    tier.put(singles("b", 5))
    assert (len(list(tier.entries())), tier.clear()) == (2, 2)
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == sorted(others)


def test_a_kill_in_mid_write_leaves_no_torn_record_and_nothing_uncounted(opened, tmp_path):
    survivor = opened(str(tmp_path))
    assert start_writer(tmp_path, "die").wait() == -signal.SIGKILL
    assert 50_000 < data_bytes(tmp_path) <= survivor.usage().num_bytes
    items = chain("a", 2, size=50_000)
    restarted = opened(str(tmp_path))
    assert stored(restarted, items) == [contents(items)[0], None]
    assert data_bytes(tmp_path) == 50_000
    restarted.put(items[1:])
    assert restarted.usage() == (2, 100_000)


def test_the_cap_holds_with_several_processes(opened, tmp_path):
    writers = [start_writer(tmp_path, name) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert data_bytes(tmp_path) == opened(str(tmp_path)).usage().num_bytes == 200_000


@pytest.mark.parametrize("limit", [1, 1_000_000], ids=["the index fails", "the record fails"])
def test_a_full_disk_leaves_nothing_behind_and_recovers(opened, tmp_path, limit):
    tier = opened(str(tmp_path))
    old, new = chain("a", 1), chain("b", 2, size=2_000_000)
    tier.put(old)
    with files_limited_to(limit), pytest.raises(TierError, match=tier.name):
        tier.put(new)
    assert stored(tier, old + new) == [*contents(old), None, None]
    assert data_bytes(tmp_path) == tier.usage().num_bytes == SIZE
    tier.put(new)
    assert stored(tier, new) == contents(new)


def test_a_disk_that_is_full_at_the_start_can_be_read_and_cleared(opened, tmp_path, monkeypatch, caplog):
    items = chain("a", 2)
    opened(str(tmp_path)).put(items)

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "_open_private", no_space)
    tier = opened(str(tmp_path))
    assert "No space left on device" in caplog.text
    assert stored(tier, items) == contents(items)
    assert tier.clear() == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"junk" * 5000)], ids=["lost", "junk"])
def test_a_ruined_index_is_rebuilt_and_the_cap_holds(opened, tmp_path, damage):
    url = f"{tmp_path}?size={5 * SIZE}"
    first = opened(url)
    first.put(chain("a", 5))
    first.close()
    damage(tmp_path / NAMESPACE / "index.sqlite")
    assert opened(url).put(chain("b", 3)) == 3
    assert data_bytes(tmp_path) == 5 * SIZE


@pytest.mark.parametrize("suffix", ["-shm", "-wal", ""])
def test_a_file_of_the_index_may_be_truncated_under_a_running_tier(tmp_path, suffix):
    script = """
import sys
from kvtide.kv.tiers import open_tier
from tests.tiers.items import chain
tier = open_tier(sys.argv[1])
tier.put(chain("a", 3))
open(sys.argv[2], "w").close()
tier.put(chain("b", 2))
assert tier.usage().num_records == 5
"""
    command = [sys.executable, "-c", script, tmp_path, tmp_path / NAMESPACE / f"index.sqlite{suffix}"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == 0


def test_an_index_that_another_program_keeps_open_is_shared(opened, tmp_path):
    tier = opened(str(tmp_path))
    with closing(sqlite3.connect(tmp_path / NAMESPACE / "index.sqlite")) as other:
        assert other.execute("SELECT count(*) FROM records").fetchall() == [(0,)]
        tier.put(chain("a", 3))
        assert other.execute("SELECT count(*) FROM records").fetchall() == [(3,)]


@pytest.mark.parametrize("page", ["tenants", "records", "by_rank"])
def test_an_index_with_a_page_that_a_power_cut_left_stale_is_rebuilt(opened, tmp_path, page):
    url, path, versions = f"{tmp_path}?size={5 * SIZE}", tmp_path / NAMESPACE / "index.sqlite", []
    for items in (chain("a", 1), chain("b", 4)):
        with closing(open_tier(url)) as tier:
            tier.put(items)
        versions.append(path.read_bytes())
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT page_size * (rootpage - 1), page_size * rootpage FROM sqlite_master, pragma_page_size"
        start, end = database.execute(f"{query} WHERE name = ?", [page]).fetchone()
    path.write_bytes(versions[1][:start] + versions[0][start:end] + versions[1][end:])
    tier = opened(url)
    assert tier.put(chain("c", 4)) == 4
    assert data_bytes(tmp_path) == tier.usage().num_bytes == 5 * SIZE


def test_files_that_the_index_forgot_are_found_by_later_writes(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "AUDIT_TIME_SHARE", 1)
    opened(str(tmp_path / "other")).put(singles("stray", 10))
    tier = opened(f"{tmp_path}/tier?size={5 * SIZE}")
    shutil.copytree(tmp_path / "other", tmp_path / "tier", dirs_exist_ok=True, ignore=shutil.ignore_patterns("index*"))
    for item in singles("a", 256):
        tier.put([item])
    assert data_bytes(tmp_path / "tier") == 5 * SIZE


def test_opening_a_tier_reads_none_of_its_folders(opened, tmp_path, monkeypatch):
    opened(str(tmp_path)).put(chain("a", 3))
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert opened(str(tmp_path)).usage() == (3, 3 * SIZE)


@pytest.mark.parametrize("wipe", [shutil.rmtree, lambda folder: open_tier(str(folder)).clear()], ids=["rm", "clear"])
def test_a_running_tier_survives_being_wiped(opened, tmp_path, wipe):
    tier = opened(str(tmp_path))
    items = chain("a", 3)
    tier.put(items)
    wipe(tmp_path)
    assert not any(held(tier, items))
    tier.put(items[:2])
    assert tier.usage() == opened(str(tmp_path)).usage() == (2, 2 * SIZE)


def test_a_stuck_writer_fails_other_writes_but_no_reads(opened, tmp_path, monkeypatch):
    tier = opened(str(tmp_path))
    items = chain("a", 2)
    tier.put(items)
    monkeypatch.setattr(disk, "LOCK_SECONDS", 0.05)
    folder = os.open(tmp_path / NAMESPACE, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    with pytest.raises(TierError, match="kept it locked"):
        tier.put(items)
    assert stored(tier, items) == contents(items)
    os.close(folder)


@pytest.mark.parametrize("path", ["file", "file/below"])
def test_an_unusable_folder_is_named(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises(KvtideError, match=f"{tmp_path / path}: .*name a folder that this user can write to"):
        open_tier(str(tmp_path / path))


def test_a_bad_sector_reads_as_a_damaged_record(opened, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    tier = opened(str(tmp_path))
    tier.put(chain("a", 1))
    monkeypatch.setattr(disk.os, "preadv", fail)
    assert stored(tier, chain("a", 1)) == [b""]
