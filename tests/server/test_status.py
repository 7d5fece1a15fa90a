import json

from kvtide import __version__
from tests.server.harness import serving, wait_until

HISTOGRAMS = {"time_to_first_token": 2, "inter_token_latency": 14, "e2e_request_latency": 2, "request_queue_time": 2}


def test_version_and_health(server):
    assert json.loads(server.fetch("/version").data) == {"version": __version__}
    assert server.fetch("/health").status == 200


def test_each_served_name_is_listed_and_answers(tiny_model):
    names = ['a "quoted"\n%s name', "other"]
    with serving(tiny_model, served_model_name=names) as server:
        cards = server.client.models.list().data
        assert [(card.id, card.root, card.max_model_len) for card in cards] == [
            (name, str(tiny_model), 2048) for name in names
        ]
        assert [next(iter(server.complete(model=name, stream=True))).model for name in names] == names
        assert server.complete(model=None).model == names[0]
        assert server.metrics()


def test_metrics_count_what_was_served_under_vllms_names(tiny_model):
    with serving(tiny_model) as server:
        for _ in range(2):
            server.complete([7] * 65)
        metrics = server.metrics()
    expected = {
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:kv_cache_usage_perc": 0,
        ("vllm:cache_config_info", "32", "True", str(server.stats.num_blocks)): 1,
        "vllm:prefix_cache_queries_total": 130,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:num_preemptions_total": 0,
        "vllm:prompt_tokens_total": 130,
        "vllm:generation_tokens_total": 16,
        ("vllm:request_success_total", "length"): 2,
        ("vllm:request_success_total", "stop"): 0,
        "kvtide_computed_tokens_total": 130 - 64 + 14,
        "kvtide_drafted_tokens_total": 0,
        "kvtide_accepted_tokens_total": 0,
    }
    assert {name: metrics[name] for name in expected} == expected
    for name, count in HISTOGRAMS.items():
        assert metrics[f"vllm:{name}_seconds_count"] == metrics[f"vllm:{name}_seconds_bucket", "+Inf"] == count
        assert metrics[f"vllm:{name}_seconds_sum"] > 0


def test_gauges_can_be_read_in_the_middle_of_a_step(server):
    server.backend.allow(0)
    with server.complete([8] * 65, stream=True):
        wait_until(server.backend.is_holding)
        metrics = server.metrics()
    assert metrics["vllm:num_requests_running"] == 1
    assert metrics["vllm:kv_cache_usage_perc"] == 3 / server.stats.num_blocks
