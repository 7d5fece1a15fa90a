"""The cache of repacked weights, and its faults."""

import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from kvtide.backends.cpu import weight_cache
from kvtide.backends.cpu.packing import ABSENT, Packer
from kvtide.support.errors import KvtideError
from tests.native.rig import add_matrix, bare_model, read_rows
from tests.native.test_codes import GGUF, as_weight, random_codes

SIZE = 5000
DATA = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path))
    for name, value in {"MIN_BYTES": 1000, "SPARE_BYTES": 0, "_HUGE_PAGE": 1024}.items():
        monkeypatch.setattr(weight_cache, name, value)
    return tmp_path / "weights"


def start(name="a"):
    """Checks what a start gets, and says whether it had to repack."""
    made = []
    data = weight_cache.cached(name, SIZE, lambda: made.append(1) or np.split(DATA, [0, 7, 1024, 4000])).data
    np.testing.assert_array_equal(data, DATA)
    return bool(made)


def names(folder):
    return sorted(path.name.removeprefix("v1-") for path in folder.iterdir() if path.name != "lock")


def flip(path):
    with path.open("r+b") as file:
        file.seek(3000)
        file.write(bytes([DATA[3000] ^ 1]))


def test_a_second_start_neither_repacks_nor_reads_the_copy(folder, monkeypatch):
    assert start()
    monkeypatch.delattr(weight_cache, "xxh3_128")
    assert not start()
    assert names(folder) == ["a.bin", "a.json"]


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: (flip(path), os.utime(path, (0, 0))),
        lambda path: os.truncate(path, 100),
        Path.unlink,
        lambda path: path.with_suffix(".json").unlink(),
        *(lambda path, text=text: path.with_suffix(".json").write_bytes(text) for text in (b"", b"[]", b"{}", b"\xff")),
    ],
)
def test_a_damaged_copy_is_made_again(folder, damage):
    start()
    threading.Event().wait(0.02)  # for the file system's clock to tick
    damage(folder / "v1-a.bin")
    assert [start(), start()] == [True, False]


def test_damage_that_leaves_no_trace_is_found_after_a_boot(folder, monkeypatch):
    identity = weight_cache._identity
    monkeypatch.setattr(weight_cache, "_identity", lambda file: identity(file)[-1:])
    start()
    flip(folder / "v1-a.bin")
    monkeypatch.setattr(psutil, "boot_time", lambda: 0)
    assert start()


def test_a_copied_home_is_checked_once_and_then_serves(folder, monkeypatch):
    start()
    monkeypatch.setenv("KVTIDE_HOME", str(shutil.copytree(folder, folder.parent / "other/weights").parent))
    assert not start()
    monkeypatch.delattr(weight_cache, "xxh3_128")
    assert not start()


def test_the_least_recently_used_go_first_and_so_does_what_a_crash_left(folder, monkeypatch):
    monkeypatch.setenv("KVTIDE_WEIGHT_CACHE_BYTES", str(2 * SIZE))
    for age, name in enumerate("ab"):
        start(name)
        os.utime(folder / f"v1-{name}.json", (age, age))
    start("a")
    for name in ("v1-c.draft", "v1-d.bin", "v1-e.json"):
        (folder / name).touch()
    (folder / "draft-1").mkdir()
    start("c")
    assert names(folder) == ["a.bin", "a.json", "c.bin", "c.json"]


def test_a_copy_over_the_cap_is_not_kept_and_a_bad_cap_is_refused(folder, monkeypatch):
    monkeypatch.setenv("KVTIDE_WEIGHT_CACHE_BYTES", "0")
    assert start()
    assert not folder.exists()
    monkeypatch.setenv("KVTIDE_WEIGHT_CACHE_BYTES", "lots")
    with pytest.raises(KvtideError, match="KVTIDE_WEIGHT_CACHE_BYTES is 'lots' but must be a size"):
        start()


def test_starts_at_the_same_time_repack_once():
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(start, "aaaa")) == 1


def test_a_copy_that_is_deleted_or_replaced_stays_whole_for_those_who_have_it_mapped(folder):
    copy = weight_cache.cached("a", SIZE, lambda: [DATA])
    (folder / "v1-a.json").unlink()
    weight_cache.cached("a", SIZE, lambda: [~DATA])
    shutil.rmtree(folder)
    copy.check()
    np.testing.assert_array_equal(copy.data, DATA)


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("is_first_start", [True, False])
def test_a_copy_that_is_changed_while_in_use_is_refused_unless_only_its_time_changed(folder, damage, is_first_start):
    assert is_first_start or start()
    copy, path = weight_cache.cached("a", SIZE, lambda: [DATA]), folder / "v1-a.bin"
    os.utime(path, (1, 1))
    copy.check()
    damage(path)
    for _ in range(2):
        with pytest.raises(KvtideError, match=r"v1-a\.bin was changed while in use"):
            copy.check()


def test_a_write_that_fails_half_way_leaves_nothing_and_costs_only_time(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        assert start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(folder) == []


def test_a_disk_without_room_or_a_home_that_cannot_be_written_costs_only_time(folder, monkeypatch, caplog):
    folder.touch()
    assert start()
    assert "set KVTIDE_HOME to a writable folder" in caplog.text
    folder.unlink()
    monkeypatch.setattr(weight_cache, "SPARE_BYTES", 2**60)
    assert start()
    assert "No space left" in caplog.text
    assert names(folder) == []


def test_a_checkpoint_that_cannot_be_read_leaves_no_copy(folder):
    def make():
        yield DATA[:2000]
        raise KvtideError("cut short")

    with pytest.raises(KvtideError, match="cut short"):
        weight_cache.cached("a", SIZE, make)
    assert names(folder) == []


def test_a_copy_serves_only_the_same_rows_of_the_same_checkpoint():
    def looked_up(origin, name, seed):
        model, weight = bare_model(), as_weight(random_codes(GGUF["Q4_0"], 32, 64, seed), name=name)
        packer = Packer(model, None)
        table = packer(weight, "embedding")
        packer.finish(2, lambda: origin)
        model.head(model.select(model.embed(table)), ABSENT, add_matrix(model, np.eye(64)))
        return np.array_equal(read_rows(model, range(32), 64), weight.values)

    assert all([looked_up("a", "x", 0), looked_up("a", "x", 0), looked_up("b", "x", 1), looked_up("a", "y", 2)])
    assert not looked_up("a", "x", 3), "it is the first's copy"
