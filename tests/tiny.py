"""Tiny random checkpoints, made by transformers, that a server can run."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

# Their threads spin while they wait for each other, which crawls on a busy machine.
torch.set_num_threads(1)
threadpool_limits(1, "blas")

VOCAB_SIZE = 515
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PROSE = (Path(__file__).parent / "prose.txt").read_text(encoding="utf-8")

# Sizes that no vector width divides, and a different head size or grouping in each family.
_FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 2,
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0, "original_max_position_embeddings": 32}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GEMMA = {"sliding_window": 45, "tie_word_embeddings": False, "final_logit_softcapping": 9.0}
_DELTA_NET = {
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 27,
    "shared_expert_intermediate_size": 33,
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 25,
    "routed_scaling_factor": 1.3,
}
_LATENT = {"kv_lora_rank": 40, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 18, **_SIGMOID_EXPERTS}
_FAMILIES = {
    "llama": ((72, 100, 6, 2, 16), {}),
    "mistral": ((52, 77, 4, 2, 24), {}),
    "qwen2": ((70, 93, 7, 1, 16), {}),
    "qwen3": ((44, 61, 2, 2, 64), {}),
    "granite": ((60, 83, 3, 1, 20), _MULTIPLIERS),
    "granitemoe": ((56, 37, 4, 2, 14), _MULTIPLIERS | _EXPERTS),
    "ministral3": ((50, 67, 4, 1, 32), {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}),
    "mixtral": ((54, 41, 6, 3, 18), _EXPERTS),
    "qwen3_moe": ((46, 59, 4, 2, 32), {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 35}),
    "smollm3": ((66, 71, 3, 3, 22), {"no_rope_layers": [0, 1], "pad_token_id": None, "tie_word_embeddings": False}),
    "qwen3_5_text": ((58, 75, 4, 2, 32), _DELTA_NET),
    "qwen3_5_moe_text": ((42, None, 2, 1, 24), _DELTA_NET | _QWEN_EXPERTS | {"layer_types": [_LINEAR, _FULL]}),
    "qwen3_next": (
        (50, 39, 3, 1, 16),
        _DELTA_NET | _QWEN_EXPERTS | {"layer_types": [_LINEAR, _FULL], "mlp_only_layers": [0]},
    ),
    "gemma3_text": (
        (52, 69, 4, 2, 16),
        _GEMMA | {"layer_types": [_SLIDING, _SLIDING, _FULL], "query_pre_attn_scalar": 20},
    ),
    "gemma4_text": (
        (46, 51, 4, 2, 16),
        _GEMMA
        | {
            "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "global_head_dim": 24,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 10,
        },
    ),
    "gemma4_unified_text": ((40, 47, 2, 1, 16), _GEMMA | {"layer_types": [_SLIDING, _FULL], "global_head_dim": 32}),
    "gpt_oss": (
        (64, 32, 4, 2, 16),
        _EXPERTS | {"sliding_window": 37, "swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "granitemoehybrid": (
        (68, 29, 2, 2, 34),
        _MULTIPLIERS
        | _EXPERTS
        | {
            "layer_types": [_LINEAR, _FULL],
            "shared_intermediate_size": 45,
            "mamba_n_heads": 4,
            "mamba_d_state": 10,
            "mamba_chunk_size": 16,
        },
    ),
    "nemotron_h": (
        (48, 55, 4, 2, 16),
        _SIGMOID_EXPERTS
        | {
            "layers_block_type": [_LINEAR, "moe", _FULL, _LINEAR, "mlp"],
            "mamba_num_heads": 4,
            "mamba_head_dim": 18,
            "n_groups": 2,
            "ssm_state_size": 12,
            "chunk_size": 16,
            "moe_shared_expert_intermediate_size": 31,
        },
    ),
    "lfm2": (
        (60, 100, 3, 1, None),
        {"layer_types": ["conv", _FULL, "conv"], "block_multiple_of": 7, "tie_word_embeddings": False},
    ),
    "glm4_moe_lite": ((54, 63, 5, 5, None), _LATENT | {"q_lora_rank": 22}),
    "deepseek_v3": (
        (44, 57, 3, 3, None),
        _LATENT
        | {
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
            "n_group": 3,
            "topk_group": 2,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.4},
        },
    ),
}
FAMILIES = tuple(_FAMILIES)
HYBRID_FAMILIES = FAMILIES[FAMILIES.index("qwen3_5_text") :]  # with groups, recurrent state or a latent
VARIED_FAMILIES = ("mistral", "qwen2", "qwen3", "granitemoe")  # enough for tests of a backend's contract


def make_checkpoint(folder, family="llama", dtype=torch.bfloat16, *, seed=0, max_shard_size="1GB", **overrides):
    """Save a model with its tokenizer and chat template in `folder`, and return the folder.

    `dtype` is a torch dtype or its name; `overrides` are fields of config.json.
    """
    shape, own = _FAMILIES[family]
    settings = {
        **{name: size for name, size in zip(_FIELDS, shape, strict=True) if size},
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": len((own | overrides).get("layer_types") or range(2)),
        "max_position_embeddings": 2048,
        "bos_token_id": None,
        "eos_token_id": EOS_TOKEN_ID,
    }
    settings |= deepcopy(own) | overrides
    if family == "gemma4_text":
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in [*model.named_parameters(), *_stored_buffers(model)]:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim >= 2:
            spread = 2.5 if name in ("lm_head.weight", "model.embed_tokens.weight") else 1.0
            parameter.data = noise * spread / parameter.shape[-1] ** 0.5
        elif name.endswith("A_log"):  # the slowest head keeps half of its state for hundreds of tokens
            parameter.data = 0.3 * noise + torch.linspace(-6, -1, len(noise))
        elif name.endswith("dt_bias"):
            parameter.data = 0.3 * noise
        else:  # gains lie around their neutral value, which is 0 in some families
            parameter.data = 0.3 * noise + parameter.data.mean().round()
        if family.startswith("gemma4") and "q_norm" in name:  # it stands in for the scores' scale
            parameter.data /= len(noise) ** 0.5
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    _save_tokenizer(Path(folder), model.config.vocab_size)
    return Path(folder)


def _stored_buffers(model):
    return [(name, buffer) for name, buffer in model.named_buffers() if name in model.state_dict()]


@cache
def _train_tokenizer(vocab_size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    return tokenizer


def _save_tokenizer(folder, vocab_size):
    _train_tokenizer(vocab_size).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
