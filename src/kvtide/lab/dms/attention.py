"""Gated attention and its gradient, a few queries at a time.

The weights are computed again in the backward pass, as in FlashAttention (arXiv:2205.14135), so none are held. Rows
before the queries' own are constants, which spares two of that pass's five products.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Queries at a time: their scores stay in the processor's cache, and those above the diagonal are skipped. They also
# share one choice of rows, as the tokens between two compactions do.
TILE = 64


class _Tile(NamedTuple):
    queries: slice
    rows: slice  # that any of them sees
    weights: Tensor  # [KV heads, queries * group, rows]


@dataclass(frozen=True)
class Context:
    """What a layer's attention reads that has no gradient."""

    keys: Tensor  # [KV heads, earlier rows, width]
    values: Tensor
    sliding_window: int | None = None
    sinks: Tensor | None = None  # [heads]
    effects: Tensor | None = None  # shaped as `log_keep`: gains the square of each token's part of its gradient

    def join(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([self.keys, keys], 1), torch.cat([self.values, values], 1)

    def tiles(self, queries: Tensor, keys: Tensor, log_keep: Tensor | None) -> Iterator[_Tile]:
        (heads, count, group, _), first = queries.shape, self.keys.shape[1]
        positions = torch.arange(first + count, device=keys.device)
        for tile, start in enumerate(range(first, first + count, TILE)):
            stop = min(start + TILE, first + count)
            low, own = max(0, start + 1 - (self.sliding_window or stop)), slice(start - first, stop - first)
            scores = (queries[:, own].flatten(1, 2) @ keys[:, low:stop].mT).view(heads, -1, group, stop - low)
            if log_keep is not None:
                scores += log_keep[:, tile, None, None, low:stop]
            # Only the rows at either end look different to each query.
            age = positions[start:stop, None] - positions[start:stop]
            scores[..., start - stop :].masked_fill_(age[:, None] < 0, -torch.inf)
            if self.sliding_window:
                age = positions[start:stop, None] - positions[low : low + stop - start]
                scores[..., : stop - start].masked_fill_(age[:, None] >= self.sliding_window, -torch.inf)
            if self.sinks is not None:
                scores = torch.cat([scores, self.sinks.view(heads, 1, group, 1).expand(-1, stop - start, -1, -1)], -1)
            yield _Tile(own, slice(low, stop), scores.softmax(-1).flatten(1, 2)[..., : stop - low])


def attend(queries: Tensor, keys: Tensor, values: Tensor, log_keep: Tensor | None, context: Context) -> Tensor:
    """Scaled queries are [KV heads, tokens, group, width], as is the result, and their own rows lack the group.

    `log_keep` is [KV heads, tiles, all rows], and is added to the scores.
    """
    mixed: Tensor = _Attention.apply(queries, keys, values, log_keep, context)  # type: ignore[no-untyped-call]
    return mixed


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, log_keep: Tensor | None, context: Context
    ) -> Tensor:
        all_keys, all_values = context.join(keys, values)
        mixed = torch.empty_like(queries)
        for own, rows, weights in context.tiles(queries, all_keys, log_keep):
            mixed[:, own] = (weights @ all_values[:, rows]).view_as(queries[:, own])
        ctx.context = context
        ctx.save_for_backward(queries, keys, values, log_keep, mixed)
        return mixed

    @staticmethod
    def backward(ctx: Any, of_mixed: Tensor) -> tuple[Tensor | None, ...]:
        context: Context = ctx.context
        queries, keys, values, log_keep, mixed = ctx.saved_tensors
        (all_keys, all_values), first = context.join(keys, values), context.keys.shape[1]
        of_queries, of_keys, of_values = (torch.zeros_like(x, dtype=torch.float32) for x in (queries, keys, values))
        of_keep = None if log_keep is None else torch.zeros_like(log_keep, dtype=torch.float32)
        means = (of_mixed.float() * mixed).sum(-1, keepdim=True).to(mixed)  # of the weights' gradients, as weighted
        for tile, (own, rows, weights) in enumerate(context.tiles(queries, all_keys, log_keep)):
            asked, given, mean = (each[:, own].flatten(1, 2) for each in (queries, of_mixed, means))
            of_scores = (given @ all_values[:, rows].mT).sub_(mean).mul_(weights)
            of_queries[:, own] = (of_scores @ all_keys[:, rows]).view_as(queries[:, own])
            new = slice(max(0, rows.start - first), own.stop)
            of_keys[:, new] += of_scores[..., new.start - new.stop :].mT @ asked
            of_values[:, new] += weights[..., new.start - new.stop :].mT @ given
            if of_keep is not None:
                of_keep[:, tile, rows] = of_scores.sum(1, dtype=torch.float32)
            if context.effects is not None:
                by_token = of_scores.unflatten(1, (own.stop - own.start, -1)).sum(2, dtype=torch.float32)
                context.effects[:, tile, rows] += by_token.square_().sum(1)
        return of_queries, of_keys, of_values, of_keep, None
