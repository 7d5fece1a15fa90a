"""The conformance suite of tests/backends on the device, without conftest.py, which needs the whole install."""

import os
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import SkipTest

from tests.gpu.check import ABSENT

NEEDS = ("pytest", "transformers", "tokenizers", "safetensors", "ml_dtypes", "xxhash", "threadpoolctl")
# Each model compiles its own kernels, so each of these is a check. What has none of a file's words is one more.
FILES = {
    "conformance": ("mistral", "qwen2", "qwen3", "granitemoe"),
    "page_lists": ("mistral", "qwen2"),
    "read_budget": ("int4", "qwen3_5_text", "gemma4_text", "gpt_oss", "deepseek_v3"),
    "sampling": (),
}
FOLDER = Path(__file__).parents[2] / "backends"


def checks(device):
    for file, words in FILES.items():
        for word in words:
            yield f"{file}, {word}", partial(check, device, file, f"torch and {word}")
        yield file + ", the rest" * bool(words), partial(check, device, file, " and not ".join(["torch", *words]))


def check(device, file, selection):
    if lacks := [name for name in NEEDS if name in ABSENT or not find_spec(name)]:
        raise SkipTest(f"for want of {', '.join(lacks)}")
    import pytest

    class Fixtures:
        @pytest.fixture(scope="session")
        def tiny_model(self, tmp_path_factory):
            from tests.tiny import make_checkpoint

            return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))

    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KVTIDE_TEST_DEVICE=str(device.place), KVTIDE_HOME=folder)
        os.environ.update(PYTEST_ADDOPTS="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        options = ["--noconftest", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--basetemp", f"{folder}/tests"]
        options += ["-q", "--tb=short", "--disable-warnings", "-k", selection]
        assert pytest.main([*options, str(FOLDER / f"test_{file}.py")], [Fixtures()]) == pytest.ExitCode.OK
