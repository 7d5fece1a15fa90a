"""The experts' kernel against NumPy, in every weight format and instruction set."""

import numpy as np
import pytest

from kvtide.backends.cpu.recorder import ABSENT
from tests.native.rig import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, add_matrix, bare_model, read_rows

HIDDEN, INNER, EXPERTS, TOP_K, SCALE = 72, 40, 6, 3, 0.25  # neither width is whole groups


def exact_in_16_bits(random, *shape):
    return random.integers(-100, 101, shape) / 256


class Mixture:
    def __init__(self, rows, renormalize=True):
        random = np.random.default_rng(0)
        self.renormalize = renormalize
        self.gain = random.uniform(0.5, 1.5, HIDDEN).astype(np.float32)
        self.router = exact_in_16_bits(random, EXPERTS, HIDDEN)
        self.gate_ups = exact_in_16_bits(random, EXPERTS, 2 * INNER, HIDDEN)
        self.downs = exact_in_16_bits(random, EXPERTS, HIDDEN, INNER)
        self.x = random.normal(size=(rows, HIDDEN)).astype(np.float32)

    def expected(self):
        normed = self.x / np.sqrt(np.square(self.x).mean(axis=1, keepdims=True)) * self.gain
        logits = normed @ self.router.T
        ranks = np.argsort(-logits, axis=1, kind="stable").argsort(axis=1)
        weights = np.exp(logits) * (ranks < TOP_K)
        weights /= (weights if self.renormalize else np.exp(logits)).sum(axis=1, keepdims=True)
        gates, ups = np.split(normed @ self.gate_ups.transpose(0, 2, 1), 2, axis=2)
        outputs = (gates / (1 + np.exp(-gates)) * ups) @ self.downs.transpose(0, 2, 1)
        return self.x + SCALE * np.einsum("re,erh->rh", weights, outputs)

    def record(self, isa, target, threads=2):
        """A model whose logits for token i are the layer's output for row i."""
        model = bare_model(isa, threads)
        x = model.embed(add_matrix(model, self.x))
        router = add_matrix(model, self.router, min(target, FLOAT32))
        gate_ups = [add_matrix(model, matrix, target, gated=True) for matrix in self.gate_ups]
        downs = [add_matrix(model, matrix, target) for matrix in self.downs]
        y = model.experts(x, self.gain, router, gate_ups, downs, TOP_K, self.renormalize, x, SCALE)
        model.head(model.select(y), ABSENT, add_matrix(model, np.eye(HIDDEN)))
        return model

    def error(self, isa, target):
        got, expected = read_rows(self.record(isa, target), range(len(self.x)), HIDDEN), self.expected()
        return np.linalg.norm(got - expected) / np.linalg.norm(expected - self.x)


@pytest.mark.parametrize(
    ("target", "tolerance"), [(BFLOAT16, 1e-5), (FLOAT16, 1e-5), (FLOAT32, 1e-5), (INT8, 0.025), (INT4, 0.22)]
)
@pytest.mark.parametrize("renormalize", [True, False])
def test_experts_agree_with_numpy(isa, target, tolerance, renormalize):
    assert Mixture(37, renormalize).error(isa, target) < tolerance


def test_a_tie_goes_to_the_expert_with_the_lower_number(isa):
    mixture = Mixture(20)
    mixture.router[1:] = mixture.router[1]
    assert mixture.error(isa, FLOAT32) < 1e-5


@pytest.mark.parametrize("target", [BFLOAT16, INT8, INT4])
def test_a_row_gets_the_same_bits_in_any_batch_and_on_any_threads(isa, target):
    mixture = Mixture(300)  # some experts get more rows than a block holds
    whole = read_rows(mixture.record(isa, target, threads=1), range(300), HIDDEN)
    model = mixture.record(isa, target, threads=3)
    for rows in ([7], [299, 0], range(50, 67), range(299, -1, -1)):
        np.testing.assert_array_equal(read_rows(model, rows, HIDDEN), whole[list(rows)])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_a_number_leaves_the_others_alone(isa, poison):
    mixture = Mixture(9)
    clean = read_rows(mixture.record(isa, INT8), range(9), HIDDEN)
    mixture.x[0] = poison
    np.testing.assert_array_equal(read_rows(mixture.record(isa, INT8), range(9), HIDDEN)[1:], clean[1:])
