"""Describes a model's attention groups and layers to the native model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.contract.pages import Pages
from kvtide.contract.step import Floats
from kvtide.models.operands import Attention
from kvtide.models.rope import rope_frequencies
from kvtide.models.spec import ModelSpec

ATTENTION_FEATURES = frozenset(
    {"attention", "window", "no_rope", "qk_norm", "qkv_bias", "output_bias", "score_scale", "position_scaling"}
    | {"value_norm", "sinks", "keys_from", "latent"}
)
_NO_WINDOW = 2**31 - 1


def add_groups(
    model: _native.Model, spec: ModelSpec, pages: Sequence[Pages], share_pages: bool, may_round: bool = False
) -> None:
    """With `may_round`, attention gives up float32's precision for speed, so its blocks need keys of their own."""
    for group, own in zip(spec.groups, pages, strict=True):
        model.add_group(
            group.num_layers,
            group.num_heads,
            group.num_kv_heads,
            group.head_dim,
            *rope_frequencies(group),
            trained_length=spec.max_positions,
            coding=describe_coding(own),
            uses_rope=group.uses_rope,
            is_latent=group.mixers[0].latent is not None,
            share_pages=share_pages,
            may_round=may_round,
        )


def record_attention(model: _native.Model, qkv: int, attention: Attention[Any]) -> int:
    spec = attention.spec
    query_gain, key_gain = (
        np.empty(0, np.float32) if gain is None else gain for gain in (attention.query_gain, attention.key_gain)
    )
    return model.attend(
        qkv,
        attention.layer,
        spec.window or _NO_WINDOW,
        query_gain,
        key_gain,
        scale=spec.score_scale,
        position_scaling=spec.position_scaling,
        group=attention.group,
        sinks=attention.sinks,
        value_norm=spec.value_norm,
        has_keys=spec.keys_from is None,
        uses_rope=spec.rope is not None,
    )


def describe_coding(pages: Pages) -> tuple[int, int, Floats, Floats] | None:
    layout, stats = pages.layout, pages.stats
    if not (layout.is_quantized and stats):
        return None
    rows = np.ones((layout.num_layers, layout.num_kv_heads, 5, layout.stored_dim), np.float32)
    rows[:, :, ::2] = 0  # the padding has a mean of 0 and a scale of 1
    given = stats.key_means, stats.key_scales, stats.value_means, stats.value_scales, stats.query_means
    rows[..., : layout.head_dim] = np.stack(given, axis=2)
    return *layout.bits, rows, stats.turns
