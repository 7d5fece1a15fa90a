"""The DRAW and EDIT contract of `kvtide.contract.step`, on every backend, through models whose logits are known."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvtide.contract.step import Masks
from tests.backends.harness import BACKENDS, load_backend, make_draws, make_step
from tests.tiny import VOCAB_SIZE, make_checkpoint

LAST = VOCAB_SIZE - 1
NEVER = -200.0  # a logit whose probability is 0 in float32
ALMOST_ONE = 1 - 2**-24
BAN = -np.inf


def logits_of(probabilities, shift=0.0):
    logits = np.full(VOCAB_SIZE, NEVER, np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values())) + shift
    return logits


# The token that is fed in picks one of these rows of logits.
SKEWED, TIED, SIGNED, FLAT, NOISY = range(5)
LOGITS = np.array(
    [
        logits_of({3: 0.15, 40: 0.5, 41: 0.05, 300: 0.2, LAST: 0.1}, shift=100),  # exp(100) overflows float32
        logits_of({7: 0.1, 20: 0.3, 21: 0.1, 260: 0.3, 400: 0.15, LAST: 0.05}),
        logits_of({10: np.exp(2), 11: np.exp(1.5), 12: np.exp(-1), 13: np.exp(-1.5)}),
        np.zeros(VOCAB_SIZE),
        3 * np.random.default_rng(0).standard_normal(VOCAB_SIZE),
    ],
    np.float32,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its layers add nothing, and token t's embedding is normalized to unit vector t: the head's column t comes out."""
    folder = make_checkpoint(tmp_path_factory.mktemp("known-logits"), dtype="float32", rms_norm_eps=1e-12)
    path = folder / "model.safetensors"
    tensors = {name: np.zeros_like(tensor) for name, tensor in load_file(path).items()}
    tensors["model.embed_tokens.weight"][: len(LOGITS), : len(LOGITS)] = np.eye(len(LOGITS))
    tensors["model.norm.weight"][:] = len(tensors["model.norm.weight"]) ** -0.5
    tensors["lm_head.weight"][:, : len(LOGITS)] = LOGITS.T
    save_file(tensors, path)
    return folder


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, model):
    return load_backend(request.param, model)


def draw(backend, row, edits=(), count=1, **fields):
    """`count` draws from one row of LOGITS, each with the same edits."""
    draws = make_draws([0] * count, num_edits=len(edits), **fields)
    return backend.run(make_step([[row]], draws=draws, edits=list(edits) * count))


def choose(backend, row, edits=(), **fields):
    return draw(backend, row, edits, **fields).tokens[0]


def sweep(backend, row, edits=(), count=200, temperature=1, **fields):
    """The tokens that evenly spaced random numbers choose."""
    uniforms = (np.arange(count) + 0.5) / count
    return draw(backend, row, edits, count, uniform=uniforms, temperature=temperature, **fields).tokens


def assert_shares(tokens, weights):
    """Each token takes a stretch of [0, 1) in proportion to its weight, in vocabulary order."""
    total = sum(weights.values())
    shares = dict(zip(*np.unique(tokens, return_counts=True), strict=True))
    assert shares == pytest.approx({token: len(tokens) * weight / total for token, weight in weights.items()}, abs=1)
    assert (np.diff(tokens) >= 0).all()


def logprobs_of(row):
    logits = LOGITS[row].astype(np.float64)
    return logits - np.logaddexp.reduce(logits)


def test_greedy_takes_the_likeliest_and_the_lowest_id_among_equals(backend):
    tokens = [choose(backend, row, uniform=0.99) for row in (SKEWED, TIED, FLAT, NOISY)]
    assert tokens == [40, 20, 0, LOGITS[NOISY].argmax()]


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_temperature_shapes_the_distribution(backend, temperature):
    probabilities = {3: 0.15, 40: 0.5, 41: 0.05, 300: 0.2, LAST: 0.1}
    weights = {token: probability ** (1 / temperature) for token, probability in probabilities.items()}
    assert_shares(sweep(backend, SKEWED, temperature=temperature), weights)


def test_extreme_temperatures_neither_overflow_nor_divide_by_zero(backend):
    for tiny in (1e-6, 1e-38, 1e-45):
        assert set(sweep(backend, SKEWED, temperature=tiny)) == {40}
    hot = sweep(backend, NOISY, count=VOCAB_SIZE, temperature=1e6)
    assert hot.tolist() == list(range(VOCAB_SIZE))


@pytest.mark.parametrize(
    ("row", "cuts", "kept"),
    [
        (SKEWED, {"top_k": 1}, [40]),
        (SKEWED, {"top_k": 3}, [3, 40, 300]),
        (SKEWED, {"top_k": VOCAB_SIZE}, [3, 40, 41, 300, LAST]),
        (SKEWED, {"top_k": 2**31 - 1}, [3, 40, 41, 300, LAST]),
        (SKEWED, {"top_p": 0}, [40]),
        (SKEWED, {"top_p": 0.49}, [40]),
        (SKEWED, {"top_p": 0.51}, [40, 300]),
        (SKEWED, {"top_p": 0.9}, [3, 40, 300, LAST]),
        (SKEWED, {"min_p": 0.25}, [3, 40, 300]),
        (SKEWED, {"min_p": 1}, [40]),
        (SKEWED, {"top_k": 2, "top_p": 0.6}, [40]),  # top-p counts only what top-k kept: 0.5 of 0.7
        (SKEWED, {"top_p": 0.6, "min_p": 0.35}, [40, 300]),  # min-p first would leave top-p only 40
        (SKEWED, {"top_k": 4, "top_p": 0.85, "min_p": 0.35}, [40, 300]),
        (TIED, {"top_k": 1}, [20, 260]),
        (TIED, {"top_k": 4}, [7, 20, 21, 260, 400]),
        (TIED, {"top_p": 0.1}, [20, 260]),
        (TIED, {"top_p": 0.8}, [7, 20, 21, 260, 400]),
        (TIED, {"min_p": 1}, [20, 260]),
    ],
    ids=str,
)
def test_cuts_apply_in_order_and_keep_ties(backend, row, cuts, kept):
    probabilities = np.exp(logprobs_of(row))
    assert_shares(sweep(backend, row, **cuts), {token: probabilities[token] for token in kept})


def test_cuts_come_after_the_temperature(backend):
    # Squared, the probabilities are 0.77, 0.12, 0.07, 0.03 and 0.01.
    assert set(sweep(backend, SKEWED, temperature=0.5, top_p=0.75)) == {40}
    assert set(sweep(backend, SKEWED, temperature=0.5, min_p=0.1)) == {40, 300}


def test_a_cut_through_a_flat_distribution_keeps_everything(backend):
    tokens = sweep(backend, FLAT, count=VOCAB_SIZE, top_k=3, top_p=0.1, min_p=1)
    assert tokens.tolist() == list(range(VOCAB_SIZE))


@pytest.mark.parametrize("cuts", [{"top_k": 300}, {"top_p": 0.9}, {"top_p": 0.5, "top_k": 200}], ids=str)
def test_wide_cuts_keep_exactly_the_likeliest(backend, cuts):
    temperature = 30  # nearly flat, so that hundreds of tokens pass and the sweep meets each
    order = np.argsort(-LOGITS[NOISY])[: cuts.get("top_k")]
    mass = np.cumsum(np.exp(LOGITS[NOISY][order].astype(np.float64) / temperature))
    needed = np.count_nonzero(mass < cuts.get("top_p", 1) * mass[-1]) + 1
    assert set(sweep(backend, NOISY, count=1000, temperature=temperature, **cuts)) == set(order[:needed])


def test_the_ends_of_the_unit_interval_choose_kept_tokens(backend):
    ends = {"count": 2, "uniform": [0, ALMOST_ONE], "temperature": 1}
    assert draw(backend, SKEWED, top_k=2, **ends).tokens.tolist() == [40, 300]
    assert draw(backend, FLAT, **ends).tokens.tolist() == [0, LAST]
    assert draw(backend, FLAT, [(0, 1, BAN), (LAST, 1, BAN)], **ends).tokens.tolist() == [1, LAST - 1]


def test_the_cumulative_probability_must_exceed_the_random_number(backend):
    assert choose(backend, TIED, temperature=1, top_k=2, uniform=0.5) == 260


def test_a_penalty_divides_a_positive_logit_multiplies_a_negative_one_and_precedes_the_bias(backend):
    tokens = sweep(backend, SIGNED, [(12, 2, 3), (10, 4, -1), (13, 0.5, 0)])
    assert_shares(tokens, {10: np.exp(2 / 4 - 1), 11: np.exp(1.5), 12: np.exp(-1 * 2 + 3), 13: np.exp(-1.5 * 0.5)})


def test_edits_come_before_the_temperature_and_the_cuts(backend):
    tokens = sweep(backend, SIGNED, [(13, 1, 4.5)], temperature=2, top_k=2)
    assert_shares(tokens, {10: np.exp(2 / 2), 13: np.exp(3 / 2)})


def test_a_banned_token_is_never_chosen(backend):
    bans = [(40, 1, BAN), (LAST, 1, BAN)]
    assert choose(backend, SKEWED, bans) == 300
    assert_shares(sweep(backend, SKEWED, bans), {3: 0.15, 41: 0.05, 300: 0.2})
    all_but_one = [(token, 1, BAN) for token in range(VOCAB_SIZE) if token != 99]
    assert set(sweep(backend, SKEWED, all_but_one, count=5, top_k=10, top_p=0.9)) == {99}


@pytest.mark.parametrize("temperature", [0, 1])
def test_banning_everything_still_gives_a_token_of_the_vocabulary(backend, temperature):
    bans = [(token, 1, BAN) for token in range(VOCAB_SIZE)]
    assert 0 <= choose(backend, SKEWED, bans, temperature=temperature, top_p=0.5, uniform=0.5) < VOCAB_SIZE


@pytest.mark.parametrize("name", BACKENDS)
def test_nan_logits_still_give_tokens_of_the_vocabulary(name, tiny_model):
    backend = load_backend(name, tiny_model)
    backend.pool[:] = np.nan
    draws = make_draws([0] * 3, temperature=[0, 1, 1], top_k=[0, 0, 5], top_p=[1, 1, 0.5], uniform=0.5, num_logprobs=2)
    result = backend.run(make_step([[1, 2]], computed=[1], draws=draws))
    assert {*result.tokens, *result.top_tokens.flat} <= set(range(VOCAB_SIZE))


def test_edits_belong_to_their_own_draw(backend):
    draws = make_draws([0, 0, 0, 0, 1], num_edits=[1, 0, 1, 2, 1], forced=[-1, -1, 5, -1, -1])
    edits = [(40, 1, BAN), (41, 1, 50), (40, 1, BAN), (300, 1, BAN), (20, 1, BAN)]
    assert backend.run(make_step([[SKEWED, TIED]], draws=draws, edits=edits)).tokens.tolist() == [300, 40, 5, 3, 260]


def test_each_draw_has_its_own_row_and_settings(backend):
    draws = make_draws([0, 2, 2, 3], temperature=[0, 1, 1, 0], top_k=[0, 2, 0, 0], uniform=0.97)
    result = backend.run(make_step([[SIGNED, FLAT, SKEWED], [TIED]], draws=draws))
    assert result.tokens.tolist() == [10, 300, LAST, 20]


def test_a_forced_token_is_reported_however_unlikely(backend):
    forced = [41, 0, LAST]
    result = draw(backend, SKEWED, [(41, 1, BAN)], 3, forced=forced, temperature=0.5, top_k=1)
    assert result.tokens.tolist() == forced
    np.testing.assert_allclose(result.logprobs, logprobs_of(SKEWED)[forced], atol=1e-3)


def test_logprobs_are_taken_before_edits_temperature_and_cuts(backend):
    result = draw(backend, SKEWED, [(40, 1, BAN), (41, 1, 9)], temperature=0.3, top_k=1, num_logprobs=2)
    assert (result.tokens.tolist(), result.top_tokens.tolist()) == ([41], [[40, 300]])
    np.testing.assert_allclose(np.exp([*result.logprobs, *result.top_logprobs[0]]), [0.05, 0.5, 0.2], atol=1e-4)


def test_top_logprobs_come_likeliest_first_and_the_lowest_id_among_equals(backend):
    assert draw(backend, TIED, num_logprobs=4).top_tokens.tolist() == [[20, 260, 400, 7]]
    assert draw(backend, FLAT, num_logprobs=3).top_tokens.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("count", [1, 20, VOCAB_SIZE])
def test_any_number_of_top_logprobs_can_be_had(backend, count):
    result = draw(backend, NOISY, num_logprobs=count)
    order = np.argsort(-LOGITS[NOISY])[:count]
    assert result.top_tokens[0].tolist() == order.tolist()
    np.testing.assert_allclose(result.top_logprobs[0], logprobs_of(NOISY)[order], atol=1e-4)
    assert result.logprobs[0] == result.top_logprobs[0, 0]


def test_the_result_is_as_wide_as_the_most_logprobs_asked_for(backend):
    result = draw(backend, SKEWED, count=4, num_logprobs=[-1, 3, 0, 1])
    assert result.top_tokens.shape == result.top_logprobs.shape == (4, 3)
    assert (result.top_tokens[1].tolist(), result.top_tokens[3, 0]) == ([40, 300, 3], 40)
    assert [array.dtype for array in result[:4]] == [np.int32, np.float32, np.int32, np.float32]
    assert draw(backend, SKEWED, num_logprobs=-1).top_tokens.shape == (1, 0)


def masked(backend, row, allowed, edits=(), count=1, **fields):
    """An unmasked draw, then `count` that may choose only `allowed`."""
    bits = np.zeros(-(-VOCAB_SIZE // 32) * 32, bool)
    bits[[*allowed, *range(VOCAB_SIZE, len(bits))]] = True  # the padding's bits mean nothing
    words = np.tile(np.packbits(bits, bitorder="little").view(np.int32), (count, 1))
    draws = make_draws([0] * (count + 1), num_edits=len(edits), **fields)
    step = make_step([[row]], draws=draws, edits=list(edits) * (count + 1))
    return backend.run(step._replace(masks=Masks(np.arange(1, count + 1, dtype=np.int32), words), wants_logits=True))


def test_a_mask_binds_only_its_own_draw_and_no_bias_lifts_it(backend):
    assert masked(backend, SKEWED, [41, LAST]).tokens.tolist() == [40, LAST]
    assert masked(backend, SKEWED, range(41, 512)).tokens.tolist() == [40, 300]
    assert masked(backend, SKEWED, [3, 41], edits=[(300, 1, 100), (41, 1, 2)]).tokens.tolist() == [300, 41]


def test_top_k_and_shares_count_only_the_allowed_tokens(backend):
    uniforms = [0, *(np.arange(100) + 0.5) / 100]
    tokens = masked(backend, SKEWED, [3, 41, LAST], count=100, uniform=uniforms, temperature=1, top_k=2).tokens
    assert_shares(tokens[1:], {3: 0.15, LAST: 0.1})


def test_logprobs_and_logits_are_the_models_own_under_a_mask(backend):
    result = masked(backend, SKEWED, [41], edits=[(41, 2, 1)], num_logprobs=2)
    assert result.logprobs[1] == pytest.approx(np.log(0.05), abs=1e-3)
    assert result.top_tokens[1].tolist() == [40, 300]
    np.testing.assert_allclose(result.logits, LOGITS[[SKEWED, SKEWED]], atol=1e-2)


def test_a_mask_that_allows_nothing_still_gives_a_real_token(backend):
    assert 0 <= masked(backend, SKEWED, [], temperature=1, uniform=0.5).tokens[1] < VOCAB_SIZE
