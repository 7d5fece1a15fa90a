import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from kvtide.lab.dms import attention, training
from kvtide.lab.dms.distill import Distiller
from kvtide.lab.dms.fit import Ages, Fitter
from kvtide.lab.dms.frozen import Cache, FrozenModel, Keeping
from kvtide.lab.dms.recipe import Recipe
from kvtide.models import gates as gates_module
from kvtide.models.array_ops import ArrayOps
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.gates import Gates, find_gates, fingerprint
from kvtide.models.weights import load_weights
from kvtide.support.errors import KvtideError
from tests.tiny import PROSE, make_checkpoint

TOKENS = np.random.default_rng(0).integers(3, 500, 160).tolist()
SMALL = ["--context", 160, "--window", 8, "--documents", 2, "--fit-steps", 2, "--steps", 4, "--device", "cpu"]
SMALL += ["--span", 40]


def frozen(folder):
    return FrozenModel(ModelConfig.read(folder), Checkpoint(folder), torch.device("cpu"), torch.float32)


def after(model, first):
    """A cache of TOKENS whose last span starts here, that span, and its logprobs."""
    cache, span = Cache(model, TOKENS), range(first, len(TOKENS))
    model.prefill(cache, first // 3)
    return cache, span, model.run(cache, span)


def no_gates(model, span):
    shape = *model.config.groups[0].layout.shape[:2], len(span[:: attention.TILE]), span.stop
    return torch.zeros(shape, requires_grad=True)


def found(folder, path=None):
    return find_gates(ModelConfig.read(folder), Checkpoint(folder), path)


@pytest.fixture
def train(kvtide, tiny_model):
    return partial(kvtide, "train-dms", tiny_model, "--threads", 1, *SMALL)


@pytest.mark.parametrize("family", ["qwen2", "ministral3", "granitemoe", "lfm2"])
def test_the_trained_model_is_the_real_one_with_dropped_rows_masked(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, sliding_window=None)
    model, first = frozen(folder), 20
    cache, span, _ = after(model, first)
    is_gated = Ages.within(span, Recipe(window=8), model.device).is_gated
    is_dropped = is_gated & torch.from_numpy(np.random.default_rng(1).random(is_gated.shape) < 0.7)
    log_keep = (no_gates(model, span) - 1e9 * is_dropped).detach().requires_grad_()
    logprobs = model.rerun(cache, span, Keeping(log_keep))

    queries, rows = torch.arange(len(TOKENS))[:, None], torch.arange(len(TOKENS))
    plain = log_keep.detach().requires_grad_()
    masks = torch.where(queries >= first, plain[:, :, (rows - first) // attention.TILE], 0.0)
    masks = masks.masked_fill(rows > queries, -1e9)
    oracle = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)
    layers = [layer.self_attn for layer in oracle.model.layers if hasattr(layer, "self_attn")]
    for layer, mask in zip(layers, masks, strict=True):
        own = {"attention_mask": mask.repeat_interleave(oracle.config.num_attention_heads // len(mask), 0)[None]}
        layer.register_forward_pre_hook(lambda _, given, named, own=own: (given, named | own), with_kwargs=True)
    wanted = oracle(torch.tensor([TOKENS])).logits[0, first:].log_softmax(-1)
    torch.testing.assert_close(logprobs, wanted, atol=2e-3, rtol=0)
    for each in (logprobs, wanted):
        each[:, 7].sum().backward()
    assert (log_keep.grad - plain.grad).norm() < 1e-3 * plain.grad.norm()


@pytest.mark.parametrize(
    ("first", "sliding_window", "has_sinks"), [(0, None, False), (30, None, True), (9, 3, True), (30, 20, False)]
)
def test_attention_in_tiles_has_the_gradients_of_the_plain_one(monkeypatch, first, sliding_window, has_sinks):
    monkeypatch.setattr(attention, "TILE", 8)
    draw, stop = partial(torch.randn, generator=torch.Generator().manual_seed(0)), first + 19
    shapes = (2, 19, 3, 4), (2, stop, 4), (2, stop, 4), (2, 3, stop)
    queries, keys, values, log_keep = inputs = [draw(shape, requires_grad=True) for shape in shapes]
    sinks, effects, given = draw(6) if has_sinks else None, torch.zeros(2, 3, stop), draw(shapes[0])
    context = attention.Context(keys[:, :first], values[:, :first], sliding_window, sinks, effects)
    mixed = attention.attend(queries, keys[:, first:], values[:, first:], log_keep, context)

    age, terms = torch.arange(first, stop)[:, None] - torch.arange(stop), log_keep[:, torch.arange(19) // 8]
    bias = terms.masked_fill((age < 0) | (age >= (sliding_window or stop)), -torch.inf)
    weights = (queries @ keys[:, None].mT + bias[:, :, None]).exp()
    plain = weights @ values[:, None] / (weights.sum(-1, True) + (sinks.exp().view(2, 1, 3, 1) if has_sinks else 0))
    *wanted, by_token = torch.autograd.grad(plain, [*inputs, terms], given)
    wanted[1][:, :first] = wanted[2][:, :first] = 0
    got = mixed, *torch.autograd.grad(mixed, inputs, given), effects
    by_tile = torch.stack([tile.square().sum(1) for tile in by_token.split(8, 1)], 1)
    torch.testing.assert_close(got, (plain, *wanted, by_tile), atol=1e-4, rtol=1e-4)


def test_only_the_cache_grows_with_the_context(tiny_model):
    model = frozen(tiny_model)

    def largest_and_held(context):
        sizes, held = [], []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), named=None):
                result = function(*arguments, **named or {})
                sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        cache, span = Cache(model, (TOKENS * 13)[:context]), range(context - 16, context)
        keeping = Keeping(no_gates(model, span))
        with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x.numel()) or x, lambda x: x):
            model.run(cache, span, keeping).sum().backward()
        return max(sizes), sum(held)

    (largest, held), (larger, more) = map(largest_and_held, (1024, 2048))
    assert larger <= 2.1 * largest and larger < 2048 * model.config.vocab_size
    assert more - held == 2 * 2 * 1024, "the backward pass holds only `log_keep` of each earlier row"


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_it_goes_on_from_the_middle_as_the_decoder_does_and_has_the_slopes_of_its_loss(tmp_path, family):
    folder = make_checkpoint(tmp_path, family)
    model, first = frozen(folder), 70
    config, (cache, span, whole) = model.config, after(model, first)
    weights = load_weights(Checkpoint(folder), config, lambda weight, role: weight)
    wanted = torch.from_numpy(decode(ArrayOps(config, TOKENS, np.arange(160)), weights))[first:].log_softmax(-1)
    log_keep = no_gates(model, span)
    for logprobs in (whole, model.rerun(cache, span, Keeping(log_keep))):
        torch.testing.assert_close(logprobs, wanted, atol=2e-3, rtol=0)

    logprobs[-3:, 7].sum().backward()
    error = 0.01 * log_keep.grad / log_keep.grad.norm()
    up, down = (model.rerun(cache, span, Keeping(each))[-3:, 7].sum() for each in (error, -error))
    assert (up - down).item() / 0.02 == pytest.approx(log_keep.grad.norm().item(), rel=0.05)

    narrow = FrozenModel(config, Checkpoint(folder), torch.device("cpu"), torch.bfloat16)
    logprobs = narrow.rerun(*after(narrow, first)[:2], Keeping(log_keep))
    logprobs.sum().backward()
    assert (logprobs - wanted).abs().median() < 0.2
    assert log_keep.grad.isfinite().all()


@pytest.mark.parametrize("most", [80, 27])
def test_the_fit_and_then_distillation_each_choose_better_rows(tiny_model, most):
    model, recipe = frozen(tiny_model), Recipe(context=160, span=most, window=8, ratio=2, steps=45, learning_rate=0.1)

    def divergence(gates):
        cache, total = Cache(model, TOKENS), 0
        weight, bias, decay = map(torch.from_numpy, (gates.weight, gates.bias, gates.decay))
        for span in recipe.spans:
            whole, (logs, is_gated) = model.run(cache, span), Ages.within(span, recipe, model.device)
            scores = (weight @ cache.gate_inputs[:, : span.stop].mT + bias[..., None])[:, :, None]
            scores = scores - decay[..., None, None] * (logs + np.log(recipe.typical_age))
            is_dropped = is_gated & (scores < scores[..., is_gated].quantile(0.7))
            total += (whole.exp() * (whole - model.rerun(cache, span, Keeping(-1e9 * is_dropped)))).sum().item()
        return total

    fitter = Fitter(model, recipe)
    fitter.add(TOKENS)
    distiller = Distiller(model, fitter.solve(), recipe)
    gates = distiller.export("", {})
    chance, fitted = divergence(replace(gates, weight=gates.weight[..., ::-1].copy())), divergence(gates)
    for index in range(recipe.steps):
        distiller.step(index, TOKENS)
    assert fitted < 0.95 * chance
    assert divergence(distiller.export("", {})) < 0.9 * fitted


def test_trained_gates_are_found_with_their_recipe_and_serve(train, kvtide, tiny_model, tmp_path):
    assert found(tiny_model) is None
    (tmp_path / "notes.txt").write_text(PROSE, encoding="utf-16")
    finished = train("--text", "notes.txt", "--ratio", 3)
    assert finished.status == 0, finished.err
    assert "step 4/4" in finished.err
    gates = found(tiny_model)
    assert gates.window == 8
    assert json.loads(gates.notes["recipe"]).items() >= {"ratio": 3, "text": ["notes.txt"]}.items()
    assert not list((tmp_path / "home" / "training").iterdir())

    sample = ["--context", 256, "--scored", 8, "--passages", 1, "--recall-passages", 0, "--text", "notes.txt"]
    measured = kvtide("eval", tiny_model, "--threads", 1, "--kv", "dms:2x", *sample, save="dms.json")
    assert measured.status == 0, measured.err
    assert measured.rows["dms:128"]["smaller"] >= 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe_lite"])
def test_a_hybrids_gates_are_trained_and_serve(train, kvtide, tmp_path, family):
    folder, text = make_checkpoint(tmp_path / "model", family), ["--threads", 1, "--text", "notes.txt"]
    (tmp_path / "notes.txt").write_text(PROSE, encoding="utf-8")
    finished = kvtide("train-dms", folder, *SMALL, *text, "--documents", 0, "--steps", 1)
    assert finished.status == 0, finished.err
    sample = ["--context", 256, "--scored", 4, "--passages", 1, "--recall-passages", 0]
    measured = kvtide("eval", folder, *text, "--kv", "dms:2x", *sample, save="dms.json")
    assert measured.status == 0, measured.err
    assert measured.rows["dms:128"]["fewer_rows"] >= 2


def test_gates_serve_the_layers_that_keep_every_row_at_the_served_context(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen2", use_sliding_window=True, sliding_window=64, max_window_layers=1)
    config, checkpoint, path = ModelConfig.read(folder), Checkpoint(folder), tmp_path / "gates"
    short, weight = replace(config, served_positions=64), np.arange(140, dtype=np.float32).reshape(2, 1, 70)
    both = Gates(weight, weight[..., 0], 8, fingerprint(config, checkpoint), decay=-weight[..., 0])
    both.write(path)
    for served, count in ((short, 2), (config, 1)):
        gates = find_gates(served, checkpoint, path)
        assert (gates.weight.tolist(), gates.digest) == (weight[:count].tolist(), both.digest)
        assert (gates.decay == -gates.bias).all()
    replace(gates, origin=None).write(path)
    assert len(find_gates(config, checkpoint, path).bias) == 1
    with pytest.raises(KvtideError, match="no gates for the layers with a window of 64 tokens; raise --max-model-len"):
        find_gates(short, checkpoint, path)


def test_a_stopped_run_resumes_and_ends_as_an_unbroken_one(train, monkeypatch):
    assert train("--output", "unbroken.safetensors").status == 0
    monkeypatch.setattr(training, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "_DOCUMENTS_AT_ONCE", 1)
    write, said = training.Progress.write, ""

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(training.Progress, "write", interrupted)
    for status in [130] * (2 + 2 + 1 + 4) + [0]:  # after each document, example, the fit's end and each step
        finished = train("--output", "resumed.safetensors")
        assert finished.status == status, finished.err
        said += finished.err
    for once in ("document 1/2", "document 2/2", "fit 1/2", "fit 2/2", *(f"after step {n}" for n in (1, 2, 3, 4))):
        assert said.count(once) == 1
    first, second = (Gates.read(training.Path(f"{name}.safetensors")) for name in ("unbroken", "resumed"))
    np.testing.assert_allclose(second.weight, first.weight, rtol=5e-3, atol=1e-4)


def test_a_run_that_was_stopped_without_a_decay_resumes(train, monkeypatch):
    write = training.Progress.write

    def interrupted(progress, stage, tensors):
        write(progress, stage, {name: tensor for name, tensor in tensors.items() if "decay" not in name})
        if stage == "state":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(training.Progress, "write", interrupted)
        assert train().status == 130
    finished = train()
    assert (finished.status, "Resuming after step 1" in finished.err) == (0, True)


def test_a_span_names_a_run_only_if_it_divides_the_examples(train, monkeypatch):
    recipes = []

    def stopped(identity):
        recipes.append(identity[1])
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "Progress", stopped)
    assert [train("--span", span).status for span in (40, 80)] == [130, 130]
    released = ["ratio", "window", "context", "documents", "fit_steps", "steps", "learning_rate", "seed"]
    assert (recipes[0]["span"], list(recipes[1])) == (40, released)


def test_the_gates_in_the_package_are_whole_and_named_for_their_models():
    paths = list(gates_module._SHIPPED.iterdir())
    assert {(Gates.read(path).model == path.stem, Gates.read(path).decay.shape) for path in paths} == {
        (True, (30, 3)),
        (True, (32, 5)),
    }


def test_gates_of_another_model_or_damaged_ones_are_refused(train, tiny_model, tmp_path):
    path = tmp_path / "gates.safetensors"
    assert train("--steps", 0, "--output", path).status == 0
    with pytest.raises(KvtideError, match="another model"):
        found(make_checkpoint(tmp_path / "other", seed=1), path)
    data = path.read_bytes()
    for damaged in (data[:-1], data[:-1] + bytes([data[-1] ^ 1])):
        path.write_bytes(damaged)
        with pytest.raises(KvtideError, match=r"cannot read|damaged"):
            found(tiny_model, path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ratio", 1], "--ratio must be a number above 1"),
        (["--ratio", "nan"], "--ratio must be a number above 1"),
        (["--learning-rate", 0], "--learning-rate must be"),
        (["--ratio", 20], "leaves the gates too little"),
        (["--context", 4096], "the model's is 2,048"),
        (["--documents", 0], "nothing to train on"),
        (["--device", "cuda:99"], "cannot use --device cuda:99"),
        (["--text", "short.txt"], "too short"),
        (["--output", "."], "Is a directory"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(train, tmp_path, arguments, message):
    (tmp_path / "short.txt").write_text("Call me Ishmael.")
    finished = train(*arguments)
    assert finished.status == 1
    assert message in finished.err
    assert "Training" not in finished.err


def test_a_model_with_a_sliding_window_that_the_context_passes_is_refused(kvtide, tmp_path):
    finished = kvtide("train-dms", make_checkpoint(tmp_path / "model", "mistral", sliding_window=64), *SMALL)
    assert "sliding window" in finished.err


def test_without_torch_it_says_what_to_install(tiny_model):
    code = "import sys; sys.modules['torch'] = None; from kvtide.cli.main import main; main()"
    finished = subprocess.run([sys.executable, "-c", code, "train-dms", tiny_model], capture_output=True, text=True)
    assert finished.stderr == "kvtide: train-dms needs torch; run: pip install 'kvtide[torch]'\n"
