"""What a model computes, layer by layer. A family makes these of a config.json, and the rest of kvtide reads them.

A field with a default is an option. An implementation of the decoder runs only the options that it names.
"""

from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any

from kvtide.contract.layout import BlockLayout


@dataclass(frozen=True)
class RopeSpec:
    kind: str = "default"  # or linear, llama3, yarn
    theta: float = 10_000.0
    factor: float = 1.0  # how much the slowest channels are slowed
    original_positions: int = 0  # the context before scaling
    # llama3 and YaRN slow down the channels that turn fewer than `slow_turns` times within the original context,
    # keep those that turn more than `fast_turns` times, and blend the rest.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    truncate: bool = False  # YaRN: the blend starts and ends on whole channels
    attention_factor: float = 1.0  # YaRN: multiplies cos and sin


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec | None
    window: int | None = None  # a token sees this many of the last rows, its own included
    qk_norm: bool = False  # each query and key head is RMS-normalized before RoPE
    qkv_bias: bool = False
    output_bias: bool = False
    score_scale: float | None = None  # in place of head_dim ** -0.5
    position_scaling: tuple[float, int] | None = (
        None  # (beta, period): queries * (1 + beta * ln(1 + position // period))
    )


@dataclass(frozen=True)
class MlpSpec:
    """SwiGLU."""

    size: int
    names: tuple[str, ...]  # in a layer of the checkpoint: the gate and up projections, apart or as one, then down
    mlp_bias: bool = False


@dataclass(frozen=True)
class ExpertsSpec:
    """MLPs without biases. A router chooses some for each token, and weighs their results by its softmax."""

    count: int
    top_k: int
    size: int
    renormalize: bool  # the softmax is over the chosen experts, not over all
    # Each way in which checkpoints name the tensors: the router's, then as in MlpSpec. {} is an expert's number; a
    # tensor without it holds all of them.
    spellings: tuple[tuple[str, ...], ...]
    shared_mlp: MlpSpec | None = None  # every token passes through it as well


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    feed_forward: MlpSpec | ExpertsSpec
    residual_scale: float = 1.0  # of what each of the two adds to the stream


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
            found |= {field.name for field in fields(part) if field.default not in (MISSING, getattr(part, field.name))}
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
