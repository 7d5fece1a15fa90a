"""Each request's log line, the dashboard's figures, and the timeline."""

import json
import re
from contextlib import closing

import pytest

from kvtide.server.trends import Trends
from kvtide.support.errors import KvtideError
from kvtide.telemetry import timeline
from kvtide.telemetry.stats import Trace
from kvtide.telemetry.timeline import Timeline
from tests.engine.fake import ask, text
from tests.server.harness import COMPLETIONS, serving, wait_until
from tests.server.test_cache_routes import DOCUMENT, RESET, cached_tokens, call

LIVE = "/v1/cache/live"
SECRET = "The vault opens at dawn. " * 10
CLIENT_ID = '<b>"x"\\n\t\x85\xe9 status=200'


def ended(server, count, key="a"):
    """The latest requests, once so many have ended: a client has its reply a moment before that."""

    def requests():
        return [one for one in call(server, f"{LIVE}?limit=100", key=key)["requests"] if one["outcome"] != "running"]

    wait_until(lambda: len(requests()) == count)
    return requests()


def logged(model, capsys, form):
    with serving(model, request_log=form) as server:
        for body in [{"prompt": SECRET, "max_tokens": 3, "ignore_eos": True}] * 2 + [{"model": SECRET, "prompt": "a"}]:
            server.fetch(COMPLETIONS, body, {"X-Request-Id": CLIENT_ID})
        requests = ended(server, 3)[::-1]
    log = capsys.readouterr().err
    assert "vault" not in log + json.dumps(requests)
    return requests, [line for line in log.splitlines() if "status=200" in line]


def test_a_text_line_has_the_sources_and_times_and_no_prompt(tiny_model, capsys):
    (first, second, _), lines = logged(tiny_model, capsys, "text")
    length, times = first["prompt_tokens"], r"queue=\d+ms load=0ms prefill=\d+ms decode=\d+ms"
    expected = [
        f"{first['id']} {COMPLETIONS} finished prompt={length} pool=0 miss=never_seen output=3",
        f"{second['id']} {COMPLETIONS} finished prompt={length} pool={min(length // 32 * 32, length - 1)} output=3",
        f"- {COMPLETIONS} invalid status=404 error=model_not_found prompt=0 pool=0 output=0",
    ]
    for line, start in zip(lines, expected, strict=True):
        found = re.fullmatch(rf"\S+ {start} {times} client_id=(.*)", line)
        assert found, line
        assert json.loads(found[1]) == CLIENT_ID


def test_a_json_line_is_the_requests_record(tiny_model, capsys):
    requests, lines = logged(tiny_model, capsys, "JSON")
    assert list(map(json.loads, lines)) == [request | {"changed_at": None} for request in requests]


@pytest.mark.parametrize("first", [DOCUMENT, DOCUMENT[:9]], ids=["long", "under a block"])
def test_a_next_turn_is_no_miss_in_the_log(tiny_model, capsys, first):
    with serving(tiny_model) as server:
        for prompt in first, first + text(100, 1):
            cached_tokens(server, prompt=prompt)
        ended(server, 2)
    assert "miss" not in capsys.readouterr().err.splitlines()[-1]


def test_the_list_goes_back_and_is_filtered_by_cause(tiny_model):
    with serving(tiny_model) as server:
        for seed in range(25):  # questions behind one system prompt
            cached_tokens(server, prompt=DOCUMENT + text(80, seed + 1))
        cached_tokens(server, prompt=[99, *DOCUMENT])
        server.refusal(COMPLETIONS, {"prompt": [1] * 3000})
        assert ended(server, 27)[0]["reason"] == "the prompt is too long"
        causes = "", "hit", "never_seen", "changed", "error"
        pages = [call(server, f"{LIVE}?cause={cause}&limit=24") for cause in causes]
        assert [(len(page["requests"]), page["more_requests"]) for page in pages] == [
            (24, True),
            (24, False),
            *[(1, False)] * 3,
        ]
        assert [server.refusal(f"{LIVE}?{name}=0", None)["param"] for name in ("limit", "cause")] == ["limit", "cause"]


def test_the_log_can_be_turned_off(tiny_model, capsys):
    assert logged(tiny_model, capsys, "off")[1] == []


def test_a_tenant_sees_only_its_own_traffic(tiny_model):
    with serving(tiny_model, api_key=["a", "b"], kv_tier=["memory://?size=1MiB"]) as server:
        for _ in range(2):
            cached_tokens(server)
        ended(server, 2)
        mine, theirs = (call(server, LIVE, key=key) for key in "ab")
        server.refusal(LIVE, None, 401)
    assert [one["pool_tokens"] for one in mine["requests"]] == [128, 0]
    assert (theirs["requests"], sum(theirs["trends"]["prompt_tokens"])) == ([], 0)
    assert theirs["map"]["cells"].rstrip("0") == "1111"  # not marked as found again
    assert "advice" not in theirs
    assert not theirs["tiers"][0].keys() & {"loaded", "read_bytes", "written_bytes"}


def test_the_map_of_a_large_pool_is_small_and_its_counts_are_exact(tiny_model):
    with serving(tiny_model, kv_cache_memory_bytes=8200 * 8192) as server:
        cached_tokens(server)
        picture = call(server, LIVE)["map"]
    assert (len(picture["cells"]), picture["blocks_per_cell"]) == (2734, 3)
    assert {state: count for state, count in picture["counts"].items() if count} == {"cached": 4, "free": 8196}


def test_a_trend_spreads_a_reply_over_its_time_and_forgets_it_later():
    trace = Trace(first_token_at=1001.0, finished_at=1005.0, pool_tokens=64, tier_tokens={1: 32}, output_tokens=41)
    running = ask([1] * 10, arrival_time=1003.0, trace=Trace(first_token_at=1004.0, output_tokens=4))
    trends = Trends()
    trends.add([ask([1] * 100, arrival_time=1000.5, trace=trace)], now=1005.0)
    series = {name: values[-4:] for name, values in trends.read([running], 1007.0).items() if isinstance(values, list)}
    assert series == {
        "prompts": [1, 0, 1, 0],
        "wait_seconds": [0.5, 0, 1, 0],
        "prompt_tokens": [100, 0, 10, 0],
        "pool_tokens": [64, 0, 0, 0],
        "tier_tokens": [32, 0, 0, 0],
        "gaps": [10, 20, 10 + 2, 1],
        "gap_seconds": [1, 2, 1 + 2, 1],
    }
    assert [sum(trends.read([], now)["gaps"]) for now in (1007.0, 1301.0, 9999.0)] == [40, 30, 0]


@pytest.mark.usefixtures("patient")
def test_a_profile_has_each_step_with_its_phases_and_each_transfer(tiny_model, tmp_path):
    path = tmp_path / "profile.json"
    with serving(tiny_model, profile=str(path), kv_tier=["memory://?size=1MiB"], kv_warming=False) as server:
        cached_tokens(server)
        call(server, RESET, b"")
        assert cached_tokens(server) == 128
        assert ended(server, 2)[0]["tier_tokens"] == {"0": 128}
    spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
    steps = [span for span in spans if span["name"] == "step"]
    assert [step["args"]["tokens"] for step in steps] == [len(DOCUMENT), 5]
    phases = [span for span in spans if span["tid"] == steps[0]["tid"] and span["name"] != "step"]
    assert [phase["name"] for phase in phases] == ["schedule", "prepare", "model", "output"] * 2
    assert sum(phase["dur"] for phase in phases) == sum(step["dur"] for step in steps)
    for name in ("store", "load"):
        assert sum(span["args"]["blocks"] for span in spans if span["name"] == name) == 4


def test_a_profile_that_grows_too_large_ends_whole(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timeline, "MAX_BYTES", 1000)
    with closing(Timeline(tmp_path / "profile.json")) as profile:
        for _ in range(100):
            profile.add(profile.span("step", 0, 1))
    assert 5 < len(json.loads((tmp_path / "profile.json").read_text())) < 20
    assert caplog.text.count("ends here") == 1


def test_a_profile_that_cannot_be_written_is_refused_at_the_start(tiny_model, tmp_path):
    with pytest.raises(KvtideError, match="cannot write --profile"), serving(tiny_model, profile=str(tmp_path)):
        pass
