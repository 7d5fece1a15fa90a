import pytest

from kvtide.kv.eviction.reuse import ReuseHistory
from kvtide.telemetry.hit_rate import HitRateEstimator
from testkit.hit_rates import chats, documents, replay, replayed_rates, rounds
from tests.engine.fake import Client, ask, make_engine, text


@pytest.mark.parametrize(("workload", "num_blocks"), [(chats, 200), (documents, 200), (rounds, 200)])
def test_the_estimates_are_within_five_points_of_a_replay(workload, num_blocks):
    arrivals = workload(900)
    advice = replay(arrivals, num_blocks)[0].estimate()
    replayed = list(replayed_rates(arrivals, num_blocks, advice))
    assert list(advice.estimates.values()) == pytest.approx(replayed, abs=0.05)
    assert replayed[1] > advice.hit_rate + 0.2


def test_a_pool_that_evicts_nothing_is_promised_nothing():
    engine = make_engine(64)
    for seed in (1, 2, 1, 2):
        Client(engine).run(ask(text(100, seed)))
    assert engine.meter.hit_rates.estimate() == (4, 0.48, {2: 0.48, 4: 0.48})


def test_there_is_no_advice_without_traffic():
    assert HitRateEstimator(ReuseHistory(64), 8).estimate() is None
