"""Drive a backend without the engine."""

import numpy as np

from kvtide.backends.reference import ReferenceBackend
from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.contract.pages import ChannelStats, Pages
from kvtide.contract.step import EDIT, PageLists, Step
from kvtide.models.channel_stats import load_stats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from tests.backends.driver import Driver, make_draws


# These import late: `make gpu-check` runs without the native module, and most users of this file need no torch.
def _cpu(*arguments, **options):
    from kvtide.backends.cpu.backend import CpuBackend

    return CpuBackend(*arguments, **{"threads": 2} | options)


def _torch(*arguments, **options):
    from tests.gpu.mirrored import MirroredBackend

    return MirroredBackend(*arguments, **options)


# name -> factory(config, checkpoint, num_blocks)
BACKENDS = {"reference": ReferenceBackend, "cpu": _cpu, "torch": _torch}


def load_backend(name, folder, num_blocks=None, page_format="float16", sample=None, **options):
    """By default its pool has 16 blocks for each group, and room for 8 states.

    A quantized pool's statistics are measured on the tokens of `sample`, or else neutral.
    """
    config, checkpoint = ModelConfig.read(folder), Checkpoint(folder)
    cache = config.cache.in_format(page_format)
    if cache.block.is_quantized:
        layouts = [group.layout for group in cache.groups]
        stats = load_stats(config, checkpoint, str(folder), sample) if sample else map(neutral_stats, layouts)
        options["pages"] = list(map(Pages, layouts, stats))
    return BACKENDS[name](
        config, checkpoint, num_blocks or 16 * len(cache.groups) + 8 * cache.state.num_blocks, **options
    )


def logits_of(backend, step):
    """[draws, vocabulary], before any edit."""
    return backend.run(step._replace(wants_logits=True)).logits


def neutral_stats(layout):
    """They neither centre nor scale."""
    zeros = np.zeros((layout.num_layers, layout.num_kv_heads, layout.head_dim), np.float32)
    return ChannelStats(zeros, zeros + 1, zeros, zeros + 1, zeros[0, 0, ::2], "neutral", zeros)


def shuffled_tables(lengths, seed=0):
    """Deal the pool's first blocks, in random order, to sequences of these lengths."""
    ends = np.cumsum([blocks_for(length) for length in lengths])
    return np.split(np.random.default_rng(seed).permutation(ends[-1]), ends[:-1])


def make_step(sequences, computed=None, tables=None, draws=None, edits=()):
    """A step that computes each sequence of token ids from row `computed[i]` (by default 0) to its end.

    It serves models with one group and no state; `Driver` serves all.

    To continue sequences over several steps, pass the same `tables`; they may be longer than needed. Without `draws`,
    each sequence's last token gets a greedy one. `edits` are (token, penalty, bias) tuples.
    """
    lengths = [len(sequence) for sequence in sequences]
    computed = [0] * len(sequences) if computed is None else computed
    tables = shuffled_tables(lengths) if tables is None else tables
    tokens, positions, slots, blocks = [], [], [], []
    for sequence, start, table in zip(sequences, computed, tables, strict=True):
        rows = range(start, len(sequence))
        tokens.extend(sequence[start:])
        positions.extend(rows)
        slots.extend(table[row // BLOCK_TOKENS] * BLOCK_TOKENS + row % BLOCK_TOKENS for row in rows)
        blocks.extend(table[: blocks_for(len(sequence))])
    token_counts = np.subtract(lengths, computed)
    return Step(
        *(np.array(values, np.int32) for values in (tokens, positions, slots, token_counts, lengths, blocks)),
        draws=make_draws(np.cumsum(token_counts) - 1) if draws is None else draws,
        edits=np.array(list(edits), EDIT),
    )


def with_page_lists(step, sequence, pages, row_counts=None, **observing):
    """Move one of a step's sequences to these pages. By default each head keeps all its rows."""
    rows = step.row_counts.copy()
    tables = np.split(step.block_tables, np.cumsum([blocks_for(count) for count in rows]))
    counts = np.full(pages.shape[:2], rows[sequence] if row_counts is None else row_counts, np.int32)
    rows[sequence] = 0
    del tables[sequence]
    lists = PageLists(sequence, pages.astype(np.int32), counts, **observing)
    return step._replace(row_counts=rows, block_tables=np.concatenate(tables), page_lists=[*step.page_lists, lists])


def score(backend, tokens, chunk=256):
    """The logprob of each token but the first, computed `chunk` tokens a step."""
    layout, logprobs = backend.layout, []
    needed = blocks_for(len(tokens) - 1) * len(layout.groups) + layout.state.num_blocks
    driver = Driver(backend, min(needed, len(backend.pool)))
    sequence = driver.start()
    for start in range(0, len(tokens) - 1, chunk):
        end = min(start + chunk, len(tokens) - 1)
        draws = make_draws(range(end - start), forced=tokens[start + 1 : end + 1])
        logprobs.extend(backend.run(driver.step({sequence: tokens[start:end]}, draws)).logprobs)
    return np.array(logprobs)
