import json
import shutil
from contextlib import closing

import gguf
import numpy as np
import pytest

from kvtide.kv.table import CacheOptions
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.runtime import load
from kvtide.runtime.memory import WORKING_BYTES, size_pool
from kvtide.runtime.sampling import SamplingDefaults, read_sampling_defaults
from kvtide.sampling_params import SamplingParams
from kvtide.settings import Settings
from kvtide.support import host
from kvtide.support.errors import KvtideError
from tests.tiny import make_checkpoint

MIB = 2**20


def pool_blocks(spare_mib, **settings):
    """For blocks of 1 MiB and a context of 100 blocks."""
    available = 1000 * MIB + WORKING_BYTES + spare_mib * MIB
    sizes = {"block_bytes": MIB, "context_blocks": 100, "weight_bytes": 1000 * MIB, "available": available}
    return size_pool(Settings(model="m", **settings), **sizes)


def test_the_default_pool_is_a_quarter_of_spare_memory_but_no_more_than_can_be_in_use():
    assert pool_blocks(4000) == 1000
    assert pool_blocks(4000, max_num_seqs=3) == 300


def test_the_default_pool_takes_a_larger_share_to_hold_one_context():
    assert [pool_blocks(spare) for spare in (200, 100, 1)] == [100, 75, 1]


def test_a_given_size_is_rounded_down_to_blocks():
    assert pool_blocks(100, kv_cache_memory_bytes="10.9MiB") == 10


@pytest.mark.parametrize(
    ("spare", "size", "message"),
    [
        (-500, None, r"the model needs 1\.2 GiB of memory but 750\.0 MiB is available"),
        (100, "1000", r"one block of 32 tokens takes 1\.0 MiB; raise it"),
        (100, "101MiB", r"only 100\.0 MiB of memory is available beside the model; lower it"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_figures(spare, size, message):
    with pytest.raises(KvtideError, match=message):
        pool_blocks(spare, kv_cache_memory_bytes=size)


def test_settings_reach_the_engine_and_the_plan(tiny_model):
    settings = Settings(model=tiny_model, max_model_len=100, max_num_seqs=3, max_n=2, kv_cache_memory_bytes="80KiB")
    with closing(load(settings)) as runtime:
        config, plan = runtime.engine.config, runtime.plan
        assert (config.max_model_len, config.max_num_seqs, config.max_n) == (100, 3, 2)
        assert (plan.pool_bytes, plan.pool_tokens, runtime.engine.cache.blocks.num_blocks) == (80 * 1024, 320, 10)


def test_the_operators_read_budget_takes_its_sketches_from_the_pools_size(tiny_model):
    settings = Settings(model=tiny_model, backend="reference", kv_cache_memory_bytes="280KiB", kv_read_budget="1K")
    with closing(load(settings)) as runtime:
        assert (runtime.plan.pool_bytes, runtime.plan.sketch_bytes) == (256 * 1024, 24 * 1024)
        assert runtime.engine.cache.read_budget(CacheOptions()) == 1024


def test_a_read_budget_that_cannot_work_is_refused_with_the_cause(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(KvtideError, match="--kv-retention drops rows; leave out one"):
        load(Settings(model=tiny_model, kv_read_budget=128, kv_retention="window", kv_budget=96))
    with pytest.raises(KvtideError, match="--kv-read-budget cannot be used: each layer of the model has a sliding"):
        load(Settings(model=make_checkpoint(tmp_path, "mistral", sliding_window=45), kv_read_budget=128))
    monkeypatch.setattr(host, "available_memory", lambda: WORKING_BYTES + 4 * Checkpoint(tiny_model).num_values + MIB)
    with (
        closing(load(Settings(model=tiny_model, backend="reference", kv_cache_memory_bytes=MIB))) as runtime,
        pytest.raises(KvtideError, match=r"sketches may take 96\.0 KiB, .* lower --kv-cache-memory-bytes"),
    ):
        runtime.engine.cache.read_budget(CacheOptions(read_budget=128))


def test_the_plan_knows_that_the_reference_backend_widens_weights(tiny_model, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: WORKING_BYTES + Checkpoint(tiny_model).nbytes * 3 // 2)
    with pytest.raises(KvtideError, match="the model needs"):
        load(Settings(model=tiny_model, backend="reference"))


@pytest.mark.parametrize(
    ("settings", "values", "limit"),
    [
        ({}, {"temperature": 0.6, "top_k": 20, "max_tokens": 9}, None),
        ({"generation_config": "vllm"}, {}, None),
        ({"generation_config": "vllm", "override_generation_config": {"min_p": 0.1, "other": 1}}, {"min_p": 0.1}, None),
        (
            {"override_generation_config": '{"top_k": null, "max_new_tokens": 5}'},
            {"temperature": 0.6, "max_tokens": 5},
            5,
        ),
        ({"generation_config": "."}, {"temperature": 0.6, "top_k": 20, "max_tokens": 9}, 9),
    ],
)
def test_sampling_defaults_are_the_models_unless_settings_say_otherwise(tmp_path, monkeypatch, settings, values, limit):
    stored = {"temperature": 0.6, "top_k": 20.0, "top_p": None, "max_new_tokens": 9, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    monkeypatch.chdir(tmp_path)
    defaults = read_sampling_defaults(Settings(model="m", **settings), tmp_path)
    assert defaults == SamplingDefaults(values, limit)
    assert defaults.params(temperature=0, top_k=None, max_tokens=50) == SamplingParams(
        **values | {"temperature": 0, "max_tokens": limit or 50}
    )


def test_a_wrong_sampling_default_is_named_with_its_source(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    for settings, message in (
        ({}, r"generation_config\.json: top_p must be .* --generation-config vllm"),
        ({"override_generation_config": {"top_k": "all"}}, "--override-generation-config: top_k must be"),
        ({"generation_config": "vlm"}, "must be auto, vllm or a folder"),
    ):
        with pytest.raises(KvtideError, match=message):
            read_sampling_defaults(Settings(model="m", **settings), tmp_path)


def test_a_gguf_file_has_its_own_sampling_defaults(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_block_count(1)
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_penalty_repeat(1.05)
    writer.add_tensor("blk.0.attn_norm.weight", np.ones(32, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    defaults = read_sampling_defaults(Settings(model="m"), tmp_path / "model.gguf")
    assert defaults.values == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
def test_yarn_by_override_stretches_the_context_and_keeps_the_base(tiny_model, tmp_path, stored, name):
    config = {
        key: value for key, value in json.loads((tiny_model / "config.json").read_text()).items() if "rope" not in key
    }
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 5e5, "rope_scaling": yarn}))
    edited = ModelConfig.read(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | stored))
    assert ModelConfig.read(tmp_path, {name: yarn}) == edited
    assert edited.max_positions == 8192
    assert edited.identity() != ModelConfig.read(tmp_path).identity()


def test_another_folders_tokenizer_and_a_longer_context_are_loaded(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("other")
    with closing(
        load(Settings(model=tiny_model, tokenizer=tmp_path, hf_overrides={"max_position_embeddings": 3000}))
    ) as runtime:
        assert runtime.tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == "other"
        assert runtime.plan.max_model_len == 3000


def test_the_tokenizer_and_both_configs_each_name_an_eos(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    for name, tokens in (("config.json", 10), ("generation_config.json", [11, 12])):
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | {"eos_token_id": tokens}))
    with closing(load(Settings(model=tmp_path))) as runtime:
        assert runtime.engine.config.eos_token_ids == {2, 10, 11, 12}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2049}, "the model's context is 2,048 tokens"),
        ({"backend": "reference", "quantization": "int8"}, "the reference backend has no --quantization"),
        ({"backend": "torch", "quantization": "W8A8"}, "w8a8 is not for the torch backend; use --quantization int8"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tiny_model, settings, message):
    with pytest.raises(KvtideError, match=message):
        load(Settings(model=tiny_model, **settings))
