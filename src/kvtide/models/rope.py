"""Rotary position embedding: its settings in a config, and how fast each pair of channels turns."""

import math
from dataclasses import replace

import numpy as np

from kvtide.contract.step import Floats
from kvtide.models.fields import Fields
from kvtide.models.groups import AttentionGroup
from kvtide.models.layers import RopeSpec


def rope_fields(config: Fields) -> Fields:
    """Old configs have `rope_scaling` beside `rope_theta`; new ones hold both in `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    table = config.table(key)
    if any(isinstance(value, dict) for value in table.values()):
        raise config.unsupported(key, "use a model with the same RoPE settings in every layer")
    inherited = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    return Fields(inherited | {"rope_type": table.get("type")} | table, config.path)


def read_rope(config: Fields, head_dim: int, *, may_be_partial: bool = False) -> RopeSpec:
    """`may_be_partial`: the family leaves the end of a head as it is, if the config says so."""
    fields, rope = rope_fields(config), read_scaling(config)
    if (share := fields.number("partial_rotary_factor", 1)) == 1:
        return rope
    if share > 1 or head_dim * share < 2:
        raise fields.invalid("partial_rotary_factor", "at most 1, and enough for a pair of channels")
    size = int(head_dim * share)
    if fields.get("rope_type") == "proportional":  # the slowest pairs of a whole head stand still
        return replace(rope, partial=(size // 2, head_dim))
    if not may_be_partial or size % 2:
        what = "whole pairs of channels" if may_be_partial else "whole heads"
        raise fields.unsupported("partial_rotary_factor", f"use a model that rotates {what}")
    return replace(rope, partial=(size // 2, size))


def read_scaling(config: Fields) -> RopeSpec:
    """All but how much of a head turns."""
    fields = rope_fields(config)
    kind = fields.choice("rope_type", ("default", "linear", "llama3", "yarn", "proportional"), "default")
    theta = fields.number("rope_theta", 10_000, above=1)
    stated = config.count("max_position_embeddings")
    if kind == "default":
        return RopeSpec(kind, theta, original_positions=stated)
    if kind == "proportional":
        return RopeSpec("linear", theta, fields.number("factor", 1), stated)
    if kind == "linear":
        return RopeSpec(kind, theta, fields.number("factor"), stated)
    name = "original_max_position_embeddings"
    original = config.count(name, fields.count(name, stated))
    if kind == "llama3":
        slow = fields.number("low_freq_factor")
        fast = fields.number("high_freq_factor", above=slow)
        return RopeSpec(kind, theta, fields.number("factor"), original, slow, fast)
    factor = fields.number("factor", stated / original)
    return RopeSpec(
        kind,
        theta,
        factor,
        original,
        slow_turns=fields.number("beta_slow", 1),
        fast_turns=fields.number("beta_fast", 32),
        truncate=fields.flag("truncate", True),
        attention_factor=fields.number("attention_factor", _yarn_attention_factor(fields, factor)),
    )


def _yarn_attention_factor(fields: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        return (1 + growth * fields.number("mscale")) / (1 + growth * fields.number("mscale_all_dim"))
    return 1 + growth


def rope_frequencies(group: AttentionGroup) -> tuple[Floats, float]:
    """Return the inverse frequencies, [head_dim / 2], and the factor on cos and sin.

    Channel i pairs with channel i + head_dim / 2. Their angle is the float32 product of position and frequency.
    A pair with the frequency 0 ignores the factor.
    """
    rope = group.rope
    num_turning, head_dim = rope.partial or (group.head_dim // 2, group.head_dim)
    # A frequency's last bit is multiplied by the position, so round to float32 where transformers does.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.kind == "llama3":
        turns = (rope.original_positions * frequencies / (2 * math.pi)).astype(np.float32)
        kept = _ramp(turns, rope.slow_turns, rope.fast_turns)
    elif rope.kind == "yarn":
        kept = 1 - _ramp(np.arange(head_dim // 2, dtype=np.float32), *_yarn_blend(rope, head_dim))
    else:
        kept = np.zeros_like(frequencies)
    blended = frequencies / rope.factor * (1 - kept) + frequencies * kept
    return np.pad(blended[:num_turning], (0, group.head_dim // 2 - num_turning)).astype(
        np.float32
    ), rope.attention_factor


def page_frequencies(group: AttentionGroup) -> Floats:
    """[layers * KV heads, head_dim / 2]: how fast each page's keys turn, which is not at all without RoPE."""
    return np.outer(np.repeat(group.uses_rope, group.num_kv_heads), rope_frequencies(group)[0])


def _ramp(x: Floats, start: float, end: float) -> Floats:
    return np.clip((x - start) / (end - start or 0.001), 0, 1)


def _yarn_blend(rope: RopeSpec, head_dim: int) -> tuple[float, float]:
    """The channels between which YaRN (arXiv:2309.00071) goes from kept to slowed frequencies."""
    start, end = (
        head_dim / 2 * math.log(rope.original_positions / (2 * math.pi * turns), rope.theta)
        for turns in (rope.fast_turns, rope.slow_turns)
    )
    if rope.truncate:
        start, end = math.floor(start), math.ceil(end)
    return max(start, 0), min(end, head_dim - 1)
