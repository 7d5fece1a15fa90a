"""The parts that the decoder composes of operations. M is a backend's matrix."""

from collections.abc import Iterable
from typing import Generic, NamedTuple

from kvtide.contract.step import Floats
from kvtide.models.layers import LatentSpec
from kvtide.models.operands import Attention, Convolution, Experts, Linear, M, Mlp, Scan
from kvtide.models.spec import ModelSpec


class LatentAttention(NamedTuple, Generic[M]):
    spec: LatentSpec
    attention: Attention[M]  # its `qkv` yields the queries or their own latent, the latent, and the turning channels
    latent_gain: Floats
    query_gain: Floats | None
    query_up: Linear[M] | None
    absorb: M  # [heads, row, query]: a query as it meets the cached row
    expand: M  # [heads, value, row]

    @property
    def output(self) -> Linear[M]:
        return self.attention.output


class ShortConvolution(NamedTuple, Generic[M]):
    inputs: Linear[M]  # a gate before the convolution, one after it, and what passes through
    convolution: Convolution
    output: Linear[M]


class Recurrence(NamedTuple, Generic[M]):
    inputs: Linear[M]  # the scan's queries, keys and values, then a gate on its result
    rates: Linear[M]
    convolution: Convolution
    scan: Scan
    gain: Floats
    output: Linear[M]


Mixer = Attention[M] | LatentAttention[M] | ShortConvolution[M] | Recurrence[M]


class BranchGains(NamedTuple):
    router_input: Floats
    routed_input: Floats
    routed_output: Floats
    shared_output: Floats


class Mixture(NamedTuple, Generic[M]):
    """Experts, and what lies around them."""

    experts: Experts[M]
    shared: Mlp[M] | None
    shared_gate: Linear[M] | None
    latent: tuple[Linear[M], Linear[M]] | None  # to the experts' width, and back
    gains: BranchGains | None


class LayerInput(NamedTuple, Generic[M]):
    """How a layer takes in its per-layer input."""

    gate: Linear[M]
    output: Linear[M]
    gain: Floats


class PerLayerEmbedding(NamedTuple, Generic[M]):
    """Each has the inputs of all layers side by side."""

    table: M
    projection: Linear[M]
    gain: Floats


class Layer(NamedTuple, Generic[M]):
    mixer_gains: tuple[Floats, ...]  # of the norm before it, and of one after it if there is one
    mixer: Mixer[M] | None
    feed_forward_gains: tuple[Floats, ...]
    feed_forward: Mlp[M] | Mixture[M] | None
    input: LayerInput[M] | None
    scale: float  # of the stream, at the end


class Weights(NamedTuple, Generic[M]):
    spec: ModelSpec
    embedding: M
    layers: Iterable[Layer[M]]
    final_gain: Floats
    head: M  # the same object as `embedding` when they are tied
    per_layer: PerLayerEmbedding[M] | None = None
