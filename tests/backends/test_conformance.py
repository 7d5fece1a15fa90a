"""What every backend promises about steps and blocks. `test_sampling.py` has the draws."""

import pickle

import numpy as np
import pytest

from kvtide.contract.layout import BLOCK_TOKENS
from kvtide.models.config import ModelConfig
from tests.backends.harness import BACKENDS, load_backend, make_draws, make_step, score, shuffled_tables
from tests.tiny import VARIED_FAMILIES, VOCAB_SIZE, make_checkpoint

# A sum in another order can round a key to the neighbouring 16-bit value.
TOLERANCE = 5e-3


@pytest.fixture(scope="module", params=VARIED_FAMILIES)
def model(request, tmp_path_factory):
    fields = {"sliding_window": 40} if request.param == "mistral" else {}
    return make_checkpoint(tmp_path_factory.mktemp(request.param), request.param, **fields)


@pytest.fixture(params=BACKENDS)
def backend(request, model):
    """Its pool starts full of NaN, so a read of any slot that was not written shows."""
    backend = load_backend(request.param, model)
    backend.pool[:] = np.nan
    return backend


def random_tokens(length, seed=0):
    return np.random.default_rng([length, seed]).integers(VOCAB_SIZE, size=length).tolist()


def next_logprobs(backend, sequences, computed=None, tables=None):
    """For each sequence, the logprobs of a few fixed tokens after its last."""
    step = make_step(sequences, computed, tables)
    probes = [0, 77, VOCAB_SIZE - 1]
    draws = make_draws(np.repeat(step.draws["token_index"], len(probes)), forced=probes * len(sequences))
    return backend.run(step._replace(draws=draws)).logprobs.reshape(len(sequences), -1).copy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, equal_nan=False)


def test_a_ragged_batch_gives_what_each_sequence_gives_alone(backend):
    sequences = [random_tokens(length) for length in (1, 31, 32, 33, 2, 97, 64)]
    together = next_logprobs(backend, sequences)
    assert_close(together, [next_logprobs(backend, [sequence])[0] for sequence in sequences])


def test_prefill_and_decoding_share_a_step(backend):
    sequences = [random_tokens(length) for length in (65, 50, 32, 70)]
    tables = shuffled_tables([65, 50, 32, 70])
    computed = [64, 10, 31, 0]
    backend.run(make_step([sequences[at][: computed[at]] for at in range(3)], tables=tables[:3]))
    assert_close(next_logprobs(backend, sequences, computed, tables), next_logprobs(backend, sequences))


def test_the_order_of_pages_in_the_pool_does_not_matter(backend):
    tokens = random_tokens(100)
    shuffled = next_logprobs(backend, [tokens], tables=[[15, 3, 9, 0]])
    assert_close(shuffled, next_logprobs(backend, [tokens], tables=[[0, 1, 2, 3]]))


@pytest.mark.parametrize(("chunk", "length"), [(1, 12), (7, 70), (32, 70), (45, 70)])
def test_the_chunk_size_does_not_matter(backend, chunk, length):
    tokens = random_tokens(length)
    assert_close(score(backend, tokens, chunk), score(backend, tokens))


@pytest.mark.parametrize(("length", "litter"), [(1, np.nan), (31, np.inf), (33, 60_000), (75, np.nan)])
def test_what_unused_slots_hold_does_not_matter(backend, length, litter):
    backend.pool[:] = 0
    clean = next_logprobs(backend, [random_tokens(length)])
    backend.pool[:] = litter
    assert_close(next_logprobs(backend, [random_tokens(length)]), clean)


def test_a_step_writes_its_own_slots_in_the_documented_layout_and_no_others(backend, model):
    layout = ModelConfig.read(model).cache.block
    backend.run(make_step([random_tokens(37)], tables=[[5, 2]]))
    written = np.zeros((len(backend.pool), 1, 1, BLOCK_TOKENS, 1), bool)
    written[5] = written[2, :, :, :5] = True
    pages = np.isfinite(backend.pool)
    keys = pages[..., 0, :].reshape(*pages.shape[:3], layout.head_dim, BLOCK_TOKENS).swapaxes(-1, -2)
    values = pages[..., 1, :].reshape(keys.shape)
    assert (keys == written).all()
    assert (values == written).all()


def test_all_backends_store_the_same_keys_and_values(backend, model):
    step = make_step([random_tokens(64)], tables=[[4, 1]])
    reference = load_backend("reference", model)
    reference.run(step)
    backend.run(step)
    assert_close(backend.pool[[4, 1]], reference.pool[[4, 1]])


def test_a_sequence_reads_a_prefix_that_another_writes_in_the_same_step(backend):
    prefix = random_tokens(32)
    sequences = [prefix + random_tokens(9, seed) for seed in (1, 2)]
    shared = next_logprobs(backend, sequences, computed=[32, 0], tables=[[7, 1], [7, 2]])
    assert_close(shared, next_logprobs(backend, sequences))


def test_rope_follows_positions_and_not_rows(backend):
    step = make_step([random_tokens(20)], draws=make_draws(range(20), forced=5))
    plain = backend.run(step).logprobs.copy()
    assert_close(backend.run(step._replace(positions=step.positions + 100)).logprobs, plain)  # RoPE is relative
    assert np.abs(backend.run(step._replace(positions=step.positions * 3)).logprobs - plain).max() > 0.1


def test_a_step_without_draws_still_stores_every_layer(backend):
    tokens, tables = random_tokens(41), [[3, 8]]
    result = backend.run(make_step([tokens[:40]], tables=tables, draws=make_draws([])))
    assert [len(array) for array in result[:4]] == [0, 0, 0, 0]
    assert_close(next_logprobs(backend, [tokens], [40], tables), next_logprobs(backend, [tokens]))


def test_a_copied_block_goes_on_like_its_source_and_leaves_it_alone(backend):
    start = random_tokens(40)
    backend.run(make_step([start], tables=[[10, 11]]))
    backend.blocks.copy_blocks([(11, 12)])
    forks = [[*start, 5], [*start, 6]]
    assert_close(next_logprobs(backend, forks, [40, 40], [[10, 11], [10, 12]]), next_logprobs(backend, forks))


def test_copies_happen_in_order(backend):
    backend.pool[:4] = np.arange(4).reshape(4, 1, 1, 1, 1)
    backend.blocks.copy_blocks([])
    backend.blocks.copy_blocks([(0, 1), (1, 2), (3, 0)])
    assert [np.unique(block).tolist() for block in backend.pool[:4]] == [[3], [0], [0], [3]]


def test_a_block_that_is_read_out_and_written_elsewhere_serves_as_before(backend):
    tokens = random_tokens(33)
    expected = next_logprobs(backend, [tokens], tables=[[0, 1]])
    contents = backend.blocks.read_block(0).copy()
    backend.pool[:] = np.nan
    backend.blocks.write_block(9, contents)
    assert_close(next_logprobs(backend, [tokens], [32], [[9, 4]]), expected)


def test_steps_and_block_operations_take_effect_in_order_whenever_the_results_are_taken(backend):
    tokens = random_tokens(41)
    first = backend.submit(make_step([tokens[:40]], tables=[[0, 1]]))
    backend.blocks.copy_blocks([(1, 2)])
    backend.blocks.write_block(3, backend.blocks.read_block(0))
    second = backend.submit(make_step([tokens], [40], [[3, 2]]))
    results = [each.result().logprobs[0] for each in (second, first)]
    assert_close(results, backend.submit(make_step([tokens, tokens[:40]])).result().logprobs)


@pytest.mark.parametrize("drawn", [[1], [2, 0], [2, 0, 1]])  # from graphs, and without
def test_a_step_can_take_its_tokens_from_the_draws_of_the_last(model, drawn):
    backend, sequences = load_backend("torch", model), [random_tokens(length) for length in (32, 5, 40)]
    tables, lengths = [[0, 1], [2], [3, 4]], [len(sequences[at]) for at in drawn]
    first = backend.submit(make_step(sequences, tables=tables))
    blank = make_step([[0] * (length + 1) for length in lengths], lengths, [tables[at] for at in drawn])
    second = backend.submit(blank._replace(drawn=np.array(drawn, np.int32)))
    tokens, ahead = first.result().tokens, second.result()
    expected = backend.submit(blank._replace(tokens=tokens[drawn])).result()
    assert (ahead.tokens.tolist(), ahead.logprobs.tolist()) == (expected.tokens.tolist(), expected.logprobs.tolist())


def test_a_step_is_left_unchanged(backend):
    step = make_step([random_tokens(40)], draws=make_draws([39], num_edits=1, temperature=1), edits=[(3, 2, 1)])
    before = pickle.dumps(step)
    backend.run(step)
    assert pickle.dumps(step) == before


@pytest.mark.parametrize("name", BACKENDS)
def test_tied_embeddings_are_held_once(name, tiny_model, tmp_path):
    tied = load_backend(name, make_checkpoint(tmp_path, tie_word_embeddings=True))
    config = ModelConfig.read(tiny_model)
    assert load_backend(name, tiny_model).weight_bytes - tied.weight_bytes >= 2 * config.vocab_size * config.hidden_size
