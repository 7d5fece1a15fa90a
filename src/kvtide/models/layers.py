"""What one layer computes. A family makes these of a config.json.

A field with a default is an option. An implementation of the decoder runs only the options that it names.
"""

from dataclasses import dataclass
from typing import Literal

from kvtide.contract.state import StateArray

# swiglu and geglu: silu(gate) * up and gelu(gate) * up.  relu2: max(up, 0) ** 2, without a gate.
# clamped_swiglu, with (alpha, limit): g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1), g = min(gate, limit).
Activation = Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]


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
    output_gate: bool = False


@dataclass(frozen=True)
class RecurrenceSpec:
    """A mixer with one state for the whole prefix. Each kind starts with a convolution, and two go on to a scan."""

    kind: Literal["delta_net", "mamba2", "short_convolution"]
    taps: int
    num_heads: int
    value_dim: int
    num_key_heads: int
    key_dim: int  # 0 without a scan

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
    # (runs, kept): the experts form equal runs, and only those with the highest sum of their two best may be chosen from.
    expert_groups: tuple[int, int] | None = None


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | RecurrenceSpec | None
    feed_forward: MlpSpec | ExpertsSpec | None
    residual_scale: float = 1.0  # of what each of the two adds to the stream
