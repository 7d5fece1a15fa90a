import itertools
import random
from collections import Counter, OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtide.kv.eviction.policy import EvictionPolicy
from kvtide.kv.eviction.reuse import ReuseHistory

_ids = itertools.count()


def fresh(num_blocks):
    return [b"%d" % next(_ids) for _ in range(num_blocks)]


class Pool:
    """The least that a pool does around its policy, on a clock that the test moves."""

    def __init__(self, num_blocks):
        self.now = 0.0
        self.policy = EvictionPolicy(num_blocks, lambda: self.now)
        self.empty = list(range(num_blocks))
        self.blocks = {}
        self.keys = {}
        self.references = Counter()

    def admit(self, keys, tenant="", *, touch=True):
        if touch:
            self.policy.touch(keys)
        hits = [key for key in keys if key in self.blocks]
        assert hits == keys[: len(hits)], "a block has outlived its prefix"
        for key in hits:
            if not self.references[key]:
                self.policy.remove(self.blocks[key])
        self.references.update(keys)
        self.evict(len(keys) - len(hits) - len(self.empty), tenant)
        for key in keys[len(hits) :]:
            self.blocks[key] = self.empty.pop()
            self.keys[self.blocks[key]] = key
        return len(hits)

    def release(self, keys, tenant=""):
        self.references.subtract(keys)
        self.policy.release(keys, [None if self.references[key] else self.blocks[key] for key in keys], tenant)

    def serve(self, keys, tenant="", *, after=1.0, touch=True):
        self.now += after
        num_hits = self.admit(keys, tenant, touch=touch)
        self.release(keys, tenant)
        return num_hits

    def evict(self, num_blocks, tenant=""):
        victims = self.policy.evict(num_blocks, tenant)
        self.empty += victims
        keys = [self.keys.pop(block) for block in victims]
        for key in keys:
            del self.blocks[key]
        return keys

    def count(self, keys):
        return sum(key in self.blocks for key in keys)


def hit_rates(requests, num_blocks):
    """The share of blocks that LRU hits, and that the policy hits, for (time, keys) pairs."""
    pool, lru = Pool(num_blocks), OrderedDict()
    lru_hits = hits = total = 0
    for now, keys in sorted(requests):
        keys = keys[:num_blocks]
        total += len(keys)
        hits += pool.serve(keys, after=now - pool.now)
        lru_hits += sum(key in lru for key in keys)
        for key in reversed(keys):
            lru[key] = lru.pop(key, None)
        while len(lru) > num_blocks:
            lru.popitem(last=False)
    return lru_hits / total, hits / total


def chats(num_chats=200, *, start=0.0, pace=1.0):
    """Conversations on one system prompt, each of which goes on after a turn with a chance of three in four."""
    rng, system = random.Random(0), fresh(3)
    for index in range(num_chats):
        now, keys = start + 2 * pace * index, system + fresh(rng.randint(1, 10))
        yield now, keys
        while rng.random() < 0.75:
            now, keys = now + 20 * pace * rng.lognormvariate(0, 0.8), keys + fresh(rng.randint(0, 3))
            yield now, keys


def popular_documents(num_requests=800):
    rng = random.Random(0)
    documents = [fresh(rng.randint(3, 15)) for _ in range(300)]
    asked = rng.choices(documents, [1 / rank for rank in range(1, 301)], k=num_requests)
    return [(now, document + fresh(1)) for now, document in enumerate(asked)]


def recent_documents(num_requests=600):
    """LRU's best case: the newer a document is, the more it is asked for."""
    rng, documents = random.Random(0), []
    for now in range(num_requests):
        if now % 4 == 0:
            documents.append(fresh(10))
        yield now, documents[max(0, len(documents) - 1 - int(rng.expovariate(0.2)))] + fresh(1)


def chats_in_turn():
    histories = [fresh(10) for _ in range(20)]
    for now in range(200):
        histories[now % 20] = histories[now % 20] + fresh(1)
        yield now, histories[now % 20]


def shifting_traffic():
    return [*popular_documents(400), *chats(100, start=400, pace=10), *chats(100, start=3000, pace=0.1)]


def test_before_anything_is_learned_the_oldest_tail_goes_first():
    pool = Pool(9)
    first, second, third = fresh(3), fresh(3), fresh(3)
    for keys in (first, second, third):
        pool.serve(keys)
    assert pool.evict(9) == [*first[::-1], *second[::-1], *third[::-1]]


def test_a_shared_prefix_stays_until_its_last_branch_has_gone():
    pool, prefix = Pool(20), fresh(2)
    for _ in range(4):
        pool.serve(prefix + fresh(3))
    assert pool.evict(14)[-2:] == prefix[::-1]


def test_a_block_that_is_held_again_is_not_evicted():
    pool, first, second = Pool(6), fresh(3), fresh(3)
    pool.serve(first)
    pool.serve(second)
    pool.admit(first[:2])
    assert sorted(pool.evict(len(pool.policy))) == sorted([first[2], *second])


@pytest.mark.parametrize("seconds", [0.01, 3, 100])
def test_a_scan_of_ten_pools_costs_live_chats_no_hit(seconds):
    histories, requests = [fresh(8) for _ in range(5)], []
    for turn in range(50):
        histories[turn % 5] = histories[turn % 5] + fresh(1)
        requests.append((4 * turn, histories[turn % 5]))
    scan = [(76.5 + seconds * index / 100, fresh(20)) for index in range(100)]
    lru, ours = hit_rates(requests + scan, 200)
    _, unlimited = hit_rates(requests + scan, 3000)
    assert lru < ours == unlimited


def test_chats_that_have_ended_give_way_to_new_ones():
    pool, old = Pool(100), [fresh(20) for _ in range(5)]
    for keys in old * 20:
        pool.serve(keys)
    new = [fresh(20) for _ in range(5)]
    hits = [pool.serve(keys) for keys in new * 5]
    assert hits[-5:] == [20] * 5


def test_an_evicted_chat_is_recognised_when_it_returns():
    pool = Pool(60)
    for _, keys in chats_in_turn():
        pool.serve(keys)
        pool.evict(len(pool.policy))
    assert pool.policy.expected_return(keys[-1]).probability > 0.8


@pytest.mark.parametrize(
    ("traffic", "num_blocks", "least_gain"), [(popular_documents, 150, 0.05), (chats_in_turn, 150, 0.3)]
)
def test_it_beats_lru_where_recency_misleads(traffic, num_blocks, least_gain):
    lru, ours = hit_rates(traffic(), num_blocks)
    assert ours > lru + least_gain


@pytest.mark.parametrize("num_blocks", [1, 4, 30, 150, 600])
@pytest.mark.parametrize("traffic", [chats, recent_documents, shifting_traffic, lambda: chats(15)])
def test_it_is_never_much_worse_than_lru(traffic, num_blocks):
    lru, ours = hit_rates(traffic(), num_blocks)
    assert ours > lru - 0.03


def test_the_pace_of_the_traffic_does_not_matter():
    rates = [hit_rates(chats(pace=pace), 100)[1] for pace in (0.001, 1, 1000)]
    assert max(rates) - min(rates) < 0.01


@pytest.mark.parametrize("period", [0.05, 30, 7200])
def test_a_return_is_forecast_shortly_before_it_comes(period):
    pool, histories = Pool(40), [fresh(4) for _ in range(20)]
    for keys in histories * 12:
        keys += fresh(1)
        pool.serve(keys, after=period / 20)
    forecast = pool.policy.expected_return(keys[-1])
    assert 0.75 * period < forecast.at - pool.now <= period
    assert forecast.probability > 0.9


def test_no_return_is_forecast_for_keys_that_are_unknown_in_use_or_of_a_kind_that_never_returns():
    pool, keys = Pool(40), fresh(4)
    for _ in range(50):
        pool.serve(one_off := fresh(4))
    assert pool.policy.expected_return(one_off[-1]) is None
    for _ in range(50):
        pool.serve(keys)
    assert pool.policy.expected_return(keys[-1]) is not None
    assert pool.policy.expected_return(b"unknown") is None
    pool.admit(keys)
    assert pool.policy.expected_return(keys[-1]) is None


def test_warming_a_chat_does_not_put_off_its_forecast():
    pool = Pool(60)
    for _, keys in chats_in_turn():
        pool.serve(keys)
    before = pool.policy.expected_return(keys[-1])
    pool.evict(len(pool.policy))
    pool.serve(keys, after=5, touch=False)
    assert pool.policy.expected_return(keys[-1]).at == before.at


def test_a_chat_that_is_due_outranks_one_that_has_just_left_and_stays_once_warmed():
    pool, histories = Pool(200), [fresh(4) for _ in range(10)]
    for keys in histories * 12:
        keys += fresh(1)
        pool.serve(keys)
    due, just_left = histories[0], histories[-1]
    pool.evict(len(pool.policy))
    assert not pool.policy.outranks_victim(due[-1], "")
    pool.serve(histories[5], after=0.2, touch=False)
    assert pool.policy.outranks_victim(due[-1], "")
    assert not pool.policy.outranks_victim(b"unknown", "")
    pool.serve(just_left, after=0, touch=False)
    pool.serve(due, after=0, touch=False)
    assert pool.evict(48)[-16:] == due[::-1]


def test_the_history_forgets_its_oldest_keys():
    history, keys = ReuseHistory(64), fresh(1000)
    for now, key in enumerate(keys):
        history.record_release([key], [0], now)
    assert len(history) == 64


def test_a_busy_tenant_cannot_push_an_idle_one_below_its_share():
    pool, idle = Pool(90), [fresh(10) for _ in range(9)]
    for keys in idle:
        pool.serve(keys, "idle")
    documents = [fresh(7) for _ in range(12)]
    for keys in documents * 10:
        pool.serve(keys, "busy")
    assert sum(map(pool.count, idle)) == 45
    for _ in range(20):
        pool.serve(fresh(5), "third")
    assert sum(map(pool.count, idle)) == sum(map(pool.count, documents)) == 30


def test_a_tenant_may_use_what_the_others_leave():
    pool, small, large = Pool(100), fresh(10), [fresh(10) for _ in range(20)]
    pool.serve(small, "small")
    for keys in large:
        pool.serve(keys, "large")
    assert (pool.count(small), sum(map(pool.count, large))) == (10, 90)


def test_a_request_larger_than_its_tenants_share_takes_evenly_from_those_with_most():
    pool, cached = Pool(90), {"a": fresh(30), "b": fresh(30), "c": fresh(10)}
    for tenant, keys in cached.items():
        pool.serve(keys, tenant)
    pool.admit(fresh(50), "c")
    assert [pool.count(keys) for keys in cached.values()] == [20, 20, 0]


@settings(deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.text("xy", max_size=6), st.sampled_from([0, 1e-9, 1, 1e9]), st.booleans()),
        max_size=60,
    )
)
def test_any_overlapping_requests_keep_every_block_accounted_for(requests):
    pool, running = Pool(18), []
    for tenant, path, pause, finishes_oldest in requests:
        pool.now += pause
        keys = [f"{tenant}{path[: end + 1]}".encode() for end in range(len(path))]
        pool.admit(keys, tenant)
        running.append((keys, tenant))
        if len(running) == 3:
            pool.release(*running.pop(0 if finishes_oldest else -1))
        assert sorted(pool.policy) == sorted(block for key, block in pool.blocks.items() if not pool.references[key])
    pool.evict(len(pool.policy))
    assert set(pool.blocks) == set(+pool.references)
