"""What every backend promises about heads that keep their own rows: page lists, moves, observers and gates."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtide.contract.layout import BLOCK_TOKENS, blocks_for
from kvtide.models.config import ModelConfig
from tests.backends.harness import BACKENDS, load_backend, make_draws, make_step, with_page_lists
from tests.gpu.check.rig import make_repacking
from tests.tiny import VOCAB_SIZE, make_checkpoint

NUM_BLOCKS = 48
LENGTH = 300  # more than one span of the native kernels
TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=LENGTH).tolist()
TOLERANCE = 2e-2  # on logits; a wrong row moves them by about 1


@pytest.fixture(scope="module", params=["mistral", "qwen2", "granitemoe"])
def model(request, tmp_path_factory):
    fields = {"sliding_window": 270} if request.param == "mistral" else {}
    return make_checkpoint(tmp_path_factory.mktemp(request.param), request.param, **fields)


@pytest.fixture(scope="module")
def heads(model):
    return ModelConfig.read(model).cache.block.shape[:2]


@pytest.fixture(scope="module")
def oracle(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


@pytest.fixture(params=BACKENDS)
def backend(request, model):
    backend = load_backend(request.param, model, NUM_BLOCKS)
    for block in range(NUM_BLOCKS):
        backend.blocks.write_block(block, np.full(backend.layout.block.shape, np.nan, np.float16))
    return backend


def dealt_pages(heads, first_block=0):
    """Room for LENGTH rows in each head, in pages that mostly belong to other layers and heads."""
    width, per_block = blocks_for(LENGTH), np.prod(heads)
    return (first_block * per_block + np.random.default_rng(1).permutation(width * per_block)).reshape(*heads, width)


def addresses(pages, rows):
    return pages[rows // BLOCK_TOKENS].astype(np.int64) * BLOCK_TOKENS + rows % BLOCK_TOKENS


def run_listed(backend, pages, start, end, row_counts=None, **observing):
    step = with_page_lists(make_step([TOKENS[:end]], [start]), 0, pages, row_counts, **observing)
    return backend.run(step._replace(wants_logits=True)).logits[0]


def masked_logits(oracle, visible, start):
    """Transformers' last logits, if tokens from `start` on see only the rows in `visible` [layers, KV heads, rows]."""

    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, oracle.config.num_attention_heads, 1, 1)
        hidden = ~torch.from_numpy(visible[module.layer_idx]).repeat_interleave(module.num_key_value_groups, 0)
        mask[0, :, start:].masked_fill_(hidden[:, None], -torch.inf)
        return args, kwargs | {"attention_mask": mask}

    hooks = [layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True) for layer in oracle.model.layers]
    with torch.no_grad():
        logits = oracle(torch.tensor([TOKENS[: visible.shape[-1]]])).logits[0, -1].numpy()
    for hook in hooks:
        hook.remove()
    return logits


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("last_chunk", [1, 5, 100])
def test_listed_and_dense_sequences_share_a_step_and_agree(backend, heads, last_chunk):
    tables, pages = [range(10), range(10), range(10, 20), range(10)], [dealt_pages(heads, at) for at in (20, 30)]
    for start, end in [(0, LENGTH - last_chunk), (LENGTH - last_chunk, LENGTH)]:
        other = TOKENS[::-1][:end]
        step = make_step([TOKENS[:end], TOKENS[:end], other, other], [start] * 4, tables)
        step = with_page_lists(with_page_lists(step, 1, pages[0]), 3, pages[1])
        logits = backend.run(step._replace(wants_logits=True)).logits
        assert_close(logits[[1, 3]], logits[[0, 2]])
        assert np.abs(logits[0] - logits[2]).max() > 1


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("num_new", [1, 20])
def test_heads_that_keep_different_rows_equal_masked_attention(backend, oracle, heads, in_place, num_new):
    start, random = 200, np.random.default_rng(2)  # within any window: that counts rows, not positions
    old = dealt_pages(heads)
    new = old if in_place else dealt_pages(heads, first_block=20)
    run_listed(backend, old, 0, start)
    visible = random.random((*heads, start + num_new)) < np.linspace(0, 0.9, np.prod(heads)).reshape(*heads, 1)
    visible[..., start:] = True
    sources, targets = (pages.reshape(-1, pages.shape[-1]) for pages in (old, new))
    kept = [np.flatnonzero(visible[head][:start]) for head in np.ndindex(heads)]
    backend.blocks.repack(make_repacking(sources, kept, targets))
    unused = np.arange(new.shape[-1]) * BLOCK_TOKENS >= visible.sum(-1, keepdims=True)
    logits = run_listed(backend, np.where(unused, -1, new), start, start + num_new, visible.sum(-1))
    assert_close(logits, masked_logits(oracle, visible, start))


def test_rows_move_out_of_dense_blocks_and_leave_them_alone(backend, heads):
    backend.run(make_step([TOKENS[:70]], tables=[[0, 1, 2]]))
    before = [backend.blocks.read_block(block).tobytes() for block in range(3)]
    dense = np.moveaxis(np.arange(3 * np.prod(heads)).reshape(3, *heads), 0, -1)
    pages, rows = dealt_pages(heads, first_block=20), np.arange(70)
    backend.blocks.repack(make_repacking(dense.reshape(-1, 3), [rows] * np.prod(heads), np.concatenate(pages)))
    logits = run_listed(backend, pages, 70, 71)
    assert [backend.blocks.read_block(block).tobytes() for block in range(3)] == before
    assert_close(logits, backend.run(make_step([TOKENS[:71]])._replace(wants_logits=True)).logits[0])


@pytest.mark.parametrize("num_observers", [1, 50])
def test_observers_add_their_attention_to_each_row(backend, oracle, heads, num_observers):
    pages = dealt_pages(heads)
    run_listed(backend, pages, 0, 240)
    attention = np.ones((*heads, pages.shape[-1] * BLOCK_TOKENS), np.float32)
    logits = run_listed(backend, pages, 240, LENGTH, num_observers=num_observers, attention=attention)
    with torch.no_grad():
        output = oracle(torch.tensor([TOKENS]), output_attentions=True)
    expected = torch.cat(output.attentions)[:, :, -num_observers:].reshape(*heads, -1, LENGTH).sum(2).numpy()
    np.testing.assert_allclose(attention[..., :LENGTH] - 1, expected, rtol=3e-2, atol=1e-5)
    assert (attention[..., LENGTH:] == 1).all()
    assert_close(logits, output.logits[0, -1])


def test_gates_score_each_layers_normalized_input(backend, oracle, heads):
    random = np.random.default_rng(3)
    step = make_step([TOKENS[:40], TOKENS[:3]], draws=make_draws([]))._replace(wants_gates=True)
    with pytest.raises(ValueError, match="no gates"):
        backend.run(step)
    with torch.no_grad():
        states = oracle(torch.tensor([TOKENS[:40]]), output_hidden_states=True).hidden_states
        inputs = torch.cat([layer.input_layernorm(x) for layer, x in zip(oracle.model.layers, states, strict=False)])
    for _ in range(2):  # the second gates replace the first
        weights = random.standard_normal((*heads, inputs.shape[-1]), np.float32) / 8
        biases = random.standard_normal(heads, np.float32)
        backend.load_gates(weights, biases)
        expected = np.einsum("ltc,lhc->tlh", inputs.numpy(), weights) + biases
        assert_close(backend.run(step).gate_logits, np.concatenate([expected, expected[:3]]))
    assert backend.run(step._replace(wants_gates=False)).gate_logits is None


def test_far_positions_attend_as_near_ones_do(backend):
    """A window over a long stream reaches positions at which a float32 angle has no fraction left."""
    step = make_step([TOKENS[:40]])._replace(wants_logits=True)
    assert_close(backend.run(step._replace(positions=step.positions + 10**9)).logits, backend.run(step).logits)
