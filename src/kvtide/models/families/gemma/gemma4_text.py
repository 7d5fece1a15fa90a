"""Gemma 4: wider heads in the full layers, and perhaps shared keys, an input for each layer, or experts."""

from dataclasses import replace

from kvtide.models.families.common import attention, experts, slides
from kvtide.models.families.gemma.gemma3_text import DEFAULTS, geglu, gemma
from kvtide.models.fields import Fields
from kvtide.models.layers import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from kvtide.models.spec import ModelSpec

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_FUSED = ("router.proj.weight", "experts.gate_up_proj", "experts.down_proj")
_SEPARATE = ("router.proj.weight", *(f"experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down")))


def read(config: Fields) -> ModelSpec:
    fields = config.with_defaults(**DEFAULTS, vocab_size=262144, num_hidden_layers=30, sliding_window=512)
    fields.choice("use_bidirectional_attention", ("vision",), "vision")  # text is causal
    count, per_layer_size = fields.count("num_hidden_layers"), fields.count("hidden_size_per_layer_input", 256, least=0)
    if per_layer_size and fields.count("vocab_size_per_layer_input", 262144) != fields.count("vocab_size"):
        raise fields.unsupported("vocab_size_per_layer_input", "use a model in which it equals vocab_size")
    # The last layer is full, whatever the config says.
    sliding = [slides(fields, index, (index + 1) % 6 > 0) for index in range(count - 1)] + [False]
    num_own = count - fields.count("num_kv_shared_layers", 0, least=0)
    sources = {sliding[index]: index for index in range(num_own)}
    if len(sources) < len(set(sliding)):
        raise fields.invalid("num_kv_shared_layers", "so few that each kind of layer has one with keys of its own")

    def layer(index: int) -> LayerSpec:
        is_shared, mlp = index >= num_own, geglu(fields)
        mixer = _attention(fields, sources[sliding[index]] if is_shared else index, sliding[index])
        if is_shared:
            mixer = replace(mixer, keys_from=sources[sliding[index]], value_norm=False, values_are_keys=False)
            mlp = replace(mlp, size=mlp.size * (1 + fields.flag("use_double_wide_mlp")))
        feed_forward = _experts(fields, mlp) if fields.flag("enable_moe_block") else mlp
        return LayerSpec(mixer, feed_forward, post_norms=True, stream_scale=True)

    return gemma(fields.replacing(per_layer_config=None), layer, per_layer_size=per_layer_size)


def _attention(fields: Fields, index: int, is_sliding: bool) -> AttentionSpec:
    values_are_keys, own = fields.flag("attention_k_eq_v") and not is_sliding, {}
    if "per_layer_config" in fields.values:  # as transformers saves it, by the layer's number with leading zeros
        layers = fields.within("per_layer_config")
        own = next((layers.table(key) for key in layers.values if key.zfill(9) == f"{index:09}"), {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            raise fields.unsupported("per_layer_config", "use a model whose layers differ only in their heads")
    elif not is_sliding:
        own = {"head_dim": fields.count("global_head_dim", 512)}
        if values_are_keys and fields.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.count("num_global_key_value_heads")
    ropes = fields.within("rope_parameters").with_defaults(**_ROPES)
    rope = ropes.table("sliding_attention" if is_sliding else "full_attention")
    return attention(
        fields.replacing(**own, rope_parameters=rope, rope_scaling=None),
        bias=fields.flag("attention_bias"),
        window=fields.count("sliding_window") if is_sliding else None,
        qk_norm=True,
        value_norm=True,
        score_scale=1.0,
        values_are_keys=values_are_keys,
    )


def _experts(fields: Fields, shared: MlpSpec) -> ExpertsSpec:
    count, size = fields.count("num_experts"), fields.count("moe_intermediate_size")
    routed = experts(fields, count, size, _FUSED, _SEPARATE, top_k_name="top_k_experts")
    return replace(routed, shared_mlp=shared, activation="geglu", own_norms=True)
