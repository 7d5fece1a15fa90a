import os

import pytest

from kvtide.backends.cpu import _native
from tests.native import emulation

# The first test of an emulated instruction set waits for its compiler.
_EMULATED = [pytest.param(name, marks=pytest.mark.timeout(1800)) for name in emulation.EMULATED]


@pytest.fixture(params=[*_native.supported_isas(), *_EMULATED])
def isa(request, monkeypatch):
    """Every instruction set. For an emulated one, `_native.Model` of that name runs in another process."""
    name = request.param
    if name in emulation.EMULATED:
        if package := emulation.missing_package(name):
            give_up = pytest.fail if os.environ.get("KVTIDE_TEST_REQUIRE_SERVICES") else pytest.skip
            give_up(f"emulating {name} needs the Debian package {package}")
        real = _native.Model
        monkeypatch.setattr(
            _native, "Model", lambda isa, *rest: (emulation.PipedModel if isa == name else real)(isa, *rest)
        )
    return name


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Between them: every dtype, biases, a window, normalized heads, tied embeddings and four head sizes."""
    from tests.tiny import make_checkpoint

    recipes = {
        "llama": ("bfloat16", {"mlp_bias": True, "attention_bias": True}),
        "mistral": ("float16", {"sliding_window": 70}),
        "qwen2": ("float32", {"tie_word_embeddings": True}),
        "qwen3": ("bfloat16", {}),
    }
    return {
        family: make_checkpoint(tmp_path_factory.mktemp(family), family, dtype, **fields)
        for family, (dtype, fields) in recipes.items()
    }
