import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from xxhash import xxh3_128_hexdigest

from kvtide.models.checkpoints import digest
from kvtide.models.checkpoints.digest import digest_files

EXPECTED = xxh3_128_hexdigest(b"first second")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path / "home"))
    (tmp_path / "a").write_bytes(b"first ")
    (tmp_path / "b").write_bytes(b"second")
    set_clock(monkeypatch, time.time_ns() + 10**10)
    return [tmp_path / "a", tmp_path / "b"]


@pytest.fixture
def reads(monkeypatch):
    done, read_all = [], digest._read_all
    monkeypatch.setattr(digest, "_read_all", lambda paths: done.append(paths) or read_all(paths))
    return done


def set_clock(monkeypatch, now):
    monkeypatch.setattr(digest, "time", SimpleNamespace(time_ns=lambda: now))


def overwrite_keeping_mtime(path, data):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_starts_side_by_side_leave_one_note_and_later_ones_read_nothing(tmp_path, files, reads):
    with ThreadPoolExecutor(4) as starts:
        assert set(starts.map(digest_files, [files] * 4)) == {EXPECTED}
    reads.clear()
    assert (digest_files(files), reads) == (EXPECTED, [])
    assert len(list((tmp_path / "home" / "digest").iterdir())) == 1


def test_a_change_that_keeps_size_and_mtime_is_seen(files):
    digest_files(files)
    overwrite_keeping_mtime(files[1], b"SECOND")
    assert digest_files(files) == xxh3_128_hexdigest(b"first SECOND")


def test_a_file_that_could_still_change_in_the_same_tick_is_read_again(files, reads, monkeypatch):
    set_clock(monkeypatch, files[1].stat().st_ctime_ns + 10**6)
    assert [digest_files(files), digest_files(files), len(reads)] == [EXPECTED, EXPECTED, 2]


def test_a_damaged_note_is_never_believed(tmp_path, files):
    digest_files(files)
    (note,) = (tmp_path / "home" / "digest").iterdir()
    whole = note.read_bytes()
    for at in range(0, len(whole), 3):
        note.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] if at % 2 else whole[:at])
        assert digest_files(files) == EXPECTED


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, files):
    (tmp_path / "home").touch()
    assert digest_files(files) == EXPECTED
