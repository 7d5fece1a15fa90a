import re
from contextlib import closing
from functools import partial

import pytest

from kvtide.engine.request import Request
from kvtide.lab.generation import run_requests
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.runtime import load
from kvtide.runtime.memory import WORKING_BYTES
from kvtide.sampling_params import SamplingParams
from kvtide.settings import ServerSettings
from kvtide.support.sizes import parse_size
from tests.tiny import make_checkpoint

CONTEXT, CONCURRENCY = 320, 3
GOAL = ["--context", CONTEXT, "--concurrency", CONCURRENCY]
EXACT_BYTES = CONCURRENCY * CONTEXT * 2 * 2 * 2 * 64 * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tuned: #1"), "qwen3")  # its heads are wide enough to quantize


@pytest.fixture
def tune(kvtide, model):
    """Takes the pool's share of what the exact cache needs."""

    def run(share, *arguments):
        memory = Checkpoint(model).nbytes + WORKING_BYTES + int(share * EXACT_BYTES)
        return kvtide("tune", model, "--threads", 1, "--passages", 1, "--memory", memory, *GOAL, *arguments)

    return run


@pytest.mark.parametrize(
    ("share", "dtypes", "drops_rows"),
    [(1, {"auto"}, False), (0.6, {"int8"}, False), (0.2, {"int8", "k8v4", "int4"}, True)],
)
def test_its_config_serves_the_load_within_the_memory(tune, tmp_path, share, dtypes, drops_rows):
    finished = tune(share, "--max-kl", 100)
    assert finished.status == 0, finished.err
    assert finished.out == (tmp_path / "kvtide-tuned.yaml").read_text()
    assert ("The exact cache fits" if share == 1 else "Chosen:") in finished.out
    settings = ServerSettings.resolve({"config": "kvtide-tuned.yaml"})
    assert settings.kv_cache_dtype in dtypes
    assert bool(settings.kv_retention) == drops_rows
    serves_the_load(settings, share * EXACT_BYTES)


def test_a_read_budget_is_held_to_the_bound_and_its_sketches_take_room(tune):
    assert "raise or leave out --kv-read-budget" in tune(2, "--kv-read-budget", 128, "--max-kl", 1e-12).err
    assert tune(1, "--kv-read-budget", 128, "--max-kl", 100).status == 0
    settings = ServerSettings.resolve({"config": "kvtide-tuned.yaml"})
    assert settings.kv_read_budget == 128 and settings.kv_cache_dtype != "auto"
    serves_the_load(settings, EXACT_BYTES)


@pytest.mark.parametrize(("max_kl", "read_budget"), [(100, CONTEXT // 2), (0, None)])
def test_given_a_folder_it_keeps_every_row_there_before_it_drops_any(tune, tmp_path, max_kl, read_budget):
    finished = tune(0.28, "--kv-overflow", ".", "--max-kl", max_kl)
    assert finished.status == 0, finished.err
    settings = ServerSettings.resolve({"config": "kvtide-tuned.yaml"})
    assert (settings.kv_overflow, settings.kv_read_budget, settings.kv_retention) == (str(tmp_path), read_budget, None)
    serves_the_load(settings, 0.28 * EXACT_BYTES)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_a_hybrid_is_given_room_for_its_windows_and_state(kvtide, tmp_path, family):
    folder = make_checkpoint(tmp_path / "model", family)
    beside = Checkpoint(folder).nbytes + WORKING_BYTES
    tune = partial(kvtide, "tune", folder, "--threads", 1, "--passages", 1, *GOAL, "--max-kl", 100, "--memory")
    needed = parse_size(re.search(r"it needs (.+)\.", tune(2**40).out)[1])
    for share in (1, 0.45):
        finished = tune(beside + int(share * needed))
        settings = ServerSettings.resolve({"config": "kvtide-tuned.yaml"})
        assert ("The exact cache fits" in finished.out, bool(settings.kv_retention)) == (share == 1, share < 1)
        serves_the_load(settings, share * needed)


def serves_the_load(settings, pool_bytes):
    params = partial(SamplingParams, max_tokens=50, ignore_eos=True, temperature=0)
    with closing(load(settings)) as runtime:
        assert runtime.plan.pool_bytes + runtime.plan.sketch_bytes * bool(settings.kv_read_budget) <= pool_bytes
        engine, requests = (
            runtime.engine,
            [Request([5 + index] * (CONTEXT - 50), params()) for index in range(CONCURRENCY)],
        )
        assert max(engine.stats.running for _ in run_requests(engine, requests)) == CONCURRENCY
        assert (engine.stats.generated_tokens, engine.stats.preemptions) == (CONCURRENCY * 50, 0)


@pytest.mark.parametrize(
    ("share", "max_kl", "reason"),
    [(0.35, 1e-9, "above the bound"), (0.6, 0, "exact: needs"), (0.001, 1, "int4: needs"), (-1, 1, "leaves 0 B")],
)
def test_it_says_why_nothing_fits_and_writes_nothing(tune, tmp_path, share, max_kl, reason):
    finished = tune(share, "--max-kl", max_kl)
    assert finished.status == 1
    assert reason in finished.err
    assert "kvtide: nothing fits" in finished.err
    assert not (tmp_path / "kvtide-tuned.yaml").exists()


def test_it_replaces_its_own_config_but_no_other_file(tune, tmp_path):
    assert [tune(1).status, tune(2).status] == [0, 0]
    (tmp_path / "mine.yaml").write_text("port: 9000\n")
    assert "was not written by kvtide tune" in tune(1, "--output", "mine.yaml").err
    assert (tmp_path / "mine.yaml").read_text() == "port: 9000\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "lots"], "--memory must be a size"),
        (["--context", "4K"], "the model's is 2,048"),
        (["--context", 3], "at least 64"),
        (["--max-kl", "nan"], "--max-kl must be"),
    ],
)
def test_a_goal_that_makes_no_sense_is_refused(tune, arguments, message):
    finished = tune(1, *arguments)
    assert finished.status == 1
    assert message in finished.err
