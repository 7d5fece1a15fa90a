"""What every backend promises about windows, recurrent state and latents. The cpu backend keeps it to the bit."""

import numpy as np
import pytest

from kvtide.contract.layout import blocks_for
from kvtide.contract.step import NO_BLOCK
from kvtide.models.config import ModelConfig
from tests.backends.driver import Driver, make_draws
from tests.backends.harness import BACKENDS, load_backend, with_page_lists
from tests.tiny import HYBRID_FAMILIES, VOCAB_SIZE, make_checkpoint

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=150).tolist()
VARIED = ("qwen3_5_text", "nemotron_h", "gemma4_text", "gpt_oss", "deepseek_v3")
CASES = [
    *(("cpu", family, {}) for family in HYBRID_FAMILIES),
    *((name, family, {}) for name in ("reference", "torch") for family in VARIED),
    ("cpu", "qwen3_5_moe_text", {"quantization": "int8", "page_format": "int8"}),
    ("cpu", "gemma4_text", {"quantization": "int8", "page_format": "int4"}),
    ("cpu", "nemotron_h", {"quantization": "int4", "page_format": "k8v4"}),
    ("cpu", "gpt_oss", {"quantization": "int4", "page_format": "int4"}),
    ("cpu", "glm4_moe_lite", {"quantization": "int8", "page_format": "k8v4"}),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: make_checkpoint(tmp_path_factory.mktemp(family), family) for family in HYBRID_FAMILIES}


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join([*case[:2], *case[2].values()]))
def case(request, folders):
    """A backend, and a check of logits against those of TOKENS in one step on one thread."""
    name, family, options = request.param
    threads = [{"threads": count} if name == "cpu" else {} for count in (1, 3)]
    first, second = (load_backend(name, folders[family], **options, **own) for own in threads)
    driver = Driver(first)
    (whole,) = driver.logits({driver.start(): TOKENS})
    assert np.isfinite(whole).all()

    def check(logits, start=0):
        np.testing.assert_allclose(logits, whole[start : start + len(logits)], rtol=0, atol=0.02 * (name != "cpu"))

    return second, check


def test_chunks_do_not_matter_though_blocks_behind_the_windows_go(case):
    backend, check = case
    driver = Driver(backend, seed=1)
    sequence = driver.start()
    for end in (1, 2, 3, 31, 33, 68, 69, 76, 77, 108, 109, 141, 150):
        start = sequence.length
        check(*driver.logits({sequence: TOKENS[start:end]}), start)
    assert [NO_BLOCK in table for table in sequence.tables] == [bool(one.window) for one in backend.layout.groups]


def test_company_does_not_matter(case):
    backend, check = case
    driver = Driver(backend, seed=2)
    decoding, other, late, resumed = (driver.start() for _ in range(4))
    driver.logits({decoding: TOKENS[:110], other: TOKENS[50:53], resumed: TOKENS[:2]})
    logits = driver.logits({other: [7], decoding: TOKENS[110:111], late: TOKENS[:40], resumed: TOKENS[2:70]})
    for own, start in zip(logits[1:], (110, 0, 2), strict=True):
        check(own, start)


def test_a_sequence_resumes_from_a_state_that_was_written_within_a_step_and_leaves_it_alone(case):
    backend, check = case
    driver = Driver(backend, seed=3)
    sequence = driver.start()
    driver.logits({sequence: TOKENS[:97] + TOKENS[:9]}, snapshots=[1, 96, 97])
    for length in (97, 96, 96):
        driver.rewind(sequence, length)
        check(*driver.logits({sequence: TOKENS[length:120]}), length)


def test_a_rejected_draft_leaves_no_trace(case):
    backend, check = case
    driver = Driver(backend, seed=4)
    sequence = driver.start()
    driver.logits({sequence: TOKENS[:92]})
    for accepted in (1, 2, 4):
        start = sequence.length
        (logits,) = driver.logits({sequence: [*TOKENS[start : start + accepted], 5, 6, 7]}, forget=3)
        check(logits[:accepted], start)


def test_a_step_without_draws_still_stores_everything(case):
    backend, check = case
    driver = Driver(backend, seed=5)
    sequence = driver.start()
    assert len(backend.run(driver.step({sequence: TOKENS[:50]}, make_draws([]))).tokens) == 0
    check(*driver.logits({sequence: TOKENS[50:52]}), 50)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid", "nemotron_h"])
def test_the_tiny_models_would_show_a_lost_state_long_after(folders, family):
    def last_logits(is_lost):
        driver = Driver(load_backend("reference", folders[family]))
        sequence = driver.start()
        driver.logits({sequence: TOKENS[:40]})
        sequence.source = None if is_lost else sequence.source
        return driver.logits({sequence: TOKENS[40:]})[0][-10:]

    assert np.abs(last_logits(True) - last_logits(False)).max() > 0.1


@pytest.mark.parametrize("page_format", ["float16", "int4"])
@pytest.mark.parametrize("family", [*VARIED, "lfm2"])
@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_the_reference_goes_on_from_the_blocks_that_another_backend_wrote(folders, name, family, page_format):
    backend, reference = (load_backend(one, folders[family], page_format=page_format) for one in (name, "reference"))
    driver = Driver(backend)
    sequence = driver.start()
    driver.logits({sequence: TOKENS[:110]})
    step = driver.step({sequence: TOKENS[110:111]})._replace(wants_logits=True)
    for block in range(len(reference.pool)):
        reference.write_block(block, backend.blocks.read_block(block))
    # The new row may round to other codes, and the kernels round queries for a quantized pool.
    tolerance = 0.02 if page_format == "float16" else 0.3
    np.testing.assert_allclose(backend.run(step).logits, reference.run(step).logits, atol=tolerance, equal_nan=False)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("name", BACKENDS)
def test_page_lists_observers_and_gates_belong_to_the_first_group(folders, name, family):
    def run(backend, is_listed):
        layout, width = backend.layout.groups[0].layout, blocks_for(len(TOKENS))
        heads, driver = layout.shape[:2], Driver(backend, len(backend.pool) - width)
        step = driver.step({driver.start(): TOKENS, driver.start(): TOKENS[:3]})
        attention = np.zeros((*heads, 32 * width), np.float32)
        if is_listed:
            end = len(backend.pool) * np.prod(backend.layout.block.shape[:2])
            pages = end - 1 - np.arange(np.prod(heads) * width).reshape(*heads, width)
            step = with_page_lists(step, 0, pages, num_observers=5, attention=attention)
        gates = np.random.default_rng(0).standard_normal((*heads, hidden), np.float32)
        backend.load_gates(gates / 8, np.ones(heads, np.float32))
        result = backend.run(step._replace(wants_gates=True, wants_logits=True))
        return result.logits, result.gate_logits, attention

    hidden = ModelConfig.read(folders[family]).hidden_size
    reference = load_backend("reference", folders[family])
    listed = run(load_backend(name, folders[family]), True)
    for actual, expected in zip(listed, (*run(reference, False)[:2], run(reference, True)[2]), strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02, equal_nan=False)
    assert listed[2].sum(axis=-1).min() > 1
