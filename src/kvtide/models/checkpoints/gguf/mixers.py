"""The tensors of attention and of the recurrences, as transformers has them."""

import numpy as np

from kvtide.models.checkpoints.gguf.view import View, transposed
from kvtide.models.checkpoints.weight import Tensor, Weight
from kvtide.models.layers import AttentionSpec, LatentSpec, RecurrenceSpec

# In these the converter makes neighbours of the two channels that turn together.
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h", "nemotron_h_moe")


def show_mixer(view: View, spec: AttentionSpec | RecurrenceSpec) -> None:
    names = view.model.names
    if isinstance(spec, RecurrenceSpec):
        show = {"delta_net": _delta_net, "mamba2": _mamba2, "short_convolution": _short_convolution}[spec.kind]
        show(view.within(names.recurrence), spec)
    elif spec.latent:
        _latent_attention(view.within(names.attention), spec, spec.latent)
    else:
        _attention(view.within(names.attention), spec)


def _attention(view: View, spec: AttentionSpec) -> None:
    names, query_size, key_size = view.model.names, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    rows = {"attn_q": query_size * (1 + spec.output_gate), "attn_k": key_size, "attn_v": key_size}
    if spec.keys_from is not None:  # it may have them all the same
        view.skip("attn_k", "attn_v", "attn_k_norm")
        del rows["attn_k"], rows["attn_v"]
    elif spec.values_are_keys:
        del rows["attn_v"]
    for of_bias in (False, True)[: 1 + spec.qkv_bias]:
        for name, part in zip("qkv", view.parts(rows, "attn_qkv", of_bias=of_bias), strict=False):
            if name != "v" and view.metadata.architecture in _PERMUTED:
                part = part.take(transposed(spec.head_dim // 2, 2, times=part.shape[0] // spec.head_dim))
            if of_bias:
                view.flatten(f"{name}_proj.bias", part)
            else:
                view.show(f"{name}_proj.weight", part)
    view.output(names.attention_output, "attn_output", query_size, spec.output_bias)
    for name in "qk"[: len(rows)] if spec.qk_norm else ():
        view.gain(names.head_norm.format(name), f"attn_{name}_norm", spec.head_dim)
    if spec.sinks:
        view.rename("sinks", "attn_sinks.weight", spec.num_heads)


def _latent_attention(view: View, spec: AttentionSpec, latent: LatentSpec) -> None:
    heads, rank = spec.num_heads, latent.rank
    query_size, shape = (
        heads * (latent.plain_dim + latent.rope_dim),
        (heads * (latent.plain_dim + latent.value_dim), rank),
    )
    if latent.query_rank:
        view.linear("q_a_proj", "attn_q_a", latent.query_rank, has_bias=spec.qkv_bias)
        view.gain("q_a_layernorm", "attn_q_a_norm", latent.query_rank)
        view.linear("q_b_proj", "attn_q_b", query_size, latent.query_rank)
    else:
        view.linear("q_proj", "attn_q", query_size)
    view.linear("kv_a_proj_with_mqa", "attn_kv_a_mqa", rank + latent.rope_dim, has_bias=spec.qkv_bias)
    view.gain("kv_a_layernorm", "attn_kv_a_norm", rank)
    view.output("o_proj", "attn_output", heads * latent.value_dim, spec.output_bias)
    if view.has("attn_kv_b"):  # an older file, perhaps with the halves as well
        view.linear("kv_b_proj", "attn_kv_b", *shape)
        view.skip("attn_k_b", "attn_v_b")
        return
    keys = view.stored("attn_k_b.weight", heads, rank, latent.plain_dim)
    values = view.stored("attn_v_b.weight", heads, latent.value_dim, rank)
    dtype = keys.scheme if isinstance(keys.scheme, str) and keys.scheme == values.scheme else "float32"

    def joined() -> Tensor:
        return np.concatenate([keys.floats(dtype).swapaxes(1, 2), values.floats(dtype)], axis=1)

    view.compute("kv_b_proj.weight", shape, joined, dtype)


def _delta_net(view: View, spec: RecurrenceSpec) -> None:
    heads, key_heads = spec.num_heads, spec.num_key_heads
    key_size, size = key_heads * spec.key_dim, heads * spec.value_dim
    rows = {"attn_qkv": 2 * key_size + size, "attn_gate": size}
    convolution = view.matrix("ssm_conv1d", rows["attn_qkv"], spec.taps)
    # Qwen3.5's converter lists the first value head of every key head, then every second one, and so on.
    by_head = np.arange(heads) if spec.interleaved else transposed(heads // key_heads, key_heads)
    by_value = (by_head[:, None] * spec.value_dim + np.arange(spec.value_dim)).ravel()
    channels = np.concatenate([np.arange(2 * key_size), 2 * key_size + by_value])
    if not spec.interleaved:
        inputs, gates = view.parts(rows, "attn_qkv_gate")
        view.show("in_proj_qkv.weight", inputs.take(channels))
        view.show("in_proj_z.weight", gates.take(by_value))
        for name, part in zip("ba", view.parts({"ssm_beta": heads, "ssm_alpha": heads}, "ssm_beta_alpha"), strict=True):
            view.show(f"in_proj_{name}.weight", part.take(by_head))
    else:
        view.linear("in_proj_ba", "ssm_ba", 2 * heads)
        if view.has("ssm_in"):  # an older file
            view.linear("in_proj_qkvz", "ssm_in", sum(rows.values()))
        else:
            inputs = Weight.join(view.parts(rows, "attn_qkv_gate"))
            kinds = np.split(np.arange(inputs.shape[0]), np.cumsum([key_size, key_size, size]))
            order = np.concatenate([kind.reshape(key_heads, -1) for kind in kinds], axis=1).ravel()
            view.show("in_proj_qkvz.weight", inputs.take(order))
    view.show("conv1d.weight", convolution.take(channels).regroup(len(channels), 1))
    view.flatten("dt_bias", view.stored("ssm_dt.bias", heads, 1).take(by_head))
    _decay(view, view.stored("ssm_a", heads, 1).take(by_head))
    view.rename("norm.weight", "ssm_norm.weight", spec.value_dim)
    view.show("out_proj.weight", view.matrix("ssm_out", view.model.hidden_size, size).take_columns(by_value))


def _mamba2(view: View, spec: RecurrenceSpec) -> None:
    heads, size = spec.num_heads, spec.num_heads * spec.value_dim
    channels = size + 2 * spec.num_key_heads * spec.key_dim
    view.linear("in_proj", "ssm_in", size + channels + heads)
    view.rename("conv1d.weight", "ssm_conv1d.weight", channels, 1, spec.taps)
    if spec.convolution_bias:
        view.rename("conv1d.bias", "ssm_conv1d.bias", channels)
    view.rename("dt_bias", "ssm_dt.bias", heads)
    view.rename("D", "ssm_d", heads)
    _decay(view, view.stored("ssm_a", heads, 1))
    view.rename("norm.weight", "ssm_norm.weight", size)
    view.output("out_proj", "ssm_out", size)


def _decay(view: View, rates: Weight) -> None:
    """The file has -exp(A_log)."""

    def logarithm() -> Tensor:
        with np.errstate(all="ignore"):  # a head that forgets nothing has 0
            return np.log(-rates.floats(np.float64))

    view.compute("A_log", rates.shape[:1], logarithm)


def _short_convolution(view: View, spec: RecurrenceSpec) -> None:
    size = spec.num_heads * spec.value_dim
    view.linear("in_proj", "shortconv.in_proj", 3 * size)
    view.rename("conv.weight", "shortconv.conv.weight", size, 1, spec.taps)
    view.output("out_proj", "shortconv.out_proj", size)
