"""What every backend promises about tokens that skip pages. The cpu backend keeps it to the bit."""

from functools import cache

import numpy as np
import pytest

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.contract.sketches import choose, rows_read, shares, sketch
from kvtide.contract.step import ReadBudgets
from tests.backends.driver import Driver, make_draws
from tests.backends.harness import load_backend
from tests.tiny import VOCAB_SIZE, make_checkpoint

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=400).tolist()
PROMPT, BUDGET = 340, 5  # the next token has 11 pages, and chooses 2 of pages 1 to 8
VARIED = ("llama", "qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3")
CASES = [
    *((name, family, "float16") for name in ("reference", "cpu", "torch") for family in VARIED),
    ("reference", "llama", "int4"),
    ("cpu", "qwen2", "int8"),
    ("cpu", "qwen3", "k8v4"),
    ("cpu", "smollm3", "int4"),
    ("cpu", "glm4_moe_lite", "int8"),
    ("torch", "llama", "int4"),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, folder_of):
    """The backend, the reference, and whether the first is right to the bit."""
    name, family, page_format = request.param
    backend, reference = (load_backend(one, folder_of(family), 96, page_format) for one in (name, "reference"))
    if backend.budget_obstacle:
        pytest.skip(backend.budget_obstacle)
    return backend, reference, name == "cpu"


def run(driver, chunks, skips_from, **options):
    """As `Driver.logits`, for the first sequence. It is under the budget from a row on, and the others are not."""
    (sequence, tokens), *_ = chunks.items()
    rows = sequence.length + np.arange(len(tokens))
    step = driver.step(chunks, make_draws(range(len(tokens))), **options)
    pages = np.zeros(len(step.tokens), np.int32)
    pages[: len(tokens)] = BUDGET * (rows >= skips_from)
    step = step._replace(read_budgets=ReadBudgets(pages, np.zeros(1, np.int32)), wants_logits=True)
    return driver.backend.submit(step).result().logits.copy()


class Planted:
    """A prompt whose candidates are replaced, so that each head has two that any query prefers by far."""

    def __init__(self, backend):
        self._backend, self._driver = backend, Driver(backend)
        self._sequence = self._driver.start()
        run(self._driver, {self._sequence: TOKENS[:PROMPT]}, PROMPT)

    def plant(self, seed, *, dull=1, bright=1, through_copies=False):
        """`dull` and `bright` are factors on the values of the pages that are to be skipped, and to be read."""
        pages, rng = self._backend.pages[0], np.random.default_rng(seed)
        *heads, _, _ = pages.layout.shape
        shape = (2, *heads, BLOCK_TOKENS // 2, pages.layout.head_dim)
        half = rng.standard_normal(shape, np.float32)
        keys, values = np.concatenate([half, -half], axis=3)  # whatever the query, some logits are high
        ranks = rng.random((8, *heads, 1, 1)).argsort(axis=0)
        spare = self._driver.start()
        self._driver.step({spare: [0]})
        for index, is_bright in enumerate(ranks < BUDGET - 3, 1):
            scales = np.where(is_bright, 3, 0.02), np.where(is_bright, bright, 0.02 * dull)
            rows = (np.float32(x * scale) for x, scale in zip((keys, values), scales, strict=True))
            block, via = self._sequence.tables[0][index], spare.tables[0][0]
            self._backend.blocks.write_block(via if through_copies else block, pages.encode_block(*rows, 32 * index))
            if through_copies:
                self._backend.blocks.copy_blocks([(via, block)])
        return self

    def logits(self, skips_from=PROMPT):
        return run(self._driver, {self._sequence: TOKENS[PROMPT : PROMPT + 3]}, skips_from, forget=3)


def test_a_token_reads_the_best_pages_as_they_are_now_and_no_others(case):
    backend, reference, _ = case
    own, other = Planted(backend), Planted(reference)
    for seed, through_copies in enumerate([False, True]):  # each makes the sketches stale
        logits = own.plant(seed, through_copies=through_copies).logits()
        np.testing.assert_allclose(logits, other.plant(seed).logits(), rtol=0, atol=0.05)
    assert np.array_equal(own.plant(1, dull=-1).logits(), logits)
    assert np.abs(own.logits(skips_from=len(TOKENS)) - logits).max() > 0.005
    assert np.abs(own.plant(1, bright=-1).logits() - logits).max() > 0.1


def test_the_choice_depends_on_nothing_but_the_sequence(case):
    backend, reference, is_exact = case
    first, driver = 200, Driver(backend, seed=1)
    whole = run(driver, {driver.start(): TOKENS}, first)  # with candidates from its own step
    (unlimited,) = driver.logits({driver.start(): TOKENS})
    np.testing.assert_allclose(whole[:first], unlimited[:first], rtol=0, atol=0 if is_exact else 0.02)

    driver = Driver(backend, seed=2)
    sequence, other, parts = driver.start(), driver.start(), []
    for end in (190, 201, 202, 222, 290, 319, 320, 321, 400):
        if end == 290:  # a draft that fills a page, and makes it a candidate, is rejected
            run(driver, {sequence: TOKENS[:70]}, first, forget=70)
        parts.append(run(driver, {sequence: TOKENS[sequence.length : end], other: TOKENS[:5]}, first))

    def distance(logits):
        return np.abs(logits - whole)[first:].mean()

    assert distance(np.concatenate(parts)) <= (0 if is_exact else distance(unlimited) / 10)
    driver = Driver(reference)
    assert distance(run(driver, {driver.start(): TOKENS}, first)) < 0.7 * distance(unlimited)


def test_a_sketch_has_four_levels_one_deviation_apart():
    keys = np.tile(np.float32([-7, -1, 1, 7]), 8).reshape(1, BLOCK_TOKENS, 1) + np.float32([100, 0])
    keys[..., 1] = 3
    sketches = sketch(keys)
    assert (sketches.means.tolist(), sketches.steps.tolist()) == ([[[100, 3]]], [[[5, 0]]])
    assert sketches.keys[0, :4].tolist() == [[92.5, 3], [97.5, 3], [102.5, 3], [107.5, 3]]


def test_each_query_head_votes_with_the_attention_that_its_certain_rows_leave():
    sketched = np.zeros((2, BLOCK_TOKENS, 2), np.float32)
    sketched[0, :, 0] = sketched[1, :, 1] = np.log(3)
    certain = np.log(np.float32([[32 * 96], [32 * 4]]))
    assert shares(np.eye(2, dtype=np.float32), sketched, certain) == pytest.approx([0.03 + 1 / 8, 0.01 + 3 / 8])


def test_the_earlier_page_wins_a_tie():
    assert choose(np.float32([[1, 2, 1, 1]]), 5).tolist() == [[True, True, False, False]]
    assert [rows_read(count, 140) for count in (140, 141, 160, 161)] == [140, 109, 128, 97]
