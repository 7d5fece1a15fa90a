"""Deals a model's attention layers into the groups of its cache."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvtide.contract.layout import BlockLayout
from kvtide.models.layers import AttentionSpec, RopeSpec
from kvtide.support.errors import KvtideError


@dataclass(frozen=True)
class AttentionGroup:
    """Layers with heads of one shape and at most one RoPE, whose pages share a block."""

    layers: tuple[int, ...]  # of the model
    mixers: tuple[AttentionSpec, ...]

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        return self.mixers[0].num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.mixers[0].num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.mixers[0].head_dim

    @property
    def rope(self) -> RopeSpec:
        """Of all layers that have one."""
        return next((mixer.rope for mixer in self.mixers if mixer.rope), RopeSpec())

    @property
    def uses_rope(self) -> tuple[bool, ...]:
        return tuple(mixer.rope is not None for mixer in self.mixers)

    @property
    def window(self) -> int | None:
        """The widest."""
        windows = [mixer.window for mixer in self.mixers if mixer.window]
        return max(windows) if len(windows) == self.num_layers else None

    @property
    def layout(self) -> BlockLayout:
        return BlockLayout(self.num_layers, self.num_kv_heads, self.head_dim)


def group_layers(mixers: Mapping[int, AttentionSpec], context: int) -> tuple[AttentionGroup, ...]:
    """`mixers` are those with keys of their own, by layer. The first group has the layers that reach furthest.

    The others are cut to fit its blocks. Windows that would fill less than half of a block gain less than they waste,
    so they stay with the first group if they can, as do those that the context never passes.
    """
    if not mixers:
        raise KvtideError("the model has no attention layer; use one that has some")
    by_window: dict[int | None, list[int]] = {}
    for layer, mixer in mixers.items():
        by_window.setdefault(mixer.window, []).append(layer)
    first, *others = (by_window[window] for window in sorted(by_window, key=lambda window: -(window or 2**32)))
    for layers in others.copy():
        gains = (mixers[layers[0]].window or context) < context and 2 * len(layers) >= len(first)
        if not gains and _are_alike([mixers[layer] for layer in first + layers]):
            first = sorted(first + layers)
            others.remove(layers)
    if not all(_are_alike([mixers[layer] for layer in layers]) for layers in (first, *others)):
        raise KvtideError("the model's layers with the same window differ in their heads or RoPE; use another model")

    def width(layers: list[int]) -> int:
        return mixers[layers[0]].num_kv_heads * mixers[layers[0]].head_dim

    runs = [first]
    for layers in others:
        count = max(1, len(first) * width(first) // width(layers))
        runs += (layers[at : at + count] for at in range(0, len(layers), count))
    return tuple(AttentionGroup(tuple(run), tuple(mixers[layer] for layer in run)) for run in runs)


def _are_alike(mixers: list[AttentionSpec]) -> bool:
    shapes = {(mixer.num_heads, mixer.num_kv_heads, mixer.head_dim, mixer.latent) for mixer in mixers}
    return len(shapes) == 1 and len({mixer.rope for mixer in mixers} - {None}) <= 1
