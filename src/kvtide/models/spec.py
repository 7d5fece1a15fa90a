"""What a model computes, and what it keeps. A family makes this of a config.json, and the rest of kvtide reads it."""

from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any

from kvtide.contract.layout import BlockLayout, CacheLayout, GroupLayout
from kvtide.models.groups import AttentionGroup, group_layers
from kvtide.models.layers import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, RecurrenceSpec, RopeSpec


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_positions: int  # the usable context, RoPE scaling included
    tied_embeddings: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    served_positions: int | None = field(default=None, compare=False)  # if fewer than `max_positions`; no option

    @cached_property
    def groups(self) -> tuple[AttentionGroup, ...]:
        mixers = {
            index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, AttentionSpec)
        }
        own = {index: mixer for index, mixer in mixers.items() if mixer.keys_from is None}
        return group_layers(own, self.served_positions or self.max_positions)

    @cached_property
    def cache(self) -> CacheLayout:
        recurrences = (layer.mixer for layer in self.layers if isinstance(layer.mixer, RecurrenceSpec))
        return CacheLayout(
            tuple(GroupLayout(group.layout, group.window) for group in self.groups),
            tuple(array for mixer in recurrences for array in mixer.state_arrays),
        )

    def pages_of(self, layer: int) -> tuple[int, int]:
        """The group, and the place in it, of an attention layer that has keys of its own."""
        return next((at, one.layers.index(layer)) for at, one in enumerate(self.groups) if layer in one.layers)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        """In every layer, as are the next two, unless `features` says otherwise."""
        return self.layers[0].mixer.num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.layers[0].mixer.num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.layers[0].mixer.head_dim

    @property
    def rope(self) -> RopeSpec:
        """Of all layers that have one, unless `features` says otherwise."""
        return next((layer.mixer.rope for layer in self.layers if layer.mixer.rope), RopeSpec())

    @property
    def uses_rope(self) -> tuple[bool, ...]:
        return tuple(layer.mixer.rope is not None for layer in self.layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(layer.mixer.window for layer in self.layers)

    @property
    def layout(self) -> BlockLayout:
        return BlockLayout(self.num_layers, self.num_kv_heads, self.head_dim)

    @cached_property
    def features(self) -> frozenset[str]:
        """The ops and options that running this model takes."""
        mixers, feed_forwards = [layer.mixer for layer in self.layers], [layer.feed_forward for layer in self.layers]
        found = {"attention", *("experts" if isinstance(part, ExpertsSpec) else "mlp" for part in feed_forwards)}
        parts: list[Any] = [self, *self.layers, *mixers, *feed_forwards]
        for part in parts:
            found |= {
                field.name
                for field in fields(part)
                if field.compare and field.default not in (MISSING, getattr(part, field.name))
            }
        for name in ("num_heads", "num_kv_heads", "head_dim", "rope"):
            if len({getattr(mixer, name) for mixer in mixers} - {None}) > 1:
                found.add(f"{name} that differs between layers")
        return frozenset(found if all(self.uses_rope) else found | {"no_rope"})

    def identity(self) -> dict[str, Any]:
        """All but the weights that decides the stored keys and values. Users' tiers are found by it.

        So no entry may change, and a new option gets an entry only in the models that use it.
        """
        first, layers = self.layers[0], self.layers
        by_feature = {
            "no_rope": [not uses for uses in self.uses_rope],
            "score_scale": [layer.mixer.score_scale for layer in layers],
            "position_scaling": [layer.mixer.position_scaling for layer in layers],
            "residual_scale": [layer.residual_scale for layer in layers],
            "embedding_scale": self.embedding_scale,
            "experts": [_routing(layer.feed_forward) for layer in layers],
        }
        return {
            **{name: value for name, value in by_feature.items() if name in self.features},
            **_pick(self, "vocab_size hidden_size num_layers num_heads num_kv_heads head_dim norm_eps windows"),
            **_pick(first.mixer, "qkv_bias output_bias qk_norm"),
            "intermediate_size": first.feed_forward.size,
            "mlp_bias": "mlp_bias" in self.features,
            "tied_embeddings": self.tied_embeddings,
            "rope": _pick(
                self.rope, "kind theta factor original_positions slow_turns fast_turns truncate attention_factor"
            ),
        }


def _routing(spec: MlpSpec | ExpertsSpec) -> list[int] | None:
    if isinstance(spec, MlpSpec):
        return None
    return [spec.count, spec.top_k, spec.renormalize, spec.shared_mlp.size if spec.shared_mlp else 0]


def _pick(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}
