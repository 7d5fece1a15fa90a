"""Paged attention, a sequence at a time. pages.py reads and writes the rows."""

import math
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from kvtide.backends.torch.batch import NO_WINDOW, PART, READER, SEQUENCE, Batch, Budgeted
from kvtide.backends.torch.operands import Rope, Site
from kvtide.backends.torch.portable import skipping
from kvtide.contract.layout import BLOCK_TOKENS, FINE_ROWS
from kvtide.contract.step import Floats, Ints, Longs


def attend(qkv: Tensor, rope: Rope, batch: Batch[Tensor], site: Site, observed: Tensor | None) -> Tensor:
    """Turn the queries and keys, store the keys and values, and return a row for each token.

    `observed` gets, for each page of each sequence with observers, the attention that they gave to its rows.
    """
    shape, spec, group = site.heads.shape, site.spec, batch.groups[site.group]
    all_heads, num_halves = qkv.float().unflatten(1, (-1, shape.head_dim)), shape.num_heads * shape.halves
    queries = all_heads[:, :num_halves].unflatten(1, (shape.num_heads, shape.halves))
    queries = torch.cat([_place(queries[:, :, 0], rope.query_gain, rope, site), queries[:, :, 1:].flatten(2)], dim=2)
    if spec.position_scaling:
        beta, period = spec.position_scaling
        queries = queries * (1 + beta * (batch.positions // period).log1p())[:, None, None]
    heads = site.layer * shape.num_kv_heads + np.arange(shape.num_kv_heads)
    sequences = [each for each in group.sequences.numpy().view(SEQUENCE) if each["num_tokens"]]
    spans = [slice(each["first_token"], each["first_token"] + each["num_tokens"]) for each in sequences]
    found = [_find_rows(each, batch.tables.numpy(), heads, site) for each in sequences]

    if spec.keys_from is None:
        keys, values = all_heads[:, num_halves:].chunk(2, dim=1)
        keys = _place(keys, rope.key_gain, rope, site)
        values = functional.rms_norm(values, [shape.head_dim], eps=rope.eps) if spec.value_norm else values
        for sequence, span, (rows, addresses, counts) in zip(sequences, spans, found, strict=True):
            if sequence["width"]:
                new_rows = counts[:, None] + np.arange(span.start - span.stop, 0)
                slots = np.take_along_axis(addresses, np.searchsorted(rows, new_rows), axis=1).T
            else:
                blocks, offsets = np.divmod(group.slots.numpy()[span, None].astype(np.int64), BLOCK_TOKENS)
                slots = (blocks * shape.block_units + heads * shape.page_units) * BLOCK_TOKENS + offsets
            if not _write(site, slots, heads, keys[span], values[span], batch.positions.numpy()[span]):
                site.out_of_range[batch.owners[span.start]] = 1

    mixed = torch.zeros_like(queries)
    budgeted = site.skipping and batch.budgeted
    tiles = budgeted.others if budgeted else group.parts
    parts = np.concatenate([tiles.short.numpy(), tiles.long.numpy()]).view(PART)
    tiled = set(parts["sequence"][parts["end"] > 0].tolist())
    for sequence, span, (rows, addresses, counts) in zip(sequences, spans, found, strict=True):
        if int(batch.owners[span.start]) not in tiled:
            continue
        ages = counts[:, None, None, None] + np.arange(span.start - span.stop, 0)[:, None] - rows
        mixed[span], weights = _mix(site, queries[span], addresses, heads, ages)
        if observed is not None and sequence["num_observers"]:
            width = int(sequence["width"]) * BLOCK_TOKENS
            start = int(sequence["first_observed"]) * BLOCK_TOKENS + int(heads[0]) * width
            sums = weights[:, :, -sequence["num_observers"] :].sum(dim=(1, 2))
            observed[start : start + len(heads) * width].view(len(heads), width)[:, rows] = sums
    if budgeted:
        _attend_readers(queries, mixed, budgeted, batch, heads, site)
    if spec.latent and site.mix_stats is not None:
        mixed[..., : shape.head_dim].masked_fill_(site.mix_stats[0, 0, 1] == 0, 0)
    return mixed.flatten(1).to(qkv.dtype)


def _attend_readers(
    queries: Tensor, mixed: Tensor, budgeted: Budgeted[Tensor], batch: Batch[Tensor], heads: Longs, site: Site
) -> None:
    """Sketch the stale blocks, and then give each token under a read budget its row of `mixed`."""
    shape, tables, sequences = site.heads.shape, batch.tables.numpy(), batch.groups[0].sequences.numpy().view(SEQUENCE)
    assert site.skipping

    def read_keys(sequence: np.void, pages: Longs) -> Floats:
        rows = (pages[..., None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).reshape(len(heads), -1)
        addresses = _addresses(sequence, tables, heads, rows.clip(max=sequence["num_rows"] - 1), site)
        return _read(site, addresses, heads, int(rows[0, 0]))[0][:, 0].numpy()

    start, count = budgeted.stale.tolist()
    owners, pages, blocks = tables[start : start + 3 * count].reshape(-1, 3).T
    for owner in set(owners.tolist()):
        own = owners == owner
        skipping.sketch(site, partial(read_keys, sequences[int(owner)]), pages[own].astype(np.int64), blocks[own])
    readers = np.concatenate([wave.records.numpy() for wave in budgeted.waves]).view(READER)
    for reader in readers[readers["budget"] > 0]:
        sequence, token, row = sequences[reader["sequence"]], int(reader["token"]), int(reader["row"])
        own_queries = queries[token].unflatten(0, (shape.num_kv_heads, shape.gqa_size)).numpy()
        chosen = skipping.choose(site, partial(read_keys, sequence), own_queries, reader, tables)
        rows = (chosen[..., None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).reshape(len(heads), -1)
        addresses = _addresses(sequence, tables, heads, rows.clip(max=row), site)
        if site.skipping.far:
            skipping.fetch(site, site.skipping.far, np.unique(addresses // (BLOCK_TOKENS * shape.page_units)))
        mixed[token] = _mix(site, queries[token, None], addresses, heads, row - rows[:, None, None])[0][0]


def _mix(site: Site, queries: Tensor, addresses: Longs, heads: Longs, ages: Longs) -> tuple[Tensor, Tensor]:
    """The results, and the weights. These and `ages` are [KV heads, queries of each, tokens, rows]."""
    keys, values = _read(site, addresses, heads)
    own = queries.unflatten(1, (len(heads), -1)).permute(1, 2, 0, 3)
    scores = own @ keys.mT / (1 / site.scale)
    scores.masked_fill_(torch.from_numpy((ages < 0) | (ages >= (site.spec.window or NO_WINDOW))), -math.inf)
    if site.sinks is not None:
        scores = torch.cat([scores, site.sinks.view(*own.shape[:2], 1, 1).expand(*own.shape[:3], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : addresses.shape[1]]
    return (weights @ values).flatten(0, 1).transpose(0, 1), weights


def _place(heads: Tensor, gain: Tensor | None, rope: Rope, site: Site) -> Tensor:
    """Normalize them, and turn them to their positions."""
    heads = heads if gain is None else functional.rms_norm(heads, gain.shape, gain.float(), rope.eps)
    if not site.spec.rope:
        return heads
    (first, second), cosines, sines = heads.chunk(2, dim=-1), rope.cosines[:, None], rope.sines[:, None]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)


def _find_rows(sequence: np.void, tables: Ints, heads: Longs, site: Site) -> tuple[Longs, Longs, Longs]:
    """The rows to read, each head's addresses for them, and how many rows it has. Pages count in the shape's units.

    In place of a row that a head lacks or cannot see it has the nearest one that it can, which is never NaN.
    """
    starts = _first_entries(sequence, heads)
    counts = (tables[starts - 1] if sequence["width"] else np.full(len(heads), sequence["num_rows"])).astype(np.int64)
    oldest = np.maximum(counts - sequence["num_tokens"] - (site.spec.window or NO_WINDOW) + 1, 0)
    rows = np.r_[:FINE_ROWS, max(FINE_ROWS, oldest.min()) : counts.max()]  # `Pages.read` knows the first by their place
    return rows, _addresses(sequence, tables, heads, rows.clip(oldest[:, None], counts[:, None] - 1), site), counts


def _first_entries(sequence: np.void, heads: Longs) -> Longs:
    start, width = int(sequence["first_entry"]), int(sequence["width"])
    return start + heads * (1 + width) + 1 if width else np.full(len(heads), start)


def _addresses(sequence: np.void, tables: Ints, heads: Longs, rows: Longs, site: Site) -> Longs:
    """Of each head's `rows`."""
    shape, is_listed, (entries, offsets) = site.heads.shape, sequence["width"], np.divmod(rows, BLOCK_TOKENS)
    found = tables[_first_entries(sequence, heads)[:, None] + entries].astype(np.int64)
    pages = found * shape.page_units if is_listed else found * shape.block_units + heads[:, None] * shape.page_units
    addresses: Longs = pages * BLOCK_TOKENS + offsets
    return addresses


def _gather(site: Site, addresses: Longs) -> tuple[NDArray[np.uint8], Longs, Longs]:
    """A view of a page at every unit of the pool, those that have these rows, and the addresses among just those."""
    pages = site.pool.view(-1).unfold(0, site.heads.pages.layout.page_bytes, site.heads.shape.unit).numpy()
    used, places = np.unique(addresses // BLOCK_TOKENS, return_inverse=True)
    return pages, used, places.reshape(addresses.shape) * BLOCK_TOKENS + addresses % BLOCK_TOKENS


def _write(site: Site, slots: Longs, heads: Longs, keys: Tensor, values: Tensor, positions: Ints) -> bool:
    pages, used, slots = _gather(site, slots)
    own, rows = pages[used], (keys.flatten(0, 1).numpy(), values.flatten(0, 1).numpy())
    is_in_range = site.heads.pages.write(
        own.view(np.float16), slots.ravel(), np.tile(heads, len(slots)), *rows, positions.repeat(len(heads))
    )
    pages[used] = own
    return bool(is_in_range.all())


def _read(site: Site, addresses: Longs, heads: Longs, first_row: int = 0) -> tuple[Tensor, Tensor]:
    """Keys and values, each [KV heads, 1, rows, width]. A latent's whole row is both."""
    pages, used, addresses = _gather(site, addresses)
    own = pages[used].view(np.float16)
    read = partial(site.heads.pages.read, own, first_row=first_row)
    stored = [read(rows, int(head)) for rows, head in zip(addresses, heads, strict=True)]
    keys, values = (torch.from_numpy(np.stack(x, dtype=np.float32))[:, None] for x in zip(*stored, strict=True))
    if site.spec.latent:
        keys = values = torch.cat([keys, values], dim=-1)
    return keys, values
