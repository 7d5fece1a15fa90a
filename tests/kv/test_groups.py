"""What every kind of cache group promises, through the engine."""

import pytest

from kvtide.kv.table import CacheOptions
from tests.engine.fake import Client, ask, make_engine, text
from tests.engine.fake_heads import POLICIES, policies

KINDS = {"full": CacheOptions(), **{name: CacheOptions(retention=name, budget=96) for name in POLICIES}}
pytestmark = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


@pytest.fixture
def client():
    return Client(make_engine(16, policies=policies(swap_blocks=4)))


def test_it_resumes_where_it_said_and_asking_changes_nothing(client, options):
    again = ask(text(200), kv_cache=options)
    client.run(ask(text(200), kv_cache=options)).add(again)
    (kv,) = (sequence.kv for sequence in client.engine.scheduler.shares.waiting)
    assert kv.group.seek(kv, 199)
    num_free, match = client.engine.cache.blocks.num_free, kv.group.match(kv, 199, None)
    assert (kv.group.match(kv, 199, None), client.engine.cache.blocks.num_free) == (match, num_free)
    found = kv.table.num_dropped + match.num_tokens
    assert 100 < client.run().cached_tokens(again) == found < 200
    assert client.is_right(again)


def test_admission_takes_the_blocks_that_it_said(client, options):
    client.add(ask(text(90), kv_cache=options))
    (kv,) = (sequence.kv for sequence in client.engine.scheduler.shares.waiting)
    cache = client.engine.cache
    missing = cache.blocks_missing(kv, cache.match(kv, 89, None), 0)
    client.engine.scheduler.allocate()
    assert cache.blocks.num_free == -missing == 13


@pytest.mark.parametrize("steps", [1, 3, 12])
def test_a_release_frees_every_block_and_can_be_undone(client, options, steps):
    request = ask(text(150), 30, kv_cache=options)
    client.add(request)
    client.step(steps)
    client.engine.scheduler.preempt(client.engine.scheduler.running[0])
    assert client.engine.cache.num_held == 0
    assert client.run().is_right(request)
    assert client.engine.cache.num_held == 0
