"""A disk tier on a small tmpfs that is really full. It is mounted in a child's own namespace, and ends with it."""

import shutil
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from kvtide.cli.cache import list_tiers
from kvtide.kv.tiers import open_tier
from kvtide.kv.tiers.base import TierError
from kvtide.kv.tiers.naming import NAMESPACE
from tests.tiers.items import chain, contents, held, keys, singles, stored

SIZE = 100_000


def fill(folder):
    """With another program's files, until the bytes or the inodes run out."""
    with pytest.raises(OSError, match="No space left"):
        while True:
            (folder / uuid.uuid4().hex).write_bytes(bytes(4096))


def usage_of_files(folder):
    sizes = [path.stat().st_size for path in folder.rglob("*.kv")]
    return len(sizes), sum(sizes)


def new_blocks_replace_the_lowest_ranked(folder):
    tier, hot, quiet = open_tier(str(folder)), chain("hot", 3, size=SIZE), chain("a", 3, tenant="quiet", size=SIZE)
    tier.put(hot + quiet)
    tier.touch(keys(hot))
    scan = singles("scan", 120, size=SIZE)
    num_evicted = sum(tier.put(scan[at : at + 4]) for at in range(0, len(scan), 4))
    assert stored(tier, hot + quiet + scan[-8:]) == contents(hot + quiet + scan[-8:])
    assert tier.usage() == usage_of_files(folder)
    assert tier.usage().num_records == 126 - num_evicted > 25


def writers_in_turn_keep_the_count_true(folder):
    tiers = [open_tier(str(folder)) for _ in range(3)]
    for number in range(45):
        tier, items = tiers[number % 3], chain(number, 4, size=SIZE // 2)
        tier.put(items)
        tier.touch(keys(items))
        assert tier.usage() == usage_of_files(folder)
    assert tier.usage().num_records < 4 * (45 - 10), "the disk must have been full for many rounds"


def a_disk_that_others_filled_is_listed_erased_and_written(folder, loses_index=False):
    mine, theirs = chain("a", 10, size=SIZE), chain("a", 20, tenant="b", size=SIZE)
    with closing(open_tier(str(folder))) as tier:
        tier.put(mine + theirs)
    if loses_index:
        (folder / NAMESPACE / "index.sqlite").unlink()
    fill(folder)
    list_tiers([str(folder)])
    tier = open_tier(str(folder))
    assert (tier.usage(), len(list(tier.entries()))) == ((30, 30 * SIZE), 30)
    assert all(held(tier, mine + theirs)), "looking must not evict"
    tier.delete(keys(mine))
    assert (held(tier, mine + theirs), tier.usage()) == ([False] * 10 + [True] * 20, (20, 20 * SIZE))
    new = chain("new", 1, tenant="b", size=SIZE)
    for write in (lambda: tier.put(new), lambda: tier.touch(keys(new)), lambda: tier.write_note("hot", b"x")):
        fill(folder)
        write()
    assert (stored(tier, new), tier.read_note("hot")) == (contents(new), b"x")
    assert len(list(tier.entries())) == tier.usage().num_records == usage_of_files(folder)[0] >= 8


def so_is_one_without_its_index(folder):
    a_disk_that_others_filled_is_listed_erased_and_written(folder, loses_index=True)


def a_tier_without_its_index_makes_room_to_rebuild_it(folder):
    tier, new = open_tier(str(folder)), chain("new", 1, size=SIZE)
    tier.put(singles("old", 20, size=SIZE))
    (folder / NAMESPACE / "index.sqlite").unlink()
    fill(folder)
    tier.put(new)
    assert stored(tier, new) == contents(new)
    assert len(list(tier.entries())) == usage_of_files(folder)[0] >= 12


def an_empty_tier_says_so_and_recovers(folder):
    tier, items = open_tier(str(folder)), chain("a", 2, size=SIZE)
    fill(folder)
    with pytest.raises(TierError, match=r"No space left|disk is full"):
        tier.put(items)
    fill(folder)
    tier.delete(keys(items))
    assert (tier.usage(), list(tier.entries())) == ((0, 0), [])
    for path in filter(Path.is_file, folder.iterdir()):
        path.unlink()
    tier.put(items)
    assert stored(tier, items) == contents(items)


@pytest.mark.parametrize("limit", ["size=4m", "nr_inodes=200"])
def test_a_full_disk(tmp_path, limit):
    mount = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o {limit} none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("this user may not mount a tmpfs")
    command = [*mount, sys.executable, "-m", __name__, tmp_path]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr


if __name__ == "__main__":
    for scenario in (
        new_blocks_replace_the_lowest_ranked,
        writers_in_turn_keep_the_count_true,
        a_disk_that_others_filled_is_listed_erased_and_written,
        so_is_one_without_its_index,
        a_tier_without_its_index_makes_room_to_rebuild_it,
        an_empty_tier_says_so_and_recovers,
    ):
        scenario(folder := Path(sys.argv[1], "kv"))
        shutil.rmtree(folder)
