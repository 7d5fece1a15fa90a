"""Page lists in the native module: the same bits however they are run, and no crash whatever they hold."""

import contextlib
from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvtide.backends.cpu import _native
from kvtide.backends.reference import ReferenceBackend
from kvtide.contract.step import Masks
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from tests.backends.harness import make_draws, make_step, with_page_lists
from tests.native.rig import load_cpu, random_tokens

LENGTH, WIDTH, HEADS = 600, 19, (2, 2)
TOKENS = random_tokens(LENGTH)
PAGES = np.random.default_rng(0).permutation(WIDTH * 4).reshape(*HEADS, WIDTH)
INTEGERS = st.sampled_from([-(2**31), -1, 0, 1, 2, 31, 32, 33, 191, 192, 257, 608, 609, 2**31 - 1])


def load_gated(folder, **options):
    backend = load_cpu(folder, **options)
    backend.pool[:] = np.nan
    backend.load_gates(np.random.default_rng(0).standard_normal((*HEADS, 72), np.float32), np.ones(HEADS, np.float32))
    return backend


def run_in_chunks(backend, ends, *, is_listed=True, company=()):
    """The last logits, all gate logits, and the attention of the last 100 tokens."""
    attention, gates = np.zeros((*HEADS, WIDTH * 32), np.float32), []
    for start, end in zip([0, *ends], ends, strict=False):
        tables = [range(WIDTH), *(range(20 + 10 * at, 30 + 10 * at) for at in range(len(company)))]
        step = make_step([TOKENS[:end], *company], [start] + [0] * len(company), tables)
        if is_listed:
            observers = max(0, end - max(start, LENGTH - 100))
            step = with_page_lists(step, 0, PAGES, num_observers=observers, attention=attention)
        result = backend.run(step._replace(wants_gates=True, wants_logits=True))
        gates.append(result.gate_logits[: end - start])
    return result.logits[0].tobytes(), np.concatenate(gates).tobytes(), attention.tobytes()


@pytest.mark.parametrize("pool", ["float16", "int8", "k8v4", "int4"])
@pytest.mark.parametrize("isa", _native.supported_isas())
def test_page_lists_give_the_same_bits_in_any_chunks_batch_and_threads(tiny_model, isa, pool):
    load = partial(load_gated, tiny_model, isa=isa, pool=pool)
    whole = run_in_chunks(load(), [LENGTH])
    totals = np.frombuffer(whole[2], np.float32).reshape(*HEADS, -1).sum(-1)
    np.testing.assert_allclose(totals, 100 * 3, rtol=1e-3)  # observers x query heads
    ends = [7, 255, 257, 490, 511, 512, 513, 520, 598, 599, LENGTH]
    assert run_in_chunks(load(threads=3), ends, company=[TOKENS[:9], TOKENS[5:75]]) == whole
    assert run_in_chunks(load(threads=2), ends, is_listed=False)[:2] == whole[:2]


@pytest.mark.parametrize("pool", ["int8", "k8v4", "int4"])
def test_observers_see_in_a_quantized_pool_what_the_reference_sees(tiny_model, pool):
    native = load_gated(tiny_model, pool=pool)
    reference = ReferenceBackend(ModelConfig.read(tiny_model), Checkpoint(tiny_model), 48, pages=native.pages)
    native.run(with_page_lists(make_step([TOKENS[:-1]]), 0, PAGES))
    reference.pool[:] = native.pool
    attention = np.zeros((2, *HEADS, WIDTH * 32), np.float32)
    for backend, sums in zip((native, reference), attention, strict=True):
        backend.run(with_page_lists(make_step([TOKENS], [LENGTH - 1]), 0, PAGES, num_observers=1, attention=sums))
    np.testing.assert_allclose(attention[0, ..., : LENGTH - 1], attention[1, ..., : LENGTH - 1], rtol=0.05, atol=1e-6)


@pytest.fixture(scope="module")
def backend(tiny_model):
    return load_gated(tiny_model, threads=2)


def good_step():
    step = make_step([TOKENS[:3], TOKENS], [0, 595], [[40], range(WIDTH)], make_draws([2, 7], temperature=1))
    step = with_page_lists(step, 1, PAGES, num_observers=2, attention=np.zeros((*HEADS, WIDTH * 32), np.float32))
    return step._replace(masks=Masks(np.array([0, 1], np.int32), np.full((2, 17), 5, np.int32)), wants_gates=True)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("sequence", 0, "row count of 0"),
        ("sequence", 2, "a row for each token"),
        ("pages", np.full((*HEADS, WIDTH), 48 * 4, np.int32), "page is outside the pool"),
        ("pages", np.zeros((*HEADS, WIDTH - 1), np.int32), "too short"),
        ("row_counts", np.full(HEADS, 4, np.int32), "a row for each token"),
        ("row_counts", np.full((1, 2), 9, np.int32), "each head needs a page list"),
        ("num_observers", 6, "among the new tokens"),
        ("attention", None, "does not fit"),
        ("attention", np.zeros((*HEADS, LENGTH), np.float32), "does not fit"),
        ("attention", np.zeros((*HEADS, WIDTH * 32)), "contiguous, writable float32"),
    ],
)
def test_page_lists_that_do_not_fit_are_refused_by_cause(backend, field, value, cause):
    step = good_step()
    with pytest.raises(ValueError, match=cause):
        backend.run(step._replace(page_lists=[step.page_lists[0]._replace(**{field: value})]))


@settings(max_examples=200, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_damaged_page_lists_and_masks_are_refused_or_give_real_tokens(backend, data):
    step = good_step()
    parts = [*step.page_lists[0], *step.masks]
    for _ in range(data.draw(st.integers(1, 2))):
        index = data.draw(st.integers(0, len(parts) - 1))
        if isinstance(parts[index], int):
            parts[index] = data.draw(INTEGERS)
        elif data.draw(st.integers(0, 4)) == 0:
            parts[index] = parts[index][1:]
        elif size := parts[index].size:
            parts[index].flat[data.draw(st.integers(0, size - 1))] = data.draw(INTEGERS)
    with contextlib.suppress(ValueError):
        tokens = backend.run(step._replace(page_lists=[tuple(parts[:5])], masks=Masks(*parts[5:]))).tokens
        assert all(0 <= token < 515 for token in tokens)


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_threads_move_side_by_side_end_as_if_moved_in_order(tiny_model, seed):
    """Chains of short runs: each run's rows go where an earlier one's were."""
    backend, random = load_cpu(tiny_model, threads=4), np.random.default_rng(seed)
    backend.pool[:] = random.standard_normal(backend.pool.shape)
    runs = random.permutation(48 * 4 * 4)[:, None] * 8 + np.arange(8)
    gap = 3**seed
    sources, targets = runs[gap:].ravel(), runs[:-gap].ravel()
    expected = backend.pool.copy()
    backend.pages[0].move(expected, sources, targets)
    backend.move_rows(sources, targets)
    assert backend.pool.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("sources", "targets"), [([0, -1], [1, 2]), ([0, 0], [1, 48 * 4 * 32]), ([0], [1, 2])])
def test_moves_that_do_not_fit_are_refused_before_any_is_made(backend, sources, targets):
    backend.run(make_step([TOKENS[:5]], tables=[[0]]))
    before = backend.pool.tobytes()
    with pytest.raises(ValueError, match=r"outside the pool|needs a target"):
        backend.move_rows(np.array(sources, np.int64), np.array(targets, np.int64))
    assert backend.pool.tobytes() == before
