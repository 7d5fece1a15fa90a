"""Quantized weights on the torch backend. check/packed.py has the checks of its kernels."""

from pathlib import Path

import numpy as np
import pytest
import torch

from kvtide.backends.torch.weights import quantizer
from kvtide.backends.torch.weights.loading import Packer
from kvtide.models.checkpoints import ggml
from kvtide.models.checkpoints.codes import Scheme
from kvtide.models.checkpoints.weight import Weight
from tests.backends.harness import load_backend, score
from tests.gpu.check.packed import random_weight

CPU = torch.device("cpu")
FILES = sorted((Path(__file__).parents[1] / "models/checkpoints/quantized").iterdir())
TYPES = [each for each in ggml.TYPES.values() if isinstance(each.scheme, Scheme)]


@pytest.mark.parametrize("folder", FILES, ids=lambda folder: folder.name)
def test_a_quantized_file_answers_as_on_the_reference_backend(folder):
    tokens, backend = np.random.default_rng(0).integers(24, size=20).tolist(), load_backend("torch", folder)
    np.testing.assert_allclose(score(backend, tokens), score(load_backend("reference", folder), tokens), atol=0.005)
    assert backend.weight_format == "checkpoint"


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_packed_weights_take_what_was_planned_and_within_5_percent_of_the_file(kind):
    weight, pack = random_weight(kind.scheme, 3, 1024), Packer(CPU, torch.float32)
    stored = 3 * 1024 // kind.block * kind.block_bytes
    assert stored <= pack(weight, "linear").nbytes == pack.nbytes(weight, "linear") <= 1.05 * stored


@pytest.mark.parametrize(("target", "most"), [("int8", 0.006), ("int4", 0.068)])
def test_quantizing_loses_little_at_any_size_of_weights_and_in_any_slice(target, most):
    rows = np.random.default_rng(0).standard_normal((1800, 300), np.float32)
    rows *= np.logspace(-9, 6, len(rows), dtype=np.float32)[:, None]
    rows[0], rows[1], rows[2] = 0, 3, -3
    (run,) = Packer(CPU, torch.float32, target)(Weight.of(rows), "linear").runs
    found = run.floats(0, slice(None)).numpy()
    assert run.scheme == quantizer.SCHEMES[target]
    np.testing.assert_allclose(found[:3], rows[:3], rtol=0.01, atol=1e-20)
    errors = np.linalg.norm((found - rows)[3:], axis=1) / np.linalg.norm(rows[3:], axis=1)
    assert errors.mean() < most and errors.max() < 1.5 * most


def test_int4_leaves_the_vocabulary_eight_bits_and_routers_their_floats():
    weight, pack = random_weight("float32", 2), Packer(CPU, torch.float32, "int4")
    assert [pack(weight, role).runs[0].scheme.bits for role in ("embedding", "head", "swiglu")] == [8, 8, 4]
    assert np.array_equal(pack(weight, "exact"), weight.values)


def test_blocks_of_differently_quantized_weights_never_share_a_key(tiny_model):
    cases = [(name, each) for name in ("cpu", "torch") for each in ("int8", "int4")] + [("torch", None)]
    assert len({load_backend(name, tiny_model, quantization=each).weight_format for name, each in cases}) == len(cases)
