"""A scan in torch, a chunk of tokens at a time (arXiv:2405.21060 and 2412.06464).

It rounds unlike serving's, which training can afford: token by token, the backward pass would hold a state for each.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvtide.models.operands import Scan

_CHUNK = 64


def scan_in_chunks(qkv: Tensor, rates: Tensor, scan: Scan, state: Tensor) -> tuple[Tensor, Tensor]:
    """The results, and the state after the last token. All are float32."""
    heads, size = scan.num_heads, scan.num_key_heads * scan.key_dim
    both = qkv[:, : 2 * size].reshape(-1, 2, scan.num_key_heads, scan.key_dim)
    values = qkv[:, 2 * size :].reshape(-1, heads, scan.value_dim).transpose(0, 1)  # [heads, tokens, value_dim]
    steps = functional.softplus(rates[:, :heads] + rates.new_tensor(scan.step_bias)).clamp(*scan.step_limits)
    strengths = rates[:, heads:].sigmoid() if scan.is_delta else steps
    if scan.is_delta:
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(heads // scan.num_key_heads, 2).permute(1, 2, 0, 3)
    parts = queries, keys, values, strengths.T[..., None], (steps * rates.new_tensor(scan.decay)).T[..., None]
    results = []
    for q, k, v, strength, exponents in zip(*(part.split(_CHUNK, 1) for part in parts), strict=True):
        total = exponents.cumsum(1)
        is_seen = q.new_ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
        kept = (total - total.mT).where(is_seen, -torch.inf).exp()  # [heads, token, earlier token]
        if scan.is_delta:
            # What a token adds depends on what the earlier ones added.
            overlaps, news = strength * kept * (k @ k.mT), strength * (v - total.exp() * (k @ state))
            added = torch.linalg.solve_triangular(overlaps, news, upper=False, unitriangular=True)
        else:
            added = strength * v
        results.append(total.exp() * (q @ state) + (kept * (q @ k.mT)) @ added)
        state = total[:, -1:].exp() * state + (k * kept[:, -1, :, None]).mT @ added
    y = torch.cat(results, 1) / (math.sqrt(scan.key_dim) if scan.is_delta else 1)
    if scan.skip is not None:
        y = y + rates.new_tensor(scan.skip)[:, None, None] * values
    return y.transpose(0, 1).flatten(1), state
