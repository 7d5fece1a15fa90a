"""Native models, whole or of one product."""

from dataclasses import replace
from functools import cache

import numpy as np

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.backend import CpuBackend
from kvtide.backends.cpu.recorder import ABSENT
from kvtide.contract.pages import Pages
from kvtide.contract.step import StepResult
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.profile import fit_profile
from tests.backends.harness import make_draws, make_step

FLOAT32, INT8, INT4 = 2, 3, 4


@cache
def profiled_pages(folder, name):
    config = ModelConfig.read(folder)
    profile = None if name == "float16" else fit_profile(config, Checkpoint(folder), random_tokens(200, seed=99))
    return Pages(replace(config.layout, format=name), profile)


def load_cpu(folder, num_blocks=48, pool="float16", **options):
    options.setdefault("pages", profiled_pages(folder, pool))
    return CpuBackend(ModelConfig.read(folder), Checkpoint(folder), num_blocks, **options)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 500, count).tolist()


def bare_model(isa="portable"):
    """Two heads of 2 channels, one KV head, one layer, 16 blocks, and nothing recorded."""
    return _native.Model(isa, 2, np.zeros((16, 1, 1, 2, 64), np.uint16), 2, 0.0, np.ones(1, np.float32), 1.0, True)


def add_matrix(model, matrix, target=FLOAT32):
    smoothing = ABSENT if target == FLOAT32 else np.ones(matrix.shape[1], np.float32)
    return model.add_matrix(np.ascontiguousarray(matrix, np.float32).view(np.uint8), FLOAT32, False, target, smoothing)


def run(model, step, logits=ABSENT):
    *samples, out_of_range = model.run(*step[:6], step.draws.view(np.uint8), step.edits.view(np.uint8), logits)
    return StepResult(*samples, out_of_range=out_of_range)


def product_model(isa, inputs, weights, target=FLOAT32):
    """A model whose logits for token i are weights @ inputs[i]."""
    model = bare_model(isa)
    model.head(model.select(model.embed(add_matrix(model, inputs))), ABSENT, add_matrix(model, weights, target))
    return model


def multiply(isa, inputs, weights, target):
    products = np.empty((len(inputs), len(weights)), np.float32)
    rows = range(len(inputs))
    run(product_model(isa, inputs, weights, target), make_step([rows], draws=make_draws(rows)), products.reshape(-1))
    return products
