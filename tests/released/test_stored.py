"""What release 0.1.0 stored still opens, and still hits."""

import json
import shutil
from contextlib import closing

import pytest
from typer.testing import CliRunner

from kvtide.cli.main import app
from kvtide.kv.tiers import open_tier
from kvtide.settings import ServerSettings
from tests.released.cases import API_KEY, CASES, COMPLETION, STORED, answer, make_model
from tests.server.harness import COMPLETIONS, serving

ANSWERS = json.loads((STORED / "answers.json").read_text())
# Other kernels round otherwise, and the new tokens' rows may then get other codes in a quantized pool.
TOLERANCES = {"auto": 0.004, "int8": 0.02, "k8v4": 0.1, "int4": 0.1}


@pytest.fixture
def copy(tmp_path, monkeypatch, patient):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def kvtide(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize(
    ("case", "backend"),
    [(case, "cpu") for case in CASES] + [(case, "reference") for case in ("auto-raw", "k8v4-svd", "dms", "qwen2-yarn")],
)
def test_stored_blocks_hit_and_give_the_same_answer(copy, case, backend):
    (cached, logprobs), (cached_then, logprobs_then) = answer(case, copy, backend=backend), ANSWERS[case]
    assert cached == cached_then >= 64
    tolerance = TOLERANCES[CASES[case][2].get("kv_cache_dtype", "auto")]
    assert {token: logprobs[token] for token in logprobs_then} == pytest.approx(logprobs_then, abs=tolerance)
    assert contents(copy / "home") == contents(STORED / "home"), "a profile was not found under its name"


def test_a_config_file_starts_a_server_whose_key_finds_its_blocks(copy):
    model = make_model(copy, "llama")
    settings = ServerSettings.resolve({"config": "serve.yaml"}).model_dump(exclude_defaults=True)
    assert settings == {
        "model": "llama",
        "served_model_name": ["tiny", "default"],
        "api_key": [API_KEY, "0123"],
        "kv_tier": ["tier?size=64MiB"],
        "kv_cache_memory_bytes": 2**20,
        "max_model_len": 1000,
        "kv_warming": False,
        "request_log": "off",
        "threads": 1,
    }
    with serving(**settings | {"model": model}) as server:
        for key, cached in ((API_KEY, 64), ("0123", 0)):
            reply = json.loads(server.fetch(COMPLETIONS, COMPLETION, {"Authorization": f"Bearer {key}"}).data)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached


def test_a_tuned_config_runs(copy):
    assert answer("auto-raw", copy, config="tuned.yaml", kv_cache_memory_bytes=None)[0] == 64


def test_the_index_is_read_and_every_record_is_whole(copy):
    with closing(open_tier("tier")) as tier:
        uses = [entry.uses for entry in tier.entries()]
        notes = {path.stem: path.read_bytes() for path in STORED.rglob("*.note")}
        assert notes and {name: tier.read_note(name) for name in notes} == notes
    assert len(uses) == len([*STORED.rglob("*.kv")])
    assert max(uses) > 1, "an index that was rebuilt from the files has forgotten the uses"
    assert f"{len(uses)} blocks" in kvtide("cache", "verify", "tier")


def test_its_blocks_are_of_an_unknown_model_and_outlast_the_clearing_of_that_model(copy):
    before = kvtide("cache", "list", "tier")
    assert f"unknown model: {len([*STORED.rglob('*.kv')])} blocks" in before
    assert [answer("auto-raw", copy, cache_salt=salt, threads=1)[0] for salt in ("", "new")] == [64, 0]
    assert "deleted 2 blocks" in kvtide("cache", "clear", "tier", "--model", "llama")
    assert kvtide("cache", "list", "tier") == before


@pytest.mark.parametrize(("name", "row"), [("workloads.json", "prefill"), ("rates.json", "40")])
def test_a_bench_result_is_compared_and_drawn(copy, name, row):
    table = kvtide("bench", "--compare", name, name, "--plot", "plot.svg")
    assert "released" in table and row in table
    assert (copy / "plot.svg").stat().st_size
