"""What a model computes, and what it keeps. A family makes this of a config.json, and the rest of kvtide reads it."""

from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

from kvtide.contract.layout import CacheLayout, GroupLayout
from kvtide.contract.sketches import CHANNEL_BYTES
from kvtide.models.groups import AttentionGroup, group_layers
from kvtide.models.layers import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    RecurrenceSpec,
    RopeSpec,
    WeightNames,
    composed,
)

# Models whose layers are all alike, and have only these options, have a short identity.
_PLAIN_OPTIONS = {
    "window",
    "qk_norm",
    "qkv_bias",
    "output_bias",
    "score_scale",
    "position_scaling",
    "mlp_bias",
    "shared_mlp",
} | {"embedding_scale", "residual_scale", "logit_scale"}
_NOT_STORED = {"max_positions", "logit_scale", "logit_cap", "eos_token_ids", "names", "spellings"}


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
    gain_offset: float = composed(0.0)  # added to the stored gain of each norm, but for those in a recurrence
    # With post_norms: each layer ends by adding a gated input of this size, from a second embedding of the token.
    per_layer_size: int = composed(0)
    names: WeightNames = field(default=WeightNames(), compare=False)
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

    def attends_to_all(self, mixer: AttentionSpec) -> bool:
        """Whether no context passes its window. A read budget holds for such layers of the first group."""
        return mixer.window is None or mixer.window >= self.max_positions

    @property
    def sketch_bytes(self) -> int:
        """For one block of the first group, with room for all its layers. 0 if a read budget holds for none."""
        group = self.groups[0]
        channels = group.num_layers * group.num_kv_heads * group.mixers[0].query_dim
        return channels * CHANNEL_BYTES if any(map(self.attends_to_all, group.mixers)) else 0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def features(self) -> frozenset[str]:
        """The ops and options that a backend needs to run this model."""
        found = set()
        for part in self._parts:
            found |= {option.name for option in _options(part) if "composed" not in option.metadata}
            if isinstance(part, AttentionSpec):
                found |= {"attention"} if part.rope else {"attention", "no_rope"}
            elif isinstance(part, RecurrenceSpec):
                found.add(part.kind)
            elif isinstance(part, MlpSpec | ExpertsSpec):
                found.add("mlp" if isinstance(part, MlpSpec) else "experts")
        return frozenset(found)

    def identity(self) -> dict[str, Any]:
        """All but the weights that decides the stored keys, values and state. Users' tiers are found by it.

        So no entry may change, and a new option gets an entry only in the models that use it.
        """
        mixers = [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]
        feed_forwards = [layer.feed_forward for layer in self.layers if layer.feed_forward]
        ropes = {mixer.rope for mixer in mixers if mixer.rope} or {RopeSpec()}
        if (
            len(mixers) == len(feed_forwards) == self.num_layers
            and len(ropes) == len({(mixer.num_heads, mixer.num_kv_heads, mixer.head_dim) for mixer in mixers}) == 1
            and not any(rope.partial for rope in ropes)
            and {option.name for part in self._parts for option in _options(part)} <= _PLAIN_OPTIONS
        ):
            return self._plain_identity(mixers, feed_forwards, *ropes)
        return _describe(self) | {"rope": [mixer.rope and _describe(mixer.rope) for mixer in mixers]}

    def _plain_identity(
        self, mixers: list[AttentionSpec], feed_forwards: list[MlpSpec | ExpertsSpec], rope: RopeSpec
    ) -> dict[str, Any]:
        by_feature = {
            "no_rope": [not mixer.rope for mixer in mixers],
            "score_scale": [mixer.score_scale for mixer in mixers],
            "position_scaling": [mixer.position_scaling for mixer in mixers],
            "residual_scale": [layer.residual_scale for layer in self.layers],
            "embedding_scale": self.embedding_scale,
            "experts": list(map(_routing, feed_forwards)),
        }
        return {
            **{name: value for name, value in by_feature.items() if name in self.features},
            **_pick(self, "vocab_size hidden_size num_layers norm_eps tied_embeddings"),
            **_pick(mixers[0], "num_heads num_kv_heads head_dim qkv_bias output_bias qk_norm"),
            "windows": tuple(mixer.window for mixer in mixers),
            "intermediate_size": feed_forwards[0].size,
            "mlp_bias": "mlp_bias" in self.features,
            "rope": _pick(rope, "kind theta factor original_positions slow_turns fast_turns truncate attention_factor"),
        }

    @property
    def _parts(self) -> list[Any]:
        parts = [part for layer in self.layers for part in (layer, layer.mixer, layer.feed_forward) if part]
        return [self, *parts, *(part.shared_mlp for part in parts if isinstance(part, ExpertsSpec) and part.shared_mlp)]


def _options(part: Any) -> list[Field[Any]]:
    """Those that are in use."""
    return [one for one in fields(part) if one.compare and one.default not in (MISSING, getattr(part, one.name))]


def _describe(part: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return [*map(plain, value)] if isinstance(value, tuple) else _describe(value) if is_dataclass(value) else value

    described = [one for one in fields(part) if one.default is MISSING] + _options(part)
    return {one.name: plain(getattr(part, one.name)) for one in described if one.name not in _NOT_STORED}


def _routing(spec: MlpSpec | ExpertsSpec) -> list[int] | None:
    if isinstance(spec, MlpSpec):
        return None
    return [spec.count, spec.top_k, spec.renormalize, spec.shared_mlp.size if spec.shared_mlp else 0]


def _pick(source: object, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}
