"""The channel statistics behind the quantized pool formats, and what they do to the cache's keys."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from kvtide import LLM, SamplingParams
from kvtide.models import channel_stats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError
from tests.tiny import make_checkpoint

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


def test_only_a_start_that_measures_says_so(tiny_model, home, caplog):
    for _ in range(2):
        load(tiny_model)
    assert [record.levelname for record in caplog.records if "Measuring" in record.message] == ["WARNING"]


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
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.layers.1.self_attn.k_proj.weight"][0, 0] = float("nan")
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(KvtideError, match="not finite"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "weight", "part", "group", "scales", "channel"),
    [
        ("gemma4_text", "2.self_attn.q_norm", np.s_[5], 1, "key_scales", 5),  # layer 2 reads the rows of layer 0
        ("gemma4_text", "2.self_attn.o_proj", np.s_[:, 5::16], 1, "value_scales", 5),
        ("qwen3_5_text", "1.self_attn.q_norm", np.s_[31], 0, "key_scales", 31),  # RoPE leaves this channel alone
        ("deepseek_v3", "1.self_attn.kv_b_proj", np.s_[:12, 39], 0, "value_scales", 23),  # what the queries see of it
        ("deepseek_v3", "1.self_attn.kv_b_proj", np.s_[12:30, 0], 0, "key_scales", 4),  # what the output does
    ],
)
def test_a_channel_that_counts_more_for_any_reader_is_kept_more_finely(
    tmp_path, family, weight, part, group, scales, channel
):
    def sizes(name):
        stats = channel_stats.load_stats(ModelConfig.read(tmp_path), Checkpoint(tmp_path), name, TOKENS[:60])
        return np.abs(getattr(stats[group], scales)[-1, 0])

    path = make_checkpoint(tmp_path, family) / "model.safetensors"
    before, weights = sizes("before"), load_file(path)
    changed = weights[f"model.layers.{weight}.weight"]
    changed[part] = changed[part].sign() * 20 * changed.abs().max()
    save_file(weights, path.with_name("changed"))
    path.with_name("changed").replace(path)
    growth = sizes("after") / before
    assert growth[channel] > 1.5 * np.median(growth)


def test_the_file_is_the_same_however_the_context_groups_the_layers(tmp_path, home):
    config = ModelConfig.read(make_checkpoint(tmp_path, "gpt_oss"))
    full, sliding = channel_stats.load_stats(config, Checkpoint(tmp_path), "weights", TOKENS)
    shutil.rmtree(home)
    (both,) = channel_stats.load_stats(replace(config, served_positions=32), Checkpoint(tmp_path), "weights", TOKENS)
    assert both.digest == full.digest == sliding.digest
    assert (both.key_scales == np.concatenate([sliding.key_scales, full.key_scales])).all()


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
