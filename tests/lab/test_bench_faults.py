"""Servers that misbehave, and commands that cannot work."""

import json
import socket
from pathlib import Path

import pytest

from tests.lab.scripted import DONE, event, stream

FAULTS = {
    "asked for 128 output tokens but got 127": lambda to, body: to.send(stream(body, missing=1)),
    "asked for 128 output tokens but got 129": lambda to, body: to.send(stream(body, missing=-1)),
    "sent 64 prompt tokens but the server counted 65": lambda to, body: to.send(stream(body, prompt_tokens=65)),
    "65 cached tokens": lambda to, body: to.send(stream(body, prompt_tokens_details={"cached_tokens": 65})),
    "no token counts": lambda to, body: to.send(event(choices=[{"text": "a"}]) + DONE),
    "no tokens": lambda to, body: to.send(stream(body, missing=128, completion_tokens=128)),
    "HTTP 429: [/b]full[2J": lambda to, body: to.send(b'{"error": {"message": "[/b]full\\u001b[2J"}}', 429),
    "did not stream": lambda to, body: to.send(b"{}", kind="application/json"),
    "reported an error: engine died": lambda to, body: to.send(event(error={"message": "engine died"}) + DONE),
    "other than a completion chunk": lambda to, body: to.send(b"data: <html>\n\n" + DONE),
    "cut off before [DONE]": lambda to, body: to.send(stream(body).removesuffix(DONE)),
    "closed in mid-reply": lambda to, body: to.send(stream(body)[:100], length=5000),
    "connection failed": lambda to, body: None,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_reply_is_reported_and_left_out_of_every_figure(bench, scripted, cause):
    scripted.answer = lambda to, body, index: FAULTS[cause](to, body) if index == 1 else to.send(stream(body))
    done = bench("solo", "--url", scripted.url)
    run = done.runs["solo"]
    assert done.status == 1
    assert "1 request failed" in done.err
    assert cause in done.out
    assert (run["completed"], list(run["failures"].values())) == (2, [1])
    assert (run["figures"]["prompt_tokens"], run["figures"]["output_tokens"]) == (128, 256)
    assert run["headline"]["value"] is None


def test_a_silent_server_times_out(bench, scripted):
    scripted.answers_warm_up = True
    scripted.answer = lambda to, body, index: scripted.closing.wait()
    done = bench("solo", "--url", scripted.url, "--model", "any", "--timeout", 0.05)
    assert done.status == 1
    assert "warming up: the server was silent for longer than --timeout" in done.out


def test_a_small_vocabulary_points_to_the_flag(bench, scripted):
    scripted.answers_warm_up = True
    scripted.answer = lambda to, body, index: to.send(b"prompt has the token id 12515; ids run from 0 to 514", 400)
    assert "lower --vocab-size" in bench("solo", "--url", scripted.url).out


def test_a_cache_that_was_not_filled_gives_no_figures(bench, scripted):
    scripted.answer = lambda to, body, index: to.send(b"too long", 400) if index == 0 else to.send(stream(body))
    done = bench("shared", "prefill", "--url", scripted.url)
    assert done.status == 1
    assert done.runs["shared"]["failures"] == {"filling the cache: HTTP 400: too long": 1}
    assert done.runs["shared"]["figures"] is None
    assert done.runs["prefill"]["completed"] == 3


def test_a_rate_with_failures_stands_apart_in_the_plot(bench, scripted):
    scripted.answer = lambda to, body, index: to.send(b"full", 429) if index >= 5 else to.send(stream(body))
    done = bench("--rate", "400,800,1600", "--limit", 3, "--url", scripted.url, "--plot", "sweep.svg")
    assert [run["completed"] for run in done.runs.values()] == [3, 2, 0]
    assert "only the requests that did not fail" in Path("sweep.svg").read_text()


def test_a_capacity_with_failures_is_no_base_for_shares(bench, scripted):
    scripted.answer = lambda to, body, index: (
        to.send(b"past the context length", 400) if index == 1 else to.send(stream(body))
    )
    done = bench("--load", 0.7, "--limit", 3, "--url", scripted.url)
    assert (done.status, list(done.runs), len(scripted.bodies)) == (1, ["capacity"], 3)
    assert "--load was not run" in done.err
    assert "--max-length" in done.out
    assert "holds no capacity" in bench("--load", 1, "--load-of", "result.json", "--url", scripted.url, save=None).err


def test_the_key_is_sent_and_never_shown(bench, scripted):
    scripted.key = "sesame"
    assert "check --api-key" in bench("document", "--url", scripted.url).err
    done = bench("document", "--url", f"{scripted.url}/v1/", "--api-key", "sesame")
    assert done.status == 0
    assert "sesame" not in done.out + done.err + json.dumps(done.result)


def test_a_server_that_is_down_is_named_and_an_old_result_is_kept(bench):
    Path("result.json").write_text('{"old": true}')
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        done = bench("--url", address, "--timeout", 5)
    assert (done.status, done.result) == (1, {"old": True})
    assert f"cannot reach http://{address}/v1/models" in done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sola", "no workload 'sola'; choose from solo"),
        ("solo --rate 1", "a workload does not go with --rate"),
        ("--limit 5", "--limit does not go with named workloads"),
        ("--trace t.csv --rate 1 --time-scale 2", "--time-scale does not go with --trace and --rate"),
        ("--serve model", "give either it or --url"),
        ("--rate 1,x", "--rate must be a number"),
        ("--rate 1 --limit 1", "raise --limit"),
        ("--load 0.7 --limit 1", "raise --limit"),
        ("--load 70", "as in 0.7,1 or 70%,100%, not '70'"),
        ("--load 0,7", "not '0,7'"),
        ("--load 70%%", "not '70%%'"),
        ("--limit 3 --load-of 3", "--load-of needs the shares"),
        ("--load 1 --load-of 0", "--load-of must be a number"),
        ("--load 1 --load-of missing.json", "cannot read missing.json"),
        ("--load 1 --load-of a.json --json a.json", "--json would overwrite a.json"),
        ("--capacity --poisson", "--poisson does not go with --capacity"),
        ("--rate 1 --goodput itl:5", "--goodput takes each of ttft, tpot and e2el once"),
        ("--rate 1 --goodput ttft:2s", "--goodput's ttft, in milliseconds, must be a number"),
        ("--scale nan", "--scale must be a number"),
        ("--scale 100000", "lower --scale"),
        ("--trace missing.csv", "cannot read missing.csv"),
        ("--trace t.csv --json ./t.csv", "--json would overwrite t.csv"),
        ("--json /dev/null/a.json", "cannot write /dev/null/a.json"),
        ("--json a.svg --plot a.svg", "--plot would overwrite a.svg"),
        ("--plot a.txt", "must end in one of .png"),
    ],
)
def test_a_command_that_cannot_work_sends_nothing(bench, scripted, arguments, words):
    done = bench("--url", scripted.url, *arguments.split(), save=None)
    assert (done.status, scripted.bodies) == (1, [])
    assert words in done.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "is not valid JSON"),
        ("{}", "is not a benchmark result"),
        ('{"format": "kvtide-bench", "version": 2}', "has format version 2"),
        ('{"format": "kvtide-bench", "version": 1}', "is damaged (label"),
    ],
)
def test_a_bad_saved_result_is_named(bench, text, words):
    Path("saved.json").write_text(text)
    error = bench("--compare", "saved.json", save=None).err
    assert f"saved.json {words}" in error
    assert "download" not in error
