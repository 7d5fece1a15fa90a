import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtide.lab.dms import training
from kvtide.lab.dms.distill import Distiller
from kvtide.lab.dms.fit import fit_start
from kvtide.lab.dms.frozen import FrozenModel, Keeping
from kvtide.lab.dms.recipe import Recipe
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


def frozen(folder):
    return FrozenModel(ModelConfig.read(folder), Checkpoint(folder), torch.device("cpu"), torch.float32)


def found(folder, path=None):
    return find_gates(ModelConfig.read(folder), Checkpoint(folder), path)


@pytest.fixture
def train(kvtide, tiny_model, monkeypatch):
    monkeypatch.setattr(training, "_keep_freed_memory", lambda: None)  # it would outlast the test
    return partial(kvtide, "train-dms", tiny_model, "--threads", 1, *SMALL)


@pytest.mark.parametrize("family", ["qwen2", "ministral3", "granitemoe", "lfm2"])
def test_the_trained_model_is_the_real_one_with_dropped_rows_masked(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, sliding_window=None)
    model, first, window = frozen(folder), 20, 8
    is_kept = torch.from_numpy(np.random.default_rng(1).random(len(TOKENS)) < 0.3)
    log_keep = torch.where(is_kept, 0.0, -1e9).expand(*model.config.cache.block.shape[:2], -1)
    rerun = model.rerun(TOKENS, first, model.run(TOKENS, first), Keeping(log_keep, window))

    queries, rows = torch.arange(len(TOKENS))[:, None], torch.arange(len(TOKENS))
    is_seen = (rows <= queries) & (is_kept | (queries - rows < window) | (queries < first))
    oracle = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    mask = {"attention_mask": torch.where(is_seen, 0.0, -1e9)[None, None]}
    for layer in oracle.model.layers:
        if hasattr(layer, "self_attn"):
            layer.self_attn.register_forward_pre_hook(lambda _, given, named: (given, named | mask), with_kwargs=True)
    logits = oracle(torch.tensor([TOKENS])).logits
    torch.testing.assert_close(rerun.logprobs, logits[0, first:].log_softmax(-1), atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_it_goes_on_from_the_middle_as_the_decoder_does_and_has_the_slopes_of_its_loss(tmp_path, family):
    folder = make_checkpoint(tmp_path, family)
    model, first = frozen(folder), 70
    config, whole = model.config, model.run(TOKENS, first)
    weights = load_weights(Checkpoint(folder), config, lambda weight, role: weight)
    wanted = torch.from_numpy(decode(ArrayOps(config, TOKENS, np.arange(160)), weights))[first:].log_softmax(-1)
    log_keep = torch.zeros(*config.groups[0].layout.shape[:2], 160, requires_grad=True)
    for logprobs in (whole.logprobs, model.rerun(TOKENS, first, whole, Keeping(log_keep, 8)).logprobs):
        torch.testing.assert_close(logprobs, wanted, atol=2e-3, rtol=0)

    logprobs[-3:, 7].sum().backward()
    error = 0.01 * log_keep.grad / log_keep.grad.norm()
    up, down = (model.rerun(TOKENS, first, whole, Keeping(each, 8)).logprobs[-3:, 7].sum() for each in (error, -error))
    assert (up - down).item() / 0.02 == pytest.approx(log_keep.grad.norm().item(), rel=0.05)

    narrow = FrozenModel(config, Checkpoint(folder), torch.device("cpu"), torch.bfloat16)
    logprobs = narrow.rerun(TOKENS, first, narrow.run(TOKENS, first), Keeping(log_keep, 8)).logprobs
    logprobs.sum().backward()
    assert (logprobs - wanted).abs().median() < 0.2
    assert log_keep.grad.isfinite().all()


def test_the_fit_and_then_distillation_each_choose_better_rows(tiny_model):
    model, recipe = frozen(tiny_model), Recipe(context=160, window=8, ratio=3, steps=25, learning_rate=0.1)
    whole = model.run(TOKENS, 80)

    def divergence(scores):
        log_keep = torch.where(scores > scores[..., :152].quantile(0.7), 0.0, -1e9)
        logprobs = model.rerun(TOKENS, 80, whole, Keeping(log_keep, 8)).logprobs
        return (whole.logprobs.exp() * (whole.logprobs - logprobs)).sum(1).mean().item()

    def exported():
        gates = distiller.export("", {})
        scores = [
            (x.numpy() @ gates.weight[layer].T + gates.bias[layer]).T for layer, x in enumerate(whole.gate_inputs)
        ]
        return divergence(torch.from_numpy(np.stack(scores)))

    distiller = Distiller(model, fit_start(model, [TOKENS], recipe), recipe)
    chance, fitted = divergence(torch.rand(2, 2, 160, generator=torch.Generator().manual_seed(0))), exported()
    for index in range(recipe.steps):
        distiller.step(index, TOKENS)
    assert fitted < 0.95 * chance
    assert exported() < 0.9 * fitted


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
    both = Gates(weight, weight[..., 0], 8, fingerprint(config, checkpoint))
    both.write(path)
    for served, count in ((short, 2), (config, 1)):
        gates = find_gates(served, checkpoint, path)
        assert (gates.weight.tolist(), gates.digest) == (weight[:count].tolist(), both.digest)
    replace(gates, origin=None).write(path)
    assert len(find_gates(config, checkpoint, path).bias) == 1
    with pytest.raises(KvtideError, match="no gates for the layers with a window of 64 tokens; raise --max-model-len"):
        find_gates(short, checkpoint, path)


def test_a_stopped_run_resumes_and_ends_as_an_unbroken_one(train, monkeypatch):
    assert train("--output", "unbroken.safetensors").status == 0
    step = Distiller.step

    def interrupted(self, index, tokens):
        if index == 2:
            raise KeyboardInterrupt
        return step(self, index, tokens)

    with monkeypatch.context() as patch:
        patch.setattr(training, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(Distiller, "step", interrupted)
        assert train("--output", "resumed.safetensors").status == 130
    resumed = train("--output", "resumed.safetensors")
    assert "Resuming after step 2" in resumed.err
    assert not any(done in resumed.err for done in ("writes", "fit 1/", "step 1/"))
    first, second = (Gates.read(training.Path(f"{name}.safetensors")) for name in ("unbroken", "resumed"))
    np.testing.assert_allclose(second.weight, first.weight, rtol=5e-3, atol=1e-4)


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
