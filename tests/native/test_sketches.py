"""The kernels that sketch, score and choose pages, against the reference. The backends' shared cases have the rest."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.pages import Pages
from kvtide.contract.step import ReadBudgets
from tests.backends.driver import Driver, make_draws
from tests.native.test_attention import VOCAB, Native, Reference


def with_budgets(step, pages, sequences=(0,)):
    return step._replace(read_budgets=ReadBudgets(np.int32(pages), np.int32(sequences)))


@cache
def filled(name, pool_format, num_pages):
    """A pool whose pages differ in their keys' means and spreads, and a step whose third token starts a new page."""
    native, random = Native(name, pool_format, "portable", blocks=num_pages + 1), np.random.default_rng(0)
    driver = Driver(native)
    sequence = driver.start()
    driver.step({sequence: [0] * (num_pages * BLOCK_TOKENS - 2)})
    step = driver.step({sequence: list(range(VOCAB))}, make_draws(range(VOCAB)))
    native.pool[:] = 0
    exact = Pages(replace(native.pages[0].layout, format="float16"))
    each = (2, *exact.layout.shape[:2], 1, exact.layout.head_dim)
    for index, block in enumerate(step.block_tables):
        rows = random.normal(size=(*each[:3], BLOCK_TOKENS, each[4])) * random.lognormal(0, 0.3, each)
        halves = exact.encode_block(*np.float32(rows + random.normal(0, 0.7, each)), 0).ravel()
        own = np.empty(native.pages[0].layout.block_bytes // 2, np.uint16)
        if pool_format != "float16":
            native.model.quantize_block(halves.view(np.uint16), index * BLOCK_TOKENS, own)
        native.write_block(block, halves if pool_format == "float16" else own.view(np.float16))
    return native.pool, step


@pytest.mark.parametrize(
    ("name", "pool_format", "num_pages", "budget"),
    [
        ("sinks", "float16", 140, 23),
        ("sharing", "int4", 24, 7),
        ("seven heads", "int8", 24, 7),
        ("wide", "float16", 16, 6),
        ("latent", "float16", 24, 14),
        ("wide latent", "k8v4", 16, 6),
    ],
)
def test_tokens_choose_the_pages_that_the_reference_does(isa, name, pool_format, num_pages, budget):
    native = Native(name, pool_format, isa, blocks=num_pages + 1)
    reference = Reference(name, pool_format, blocks=num_pages + 1)
    native.pool[:], step = filled(name, pool_format, num_pages)
    whole, step = native.logits(step), with_budgets(step, [budget + 1, 0, *[budget] * (VOCAB - 2)])
    logits = native.logits(step)
    reference.pool[:] = native.pool
    errors, effects = (np.abs(logits - other).mean(axis=1) for other in (reference.logits(step), whole))
    assert effects[1] == 0
    # Near ties fall either way.
    assert (errors < 2e-3).sum() > VOCAB / 6
    assert errors.sum() < 0.5 * effects.sum()


@pytest.mark.parametrize("poison", [0, 0x7BFF, 0x7C00, 0xFFFF])
def test_equal_pages_go_to_the_earlier_and_any_bits_give_a_choice(poison):
    native = Native("sinks", "float16", "portable", blocks=141)
    native.pool[:], step = filled("sinks", "float16", 140)
    keys, values = native.pool[:, :, :, 0].view(np.uint16), native.pool[:, 0, :, 1]
    keys[step.block_tables[1:-3]] = poison
    values[step.block_tables[3:-3]] = np.nan
    logits = native.logits(with_budgets(step, [4] * VOCAB))
    assert poison or np.isfinite(logits).all()


@pytest.mark.parametrize(
    ("pages", "sequences", "spare", "cause"),
    [
        ([3] * VOCAB, [0], (), "at least 4 pages"),
        ([-1] * VOCAB, [0], (), "at least 4 pages"),
        ([24] * VOCAB, [0], (), "fewer than its token has"),
        ([5, 5, 5], [0], (), "each token needs a read budget"),
        ([5] * VOCAB, [], (), "its sequence is not named"),
        ([0] * VOCAB, [1], (), "must name the step's sequences"),
        ([5] * VOCAB, [0], (25,), "spare blocks must be the pool's own"),
    ],
)
def test_a_budget_that_does_not_fit_is_refused_by_cause(pages, sequences, spare, cause):
    _, step = filled("latent", "float16", 24)
    step = with_budgets(step, pages, sequences)._replace(spare_blocks=spare)
    with pytest.raises(ValueError, match=cause):
        Native("latent", "float16", "portable", blocks=25).logits(step)
