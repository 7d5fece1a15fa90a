import pytest

from kvtide.models.hub import locate


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with a context of 2,048 tokens. Copy it before changing it."""
    from tests.tiny import make_checkpoint  # torch takes seconds to import, and many tests need no model

    return make_checkpoint(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def smollm():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
