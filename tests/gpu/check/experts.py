"""The kernels of a mixture of experts, against NumPy."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kvtide.backends.torch.operands import ExpertWeights
from kvtide.models.layers import ExpertsSpec
from tests.gpu.check.dense import TOLERANCES, all_tiles, assert_same_bits

# No size is a power of two, and each is more than a tile.
HIDDEN, WIDTH, NUM_EXPERTS, TOP_K = 80, 72, 6, 3
SCALE = 0.7
PLAIN = ExpertsSpec(NUM_EXPERTS, TOP_K, WIDTH, True, ())
KINDS = {
    "renormalized": PLAIN,
    "not renormalized": replace(PLAIN, renormalize=False),
    "with GELU": replace(PLAIN, activation="geglu"),
    "clamped, with biases": replace(PLAIN, activation="clamped_swiglu", clamp=(1.702, 1.0), expert_bias=True),
    "without a gate, with biases": replace(PLAIN, activation="relu2", expert_bias=True),
}
# Each with a choice bias and gains, or without.
ROUTERS = {
    "512 experts": (replace(PLAIN, count=512, top_k=10), False),
    "a softmax with a bias": (replace(PLAIN, count=12, renormalize=False), True),
    "groups of a softmax": (replace(PLAIN, count=12, expert_groups=(6, 2)), False),
    "sigmoids": (replace(PLAIN, count=20, sigmoid_scores=True, renormalize=False), False),
    "groups of sigmoids": (replace(PLAIN, count=160, top_k=8, sigmoid_scores=True, expert_groups=(8, 3)), True),
    "groups of one": (replace(PLAIN, sigmoid_scores=True, expert_groups=(6, 4)), True),
}


def checks(device):
    for dtype in TOLERANCES:
        for kind, spec in KINDS.items():
            yield f"experts in {str(dtype).removeprefix('torch.')}, {kind}", partial(check_experts, device, dtype, spec)
    for kind, case in ROUTERS.items():
        yield f"routing, {kind}", partial(check_routing, device, *case)
    yield "experts in any batch, from a graph", partial(check_batches, device)
    yield "experts for damaged logits", partial(check_damage, device)


class Mixture:
    """Expert 0 is in most tokens' choice. The last is only in the padding's, and its weights are NaN."""

    def __init__(self, device, dtype, num_tokens, spec=PLAIN):
        random, send = np.random.default_rng(0), partial(torch.tensor, device=device.place)
        self.kernels, self.spec, rows = device.kernels, spec, WIDTH * (1 + (spec.activation != "relu2"))
        self.tiles = device.tiles
        self.x, self.residual = send(random.standard_normal((2, num_tokens, HIDDEN)), dtype=dtype)
        self.gate_ups = send(random.standard_normal((NUM_EXPERTS, rows, HIDDEN)) / HIDDEN**0.5, dtype=dtype)
        self.downs = send(random.standard_normal((NUM_EXPERTS, HIDDEN, WIDTH)) / WIDTH**0.5, dtype=dtype)
        self.biases = [
            send(random.random((NUM_EXPERTS, size)) * spec.expert_bias, dtype=dtype) for size in (rows, HIDDEN)
        ]
        self.logits = send(np.round(random.standard_normal((num_tokens, NUM_EXPERTS), np.float32)))  # with many ties
        self.owners = send(np.where(np.arange(num_tokens) < num_tokens - 2, 0, -1), dtype=torch.int32)
        self.logits[:, 0] += 1
        self.logits[:, -1] = self.logits[:, :-1].amin(dim=1)
        self.logits[-2:, -1], self.downs[-1] = 9, torch.nan

    def run(self, rows=slice(None), tile=None):
        routing = self.kernels.route(self.logits[rows], self.owners[rows], self.spec)
        weights = ExpertWeights(self.gate_ups, self.downs, *self.biases * self.spec.expert_bias, scale=SCALE)
        tile = tile or self.tiles.pick(self.gate_ups, len(routing.choices), self.spec)
        return self.kernels.experts(self.x[rows], routing, self.spec, weights, self.residual[rows].clone(), tile)


def check_experts(device, dtype, spec):
    mixture = Mixture(device, dtype, 350 if spec is PLAIN else 20, spec)  # more pairs than are searched at a time
    parts = mixture.x, mixture.logits, mixture.gate_ups, mixture.downs, *mixture.biases, mixture.residual
    x, logits, gate_ups, downs, first_biases, down_biases, expected = (part.cpu().double().numpy() for part in parts)
    for token in range(len(x) - 2):
        for expert, weight in zip(*_route(logits[token], spec), strict=True):
            inner = _activate(gate_ups[expert] @ x[token] + first_biases[expert], spec)
            expected[token] += SCALE * weight * (downs[expert] @ inner + down_biases[expert])
    tolerance = TOLERANCES[dtype]
    assert_allclose(mixture.run().cpu().double(), expected, rtol=tolerance / 4, atol=tolerance, equal_nan=False)


def check_routing(device, spec, has_vectors):
    random, send = np.random.default_rng(0), partial(torch.tensor, device=device.place)
    logits, (bias, gains) = random.standard_normal((11, spec.count), np.float32), random.random((2, spec.count), "f4")
    vectors = (bias / 4 - 1, gains) * has_vectors  # so that an expert outside the best groups must not count as 0
    routing = device.kernels.route(send(logits), send(np.zeros(len(logits), np.int32)), spec, *map(send, vectors))
    choices, weights = zip(*(_route(row.astype(float), spec, *vectors) for row in logits), strict=True)
    assert_array_equal(routing.choices.cpu(), choices)
    assert_allclose(routing.weights.cpu(), weights, rtol=1e-5)


def check_batches(device):
    """A graph follows new choices."""
    mixture = Mixture(device, torch.bfloat16 if device.is_gpu else torch.float32, 44)
    output = torch.empty_like(mixture.x)
    (replay,) = device.capture([lambda: output.copy_(mixture.run())])
    mixture.logits[:-2] = mixture.logits[:-2].flip(0)
    replay()
    for rows in (slice(0, 1), slice(40, 41), slice(20, 39)):
        assert_same_bits(device, mixture.run(rows), output[rows])
    for tile in all_tiles(device, mixture.gate_ups, PLAIN):
        assert_same_bits(device, mixture.run(tile=tile), output)


def check_damage(device):
    """Such a token still has experts that exist and differ, and its neighbours are unharmed."""
    mixture = Mixture(device, torch.float32, 8)
    sound = mixture.run().cpu()
    mixture.logits[0], mixture.logits[1], mixture.logits[2, 1:] = torch.nan, torch.inf, -torch.inf
    with np.errstate(all="ignore"):
        choices = device.kernels.route(mixture.logits, mixture.owners, PLAIN).choices.cpu()
        assert_allclose(mixture.run().cpu()[3:], sound[3:], atol=1e-5, equal_nan=False)
    assert_array_equal(choices[[0, 1, 2, -1]], [[0, 1, 2]] * 3 + [[-1] * 3])
    for spec, _ in ROUTERS.values():
        logits = torch.full((2, spec.count), torch.nan, device=device.place)
        with np.errstate(all="ignore"):
            choices = device.kernels.route(logits, mixture.owners[:2], spec).choices[0].tolist()
        assert len({*choices} & {*range(spec.count)}) == spec.top_k


def _route(logits, spec, bias=0, gains=None):
    scores = 1 / (1 + np.exp(-logits)) if spec.sigmoid_scores else np.exp(logits) / np.exp(logits).sum()
    merits = scores + bias
    if spec.expert_groups:
        runs = merits.reshape(spec.expert_groups[0], -1)
        runs[np.argsort(-np.sort(runs)[:, -2:].sum(axis=1))[spec.expert_groups[1] :]] = -np.inf
    chosen = np.argsort(-merits, kind="stable")[: spec.top_k]
    shares = scores[chosen] / (scores[chosen].sum() if spec.renormalize else 1)
    return chosen, shares if gains is None else shares * gains[chosen]


def _activate(both, spec):
    if spec.activation == "relu2":
        return np.maximum(both, 0) ** 2
    gate, up = np.split(both, 2)
    if spec.activation == "geglu":
        return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
    alpha, limit = spec.clamp or (1, np.inf)
    gate = np.minimum(gate, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (up.clip(-limit, limit) + bool(spec.clamp))
