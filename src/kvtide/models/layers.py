"""What one layer computes. A family makes these of a config.json.

A field with a default is an option. An implementation of the decoder runs only the options that it names, and those
that are `composed`.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from kvtide.contract.state import StateArray

# swiglu and geglu: silu(gate) * up and gelu(gate) * up.  relu2: max(up, 0) ** 2, without a gate.
# clamped_swiglu, with (alpha, limit): g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1), g = min(gate, limit).
Activation = Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]
T = TypeVar("T")


def composed(default: T) -> T:
    """An option that the loader and the decoder make of plain operations, so that no backend need know of it."""
    return field(default=default, metadata={"composed": True})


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
    # If not all pairs turn: how many do, and the head size by which their frequencies are spaced. The others have
    # the frequency 0, and stay as they are, whatever the attention factor.
    partial: tuple[int, int] | None = None


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention, in its absorbed form: all heads read one row, which is both key and value.

    The cache holds that row's two halves as the key and the value of one KV head, and RoPE turns the first. So a query
    and a head's result are each 2 * head_dim wide: score = query . [key, value], and result = shares @ [key, value].
    """

    rank: int
    rope_dim: int
    plain_dim: int  # of an expanded key, beside the turning channels
    value_dim: int
    query_rank: int | None
    interleaved: bool = composed(False)  # in the checkpoint, neighbouring channels turn together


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
    # (beta, period): queries * (1 + beta * ln(1 + position // period))
    position_scaling: tuple[float, int] | None = None
    value_norm: bool = False  # each value head is RMS-normalized, without a gain
    sinks: bool = False
    keys_from: int | None = None  # it has only queries, and reads the keys and values of this earlier layer
    latent: LatentSpec | None = None
    output_gate: bool = composed(False)  # each query has one beside it, whose sigmoid multiplies the head's result
    values_are_keys: bool = composed(False)  # before their norms and RoPE

    @property
    def query_dim(self) -> int:
        """Of a head's result too."""
        return 2 * self.head_dim if self.latent else self.head_dim


@dataclass(frozen=True)
class RecurrenceSpec:
    """A mixer with one state for the whole prefix. Each kind starts with a convolution, and two go on to a scan."""

    kind: Literal["delta_net", "mamba2", "short_convolution"]
    taps: int
    num_heads: int
    value_dim: int
    num_key_heads: int
    key_dim: int  # 0 without a scan
    projection_bias: bool = composed(False)
    convolution_bias: bool = composed(False)
    step_limits: tuple[float, float] = composed((0.0, math.inf))
    interleaved: bool = composed(False)  # the checkpoint has the projections' rows key head by key head

    @property
    def state_arrays(self) -> tuple[StateArray, ...]:
        channels = 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim
        scanned = [StateArray(self.num_heads, self.key_dim, self.value_dim)] if self.key_dim else []
        return StateArray(1, self.taps - 1, channels), *scanned


@dataclass(frozen=True)
class MlpSpec:
    size: int
    names: tuple[str, ...]  # in a layer of the checkpoint: the gate and up projections, apart or as one, then down
    mlp_bias: bool = False
    activation: Activation = "swiglu"
    clamp: tuple[float, float] | None = None  # alpha and limit


@dataclass(frozen=True)
class ExpertsSpec:
    """MLPs, of which a router chooses some for each token.

    Scores are the softmax of its logits, or the sigmoid of each. The `top_k` are chosen by their scores plus the
    choice bias, and their shares are their scores.
    """

    count: int
    top_k: int
    size: int
    renormalize: bool  # the chosen experts' shares sum to 1
    # Each way in which checkpoints name the tensors: the router's, then as in MlpSpec. {} is an expert's number; a
    # tensor without it holds all of them.
    spellings: tuple[tuple[str, ...], ...]
    shared_mlp: MlpSpec | None = None  # every token passes through it as well
    activation: Activation = "swiglu"
    clamp: tuple[float, float] | None = None
    expert_bias: bool = False  # of the router too
    sigmoid_scores: bool = False
    # (runs, kept): the experts form equal runs, and only those with the highest sum of their two best are chosen from.
    expert_groups: tuple[int, int] | None = None
    routed_scale: float = composed(1.0)
    shared_gate: bool = composed(False)  # a sigmoid of the input multiplies the shared MLP's result
    latent_size: int | None = composed(None)  # the experts work at this width, between two projections
    latent_bias: bool = composed(False)
    # The router, the experts and the shared MLP each normalize the stream, the last two their results too, and each
    # expert has a gain.
    own_norms: bool = composed(False)
    interleaved: bool = composed(False)  # the checkpoint's matrices are [in, out], and gate and up alternate


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | RecurrenceSpec | None
    feed_forward: MlpSpec | ExpertsSpec | None
    residual_scale: float = 1.0  # of what each of the two adds to the stream
    post_norms: bool = composed(False)  # each of the two is normalized before it is added
    stream_scale: bool = composed(False)  # with post_norms: a stored number multiplies the stream at the layer's end


@dataclass(frozen=True)
class WeightNames:
    """What checkpoints call a model's parts. All but the first two lie in a layer."""

    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    mixer_norms: tuple[str, ...] = ("input_layernorm",)  # before, and after if it has `post_norms`
    feed_forward_norms: tuple[str, ...] = ("post_attention_layernorm",)
    attention: str = "self_attn"
    attention_output: str = "o_proj"
    head_norm: str = "{}_norm"  # {} is q or k
    recurrence: str = "linear_attn"
