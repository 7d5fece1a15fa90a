"""Runs tests/backends on the device. Also a pytest plugin, in place of conftest.py, which needs the whole install."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.gpu.check import ABSENT

NEEDS = ("pytest", "transformers", "tokenizers", "safetensors", "ml_dtypes", "xxhash")
FILES = ("test_conformance.py", "test_sampling.py", "test_page_lists.py", "test_read_budget.py")
ROOT = Path(__file__).parents[3]


def missing():
    return [name for name in NEEDS if name in ABSENT or not find_spec(name)]


def start(device_name, log, selection="torch"):
    files = [f"tests/backends/{name}" for name in FILES]
    options = ["--noconftest", "-p", __name__, "-p", "no:cacheprovider", "-q", "--tb=short", "-k", selection]
    environment = os.environ | {"KVTIDE_TEST_DEVICE": device_name, "HF_HUB_OFFLINE": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", *options, *files]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)


def pytest_configure(config):
    import pytest

    class Fixtures:
        @pytest.fixture(scope="session")
        def tiny_model(self, tmp_path_factory):
            from tests.tiny import make_checkpoint

            return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))

    config.pluginmanager.register(Fixtures())
