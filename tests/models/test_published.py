"""Checkpoints and configs as their makers publish them, which is not how transformers saves them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.safetensors import INDEX_FILE, SINGLE_FILE
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError
from tests.backends.harness import load_backend, score
from tests.tiny import VOCAB_SIZE, make_checkpoint

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=60).tolist()
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 2048,
    "intermediate_size": 6656,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
GEMMA_3 = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
GEMMA_4 = {"global_head_dim": 384, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
SPELLINGS = [
    ("gemma3", {"text_config": GEMMA_3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}),
    ("gemma3_text", {"sliding_window_pattern": 4, "rope_local_base_freq": 500.0, "rope_theta": 70000.0}),
    ("gemma4", {"text_config": {}}),
    ("gemma4_text", GEMMA_4 | {"num_kv_shared_layers": 12, "use_double_wide_mlp": True}),
    ("gemma4_text", GEMMA_4 | {"attention_k_eq_v": False, "use_bidirectional_attention": "vision"}),
    ("gemma4_unified", {"text_config": GEMMA_4}),
    ("gpt_oss", SIZES),
    ("gpt_oss", SIZES | {"rope_theta": 9000.0, "rope_scaling": YARN}),
    ("qwen3_5", {"text_config": SIZES | {"full_attention_interval": 3}, "tie_word_embeddings": True}),
    ("qwen3_5_moe", {"text_config": SIZES | {"rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}}}),
    ("qwen3_next", SIZES | {"partial_rotary_factor": 0.5, "rope_theta": 1e7, "decoder_sparse_step": 2}),
    ("granitemoehybrid", SIZES | {"layer_types": ["mamba", "attention"] * 6}),
    ("nemotron_h", SIZES | {"hybrid_override_pattern": "M-M*EM", "time_step_limit": [0.0, float("inf")]}),
    ("nemotron_h", SIZES | {"layers_block_type": ["mamba", "attention"], "mamba_n_groups": 4, "mamba_d_conv": 3}),
    ("lfm2", SIZES | {"full_attn_idxs": [2, 5], "block_ff_dim": 5000, "tie_embedding": False}),
    ("deepseek_v3", SIZES | {"rope_scaling": YARN}),
    ("glm4_moe_lite", SIZES),
]


@pytest.mark.parametrize(("family", "fields"), SPELLINGS, ids=[family for family, _ in SPELLINGS])
def test_old_spellings_and_absent_fields_read_as_transformers_reads_them(tmp_path, family, fields):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | fields))
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "full")
    short, full = ({**vars(ModelConfig.read(one)), "eos_token_ids": None} for one in (tmp_path, tmp_path / "full"))
    assert short == full


def edit_config(folder, edit):
    path = folder / "config.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def take_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / SINGLE_FILE).items()}


def save_with_an_absent_shard(folder, tensors, absent):
    (folder / SINGLE_FILE).unlink()
    save_file(tensors | {absent[0]: torch.ones(8)}, folder / "1.safetensors")
    shards = dict.fromkeys([*tensors, absent[0]], "1.safetensors") | dict.fromkeys(absent[1:], "2.safetensors")
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": shards}))


def observe(folder):
    checkpoint = Checkpoint(folder)
    return checkpoint.nbytes, checkpoint.num_values, score(load_backend("reference", folder), TOKENS).tolist()


@pytest.mark.parametrize(
    ("wrapper", "family", "body", "head"),
    [
        ("mistral3", "ministral3", "language_model.model.", "language_model.lm_head."),
        ("mistral3", "ministral3", "model.language_model.", None),
        ("gemma3", "gemma3_text", "language_model.model.", None),
        ("gemma4", "gemma4_text", "model.language_model.", None),
        ("qwen3_5", "qwen3_5_text", "model.language_model.", None),
        ("qwen3_5_moe", "qwen3_5_moe_text", "model.language_model.", "lm_head."),
    ],
)
def test_a_text_model_loads_without_the_towers_beside_it(tmp_path, wrapper, family, body, head):
    expected = observe(make_checkpoint(tmp_path, family, tie_word_embeddings=not head))
    outer = {"model_type": wrapper, "architectures": ["AForConditionalGeneration"], "eos_token_id": [3, 4]}
    edit_config(tmp_path, lambda text: outer | {"text_config": text | {"architectures": None}})
    tensors = {
        name.replace("language_model.", "").replace("model.", body, 1).replace("lm_head.", head or ""): tensor
        for name, tensor in take_tensors(tmp_path).items()
    }
    others = ["vision_tower.norm.weight", "model.audio_tower.layers.0.weight", "model.visual.a", "mtp.fc.weight"]
    save_with_an_absent_shard(tmp_path, tensors, others)
    assert observe(tmp_path) == expected
    assert ModelConfig.read(tmp_path).eos_token_ids == {2, 3, 4}


@pytest.mark.parametrize(
    ("family", "prefix"),
    [("nemotron_h", "mtp.layers.0."), ("qwen3_next", "mtp."), ("glm4_moe_lite", "model.layers.2.")],
)
def test_layers_that_predict_further_tokens_are_neither_needed_nor_counted(tmp_path, family, prefix):
    expected = observe(make_checkpoint(tmp_path, family))
    edit_config(tmp_path, lambda fields: fields | {"num_nextn_predict_layers": 1})
    save_with_an_absent_shard(tmp_path, take_tensors(tmp_path), [f"{prefix}enorm.weight", f"{prefix}eh_proj.weight"])
    assert observe(tmp_path) == expected


@pytest.fixture
def mxfp4(tmp_path):
    """The tensors of a gpt-oss in MXFP4. Its folder holds them as transformers widens them."""
    wide, generator = take_tensors(make_checkpoint(tmp_path, "gpt_oss")), torch.Generator().manual_seed(0)
    packed = dict(wide)
    for name in [name for name in wide if name.endswith("_proj")]:
        count, columns, rows = packed.pop(name).shape
        blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 124, blocks.shape[:3], dtype=torch.uint8, generator=generator)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(wide, tmp_path / SINGLE_FILE)
    edit_config(tmp_path, lambda fields: fields | {"quantization_config": {"quant_method": "mxfp4"}})
    return packed


def test_mxfp4_experts_are_read_exactly_and_counted_as_stored(tmp_path, mxfp4):
    _, *expected = observe(tmp_path)
    save_file(mxfp4, tmp_path / SINGLE_FILE)
    assert observe(tmp_path) == (sum(x.nbytes for x in mxfp4.values()), *expected)


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "blocks comes without"), (torch.ones(5, 64, 2, dtype=torch.uint8), "scales has shape")],
)
def test_mxfp4_blocks_without_their_scales_are_refused_by_name(tmp_path, mxfp4, scales, message):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    save_file({key: x for key, x in (mxfp4 | {name: scales}).items() if x is not None}, tmp_path / SINGLE_FILE)
    with pytest.raises(KvtideError, match=f"down_proj_{message}"):
        Checkpoint(tmp_path)
