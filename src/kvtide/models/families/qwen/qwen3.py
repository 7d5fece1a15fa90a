"""Qwen3: Qwen2 with norms on queries and keys in place of its biases."""

from kvtide.models.families.qwen import qwen2
from kvtide.models.fields import Fields
from kvtide.models.spec import ModelSpec


def read(config: Fields) -> ModelSpec:
    return qwen2.read(config.with_defaults(head_dim=128), bias=config.flag("attention_bias"), qk_norm=True)
