"""Native models, whole or of one product."""

from functools import cache, cached_property

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.backend import CpuBackend
from kvtide.backends.cpu.packing import ABSENT
from kvtide.contract.pages import Pages
from kvtide.contract.step import StepResult
from kvtide.models.channel_stats import load_stats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from tests.backends.harness import make_draws, make_step

BFLOAT16, FLOAT16, FLOAT32, INT8, INT4, W8A8 = range(6)


@cache
def profiled_pages(folder, name):
    if name == "float16":
        return None
    config = ModelConfig.read(folder)
    stats = load_stats(config, Checkpoint(folder), str(folder), random_tokens(200, seed=99))
    return [Pages(group.layout, own) for group, own in zip(config.cache.in_format(name).groups, stats, strict=True)]


class Spectator(Pages):
    """Leaves the pool as the kernels wrote it, and notes how far from its keys and values they were."""

    @cached_property
    def errors(self):
        return {"kernels": 0, "definition": 0}

    def write(self, pool, addresses, heads, keys, values, positions):
        own = pool.copy()
        is_in_range = super().write(own, addresses, heads, keys, values, positions)
        for name, written in (("kernels", pool), ("definition", own)):
            errors = np.subtract(self.read(written, addresses, heads), (keys, values))
            self.errors[name] += np.square(errors).sum(axis=(1, 2))
        return is_in_range


def load_cpu(folder, num_blocks=48, pool="float16", **options):
    options.setdefault("pages", profiled_pages(folder, pool))
    return CpuBackend(ModelConfig.read(folder), Checkpoint(folder), num_blocks, **options)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 500, count).tolist()


def bare_model(isa="portable", threads=2):
    """Two heads of 2 channels, one KV head, one layer, 16 blocks, and nothing recorded."""
    model = _native.Model(isa, threads, np.zeros((16, 128), np.uint16), 0.0)
    model.add_group(1, 2, 1, 2, np.ones(1, np.float32))
    return model


def add_matrix(model, matrix, target=FLOAT32, gated=False):
    smoothing = ABSENT if target <= FLOAT32 else np.ones(matrix.shape[1], np.float32)
    rows = np.ascontiguousarray(matrix, np.float16 if target == FLOAT16 else np.float32)
    if target == BFLOAT16:
        rows = (rows.view(np.uint32) >> 16).astype(np.uint16)
    return model.add_matrix(rows.view(np.uint8), min(target, FLOAT32), gated, target, smoothing)


def run(model, step, logits=ABSENT):
    arrays = *step[:6], step.draws.view(np.uint8), step.edits.view(np.uint8), logits
    options = step.page_lists, step.masks, None, step.further_rows, step.states, step.read_budgets, step.spare_blocks
    *samples, out_of_range, _ = model.run(*arrays, *options)
    return StepResult(*samples, out_of_range=out_of_range)


def product_model(isa, inputs, weights, target=FLOAT32):
    """A model whose logits for token i are weights @ inputs[i]."""
    model = bare_model(isa)
    model.head(model.select(model.embed(add_matrix(model, inputs))), ABSENT, add_matrix(model, weights, target))
    return model


def read_rows(model, tokens, width):
    """The logits of each of these tokens, in one step."""
    logits = np.empty((len(tokens), width), np.float32)
    run(model, make_step([tokens], draws=make_draws(range(len(tokens)))), logits.reshape(-1))
    return logits


def multiply(isa, inputs, weights, target):
    return read_rows(product_model(isa, inputs, weights, target), range(len(inputs)), len(weights))
