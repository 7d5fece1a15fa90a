"""Every instruction set against the reference."""

import numpy as np
import pytest

from kvtide.backends.cpu import _native
from kvtide.backends.cpu.attention import describe_coding
from kvtide.backends.cpu.backend import choose_isa
from kvtide.backends.cpu.packing import ABSENT
from kvtide.backends.reference_sampling import sample
from kvtide.contract.layout import BlockLayout
from kvtide.contract.pages import Pages
from kvtide.support.errors import KvtideError
from tests.backends.harness import load_backend, make_draws, make_step, neutral_stats, score, shuffled_tables
from tests.native.rig import (
    INT4,
    INT8,
    W8A8,
    add_matrix,
    bare_model,
    load_cpu,
    multiply,
    product_model,
    random_tokens,
    read_rows,
    run,
)

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
HADAMARD = np.array([[(-1) ** (row & column).bit_count() for column in range(32)] for row in range(32)])


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_agree_with_the_reference(isa, checkpoints, family):
    sequences = [random_tokens(length, length) for length in (300, 33, 5)]
    tables = shuffled_tables(map(len, sequences))
    prefixes = [sequence[:-2] for sequence in sequences]
    steps = [
        make_step(prefixes, None, tables, make_draws(range(0, 332, 3), forced=7)),
        make_step(sequences, list(map(len, prefixes)), tables, make_draws(range(6), forced=9)),
    ]
    native, reference = load_cpu(checkpoints[family], 16, isa=isa), load_backend("reference", checkpoints[family])
    native.pool[:] = reference.pool[:] = np.nan
    for step in steps:
        np.testing.assert_allclose(native.run(step).logprobs, reference.run(step).logprobs, atol=3e-3, equal_nan=False)
    np.testing.assert_allclose(native.pool, reference.pool, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("quantization", "tolerance"), [("w8a8", 0.12), ("int8", 0.12), ("int4", 0.6)])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_models_stay_near_the_reference(isa, checkpoints, family, quantization, tolerance):
    tokens = random_tokens(80)
    exact = score(load_backend("reference", checkpoints[family]), tokens)
    error = np.abs(score(load_cpu(checkpoints[family], 4, isa=isa, quantization=quantization), tokens) - exact).mean()
    assert tolerance / 20 < error < tolerance


@pytest.mark.parametrize(("target", "tolerance"), [(W8A8, 0.012), (INT8, 0.012), (INT4, 0.12)])
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 16, 131])
def test_integer_products_have_only_rounding_noise(isa, target, tolerance, rows):
    random = np.random.default_rng(rows)
    inputs, weights = random.normal(size=(rows, 200)), random.normal(size=(150, 200))
    exact = inputs @ weights.T
    assert np.linalg.norm(multiply(isa, inputs, weights, target) - exact) < tolerance * np.linalg.norm(exact)


@pytest.mark.parametrize("width", [1, 33, 96, 576, 1000, 1025, 2300])
def test_w8a8_tames_outliers_at_any_width_with_the_same_bits_in_any_batch(isa, width):
    random = np.random.default_rng(width)
    inputs, weights = random.normal(size=(20, width)), random.normal(size=(70, width))
    inputs[::2, -1], weights[::3, 0] = 300, 50
    inputs[3], inputs[5], inputs[7] = 0, np.nan, np.inf
    model = product_model(isa, inputs, weights, W8A8)
    whole, finite = read_rows(model, range(20), 70), np.isfinite(inputs[:, 0])
    assert not np.isfinite(whole[~finite]).any()
    typical = np.outer(*(np.linalg.norm(each, axis=1) for each in (inputs[finite], weights))) / np.sqrt(width)
    assert (np.abs(whole[finite] - inputs[finite] @ weights.T) <= 0.08 * typical).all()
    for count in (1, 2, 3, 4, 5, 13):
        np.testing.assert_array_equal(read_rows(model, range(20 - count, 20), 70), whole[-count:])

    model = bare_model(isa)
    looked_up = model.select(model.embed(add_matrix(model, weights, W8A8)))
    model.head(looked_up, ABSENT, add_matrix(model, inputs[finite]))
    assert (np.abs(read_rows(model, range(70), 18).T - inputs[finite] @ weights.T) <= 0.08 * typical).all()


@pytest.mark.parametrize("target", [W8A8, INT8, INT4])
def test_integer_sums_never_saturate_or_wrap(isa, target):
    # After the kernels' rotation these are runs of equal values: against themselves, they give the largest sums.
    runs = np.array([np.arange(32) < length for length in range(1, 33)], float)
    halves = runs * (np.arange(32) % 4 < 2)
    rotated = np.concatenate([runs, halves, runs * (-1) ** np.arange(32), np.zeros((1, 32))])
    vectors = np.concatenate([rotated, -rotated]) @ HADAMARD
    # w8a8 spreads a lone group evenly, so that a whole segment has the largest sums.
    vectors = np.pad(vectors[::3], ((0, 0), (0, 992))) if target == W8A8 else np.tile(vectors, 2)
    products = multiply(isa, vectors, vectors, target)
    largest = np.outer(*[np.linalg.norm(vectors, axis=1)] * 2)
    assert (np.abs(products - multiply("portable", vectors, vectors, target)) <= 0.05 * largest + 1e-9).all()
    if target != INT4:
        assert (np.abs(products - vectors @ vectors.T) <= 0.03 * largest + 1e-9).all()


def test_keys_and_values_are_rounded_to_float16_as_numpy_rounds_them(isa):
    values = np.float32([0, 1e-9, 3e-8, 1e-7, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 0.1, 65504, 65520, 1e9])
    values = np.concatenate([values, -values])
    model = bare_model(isa)
    qkv = model.embed(add_matrix(model, np.pad(values[:, None], ((0, 0), (7, 0)))))
    model.head(model.select(model.attend(qkv, 0, 1, ABSENT, ABSENT)), ABSENT, add_matrix(model, np.eye(len(values), 4)))
    seen, rows = np.empty((len(values), len(values)), np.float32), range(len(values))
    run(model, make_step([rows], draws=make_draws(rows)), seen.reshape(-1))  # a window of 1 gives back each value
    np.testing.assert_array_equal(seen[:, 1], values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("pool", ["float16", "int4"])
def test_any_channel_of_a_key_or_value_is_seen_to_leave_the_range(isa, pool):
    """Heads of 18 have a whole vector and a tail. Token i has one odd number, in channel i of its key and value."""
    size = 18
    pages = Pages(layout := BlockLayout(1, 1, size, pool), neutral_stats(layout))
    shape, frequencies = (2 * size, layout.block_bytes // 2), np.zeros(size // 2, np.float32)
    for number in (65505, -np.inf, np.nan, 100):
        model = _native.Model(isa, 2, np.zeros(shape, np.uint16), 0.0)
        model.add_group(1, 1, 1, size, frequencies, coding=describe_coding(pages))
        table = np.where(np.eye(2 * size, 3 * size, size), number, 0)
        mixed = model.attend(model.embed(add_matrix(model, table)), 0, 1, ABSENT, ABSENT)
        model.head(model.select(mixed), ABSENT, add_matrix(model, np.eye(2 * size, size)))
        result = run(model, make_step([[token] for token in range(2 * size)]))
        assert result.out_of_range == ([] if number == 100 else list(range(2 * size)))


@pytest.mark.parametrize("spread", [0.01, 1, 8])
def test_sampling_agrees_with_the_reference(isa, spread):
    random = np.random.default_rng(0)
    count, vocab = 120, 2500
    logits = (random.normal(size=(8, vocab)) * spread).astype(np.float32)
    logits[4:] = logits[4:].round(1)  # ties
    draws = make_draws(
        np.sort(random.integers(0, 8, count)),
        temperature=random.choice([0, 0.3, 1, 5], count),
        top_k=random.choice([0, 1, 5, 900], count),
        top_p=random.choice([1, 0.95, 0.4, 0], count),
        min_p=random.choice([0, 0, 0.13], count),
        uniform=random.random(count),
        num_logprobs=6,
        num_edits=1,
    )
    edits = [(random.integers(vocab), 1.3, random.choice([-np.inf, 2])) for _ in range(count)]
    step = make_step([range(8)], draws=draws, edits=edits)
    got = run(product_model(isa, np.eye(8), logits.T), step)
    wanted = sample(logits[draws["token_index"]], step.draws, step.edits)
    assert (got.tokens != wanted.tokens).sum() <= 1  # a draw can fall within rounding of a boundary
    np.testing.assert_array_equal(got.top_tokens, wanted.top_tokens)
    np.testing.assert_allclose(got.top_logprobs, wanted.top_logprobs, atol=1e-5)


def test_the_instruction_set_can_be_chosen(monkeypatch):
    monkeypatch.setenv("KVTIDE_ISA", " Portable")
    assert choose_isa() == "portable"
    monkeypatch.setenv("KVTIDE_ISA", "mmx")
    with pytest.raises(KvtideError, match=r"KVTIDE_ISA is 'mmx' but this processor runs only .*portable"):
        choose_isa()
