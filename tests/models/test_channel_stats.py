"""The channel statistics behind the quantized pool formats, and what they do to the cache's keys."""

import os
import shutil
import subprocess
import sys

import pytest

from kvtide import LLM, SamplingParams
from kvtide.models import channel_stats
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError

TOKENS = [(index * index + 7 * index) % 500 for index in range(150)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def load(folder, weights_digest="weights", tokens=TOKENS):
    return channel_stats.load_stats(ModelConfig.read(folder), Checkpoint(folder), weights_digest, tokens)[0]


def test_the_statistics_are_worked_out_once_for_each_model(tiny_model, home, monkeypatch):
    first = load(tiny_model)
    assert load(tiny_model, "a fine-tune").digest != first.digest
    assert len(list(home.glob("profile/*"))) == 2
    monkeypatch.delattr(channel_stats, "_measure")
    assert load(tiny_model).digest == first.digest


@pytest.mark.parametrize("damage", ["truncated", "altered", "another model's"])
def test_a_bad_file_is_replaced_by_the_same_statistics(tiny_model, home, damage):
    first = load(tiny_model)
    (path,) = home.glob("profile/*")
    data = path.read_bytes()
    if damage == "another model's":
        load(tiny_model, "a fine-tune")
        next(other for other in home.glob("profile/*") if other != path).replace(path)
    else:
        path.write_bytes(data[:-9] + b"\x55" * 9 * (damage == "altered"))
    assert load(tiny_model).digest == first.digest
    assert path.read_bytes()[-64:] == data[-64:]


def test_a_home_that_cannot_be_written_costs_only_a_warning(tiny_model, home, caplog):
    home.write_text("a file")
    assert load(tiny_model).key_scales.all()
    assert "KVTIDE_HOME" in caplog.text


def test_other_arithmetic_gives_the_same_statistics(tiny_model, tmp_path):
    """As on a replica with an older processor. Where the names mean nothing, they are ignored."""
    program = (
        "import sys, pathlib; from kvtide.models.channel_stats import *; folder = pathlib.Path(sys.argv[1]);"
        f"print(load_stats(ModelConfig.read(folder), Checkpoint(folder), 'weights', {TOKENS})[0].digest)"
    )
    older = {"OPENBLAS_CORETYPE": "Nehalem", "KVTIDE_HOME": str(tmp_path / "other")}
    found = subprocess.check_output([sys.executable, "-c", program, tiny_model], env=os.environ | older, text=True)
    assert found.strip() == load(tiny_model).digest


def test_weights_that_are_not_finite_are_named(tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.layers.1.self_attn.k_proj.weight"][0, 0] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(KvtideError, match="not finite"):
        load(folder)


def test_a_tier_serves_a_format_its_own_blocks_and_no_others(tiny_model, home, tmp_path, patient, monkeypatch):
    monkeypatch.setattr("kvtide.kv.offload.offloader.FLUSH_SECONDS", 120)

    def answer(dtype):
        with LLM(tiny_model, kv_cache_dtype=dtype, kv_tier=[str(tmp_path / "tier")], threads=1) as llm:
            (result,) = llm.generate([TOKENS], SamplingParams(max_tokens=8, temperature=0, logprobs=2))
        return result.num_cached_tokens, result.outputs[0].logprobs

    cold = {dtype: answer(dtype) for dtype in ("auto", "int8", "int4")}
    assert [cached for cached, _ in cold.values()] == [0, 0, 0]
    shutil.rmtree(home)  # as on another replica
    assert answer("int4") == (128, cold["int4"][1])
    assert cold["int4"] != cold["auto"]
