"""From a file's metadata to the fields of a config.json, which the families read.

What the converter leaves out is set as llama.cpp's loader sets it. The kinds of layers, biases and the sizes of MLPs
are read off the tensors, since converters have differed in what they say of them.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kvtide.models.checkpoints.gguf.file import read_gguf
from kvtide.models.checkpoints.gguf.metadata import CONVERT_AGAIN, Metadata
from kvtide.models.checkpoints.gguf.rope import rope_parameters
from kvtide.models.fields import Fields
from kvtide.support.errors import KvtideError

Config = dict[str, Any]
_SIGMOID = 2  # of expert_gating_func


def read_metadata(path: Path) -> Metadata:
    return Metadata(read_gguf(path), ARCHITECTURES)


def read_config(metadata: Metadata) -> Fields:
    if metadata.get("pooling_type") or not metadata.get("attention.causal", True):
        raise KvtideError(f"{metadata.file.path} is a model for embeddings or ranking; use one that generates text")
    if metadata.fields.get("prism.hadamard.version"):
        raise metadata.fields.unsupported("prism.hadamard.version", "use a file whose weights are not rotated")
    common = _common(metadata)
    return Fields(common | _READERS[metadata.architecture](metadata, common), metadata.file.path)


def _common(metadata: Metadata) -> Config:
    file = metadata.file
    if "token_embd.weight" not in file.tensors:
        raise KvtideError(f"{file.path} has no tensor token_embd.weight; {CONVERT_AGAIN}")
    hidden_size, num_heads = metadata.count("embedding_length"), max(*metadata.counts("attention.head_count"), 1)
    head_dim = metadata.count("attention.key_length", hidden_size // num_heads)
    ends = (file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    return {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": metadata.num_layers,
        "max_position_embeddings": metadata.count("context_length"),
        "rms_norm_eps": metadata.number(
            "attention.layer_norm_rms_epsilon", metadata.get("attention.layer_norm_epsilon")
        ),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "eos_token_id": [token for token in ends if type(token) is int],
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(metadata.counts("attention.head_count_kv", num_heads)),
        "head_dim": head_dim,
        "attention_bias": any(metadata.layers_with("attn_output.bias")),
        "sliding_window": None,
        "rope_parameters": rope_parameters(metadata, head_dim),
        "intermediate_size": metadata.rows("ffn_up.weight"),
        "mlp_bias": any(metadata.layers_with("ffn_up.bias")),
        "num_experts": metadata.count("expert_count", 0, least=0),
        "num_experts_per_tok": metadata.get("expert_used_count"),
        "moe_intermediate_size": metadata.get("expert_feed_forward_length", metadata.rows("ffn_up_exps.weight")),
        "norm_topk_prob": True,
    }


def _plain(model_type: str, _metadata: Metadata, _common: Config) -> Config:
    return {"model_type": model_type}


def _llama(metadata: Metadata, common: Config) -> Config:
    """Mistral too, whose window the converter drops."""
    if not common["num_experts"]:
        return {"model_type": "llama"}
    return {"model_type": "mixtral", "intermediate_size": metadata.count("feed_forward_length")}


def _smollm3(metadata: Metadata, _common: Config) -> Config:
    pattern = metadata.get("attention.rope_pattern") and metadata.counts("attention.rope_pattern")
    return {"model_type": "smollm3", "no_rope_layers": pattern}


def _mistral3(metadata: Metadata, common: Config) -> Config:
    rope = {
        "mscale": 1,
        "mscale_all_dim": metadata.get("rope.scaling.yarn_log_multiplier"),
        "llama_4_scaling_beta": metadata.get("attention.temperature_scale"),
        "original_max_position_embeddings": metadata.get(
            "rope.scaling.original_context_length", common["max_position_embeddings"]
        ),
    }
    return {"model_type": "ministral3", "rope_parameters": rope | common["rope_parameters"]}


def _delta_net(model_type: str, metadata: Metadata, _common: Config) -> Config:
    num_heads = metadata.count("ssm.time_step_rank")
    return {
        "model_type": model_type,
        "layer_types": _kinds(metadata.layers_with("ssm_out.weight"), "linear_attention"),
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_num_value_heads": num_heads,
        "linear_value_head_dim": metadata.count("ssm.inner_size") // num_heads,
        "shared_expert_intermediate_size": metadata.rows("ffn_up_shexp.weight"),
    }


def _granite(metadata: Metadata, common: Config) -> Config:
    """Granite 4 without Mamba layers is converted under the names of the earlier ones."""
    recurrent, has_experts = metadata.layers_with("ssm_out.weight"), common["num_experts"] > 0
    shared_size, uses_rope = metadata.rows("ffn_up_shexp.weight"), metadata.get("rope.scaling.finetuned", True)
    config = {
        "model_type": "granitemoe" if has_experts else "granite",
        "attention_multiplier": metadata.get("attention.scale") or common["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.get("embedding_scale") or 1,
        "residual_multiplier": metadata.get("residual_scale") or 1,
        "logits_scaling": metadata.get("logit_scale") or 1,
        "num_local_experts": common["num_experts"],
        "intermediate_size": common["moe_intermediate_size" if has_experts else "intermediate_size"],
    }
    if any(recurrent) or shared_size or not uses_rope:
        config |= {
            "model_type": "granitemoehybrid",
            "layer_types": _kinds(recurrent, "mamba"),
            "position_embedding_type": "rope" if uses_rope else "nope",
            "shared_intermediate_size": shared_size or common["intermediate_size"],
        }
    if any(recurrent):
        config |= {
            "mamba_expand": metadata.count("ssm.inner_size") / common["hidden_size"],
            "mamba_n_heads": metadata.count("ssm.time_step_rank"),
            "mamba_d_state": metadata.count("ssm.state_size"),
            "mamba_n_groups": metadata.count("ssm.group_count"),
            "mamba_d_conv": metadata.count("ssm.conv_kernel"),
            "mamba_conv_bias": any(metadata.layers_with("ssm_conv1d.bias")),
        }
    return config


def _gemma(metadata: Metadata, common: Config) -> Config:
    sliding = {"rope_theta": metadata.get("rope.freq_base_swa")}
    return {
        **_windows(metadata, period=6),
        "final_logit_softcapping": metadata.get("final_logit_softcapping"),
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": sliding},
    }


def _gemma3(metadata: Metadata, common: Config) -> Config:
    # No file has the scores' scale. It is the head's size but in the 27B model, which llama.cpp knows by its layers.
    is_27b = metadata.num_layers == 62
    size = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    return _gemma(metadata, common) | {"model_type": "gemma3_text", "query_pre_attn_scalar": size}


def _gemma4(metadata: Metadata, common: Config) -> Config:
    config = _gemma(metadata, common)
    head_dims = {"full_attention": common["head_dim"], "sliding_attention": metadata.count("attention.key_length_swa")}
    if metadata.get("rope.dimension_count_swa") not in (None, head_dims["sliding_attention"]):
        raise metadata.unsupported("rope.dimension_count_swa", "use a model that rotates whole heads")
    kinds, num_kv_heads = config["layer_types"], metadata.counts("attention.head_count_kv")
    has_keys, has_values = metadata.layers_with("attn_k.weight"), metadata.layers_with("attn_v.weight")
    return config | {
        "model_type": "gemma4_text",
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": num_kv_heads[index]}
            for index, kind in enumerate(kinds)
        },
        "attention_k_eq_v": has_keys != has_values,
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": len(set(metadata.counts("feed_forward_length"))) > 1,
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": common["vocab_size"],
        "enable_moe_block": common["num_experts"] > 0,
        "top_k_experts": common["num_experts_per_tok"],
    }


def _gpt_oss(metadata: Metadata, common: Config) -> Config:
    return _windows(metadata, period=2) | {
        "model_type": "gpt_oss",
        "intermediate_size": common["moe_intermediate_size"],
    }


def _nemotron_h(metadata: Metadata, common: Config) -> Config:
    marks = {"mamba": "ssm_out", "attention": "attn_output", "moe": "ffn_gate_inp"}
    layers = {kind: metadata.layers_with(f"{name}.weight") for kind, name in marks.items()}
    num_heads = metadata.count("ssm.time_step_rank")
    return _sigmoid_router(metadata, common) | {
        "model_type": "nemotron_h",
        "layers_block_type": [
            next((kind for kind in marks if layers[kind][index]), "mlp") for index in range(metadata.num_layers)
        ],
        "layer_norm_epsilon": common["rms_norm_eps"],
        "rope_parameters": None,  # it has no RoPE, and what the converter says of that need not fit the heads
        "mamba_num_heads": num_heads,
        "mamba_head_dim": metadata.count("ssm.inner_size") // num_heads,
        "ssm_state_size": metadata.count("ssm.state_size"),
        "n_groups": metadata.count("ssm.group_count"),
        "conv_kernel": metadata.count("ssm.conv_kernel"),
        "use_conv_bias": any(metadata.layers_with("ssm_conv1d.bias")),
        "moe_shared_expert_intermediate_size": metadata.rows("ffn_up_shexp.weight"),
        "moe_latent_size": metadata.get("moe_latent_size"),
    }


def _lfm2(metadata: Metadata, common: Config) -> Config:
    if metadata.get("attention.sliding_window"):
        raise metadata.unsupported("attention.sliding_window")
    return {
        "model_type": "lfm2",
        "layer_types": _kinds(metadata.layers_with("shortconv.conv.weight"), "conv"),
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": common["rms_norm_eps"],
    }


def _deepseek2(metadata: Metadata, common: Config) -> Config:
    """GLM's lite models too. In newer files `key_length` is that of the latent, and the heads' has another key."""
    if metadata.get("attention.temperature_scale"):
        raise metadata.unsupported("attention.temperature_scale")
    rope_dim, multiplier = metadata.count("rope.dimension_count"), "rope.scaling.yarn_log_multiplier"
    mscale = round(10 * metadata.number(multiplier), 6) if metadata.get(multiplier) else None
    # GLM's first files do not name the function, but only a router with a sigmoid has this bias.
    function = metadata.get("expert_gating_func") or _SIGMOID * any(metadata.layers_with("exp_probs_b.bias"))
    return _sigmoid_router(metadata, common) | {
        "model_type": "deepseek_v3",
        "scoring_func": "sigmoid" if function == _SIGMOID or not common["num_experts"] else "softmax",
        "q_lora_rank": metadata.get("attention.q_lora_rank") or None,
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": metadata.count("attention.key_length_mla", common["head_dim"]) - rope_dim,
        "v_head_dim": metadata.count("attention.value_length_mla", metadata.get("attention.value_length")),
        "rope_parameters": rope_parameters(metadata, rope_dim) | {"mscale": mscale, "mscale_all_dim": mscale},
        "first_k_dense_replace": metadata.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": metadata.count("expert_shared_count", 0, least=0),
    }


def _sigmoid_router(metadata: Metadata, common: Config) -> Config:
    groups = metadata.get("expert_group_count") or 1
    return {
        "n_routed_experts": common["num_experts"],
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale") or 1,
        "n_group": groups,
        "topk_group": metadata.get("expert_group_used_count") or groups,
    }


def _windows(metadata: Metadata, period: int) -> Config:
    """Unless the file lists them, all layers have the window but the last of each period."""
    window, key = metadata.get("attention.sliding_window") or None, "attention.sliding_window_pattern"
    if isinstance(metadata.get(key), list):
        slides = metadata.counts(key)
    else:
        slides = [(index + 1) % metadata.count(key, period) for index in range(metadata.num_layers)]
    return {
        "sliding_window": window,
        "layer_types": _kinds([bool(window and one) for one in slides], "sliding_attention"),
    }


def _kinds(marked: list[bool], kind: str) -> list[str]:
    return [kind if is_marked else "full_attention" for is_marked in marked]


_READERS: dict[str, Callable[[Metadata, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "qwen2": partial(_plain, "qwen2"),
    "qwen3": partial(_plain, "qwen3"),
    "qwen3moe": partial(_plain, "qwen3_moe"),
    "qwen3next": partial(_delta_net, "qwen3_next"),
    "qwen35": partial(_delta_net, "qwen3_5_text"),
    "qwen35moe": partial(_delta_net, "qwen3_5_moe_text"),
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "lfm2": _lfm2,
    "deepseek2": _deepseek2,
}
ARCHITECTURES = tuple(_READERS)
