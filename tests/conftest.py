import compileall
import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import kvtide
from kvtide.kv.offload.transfers import cost_model
from kvtide.models.checkpoints.hub import locate
from kvtide.settings import ServerSettings

pytest_plugins = ["tests.services", "tests.server.dashboard.fixtures"]

# A run must not depend on the machine's load or on luck. KVTIDE_TEST_EXAMPLES asks for a longer, random search.
_IS_SEEDED = "KVTIDE_TEST_EXAMPLES" not in os.environ
settings.register_profile("kvtide", derandomize=_IS_SEEDED, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("kvtide")
if _IS_SEEDED:  # Hypothesis also draws the literals of whichever modules earlier tests happened to import
    providers.is_local_module_file = lambda _: False

# These go first, so that no worker is left alone with one at the end. They have few tests, by which xdist would judge.
_SLOW = ("tests/gpu/", "tests/cluster/", "tests/native/", "tests/backends/", "tests/lab/", "tests/server/dashboard/")


def pytest_configure(config):
    """Where the shell forbids bytecode files, each process that a test starts would compile kvtide anew."""
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        compileall.compile_dir(kvtide.__path__[0], quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch, transformers and Ray make millions of lasting objects, which the collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, _SLOW), True].index(True))


@pytest.fixture(scope="session", autouse=True)
def _nothing_from_the_shell(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("config", *ServerSettings.model_fields):
            patch.delenv(f"KVTIDE_{name.upper()}", raising=False)
        patch.delenv("VLLM_API_KEY", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # or `auto` would move every test to a GPU
        patch.setenv("KVTIDE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a context of 2,048 tokens. Copy it before changing it."""
    from tests.tiny import make_checkpoint  # torch takes seconds to import, and many tests need no model

    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def hybrid_models(tmp_path_factory):
    """As `tiny_model`: one with recurrent state, and one with windows of 45 tokens. Both have full layers too."""
    from tests.tiny import make_checkpoint

    families = {"delta_net": "qwen3_5_text", "windowed": "gemma3_text"}
    return {kind: make_checkpoint(tmp_path_factory.mktemp(kind), family) for kind, family in families.items()}


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A folder of tiny GGUF files by llama.cpp's converter. tests/models/gguf/convert.py lists them."""
    from tests.models.gguf.files import unpack

    return unpack(tmp_path_factory.mktemp("converted"))


@pytest.fixture(scope="session")
def smollm():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def patient(monkeypatch):
    """Wait for every load. Otherwise a tiny model on a busy machine would rightly recompute."""
    monkeypatch.setattr(cost_model, "_INSTANT", 60)
    monkeypatch.setattr(cost_model, "_MIN_PATIENCE", 60)
