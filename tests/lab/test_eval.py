from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kvtide.kv.codecs.base import CODECS
from kvtide.lab.eval import engines, probe, restoring
from kvtide.lab.eval.candidates import DEFAULTS, Candidate
from kvtide.lab.eval.passages import DEPTHS, Passage, Sample, cut_texts, longest_passage, make_passages
from kvtide.lab.eval.probe import Prediction
from kvtide.lab.eval.scores import Scores
from kvtide.models.config import ModelConfig
from kvtide.support.errors import KvtideError
from kvtide.text.tokenizer import Tokenizer
from tests.models.gguf.files import rewrite
from tests.tiny import PROSE, make_checkpoint

TEXT = Path(__file__).parents[1] / "prose.txt"
SVD = f"tier:svd:{CODECS['svd']}"
SAMPLE = Sample(context=256, scored=12, passages=2, recall_passages=0)
SMALL = ["--threads", 1, "--context", 256, "--scored", 12, "--passages", 2, "--recall-passages", 0]


@pytest.fixture
def evaluate(kvtide, tiny_model, tmp_path, patient):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    return partial(kvtide, "eval", tiny_model, *SMALL, "--text", "prose.txt", save="result.json")


def passages_of(folder, sample):
    tokenizer = Tokenizer(folder)
    texts = cut_texts(tokenizer, tokenizer.encode(PROSE, add_special_tokens=False), sample)
    return tokenizer, make_passages(tokenizer, texts, sample)


def test_the_exact_row_has_the_perplexity_that_transformers_finds(evaluate, tiny_model):
    exact = evaluate("--kv", "exact").rows["exact"]
    oracle, surprises = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32), []
    for passage in passages_of(tiny_model, SAMPLE)[1]:
        logits = oracle(torch.tensor([passage.prompt + passage.targets])).logits[0, len(passage.prompt) - 1 : -1]
        surprises.append(torch.nn.functional.cross_entropy(logits, torch.tensor(passage.targets)).item())
    assert exact["quality"]["perplexity"] == pytest.approx(np.exp(np.mean(surprises)), rel=0.05)
    assert (exact["quality"]["kl"], exact["quality"]["top1_agreement"], exact["smaller"]) == (0, 1, 1)
    assert exact["bytes_per_token"] == 2 * 2 * 2 * 16 * 2


def test_kl_runs_from_the_exact_prediction_and_its_error_is_between_passages():
    same, other = Passage([0], [0]), Passage([0], [1])
    exact = np.log(np.array([[0.75, 0.25]], np.float32))
    scores = Scores({(same, 0): exact[0], (other, 0): exact[0]})
    scores.add(Prediction(same, 0, exact[0] + 7))
    scores.add(Prediction(other, 0, np.log(np.array([0.1, 0.9], np.float32))))
    quality, kl = scores.quality(), 0.75 * np.log(7.5) + 0.25 * np.log(0.25 / 0.9)
    assert (quality.kl, quality.kl_standard_error) == pytest.approx((kl / 2, kl / 2), rel=1e-4)
    assert (quality.top1_agreement, quality.perplexity) == pytest.approx((0.5, (0.75 * 0.9) ** -0.5), rel=1e-4)


@pytest.mark.parametrize(("context", "facts"), [(1024, 5), (1536, 15)])
def test_a_fact_lies_at_its_depth_and_counts_only_if_its_whole_code_is_predicted(tiny_model, context, facts):
    sample = Sample(context=context, passages=1, recall_passages=1, facts=facts)
    tokenizer, (plain, quiz) = passages_of(tiny_model, sample)
    assert len(quiz.prompt) == context + 1
    assert len(quiz.prompt + quiz.targets) == longest_passage(tokenizer, sample)
    context = tokenizer.decode(quiz.prompt)
    for fact in quiz.facts:
        code = tokenizer.decode(quiz.targets[fact.answer]).strip()
        assert len(code) == 5
        assert context.index(f" is {code}.") / len(context) == pytest.approx(fact.depth, abs=0.1)

    logits = np.eye(515, dtype=np.float32)
    scores = Scores({(plain, 0): logits[0]})
    scores.add(Prediction(plain, 0, logits[0]))
    wrong = next(fact.answer.stop - 1 for fact in quiz.facts if fact.depth == 0.3)
    for index, target in enumerate(quiz.targets):
        scores.add(Prediction(quiz, index, logits[0 if index == wrong else target]))
    counts = [(each.depth, each.planted, each.planted - each.recalled) for each in scores.quality().recall]
    assert counts == [(at, facts // 5, at == 0.3) for at in DEPTHS]


def test_formats_policies_and_codecs_are_measured_alone_and_together(evaluate, tiny_model, tmp_path):
    finished = evaluate("--kv", "int8,INT4", "--kv", "window:2x,int8+window:128,tier:raw,tier:int8", "--plot", "a.svg")
    assert finished.status == 0, finished.err
    rows, layout = finished.rows, ModelConfig.read(tiny_model).cache.block
    assert list(rows) == ["exact", "int8", "int4", "window:128", "int8+window:128", "tier:raw", "tier:int8"]
    kl = {name: row["quality"]["kl"] for name, row in rows.items()}
    assert kl["tier:raw"] == 0 < kl["tier:int8"] < kl["int4"]
    assert 0 < kl["int8"] < kl["int4"]
    assert kl["int8"] < kl["window:128"]
    assert rows["int4"]["bytes_per_token"] == replace(layout, format="int4").block_bytes / 32
    assert rows["window:128"]["smaller"] == pytest.approx(9 / 4)  # four blocks, where the whole sequence has nine
    assert rows["int8+window:128"]["smaller"] == pytest.approx(9 / 4 * rows["int8"]["smaller"])
    assert rows["window:128"]["fewer_rows"] > 2
    assert 0.9 < rows["tier:raw"]["smaller"] < 1  # headers count
    assert rows["tier:int8"]["restore_speedup"] > 0
    assert all(name in finished.out for name in rows)
    assert "int8+window" in (tmp_path / "a.svg").read_text()


def test_a_read_budget_skips_pages_of_an_exact_prompt_in_the_pool_and_in_the_overflow(evaluate, tiny_model, tmp_path):
    finished = evaluate("--kv", "read:2x,read:512,overflow:2x,overflow:2x+read:2x", "--kv-overflow", tmp_path)
    assert finished.status == 0, finished.err
    exact, half, whole, far, far_half = finished.rows.values()
    assert whole["quality"] == far["quality"] == exact["quality"]
    assert far_half["quality"] == half["quality"]
    assert half["quality"]["kl"] > 0
    assert (half["rows_read"], whole["rows_read"]) == (pytest.approx((96 + 7) / (256 + 7)), 1)
    sketch_bytes = ModelConfig.read(tiny_model).sketch_bytes / 32
    assert half["bytes_per_token"] == exact["bytes_per_token"] + sketch_bytes
    assert far["smaller"] == pytest.approx(9 / 4)
    assert far_half["bytes_per_token"] == pytest.approx(far["bytes_per_token"] + sketch_bytes)
    assert finished.result["concurrency"] == 1


def test_all_that_compute_a_prompt_alike_share_one_prefill(evaluate, monkeypatch):
    computed, step = [], probe.Engine.step

    def counting(engine):
        computed.append(engine.stats)
        return step(engine)

    monkeypatch.setattr(probe.Engine, "step", counting)
    assert evaluate("--kv", "read:128,read:192,tier:int8,tier:raw+read:128").status == 0
    assert len(set(map(id, computed))) == 1
    assert 2 * 256 < computed[0].computed_tokens < 3 * 256


@pytest.mark.parametrize(
    ("family", "block", "beside", "stored"),
    [
        ("qwen3_5_text", 8192, 4, 8 * 8192 + 8064 + 7296),  # it holds its state and the last snapshot, two blocks each
        ("gemma4_text", 6144, 3, 8 * 3072 + 2 * 4096),  # neither group fills its blocks
        ("deepseek_v3", 6144, 0, 8 * 6144),
    ],
)
def test_a_hybrids_sizes_count_its_windows_and_state(kvtide, patient, tmp_path, family, block, beside, stored):
    settings = [
        "--kv",
        "int4,window:2x,tier:raw,tier:int4,window:2x+tier:int4,read:2x,overflow:2x+read:2x",
        "--kv-overflow",
        tmp_path,
        "--text",
        TEXT,
        "--scored",
        4,
        "--passages",
        1,
    ]
    finished = kvtide("eval", make_checkpoint(tmp_path / "model", family), *SMALL, *settings, save="result.json")
    assert finished.status == 0, finished.err
    exact, quantized, window, raw, lossy, both, skipping, far = finished.rows.values()
    assert exact["bytes_per_token"] == pytest.approx((9 + beside) * block / (9 * 32))
    assert window["smaller"] == pytest.approx((9 + beside) / (4 + beside))
    assert quantized["smaller"] == pytest.approx(exact["bytes_per_token"] / quantized["bytes_per_token"])
    assert raw["bytes_per_token"] * raw["smaller"] == pytest.approx(stored / 256)
    assert 0.97 < raw["smaller"] < 1 < lossy["smaller"]
    assert raw["quality"]["kl"] == 0 < min(lossy["quality"]["kl"], quantized["quality"]["kl"])
    assert both["smaller"] > 1
    assert far["quality"]["kl"] == skipping["quality"]["kl"] > 0
    assert skipping["smaller"] < min(1, far["smaller"])


def test_a_context_that_is_computed_again_after_its_restore_is_not_passed_off_as_lossless(evaluate, monkeypatch):
    def forgetful(runtime, *arguments, restore=restoring.restore):
        restored = restore(runtime, *arguments)
        runtime.engine.reset_cache("", tiers=False)
        runtime.tiers.connectors[0].tier.clear()
        return restored

    monkeypatch.setattr(restoring, "restore", forgetful)
    assert "computed again" in evaluate("--kv", "tier:int8").result["refused"]["tier:int8"]


def test_the_rounding_of_a_quantized_models_inputs_is_not_counted_as_the_caches_loss(evaluate):
    settings = ["--kv", "int8,window:2x,int8+tier:int4", "--context", 128]
    plain, quantized = evaluate(*settings).rows, evaluate(*settings, "--quantization", "w8a8").rows
    assert list(quantized) == list(plain)
    for name, row in quantized.items():
        for figure in ("kl", "kl_standard_error", "top1_agreement"):
            assert row["quality"][figure] == plain[name]["quality"][figure], (name, figure)
        assert row["quality"]["perplexity"] != plain[name]["quality"]["perplexity"]  # is the served model's


def test_a_quantized_file_is_compared_on_floats_if_they_fit(kvtide, converted, tmp_path, monkeypatch):
    def evaluate(model):
        return kvtide("eval", model, *SMALL, "--context", 64, "--text", TEXT, "--kv", "int8", save="result.json")

    floats, widened = evaluate(rewrite(converted / "llama.gguf", tmp_path / "f32")), evaluate(converted / "llama.gguf")
    monkeypatch.setattr(engines, "WORKING_BYTES", 2**50)
    packed = evaluate(converted / "llama.gguf")
    assert [run.result["compared_on"] for run in (floats, widened, packed)] == ["checkpoint", "widened", "packed"]
    assert "include the rounding of their inputs" in packed.out
    floats, widened, packed = (run.rows["int8"]["quality"] for run in (floats, widened, packed))
    assert widened["kl"] == pytest.approx(floats["kl"], rel=0.1) != packed["kl"]
    assert widened["perplexity"] == packed["perplexity"] != floats["perplexity"]  # is the served model's


def test_unquantized_weights_that_do_not_fit_are_named(evaluate, monkeypatch):
    monkeypatch.setattr(engines, "Checkpoint", lambda _: SimpleNamespace(nbytes=2**50, is_quantized=False))
    assert "KL is measured on the unquantized weights" in evaluate("--quantization", "int8").err


def test_codecs_that_share_a_load_and_waves_measure_as_they_do_alone(evaluate, monkeypatch):
    alone = evaluate("--kv", "tier:int4:3").rows["tier:int4:3"]
    loads, load = [], engines.load
    monkeypatch.setattr(
        engines, "load", lambda settings, **options: loads.append(settings) or load(settings, **options)
    )
    shared = evaluate("--kv", "tier:int8,window:2x,tier:int4:3,tier:raw", "--concurrency", 1).rows
    assert len(loads) == 1
    assert shared["tier:int4:3"]["quality"]["kl"] == pytest.approx(alone["quality"]["kl"])
    assert shared["tier:int4:3"]["bytes_per_token"] == alone["bytes_per_token"]
    assert shared["tier:raw"]["quality"]["kl"] == 0


@pytest.mark.parametrize("policy", ["window", "snapkv"])
def test_compacted_state_from_a_tier_predicts_as_it_does_in_the_pool(evaluate, policy):
    finished = evaluate("--kv", f"{policy}:64,{policy}:64+tier:raw,{policy}:64+tier:int8")
    assert finished.status == 0, finished.err
    _, pooled, raw, lossy = finished.rows.values()
    assert raw["quality"]["kl"] == pytest.approx(pooled["quality"]["kl"])
    assert lossy["smaller"] > 1.5 * raw["smaller"] > 1.5**2


def test_without_arguments_it_measures_all_that_the_model_allows_on_its_own_text(kvtide, tiny_model, patient):
    finished = kvtide(
        "eval", tiny_model, *SMALL, "--context", 512, "--passages", 1, "--recall-passages", 1, save="result.json"
    )
    assert finished.status == 0, finished.err
    refused = finished.result["refused"]
    assert len(finished.rows) + len(refused) == 1 + len(DEFAULTS)
    assert set(refused) == {SVD, "dms:128", "int4+dms:128"}
    assert "kvtide calibrate" in refused[SVD]
    assert "train-dms" in refused["dms:128"]
    assert [each["planted"] for each in finished.rows["snapkv:128"]["quality"]["recall"]] == [1] * 5


def test_a_servers_config_is_measured_without_touching_its_tier(evaluate, tmp_path):
    (tmp_path / "serve.yaml").write_text("kv-cache-dtype: int8\nkv-tier: ./kv?codec=int4&quality=2\nport: 9\n")
    rows = evaluate("--config", "serve.yaml", "--kv-read-budget", 128).rows
    assert list(rows) == ["exact", "int8+read:128", "int8+read:128+tier:int4:2"]
    assert not (tmp_path / "kv").exists()


def test_a_setting_that_cannot_run_fails_the_command_but_not_the_others(evaluate):
    finished = evaluate("--kv", "window:8,read:127,tier:svd,tier:int8")
    assert finished.status == 1
    assert list(finished.rows) == ["exact", "tier:int8"]
    assert list(finished.result["refused"]) == ["window:8", "read:127", SVD]
    assert "at least 128" in finished.result["refused"]["read:127"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(evaluate, kvtide, tiny_model, tmp_path, encoding):
    (tmp_path / "saved.txt").write_text(PROSE, encoding=encoding, newline="\r\n")
    saved = kvtide("eval", tiny_model, *SMALL, "--kv", "exact", "--text", "saved.txt", save="saved.json")
    assert saved.rows["exact"]["quality"] == evaluate("--kv", "exact").rows["exact"]["quality"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--passages", 50], "too short: it has"),
        (["--text", "absent.txt"], "absent.txt"),
        (["--context", 2040], "the model's context is 2,048"),
        (["--context", 2000, "--passages", 1, "--recall-passages", 1], "with its questions"),
        (["--context", 64, "--recall-passages", 1], "too short to hide"),
        (["--passages", 10**9], "lower --passages"),
        (["--plot", "a.gif"], "must end in"),
        (["--json", "prose.txt"], "would overwrite"),
        (["--backend", "reference", "--quantization", "int8"], "has no --quantization"),
        (["--kv", "int3"], "must be a pool format"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_the_model_loads(evaluate, monkeypatch, arguments, message):
    monkeypatch.delattr(engines, "load")
    finished = evaluate(*arguments)
    assert finished.status == 1
    assert message in finished.err


@pytest.mark.parametrize(
    "name",
    [
        "",
        "dms",
        "dms:0",
        "dms:0.5x",
        "dms:nanx",
        "dms:infx",
        "int4+int8",
        "read",
        "read:0",
        "overflow:4x+dms:4x",
        "tier",
        "tier:zip",
        "tier:svd:0",
        "tier:int8:3",
        "tier:svd:1:2",
    ],
)
def test_a_malformed_setting_is_refused(name):
    with pytest.raises(KvtideError):
        Candidate.parse(name, 1024)


def test_the_gates_in_the_package_have_under_half_the_kl_of_snapkv(kvtide, smollm, tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    sample = ["--text", "prose.txt", "--context", 512, "--scored", 32, "--passages", 1, "--recall-passages", 0]
    rows = kvtide("eval", smollm, "--threads", 1, "--kv", "dms:128,snapkv:128", *sample, save="a.json").rows
    kl = {name: row["quality"]["kl"] for name, row in rows.items()}
    assert kl["dms:128"] < kl["snapkv:128"] / 2


def test_a_calibration_and_gates_made_of_a_quantized_file_serve_it(kvtide, converted, patient):
    model, text = converted / "qwen3_5.gguf", ["--text", TEXT, "--threads", 1]
    assert kvtide("calibrate", model, *text, "--tokens", 512).status == 0
    assert kvtide("train-dms", model, *text, "--documents=0", "--context=160", "--steps=1", "--fit-steps=1").status == 0
    finished = kvtide("eval", model, *SMALL, *text, "--kv", "tier:svd,dms:2x", save="result.json")
    assert (len(finished.rows), finished.result["refused"]) == (3, {})
