"""What every tier does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtide.kv.tiers.base import MAX_NOTE_BYTES, Item
from tests.tiers.items import SIZE, chain, contents, held, keys, stored

DURABLE = ["file", "redis", "s3"]


@pytest.fixture(params=["memory", *DURABLE])
def tier(request, opened, url_of):
    return opened(url_of(request.param))


def test_a_batch_comes_back_in_order_with_its_misses(tier):
    items = chain("a", 40)
    tier.put(items[::2])
    assert held(tier, items) == [True, False] * 20
    assert stored(tier, items) == [None if index % 2 else data for index, data in enumerate(contents(items))]
    assert tier.peek(keys(items), 9) == [record and record[:9] for record in stored(tier, items)]


def test_empty_batches_and_absent_keys_do_nothing(tier):
    assert (tier.contains([]), tier.get([]), tier.peek([], 1), tier.put([]), tier.clear()) == ([], [], [], 0, 0)
    for batch in ([], keys(chain("a", 2))):
        tier.touch(batch)
        tier.delete(batch)
    assert (tier.usage(), list(tier.entries())) == ((0, 0), [])


@pytest.mark.parametrize("room", [1, 800_000, 900_000])
def test_a_large_record_is_whole_whatever_buffer_is_offered(tier, room):
    items = chain("a", 3, size=800_000)
    tier.put(items)
    records = tier.get(keys(items), [memoryview(bytearray(room)) for _ in items])
    assert list(map(bytes, records)) == contents(items)


def test_an_empty_record_is_not_a_miss(tier):
    item = chain("a", 1)[0]._replace(parts=[])
    tier.put([item])
    assert stored(tier, [item]) == [b""]


def test_the_writer_may_reuse_its_buffer(tier):
    buffer = bytearray(b"before")
    item = Item(chain("a", 1)[0].key, [memoryview(buffer)])
    tier.put([item])
    buffer[:] = b"after!"
    assert stored(tier, [item]) == [b"before"]


def test_a_second_put_replaces_the_record(tier):
    tier.put(chain("a", 2))
    larger = chain("a", 2, size=300)
    tier.put(larger)
    assert stored(tier, larger) == contents(larger)
    assert tier.usage() == (2, 600)


def test_tenants_do_not_share_a_digest(tier):
    mine, theirs = chain("a", 1, tenant="me"), chain("a", 1, tenant="them")
    tier.put(mine)
    assert stored(tier, theirs) == [None]
    tier.put(theirs)
    assert stored(tier, mine + theirs) == contents(mine + theirs)


def test_listing_and_usage_follow_deletions(tier):
    items = chain("a", 5)
    tier.put(items)
    assert tier.usage() == (5, 5 * SIZE)
    tier.delete(keys(items[3:]))
    assert sorted(entry[:2] for entry in tier.entries()) == sorted((key, SIZE) for key in keys(items[:3]))
    assert tier.usage() == (3, 3 * SIZE)
    assert held(tier, items) == [True] * 3 + [False] * 2


def test_a_note_is_replaced_and_is_no_record(tier):
    assert tier.read_note("hot-1") is None
    tier.write_note("hot-1", b"old and long")
    tier.write_note("hot-1", b"new")
    assert (tier.read_note("hot-1"), tier.usage(), list(tier.entries())) == (b"new", (0, 0), [])
    for name, data in (("../up", b""), ("hot-1", bytes(MAX_NOTE_BYTES + 1))):
        with pytest.raises(ValueError, match="a note needs"):
            tier.write_note(name, data)


def test_clear_leaves_an_empty_tier_that_works(tier):
    items = chain("a", 3)
    tier.put(items)
    tier.write_note("hot", b"x")
    assert tier.clear() == 3
    assert (stored(tier, items), tier.read_note("hot"), tier.usage()) == ([None] * 3, None, (0, 0))
    tier.put(items)
    assert stored(tier, items) == contents(items)


def test_threads_see_only_whole_records(tier):
    versions = [chain("shared", 2, size=size) for size in (50_000, 60_000, 70_000, 80_000)]
    whole = {data for version in versions for data in contents(version)}

    def work(items):
        for _ in range(5):
            tier.put(items)
            tier.touch(keys(items))
            assert set(stored(tier, items)) <= whole

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, versions))
    assert tier.usage() == (2, sum(map(len, stored(tier, versions[0]))))


@pytest.mark.parametrize("kind", DURABLE)
def test_records_and_notes_outlive_their_writer(opened, url_of, kind):
    items = chain("a", 3)
    writer = opened(url_of(kind))
    writer.put(items)
    writer.write_note("hot", b"x")
    writer.close()
    reader = opened(url_of(kind))
    assert reader.is_durable
    assert (stored(reader, items), reader.read_note("hot"), reader.usage()) == (contents(items), b"x", (3, 3 * SIZE))
