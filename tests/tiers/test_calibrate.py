"""`kvtide calibrate`, and the lossy codecs in a whole engine."""

import codecs
import logging
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kvtide import LLM, KvtideError, SamplingParams
from kvtide.cli.main import app
from kvtide.contract.layout import BlockLayout
from kvtide.contract.pages import Pages
from kvtide.kv.codecs.base import CODECS, CodecSpec
from kvtide.kv.codecs.calibration import KIND, VERSION
from kvtide.lab.calibrate import gradients
from kvtide.lab.calibrate.corpus import choose_text
from kvtide.lab.calibrate.fitting import split_pages
from kvtide.lab.calibrate.prefill import prefill
from kvtide.models.array_ops import ArrayOps
from kvtide.models.channel_stats import load_stats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.weights import load_weights
from kvtide.runtime.codecs import make_codecs, make_joint_codecs, read_calibrations
from kvtide.support.artifacts import Artifact
from kvtide.text.tokenizer import Tokenizer
from tests.backends.harness import load_backend
from tests.tiny import PROSE, make_checkpoint

pytestmark = pytest.mark.usefixtures("patient")

PROMPT = np.random.default_rng(0).integers(3, 500, 5 * 32 + 8).tolist()
TEXT = Path(__file__).parents[1] / "prose.txt"
# Between them they have every operation after their first attention layer.
DIFFERENTIATED = (
    *("mistral", "ministral3", "granitemoe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("nemotron_h", "lfm2", "gemma4_text", "gpt_oss", "deepseek_v3"),
)


def calibrate(model, *arguments):
    app(["calibrate", str(model), "--threads=1", "--tokens=640", *map(str, arguments)], standalone_mode=False)


def read(path):
    return Artifact.read(path, KIND, VERSION)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTIDE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="module")
def calibration(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "tiny.safetensors"
    calibrate(tiny_model, "--text", TEXT, "--output", path)
    return path


def ask(model, tier, *, exact=False, **settings):
    """On a new engine: how many tokens were cached, and the next token's likeliest choices."""
    with LLM(model, kv_tier=tier, kv_warming=False, threads=1, kv_cache_memory_bytes="4MiB", **settings) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=1, logprobs=20, seed=0), kv_cache={"exact": exact})
    return result.num_cached_tokens, {token: each.logprob for token, each in result.outputs[0].logprobs[0].items()}


def distance(logprobs, others):
    return max(abs(logprobs[token] - others[token]) for token in logprobs.keys() & others.keys())


def test_without_text_or_torch_it_leaves_a_calibration_where_the_server_finds_it(tiny_model, tmp_path, home):
    code = "import sys; sys.modules['torch'] = None; from kvtide.cli.main import main; main()"
    command = [sys.executable, "-c", code, "calibrate", tiny_model, "--tokens=600", "--threads=1", "--backend=cpu"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (path,) = (home / KIND).iterdir()
    assert str(path) in output
    assert read(path).digest in output
    assert [ask(tiny_model, f"{tmp_path}/kv?codec=svd")[0] for _ in range(2)] == [0, 160]


@pytest.mark.parametrize(("codec", "pool"), [("int4", "auto"), ("sparse", "int8"), ("svd", "auto"), ("svd", "k8v4")])
def test_a_restart_restores_nearly_the_same_answer_unless_it_must_be_exact(
    tiny_model, tmp_path, calibration, codec, pool
):
    restart = partial(ask, tiny_model, kv_cache_dtype=pool)
    tier = f"{tmp_path}/kv?codec={codec}&quality=9" + f"&calibration={calibration}" * (codec == "svd")
    _, computed = restart(tier)
    num_cached, restored = restart(tier)
    assert num_cached == 160
    assert 0 < distance(computed, restored) < 1
    assert restart(tier, exact=True) == (0, computed)
    assert restart(tier.replace("quality=9", "quality=8")) == (0, computed)


@pytest.mark.parametrize(
    ("family", "pool"), [("nemotron_h", "auto"), ("gemma4_text", "int8"), ("glm4_moe_lite", "int8")]
)
def test_a_hybrid_is_calibrated_and_restored(tmp_path, family, pool):
    calibrate(folder := make_checkpoint(tmp_path / "model", family), "--text", TEXT)
    tier = f"{tmp_path}/kv?codec=svd&quality=9"
    (_, computed), (num_cached, restored) = (ask(folder, tier, kv_cache_dtype=pool) for _ in range(2))
    assert num_cached == 160
    assert 0 < distance(computed, restored) < 1


def test_replicas_share_blocks_by_sharing_the_file_and_are_warned_otherwise(tiny_model, tmp_path, calibration, caplog):
    tier = f"{tmp_path}/kv?codec=svd&calibration="
    replica = shutil.copytree(tiny_model, tmp_path / "replica")
    calibrate(tiny_model, "--text", TEXT, "--tokens=512", "--output", tmp_path / "other")
    with caplog.at_level(logging.WARNING):
        assert ask(tiny_model, f"{tier}{calibration}")[0] == 0
        assert ask(replica, f"{tier}{shutil.copy(calibration, replica / 'copy')}")[0] == 160
        assert "another calibration" not in caplog.text
        assert ask(replica, f"{tier}{tmp_path / 'other'}")[0] == 0
        assert "another calibration" in caplog.text


def test_a_fine_tune_of_one_number_is_another_model(tiny_model, tmp_path, calibration):
    weights = shutil.copytree(tiny_model, tmp_path / "tuned") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    with pytest.raises(KvtideError, match="calibration of another model"):
        ask(weights.parent, f"memory://?size=1MiB&codec=svd&calibration={calibration}")


def test_svd_without_a_calibration_says_how_to_make_one(tiny_model):
    with pytest.raises(KvtideError, match=f"run `kvtide calibrate {tiny_model}`"):
        ask(tiny_model, "memory://?size=1MiB&codec=svd")


@pytest.mark.parametrize("change", [{"seed": 1}, {"rope_theta": 500.0}], ids=["weights", "rope"])
def test_the_calibration_of_another_model_of_the_same_shape_is_refused(tmp_path, calibration, change):
    with pytest.raises(KvtideError, match="calibration of another model"):
        ask(make_checkpoint(tmp_path / "model", **change), f"memory://?size=1MiB&codec=svd&calibration={calibration}")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("steps", None),
        ("variances.0", None),
        ("vectors.0", None),
        ("steps", np.negative),
        ("weights.0", np.zeros_like),
        ("weights.0", np.tril),
        ("predictor.0", lambda predictor: predictor[1:]),
        ("residuals.0", np.ravel),
        ("means.0", lambda means: means * np.nan),
        ("means.0", np.ravel),
        ("pages.0", lambda pages: pages + 1),
        ("vectors.0", lambda basis: basis[:, 1:]),
        ("vectors.0", lambda basis: basis[1:]),
    ],
)
def test_a_calibration_with_wrong_tensors_is_refused(tiny_model, tmp_path, calibration, name, change):
    artifact = read(calibration)
    tensors = dict(artifact.tensors)
    tensor = tensors.pop(name)
    replace(artifact, tensors=tensors | ({name: change(tensor)} if change else {})).write(tmp_path / "wrong")
    with pytest.raises(KvtideError, match="run `kvtide calibrate` again"):
        ask(tiny_model, f"memory://?size=1MiB&codec=svd&calibration={tmp_path / 'wrong'}")


def test_a_calibration_of_version_2_serves(tiny_model, tmp_path, calibration):
    artifact = read(calibration)
    tensors = {
        name: tensor.diagonal(0, 2, 3) if name.startswith("weights") else tensor
        for name, tensor in artifact.tensors.items()
        if not name.startswith(("predictor", "residuals"))
    }
    replace(artifact, version=2, tensors=tensors).write(tmp_path / "old")
    assert [ask(tiny_model, f"{tmp_path}/kv?codec=svd&calibration={tmp_path}/old")[0] for _ in range(2)] == [0, 160]


@pytest.mark.parametrize(
    "data",
    [codecs.BOM_UTF8 + PROSE.replace("\n", "\r\n").encode(), PROSE.encode("utf-16")],
    ids=["BOM and CRLF", "UTF-16"],
)
def test_a_text_reads_the_same_however_it_was_saved(tiny_model, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    saved, clean = (choose_text([path], Tokenizer(tiny_model), 512, 2048) for path in (tmp_path / "text", TEXT))
    assert saved == clean


def test_what_cannot_work_is_refused_and_leaves_the_text_alone(tiny_model, tmp_path):
    short = tmp_path / "short.txt"
    short.write_text("Too little.")
    for arguments, reason in [
        (("--text", short), "too short: it has . tokens, and 512 are needed"),
        (("--text", tmp_path / "absent"), "absent"),
        (("--tokens=-1",), "needs at least 512"),
        (("--text", short, "--output", short), "would overwrite"),
        (("--output", tiny_model / "model.safetensors"), "would overwrite"),
        (("--output", tiny_model / "tokenizer.json"), "would overwrite"),
        (("--output", tmp_path), "Is a directory"),
    ]:
        with pytest.raises(KvtideError, match=reason):
            calibrate(tiny_model, *arguments)
    assert short.read_text() == "Too little."


def test_a_full_disk_is_found_before_any_work(tiny_model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(KvtideError, match="which has less free; lower --tokens"):
        calibrate(tiny_model)


def test_a_long_file_does_not_crowd_out_the_others(tiny_model, tmp_path):
    tokenizer, paths = Tokenizer(tiny_model), [tmp_path / name for name in "123"]
    for path, count in zip(paths, (5000, 100, 5000), strict=True):
        path.write_text(path.name * count)
    text = tokenizer.decode(choose_text(paths, tokenizer, 512, 1000))
    assert [text.count(path.name) for path in paths] == [450, 100, 450]


@pytest.mark.parametrize(("heads", "head_dim", "hidden"), [(3, 64, 576), (32, 64, 2048), (40, 128, 5120), (1, 256, 64)])
def test_bases_cover_every_page_once_and_stay_narrow(heads, head_dim, hidden):
    groups = split_pages(BlockLayout(7, heads, head_dim), hidden)
    assert [page for group in groups for page in group] == list(range(7 * heads))
    assert max(map(len, groups)) * 2 * head_dim <= 4096


@pytest.mark.parametrize("family", DIFFERENTIATED)
def test_the_gradients_are_the_slopes_of_the_models_own_logits(tmp_path, monkeypatch, family):
    folder = make_checkpoint(tmp_path, family, **{"sliding_window": 20} if family == "mistral" else {})
    backend, config, rng = load_backend("reference", folder), ModelConfig.read(folder), np.random.default_rng(0)
    weights, states = load_weights(Checkpoint(folder), config, lambda matrix, role: matrix), []
    blocks = prefill(backend, PROMPT[:64], 24, [32], states.append)
    cached = [
        np.stack(pages.decode_block(own[0].reshape(pages.layout.shape)), axis=2)
        for pages, own in zip(backend.pages, blocks, strict=True)
    ]
    following, of_logits = PROMPT[32:52], rng.standard_normal((20, config.vocab_size), np.float32)

    def logits(rows):
        return decode(gradients._Tape(config, rows, *states, following), weights)

    whole = decode(ArrayOps(config, PROMPT[:52], np.arange(52)), weights)
    assert np.median(np.abs(logits(cached) - whole[32:]).max(axis=1)) < 0.05  # the cache is in float16
    monkeypatch.setattr(gradients, "_draw_logit_gradients", lambda logits, rng: of_logits)
    for found in (ours := gradients.cache_gradients(weights, cached, *states, following, rng)):
        # In float64, so that a step is too small to change anyone's experts.
        errors = [1e-7 * rng.standard_normal(each.shape) * (each is found) for each in ours]
        up, down = (logits([rows + sign * e for rows, e in zip(cached, errors, strict=True)]) for sign in (1, -1))
        slope = sum((each * error).sum() for each, error in zip(ours, errors, strict=True))
        assert ((up - down) * of_logits).sum() / 2 == pytest.approx(slope, abs=1e-10 * float(np.linalg.norm(found)))
        assert found.any()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A calibrated model whose layers form one group within its window, and two beyond it."""
    kinds = ["sliding_attention", "full_attention"] * 2
    fields = {"num_hidden_layers": 4, "layer_types": kinds, "use_sliding_window": True, "sliding_window": 200}
    folder = make_checkpoint(tmp_path_factory.mktemp("mixed"), "qwen2", **fields)
    calibrate(folder, "--text", TEXT, "--output", folder / "calibration")
    return folder


@pytest.mark.parametrize("pool", ["float16", "int4"])
def test_each_group_reads_its_layers_from_a_record_of_all(mixed, pool):
    tiers = [SimpleNamespace(codec=CodecSpec(name, None, str(mixed / "calibration"))) for name in CODECS]

    def make(maker, context):
        config, checkpoint = replace(ModelConfig.read(mixed), served_positions=context), Checkpoint(mixed)
        layouts = [group.layout for group in config.cache.in_format(pool).groups]
        pages = list(map(Pages, layouts, load_stats(config, checkpoint, "weights", PROMPT)))
        return pages, maker(tiers, config, pages, read_calibrations(tiers, "", config, checkpoint), None)

    ((pages,), whole), (_, joint) = make(make_codecs, 200), make(make_joint_codecs, 2048)
    assert make(make_joint_codecs, 200)[1] is None
    block = pages.encode_block(*np.random.default_rng(0).standard_normal((2, 4, 1, 32, 16), np.float32), 64)
    for (writer,), readers in zip(whole, joint, strict=True):
        payloads = writer.encode([block], [2])
        for reader, layers in zip(readers, ([1, 3], [0, 2]), strict=True):
            assert (reader.name, reader.identity) == (writer.name, writer.identity)
            assert reader.decode(payloads, [2])[0].tobytes() == writer.decode(payloads, [2])[0][layers].tobytes()
            assert reader.decode([payloads[0][:-1]], [2]) == [None]


@pytest.mark.parametrize("context", [200, 2048])
def test_one_calibration_serves_however_the_context_groups_the_layers(mixed, tmp_path, context):
    tier = f"{tmp_path}/kv?codec=svd&quality=9&calibration={mixed / 'calibration'}"
    (_, computed), (num_cached, restored) = (ask(mixed, tier, max_model_len=context) for _ in range(2))
    assert num_cached == 160
    assert 0 < distance(computed, restored) < 1
