import json
import subprocess
import sys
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
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.gates import Gates, find_gates
from kvtide.support.errors import KvtideError
from tests.tiny import FAMILIES, PROSE, make_checkpoint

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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trained_model_is_the_real_one_with_dropped_rows_masked(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, sliding_window=None)
    model, first, window = frozen(folder), 20, 8
    is_kept = torch.from_numpy(np.random.default_rng(1).random(len(TOKENS)) < 0.3)
    log_keep = torch.where(is_kept, 0.0, -1e9).expand(2, model.config.num_kv_heads, -1)
    rerun = model.rerun(TOKENS, first, model.run(TOKENS, first), Keeping(log_keep, window))

    queries, rows = torch.arange(len(TOKENS))[:, None], torch.arange(len(TOKENS))
    is_seen = (rows <= queries) & (is_kept | (queries - rows < window) | (queries < first))
    oracle = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    logits = oracle(torch.tensor([TOKENS]), attention_mask=torch.where(is_seen, 0.0, -1e9)[None, None]).logits
    torch.testing.assert_close(rerun.logprobs, logits[0, first:].log_softmax(-1), atol=2e-3, rtol=0)


def test_the_fit_and_then_distillation_each_choose_better_rows(tiny_model):
    model, recipe = frozen(tiny_model), Recipe(context=160, window=8, ratio=3, steps=40, learning_rate=0.1)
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


def test_a_model_with_its_own_sliding_window_is_refused(kvtide, tmp_path):
    finished = kvtide("train-dms", make_checkpoint(tmp_path / "model", "mistral", sliding_window=64), *SMALL)
    assert "sliding window" in finished.err


def test_without_torch_it_says_what_to_install(tiny_model):
    code = "import sys; sys.modules['torch'] = None; from kvtide.cli.main import main; main()"
    finished = subprocess.run([sys.executable, "-c", code, "train-dms", tiny_model], capture_output=True, text=True)
    assert finished.stderr == "kvtide: train-dms needs torch; run: pip install 'kvtide[torch]'\n"
