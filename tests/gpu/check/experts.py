"""The kernels of a mixture of experts, against NumPy."""

from functools import partial

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal

# No size is a power of two, and each is more than a tile.
HIDDEN, WIDTH, NUM_EXPERTS, TOP_K = 80, 72, 6, 3
SCALE = 0.7
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def checks(device):
    for dtype in TOLERANCES:
        for kind, renormalize in {"renormalized": True, "not renormalized": False}.items():
            name = f"experts in {str(dtype).removeprefix('torch.')}, {kind}"
            yield name, partial(check_experts, device, dtype, renormalize)
    yield "experts in any batch, from a graph", partial(check_batches, device)
    yield "experts for damaged logits", partial(check_damage, device)


class Mixture:
    """Expert 0 is in most tokens' choice. The last is only in the padding's, and its weights are NaN."""

    def __init__(self, device, dtype, num_tokens):
        random, send = np.random.default_rng(0), partial(torch.tensor, device=device.place)
        self.kernels = device.kernels
        self.x, self.residual = send(random.standard_normal((2, num_tokens, HIDDEN)), dtype=dtype)
        self.gate_ups = send(random.standard_normal((NUM_EXPERTS, 2 * WIDTH, HIDDEN)) / HIDDEN**0.5, dtype=dtype)
        self.downs = send(random.standard_normal((NUM_EXPERTS, HIDDEN, WIDTH)) / WIDTH**0.5, dtype=dtype)
        self.logits = send(np.round(random.standard_normal((num_tokens, NUM_EXPERTS), np.float32)))  # with many ties
        self.owners = send(np.where(np.arange(num_tokens) < num_tokens - 2, 0, -1), dtype=torch.int32)
        self.logits[:, 0] += 1
        self.logits[:, -1] = self.logits[:, :-1].amin(dim=1)
        self.logits[-2:, -1], self.downs[-1] = 9, torch.nan

    def run(self, renormalize=True, rows=slice(None)):
        routing = self.kernels.route(self.logits[rows], self.owners[rows], TOP_K, renormalize)
        residual = self.residual[rows].clone()
        return self.kernels.experts(self.x[rows], routing, self.gate_ups, self.downs, residual, SCALE)


def check_experts(device, dtype, renormalize):
    mixture = Mixture(device, dtype, 350)  # with more pairs than are searched at a time
    parts = mixture.x, mixture.logits, mixture.gate_ups, mixture.downs, mixture.residual
    x, logits, gate_ups, downs, expected = (part.cpu().double().numpy() for part in parts)
    for token in range(len(x) - 2):
        shares = np.exp(logits[token]) / np.exp(logits[token]).sum()
        chosen = np.argsort(-shares, kind="stable")[:TOP_K]
        for expert in chosen:
            gate, up = np.split(gate_ups[expert] @ x[token], 2)
            weight = shares[expert] / (shares[chosen].sum() if renormalize else 1)
            expected[token] += SCALE * weight * (downs[expert] @ (gate / (1 + np.exp(-gate)) * up))
    assert_allclose(mixture.run(renormalize).cpu().double(), expected, atol=TOLERANCES[dtype], equal_nan=False)


def check_batches(device):
    """A graph follows new choices. On a GPU results are equal to the bit. A CPU's BLAS rounds a row by its place."""
    mixture = Mixture(device, torch.bfloat16 if device.is_gpu else torch.float32, 90)
    output = torch.empty_like(mixture.x)
    (replay,) = device.capture([lambda: output.copy_(mixture.run())])
    mixture.logits[:-2] = mixture.logits[:-2].flip(0)
    replay()
    for rows in (slice(0, 1), slice(80, 81), slice(60, 88)):
        alone, together = mixture.run(rows=rows).float().cpu(), output[rows].float().cpu()
        assert_allclose(alone, together, rtol=0, atol=0 if device.is_gpu else 1e-5, equal_nan=False)


def check_damage(device):
    """Such a token still has experts that exist and differ, and its neighbours are unharmed."""
    mixture = Mixture(device, torch.float32, 8)
    sound = mixture.run().cpu()
    mixture.logits[0], mixture.logits[1], mixture.logits[2, 1:] = torch.nan, torch.inf, -torch.inf
    with np.errstate(all="ignore"):
        choices = device.kernels.route(mixture.logits, mixture.owners, TOP_K, True).choices.cpu()
        assert_allclose(mixture.run().cpu()[3:], sound[3:], atol=1e-5, equal_nan=False)
    assert_array_equal(choices[[0, 1, 2, -1]], [[0, 1, 2]] * 3 + [[-1] * 3])
