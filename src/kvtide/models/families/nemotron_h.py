"""Nemotron-H: each layer is only one of Mamba-2, attention without RoPE, an MLP and experts."""

from dataclasses import replace

from kvtide.models.families.common import attention, mamba2, model, sigmoid_experts
from kvtide.models.fields import Fields
from kvtide.models.layers import ExpertsSpec, LayerSpec, MlpSpec, RecurrenceSpec, WeightNames
from kvtide.models.spec import ModelSpec

_NAMES = WeightNames("embeddings", "norm_f", ("norm",), ("norm",), attention="mixer", recurrence="mixer")
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_KINDS = (*_LETTERS.values(), "linear_attention", "full_attention")
_PUBLISHED = ("mixer.gate.weight", "mixer.experts.{}.up_proj.weight", "mixer.experts.{}.down_proj.weight")
_FUSED = ("mixer.gate.weight", "mixer.experts.up_proj", "mixer.experts.down_proj")
_OLDER = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def read(config: Fields) -> ModelSpec:
    kinds = config.get("layers_block_type", config.get("layer_types"))
    if kinds is None and isinstance(pattern := config.get("hybrid_override_pattern"), str):
        if set(pattern) - _LETTERS.keys():
            raise config.unsupported("hybrid_override_pattern", f"use a model with only {', '.join(_LETTERS)}")
        kinds = [_LETTERS[letter] for letter in pattern]
    if not isinstance(kinds, list):
        raise config.invalid("layers_block_type", "a list of the layers' kinds")
    fields = config.replacing(
        **{name: config.get(older) for older, name in _OLDER.items() if older in config.values},
        layers_block_type=kinds,
        num_hidden_layers=len(kinds),
    ).with_defaults(max_position_embeddings=4096, num_key_value_heads=8, head_dim=128, n_groups=8, conv_kernel=4)
    fields.choice("mlp_hidden_act", ("relu2",), "relu2")
    fields.choice("mamba_hidden_act", ("silu", "swish"), "silu")
    for name in ("attention_bias", "sliding_window"):
        if fields.get(name):
            raise fields.unsupported(name, "use a model without it")

    def layer(index: int) -> LayerSpec:
        kind = fields.of_layer("layers_block_type", index).choice("layers_block_type", _KINDS)
        if kind == "mlp":
            return LayerSpec(None, _mlp(fields, "mixer", fields.count("intermediate_size")))
        if kind == "moe":
            return LayerSpec(None, _experts(fields))
        return LayerSpec(
            _mamba(fields) if kind in ("mamba", "linear_attention") else attention(fields, rope=None), None
        )

    return model(fields, layer, norm_eps=fields.number("layer_norm_epsilon", 1e-5), names=_NAMES)


def _mamba(fields: Fields) -> RecurrenceSpec:
    heads, head_dim = fields.count("mamba_num_heads", 128), fields.count("mamba_head_dim", 64)
    spec = mamba2(fields, heads, head_dim, fields.count("ssm_state_size", 128), "n_groups", "conv_kernel")
    return replace(spec, projection_bias=fields.flag("use_bias"), convolution_bias=fields.flag("use_conv_bias", True))


def _mlp(fields: Fields, prefix: str, size: int) -> MlpSpec:
    return MlpSpec(size, (f"{prefix}.up_proj", f"{prefix}.down_proj"), fields.flag("mlp_bias"), "relu2")


def _experts(config: Fields) -> ExpertsSpec:
    fields = config.with_defaults(n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=7688)
    latent_size = fields.count("moe_latent_size") if fields.get("moe_latent_size") else None
    return replace(
        sigmoid_experts(fields, _PUBLISHED, _FUSED),
        shared_mlp=_mlp(fields, "mixer.shared_experts", fields.count("moe_shared_expert_intermediate_size", 7688)),
        activation="relu2",
        latent_size=latent_size,
        latent_bias=bool(latent_size) and fields.flag("mlp_bias"),
    )
