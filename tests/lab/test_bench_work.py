"""What bench sends, and what it makes of it."""

import json
import subprocess
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvtide.lab.bench.workloads.capacity import QUEUE_LENGTH
from kvtide.lab.bench.workloads.closed_loop import WORKLOADS
from tests.lab.scripted import event, stream

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(
    f"2023-11-16 18:15:{second},{length},40\n" for second, length in (("10", 400), ("11", 4000), ("14", 200))
)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("solo", [(64, 128)] * 3),
        ("prefill", [(2048, 1)] * 3),
        ("crowd", [(128, 128)] * 16),
        ("deep", [(2048, 1)] * 8 + [(2049, 128)] * 8),
        ("return", [(1024, 1)] * 12 + [(1088, 32)] * 12 + [(1152, 32)] * 12),
        ("document", [(4096, 1)]),
        ("shared", [(4096, 1)] + [(4100, 128)] * 16),
    ],
)
def test_a_workload_sends_its_documented_work(bench, scripted, name, sizes):
    assert bench(name, "--url", scripted.url).status == 0
    assert scripted.sizes == sizes
    assert len(set(map(tuple, scripted.prompts))) == len(sizes)
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in scripted.bodies)
    assert WORKLOADS[name].num_requests == len(sizes)


@pytest.mark.parametrize(("name", "histories"), [("deep", 8), ("return", 12), ("shared", 1)])
def test_timed_requests_continue_the_untimed_ones(bench, scripted, name, histories):
    run = bench(name, "--url", scripted.url).runs[name]
    untimed, timed = scripted.prompts[:histories], scripted.prompts[histories:]
    assert {tuple(prompt[: len(untimed[0])]) for prompt in timed} == set(map(tuple, untimed))
    assert run["figures"]["prompt_tokens"] == sum(map(len, timed))


@pytest.mark.parametrize("name", ["edit", "prose"])
def test_chats_are_not_forced_past_their_end(bench, scripted, name):
    assert bench(name, "--url", scripted.url).status == 0
    assert [body["messages"][0]["content"] for body in scripted.bodies] == list(WORKLOADS[name].messages)
    assert not any("ignore_eos" in body for body in scripted.bodies)


@pytest.mark.parametrize(("work", "count"), [(["crowd"], 16), (["--rate", 1000, "--limit", 120], 120)])
def test_requests_are_sent_while_none_is_answered(bench, scripted, work, count):
    all_here = threading.Barrier(count, timeout=60)
    scripted.answer = lambda handler, body, index: (all_here.wait(), handler.send(stream(body)))
    assert bench(*work, "--url", scripted.url).result["runs"][0]["completed"] == count


def test_each_rate_of_a_sweep_has_the_same_lengths_and_new_tokens(bench, scripted):
    lines = ({"timestamp": i, "input_length": 512, "output_length": 2, "hash_ids": [i]} for i in range(3))
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = bench("--trace", "trace.jsonl", "--rate", "500,1000", "--rate", 500, "--url", scripted.url)
    assert list(done.runs) == ["500/s", "1000/s", "500/s #2"]
    assert [run["rate"] for run in done.runs.values()] == pytest.approx([500, 1000, 500])
    assert scripted.sizes == [(512, 2)] * 9
    assert len({tuple(prompt[:4]) for prompt in scripted.prompts}) == 9


def test_capacity_is_found_with_a_queue_of_one_length_however_many_requests_run(bench, scripted):
    """Nobody is answered until the queue is full. Then each gets a first token, and none ends until all have come."""
    count, opening = QUEUE_LENGTH + 8, event(choices=[{"text": "a"}])
    seen = []
    queue = threading.Barrier(QUEUE_LENGTH, lambda: seen.append(len(scripted.bodies)), timeout=60)
    everyone = threading.Barrier(count, timeout=60)

    def answer(handler, body, index):
        if index < QUEUE_LENGTH:
            queue.wait()
        handler.send(opening, length=len(stream(body)))
        everyone.wait()
        handler.wfile.write(stream(body).removeprefix(opening))

    scripted.answer = answer
    run = bench("--capacity", "--limit", count, "--output-length", 2, "--url", scripted.url).runs["capacity"]
    assert (seen, run["completed"]) == ([QUEUE_LENGTH], count)
    assert run["headline"] == {"unit": "requests/s", "value": run["figures"]["requests_per_s"]}


def test_two_servers_get_the_same_arrivals_at_shares_of_the_first_one_s_capacity(bench, scripted):
    Path("trace.csv").write_text(AZURE)
    replay = "--trace", "trace.csv", "--poisson", "--scale", 0.1, "--load", "70%,1", "--url", scripted.url
    first = bench(*replay, "--goodput", "E2EL:600000", save="a.json")
    second = bench(*replay, "--load-of", "a.json", "--goodput", "ttft:0.000001", save="b.json")
    capacity = first.runs.pop("capacity")["headline"]["value"]
    assert list(second.runs) == [f"70% of {capacity:.3g}/s", f"100% of {capacity:.3g}/s"] == list(first.runs)[1:]
    assert [run["rate"] for run in second.runs.values()] == pytest.approx([0.7 * capacity, capacity])
    assert sorted(scripted.sizes) == sorted([(40, 4), (400, 4), (20, 4)] * 5)
    assert all(first.runs[name]["goodput_per_s"] > 0 == run["goodput_per_s"] for name, run in second.runs.items())
    assert "within E2EL 600000 ms" in first.out
    longer = bench(*replay, "--load-of", "a.json", "--scale", 0.2, save=None)
    assert longer.status == 1 and "153 tokens in and 4 out, but these have 307 tokens in and 8 out" in longer.err

    both = bench("--compare", "a.json", "b.json", "--plot", "both.svg", save=None)
    assert all(words in both.out for words in ("s p99 latency", "(0.00x, -100%)", "differ in --goodput"))
    assert "--load-of" not in both.out
    first.result["runs"][0]["headline"]["value"] *= 2
    Path("c.json").write_text(json.dumps(first.result))
    assert "--load-of" in bench("--compare", "a.json", "c.json", save=None).out
    assert {"Goodput (requests/s)", "capacity (requests/s)"} <= set(ElementTree.parse("both.svg").getroot().itertext())


def test_prompts_are_new_unless_a_seed_is_repeated(bench, scripted):
    seed = bench("document", "--url", scripted.url).result["seed"]
    bench("document", "--url", scripted.url)
    bench("solo", "document", "--seed", seed, "--url", scripted.url)
    assert scripted.prompts[0] == scripted.prompts[-1] != scripted.prompts[1]


def test_a_replay_states_its_factors(bench, scripted):
    Path("trace.csv").write_text(AZURE)
    factors = "--scale", 0.25, "--time-scale", 0.01, "--max-length", 512
    done = bench("--trace", "trace.csv", *factors, "--url", scripted.url)
    assert sorted(scripted.sizes) == [(50, 10), (100, 10), (502, 10)]
    assert done.runs["trace"]["rate"] == pytest.approx(50)
    assert done.runs["trace"]["figures"]["duration_s"] >= 0.04
    assert (done.result["version"], done.result["scale"], done.runs["trace"]["time_scale"]) == (1, 0.25, 0.01)
    assert all(words in done.out for words in ("lengths x0.25", "x0.0100", "1 cut to 512 tokens"))


def test_saved_results_are_compared_and_plotted_with_their_labels_as_typed(bench, scripted):
    label = r"_paged [/b] $\x$"
    bench("--rate", "500,1000", "--limit", 3, "--url", scripted.url, save="static.json")
    static = json.loads(Path("static.json").read_text())
    for name, latency in (("static", 4.0), (label, 1.4)):
        static["label"], static["runs"][1]["headline"]["value"] = name, latency
        Path(f"{latency}.json").write_text(json.dumps(static), encoding="utf-8-sig")

    done = bench("--compare", "4.0.json", "1.4.json", "--plot", "both.svg", save=None)
    assert "1.40 (0.35x, -65%)" in done.out
    assert label in done.out
    assert "same work" not in done.out
    assert {"static", label, "Mean latency (s)"} <= set(ElementTree.parse("both.svg").getroot().itertext())


def test_results_of_different_work_are_compared_with_a_warning(bench, scripted):
    bench("prefill", "--url", scripted.url, "--plot", "a.PNG", save="a.json")
    bench("prefill", "--url", scripted.url, "--scale", 0.5, save="b.json")
    assert Path("a.PNG").read_bytes().startswith(b"\x89PNG")
    assert "did not measure the same work" in bench("--compare", "a.json", "b.json", save=None).out


def test_help_names_every_workload_and_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "kvtide", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in done.stdout for name in WORKLOADS)
    assert not any(library in done.stderr for library in ("matplotlib", "aiohttp", "numpy"))
