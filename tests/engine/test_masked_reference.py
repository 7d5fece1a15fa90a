"""Each policy, through the real engine and backends, against transformers with a plain attention mask."""

from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtide.kv.retention import packing
from kvtide.kv.table import CacheOptions
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.gates import Gates, fingerprint
from kvtide.runtime import load
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from tests.engine.fake import Client, ask
from tests.tiny import VOCAB_SIZE, make_checkpoint

PROMPT = np.random.default_rng(0).integers(VOCAB_SIZE, size=230).tolist()
BUDGET, INTERVAL, NUM_FIRST, NUM_RECENT, NUM_GENERATED = 128, 32, 4, 28, 70
NAMES = ("window", "snapkv", "dms")


def write_gates(folder, path):
    config, rng = ModelConfig.read(folder), np.random.default_rng(0)
    group = config.groups[0]
    weight = rng.normal(size=(group.num_layers, group.num_kv_heads, config.hidden_size)) / config.hidden_size**0.5
    bias = np.linspace(-1, 1, weight[..., 0].size).reshape(weight.shape[:2])
    decay = rng.uniform(0, 1, bias.shape)
    Gates(weight, bias + 4 * decay, NUM_RECENT, fingerprint(config, Checkpoint(folder)), decay=decay).write(path)
    return path


@pytest.fixture(scope="module")
def gates(tiny_model, tmp_path_factory):
    return write_gates(tiny_model, tmp_path_factory.mktemp("gates") / "gates.safetensors")


def start(folder, **settings):
    if settings.get("backend") == "torch":
        settings["device"] = "cpu"
    return closing(load(Settings.resolve({"model": folder, "kv_cache_memory_bytes": "1MiB"} | settings)))


def run(engine, name, prompt=PROMPT, max_tokens=NUM_GENERATED, budget=BUDGET):
    """All tokens, and the logprob of each but the first."""
    options = CacheOptions(retention=name, budget=budget)
    request = ask(prompt, max_tokens, prompt_logprobs=0, temperature=1, seed=0, ignore_eos=True, kv_cache=options)
    client = Client(engine).run(request)
    entries = [*client.deltas[request][0].prompt_logprobs, *client.answer(request)[0]]
    return prompt + client.tokens(request), np.array([entry.logprob for entry in entries])


def masked(folder, tokens, visible):
    """`visible` is [layers, KV heads, query, key]. Return the logprobs, the attention and each layer's input."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    group, attention, inputs = model.config.num_attention_heads // visible.shape[1], [], []

    def hide(module, args, kwargs):
        inputs.append(kwargs["hidden_states"][0].numpy())
        mask = torch.tensor(np.where(visible[module.layer_idx], 0, -np.inf), dtype=torch.float32)
        return args, kwargs | {"attention_mask": mask.repeat_interleave(group, 0)[None]}

    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(hide, with_kwargs=True)
        layer.self_attn.register_forward_hook(lambda _, args, output: attention.append(output[1][0].numpy()))
    with torch.inference_mode():
        logits = model(torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
        logprobs = -torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none").numpy()
    return logprobs, np.reshape(attention, (-1, group, *visible.shape[2:])).sum(axis=1), inputs


@pytest.fixture
def visible(monkeypatch):
    """The mask of the next sequence, filled in as it is compacted."""
    length = len(PROMPT) + NUM_GENERATED - 1
    mask, boundaries = np.tile(np.tri(length, dtype=bool), (4, 1, 1)), iter(range(BUDGET, length, INTERVAL))

    def compact(old, evidence, blocks, compact=packing.Packing.compact):
        (new, repacking), boundary = compact(old, evidence, blocks), next(boundaries)
        kept = np.zeros(evidence.shape, bool)
        kept.flat[repacking.rows] = True
        for head, rows in enumerate(kept):
            positions = np.flatnonzero(mask[head, boundary - 1])
            mask[head, boundary:, positions[~rows[: len(positions)]]] = False
        return new, repacking

    monkeypatch.setattr(packing.Packing, "compact", compact)
    return mask


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch"])
@pytest.mark.parametrize("name", NAMES)
def test_a_policy_equals_masked_attention_and_keeps_what_its_rule_says(tiny_model, gates, visible, backend, name):
    with start(tiny_model, backend=backend, kv_gates=gates, max_num_batched_tokens=50) as runtime:
        tokens, logprobs = run(runtime.engine, name)
    expected, attention, inputs = masked(tiny_model, tokens, visible.reshape(2, 2, *visible.shape[1:]))
    np.testing.assert_allclose(logprobs, expected, atol=0.01)
    read = Gates.read(gates)
    ratings = np.concatenate([(x @ read.weight[layer].T + read.bias[layer]).T for layer, x in enumerate(inputs)])

    def score(head, boundary, positions):
        if name == "window":
            return 1.0 * positions
        if name == "dms":
            return ratings[head, positions] - read.decay.flat[head] * np.log(boundary - positions)
        drawn = attention[head, boundary - 16 : boundary, positions].sum(axis=1)
        return np.array([drawn[max(NUM_FIRST, row - 3) : row + 4].max(initial=0) for row in range(len(drawn))])

    # The rule is checked with a margin: rounding may order two close rows either way.
    for boundary in range(BUDGET, len(tokens) - 1, INTERVAL):
        assert visible[:, boundary, :boundary].sum() == 4 * (BUDGET - INTERVAL)
        best_dropped, last_pages = [], []
        for head, (before, after) in enumerate(visible[:, boundary - 1 : boundary + 1]):
            positions = np.flatnonzero(before)
            assert after[positions[:NUM_FIRST]].all()
            assert after[boundary - NUM_RECENT : boundary].all()
            scores, stays = (
                array[NUM_FIRST:-NUM_RECENT] for array in (score(head, boundary, positions), after[positions])
            )
            best_dropped.append(scores[~stays].max(initial=-np.inf))
            assert best_dropped[-1] < scores[stays].min(initial=np.inf) + 0.02
            last_pages.append(np.sort(scores[stays])[31] if stays.any() else np.inf)
        assert max(best_dropped) < min(last_pages) + 0.02
    assert name != "dms" or len(set(visible[:, -1].sum(axis=1))) > 1


@pytest.mark.parametrize(("page_format", "error"), [("int8", 0.05), ("k8v4", 0.4), ("int4", 0.5)])
@pytest.mark.parametrize("name", NAMES)
def test_a_quantized_pool_stays_near_masked_attention(tiny_model, gates, visible, page_format, error, name):
    with start(tiny_model, kv_cache_dtype=page_format, kv_gates=gates) as runtime:
        tokens, logprobs = run(runtime.engine, name)
    expected, _, _ = masked(tiny_model, tokens, visible.reshape(2, 2, *visible.shape[1:]))
    assert abs(logprobs - expected)[BUDGET:].mean() < error  # without the mask it is above 1


@pytest.mark.parametrize("page_format", ["auto", "int4"])
@pytest.mark.parametrize("name", NAMES)
def test_chunks_drafts_and_the_cache_change_no_bit(tiny_model, gates, page_format, name):
    settings = {"kv_gates": gates, "kv_cache_dtype": page_format}
    with start(tiny_model, **settings) as runtime:
        tokens, expected = run(runtime.engine, name)
    with start(
        tiny_model, **settings, max_num_batched_tokens=19, speculate=3, kv_retention=name, kv_budget=BUDGET
    ) as runtime:
        assert (run(runtime.engine, name)[1] == expected).all()
        request = ask(tokens[:-1], 1, logit_bias={tokens[-1]: 100})
        client = Client(runtime.engine).run(request)
        assert (client.cached_tokens(request), client.answer(request)[0][0].logprob) == (288, expected[-1])


@pytest.mark.parametrize(
    ("backend", "page_format", "error"),
    [("cpu", "auto", 0.01), ("reference", "auto", 0.01), ("cpu", "int8", 0.2), ("torch", "auto", 0.01)],
)
def test_past_the_trained_length_window_equals_the_kept_tokens_side_by_side(tmp_path, backend, page_format, error):
    # With one layer, a row depends on its token and its position alone.
    folder = make_checkpoint(tmp_path, num_hidden_layers=1, max_position_embeddings=128)
    with start(folder, backend=backend, kv_cache_dtype=page_format) as runtime:
        tokens, logprobs = run(runtime.engine, "window", PROMPT * 5, 163, budget=64)
    assert len(tokens) == 10 * 128 + 33  # the first rows moved 32 tokens ago
    kept = tokens[:NUM_FIRST] + tokens[-61:]
    expected, _, _ = masked(folder, kept, np.tile(np.tri(64, dtype=bool), (1, 2, 1, 1)))
    np.testing.assert_allclose(logprobs[-32:], expected[-32:], atol=error)


@pytest.mark.parametrize("name", NAMES)
def test_a_prefix_that_lies_in_the_overflow_is_copied_into_the_pool_to_be_compacted(tiny_model, gates, tmp_path, name):
    with start(tiny_model, kv_gates=gates) as runtime:
        _, expected = run(runtime.engine, name, max_tokens=1)
        pool_bytes = 4 * runtime.plan.pool_bytes // runtime.plan.num_blocks
    with start(tiny_model, kv_gates=gates, kv_cache_memory_bytes=pool_bytes, kv_overflow=tmp_path) as runtime:
        request = ask(PROMPT, 1, temperature=1, seed=0, kv_cache=CacheOptions(retention=name, budget=BUDGET))
        client = Client(runtime.engine).run(ask(PROMPT)).run(request)
        assert client.answer(request)[0][0].logprob == expected[-1]
        assert (client.cached_tokens(request) > 0) == (name != "dms")  # which needs the rows' gates


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_retention": "window"}, "--kv-retention window needs --kv-budget"),
        ({"kv_budget": 512}, "--kv-budget needs a policy"),
        ({"kv_retention": "snapkv", "kv_budget": 32}, "--kv-budget must be at least 64 for snapkv"),
        ({"kv_retention": "dms", "kv_budget": 512}, "has no gates; train them with `kvtide train-dms"),
        ({"kv_gates": "absent.safetensors"}, "absent.safetensors"),
        ({"kv_retention": "snapkv", "kv_budget": 512, "max_model_len": 4096}, "or set --kv-retention window"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_the_start(tiny_model, settings, message):
    with pytest.raises(KvtideError, match=message):
        start(tiny_model, **settings)


def test_another_models_gates_and_a_sliding_window_are_refused(tmp_path, gates):
    folder = make_checkpoint(tmp_path, "mistral", sliding_window=100)
    with pytest.raises(KvtideError, match="the gates of another model"):
        start(folder, kv_gates=gates)
    with pytest.raises(KvtideError, match="--kv-retention cannot be window: the model has a sliding window of 100"):
        start(folder, kv_retention="window", kv_budget=64)
    with start(folder) as runtime, pytest.raises(KvtideError, match="retention cannot be snapkv: the model has a sli"):
        run(runtime.engine, "snapkv")
