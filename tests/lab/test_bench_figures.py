"""The arithmetic, on streams with made-up times."""

import pytest

from kvtide.lab.bench.replies import ExpectedCounts, Failure, Reply, read_reply
from kvtide.lab.bench.results import Objective, measure
from kvtide.lab.bench.workloads.closed_loop import WORKLOADS
from tests.lab.scripted import DONE, event


def usage(output):
    return {"prompt_tokens": 10, "completion_tokens": output}


def read(timed_events, output, expected=None):
    reads = [*timed_events, (99.0, event(choices=[], usage=usage(output)) + DONE)]
    return read_reply(reads, 0.0, expected or ExpectedCounts(10, output))


def reply(start, times, cached=None):
    return Reply(start, times, [1] * len(times), 100, len(times), cached)


def test_figures_follow_their_definitions():
    figures = measure([reply(0, [1, 2, 3], cached=50), reply(1, [4, 5, 10])])
    assert figures.ttft_s.model_dump() == {"mean": 2, "p50": 1, "p99": 3}
    assert figures.tbt_s.model_dump() == {"mean": 2, "p50": 1, "p99": 5}
    assert figures.latency_s.model_dump() == {"mean": 6, "p50": 3, "p99": 9}
    assert (figures.output_tokens_per_s, figures.prompt_tokens_per_s, figures.requests_per_s) == (0.6, 20, 0.2)
    assert figures.cached_share == 0.25


@pytest.mark.parametrize(
    ("limits", "is_good"),
    [({"ttft": 1000, "tpot": 2000, "e2el": 5000}, True), *(({name: 999}, False) for name in ("ttft", "tpot", "e2el"))],
)
def test_a_reply_is_good_if_it_keeps_every_limit(limits, is_good):
    assert Objective(**limits).is_met_by(reply(1, [2, 3, 6])) == is_good


def test_a_server_that_never_counts_cached_tokens_has_no_share():
    assert measure([reply(0, [1])]).cached_share is None


@pytest.mark.parametrize(
    ("name", "value"),
    [("solo", 1), ("edit", 6 / 11), ("prefill", 50), ("crowd", 9 / 12), ("return", 6), ("document", 7 / 3)],
)
def test_each_headline_follows_its_definition(name, value):
    replies = [reply(0, [1, 1.5, 2]), reply(0, [2, 3, 4]), reply(0, [4, 8, 12])]
    assert WORKLOADS[name].metric.of(replies) == pytest.approx(value)


def test_a_chunk_of_several_tokens_counts_as_that_many_gaps():
    chunks = [(time, event(choices=[{"text": "a"}], usage=usage(n))) for time, n in ((1, 1), (2, 5), (3, 6), (9, 6))]
    figures = measure([read(chunks, 6)])
    assert figures.tbt_s.model_dump() == {"mean": 0.4, "p50": 0.25, "p99": 1}
    assert figures.latency_s.mean == 3


def test_a_reply_in_one_chunk_has_no_decoding_speed():
    chunks = [(time, event(choices=[{"text": text}], usage=usage(6))) for time, text in ((1, "aaaaaa"), (1.001, ""))]
    assert WORKLOADS["solo"].metric.of([read(chunks, 6)]) is None


def test_an_early_role_and_a_closing_chunk_are_not_tokens():
    deltas = {"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"}, {}
    assert read([(time, event(choices=[{"delta": each}])) for time, each in enumerate(deltas)], 2).chunk_times == [1, 2]


def test_an_event_is_timed_by_the_read_that_completes_it():
    token = event(choices=[{"text": "a"}]).replace(b"\n", b"\r\n")
    assert read([(1, b": ping\n\n" + token[:9]), (2, token[9:] + token[:9]), (3, token[9:])], 2).chunk_times == [2, 3]


@pytest.mark.parametrize(
    ("may_stop", "reason", "outcome"), [(True, "stop", Reply), (True, "length", Failure), (False, "stop", Failure)]
)
def test_only_a_chat_that_the_model_ended_may_be_short(may_stop, reason, outcome):
    chunk = event(choices=[{"delta": {"content": "a"}, "finish_reason": reason}])
    assert isinstance(read([(1, chunk)], 1, ExpectedCounts(None, 50, may_stop)), outcome)
