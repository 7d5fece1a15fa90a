"""What every tier with a size does when it is full."""

import random
import time

import pytest

from kvtide.kv.tiers import index, redis
from kvtide.kv.tiers.base import TierError
from tests.tiers.items import SIZE, chain, held, keys, singles

CAP = 20 * SIZE


@pytest.fixture(params=["memory", "file", "redis"])
def url(request, url_of):
    return url_of(request.param, size=CAP)


@pytest.fixture
def tier(opened, url):
    return opened(url)


def test_the_oldest_go_first(tier):
    items = singles("a", 25)
    assert tier.put(items) == 5
    assert held(tier, items) == [False] * 5 + [True] * 20
    assert tier.usage() == (20, CAP)


@pytest.mark.parametrize("num_touches", [0, 1])
def test_tails_go_before_prefixes_even_if_written_later(tier, num_touches):
    first, second = chain("a", 10), chain("b", 10)
    for pair in zip(first, second, strict=True):
        tier.put(pair)
    for _ in range(num_touches):
        tier.touch(keys(first))
    for item in singles("scan", 45):
        tier.put([item])
        for items in (first, second):
            assert held(tier, items) == sorted(held(tier, items), reverse=True)
    assert not any(held(tier, first + second))


def test_a_chain_longer_than_the_tier_keeps_its_prefix(tier):
    items = chain("a", 30)
    for item in items:
        tier.put([item])
    assert held(tier, items) == [True] * 20 + [False] * 10


def test_a_scan_of_the_tiers_size_spares_what_was_used_again(tier):
    reused, unused = chain("a", 5), chain("b", 5)
    tier.put(reused)
    tier.touch(keys(reused))
    tier.put(unused)
    tier.put(singles("scan", 25))
    assert held(tier, reused + unused) == [True] * 5 + [False] * 5


def test_more_uses_buy_more_time_but_not_for_ever(tier):
    often, twice = chain("a", 2), chain("b", 2)
    tier.put(often + twice)
    for items in [often] * 100 + [twice]:
        tier.touch(keys(items))
    assert sorted(entry.uses for entry in tier.entries()) == [2, 2, 101, 101]
    tier.put(singles("scan", 60))
    assert held(tier, often + twice) == [True, True, False, False]
    tier.put(singles("more", 45))
    assert not any(held(tier, often))


def test_a_flood_leaves_another_tenant_its_share(tier):
    quiet = chain("a", 16, tenant="quiet")
    tier.put(quiet)
    tier.put(singles("flood", 60, tenant="loud"))
    assert held(tier, quiet) == [True] * 10 + [False] * 6


def test_a_new_tenant_gets_its_share_from_a_hot_one(tier):
    hot, new = chain("a", 20, tenant="hot"), chain("a", 15, tenant="new")
    tier.put([item._replace(uses=16) for item in hot])
    tier.put(new)
    assert (sum(held(tier, hot)), sum(held(tier, new))) == (10, 10)


def test_the_share_of_an_idle_tenant_lapses(opened, url, monkeypatch):
    for module in (index, redis):
        monkeypatch.setattr(module, "IDLE_TENANT_SECONDS", 0)
    tier = opened(url)
    retired = chain("a", 5, tenant="retired")
    tier.put(retired)
    time.sleep(1.01 - time.time() % 1 if url.startswith("redis") else 0.01)  # Redis counts whole seconds
    tier.put(singles("b", 20))
    assert not any(held(tier, retired))


def test_a_record_above_the_cap_is_refused_and_evicts_nothing(tier):
    tier.put(chain("a", 3))
    with pytest.raises(TierError, match="raise size="):
        tier.put(chain("b", 1, size=CAP + 1))
    assert tier.usage() == (3, 3 * SIZE)


@pytest.mark.parametrize("kind", ["file", "redis"])
def test_the_cap_and_the_ranks_hold_across_restarts(opened, url_of, kind):
    hot = chain("hot", 3)
    opened(url_of(kind, size=CAP)).put([item._replace(uses=8) for item in hot])
    for run in range(3):
        tier = opened(url_of(kind, size=CAP))
        tier.put(singles(run, 15))
        assert sum(entry.size for entry in tier.entries()) == min(CAP, (18 + 15 * run) * SIZE)
        tier.close()
    smaller = opened(url_of(kind, size=4 * SIZE))
    assert smaller.usage() == (20, CAP), "looking must not evict"
    smaller.put(singles("last", 1))
    assert smaller.usage() == (4, 4 * SIZE)
    assert all(held(smaller, hot))


def test_redis_decides_as_the_ledger_does(opened, url_of):
    tiers = [opened(url_of(kind, size=CAP)) for kind in ("memory", "redis")]
    chance = random.Random(0)
    chains = [chain(n, chance.randint(1, 8), tenant=str(n % 3), size=chance.randint(80, 160)) for n in range(30)]
    num_evicted = 0
    for _ in range(120):
        items = chance.choice(chains)
        for tier in tiers:
            tier.touch(keys(items))
            # One at a time, since Redis evicts after each few records and the ledger after a whole batch.
            num_evicted += sum(tier.put([item]) for item in items if held(tier, [item]) == [False])
        assert sorted(tiers[0].entries()) == sorted(tiers[1].entries())
    assert num_evicted > 100
