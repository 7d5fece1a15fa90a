"""The start: its check passes right kernels and names a wrong one, and it leaves nothing for a request to compile."""

import os
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest, TestCase
from unittest.mock import patch

import numpy as np
import torch

from kvtide.backends.torch.backend import Options
from kvtide.backends.torch.startup.warmup import Workload
from kvtide.engine.request import Request
from kvtide.kv.table import CacheOptions
from kvtide.sampling_params import SamplingParams
from kvtide.support.errors import KvtideError
from tests.gpu.check.hybrids import MODELS
from tests.gpu.check.rig import TINY, small_model

SERVERS = {
    "tiers and retention": {"kv_tier": ["memory://?device=cuda&codec=int4&size=64KiB", "memory://?size=4MiB"]},
    "int8, a read budget and the overflow": {
        "kv_cache_dtype": "int8",
        "kv_read_budget": 128,
        "kv_overflow": tempfile.gettempdir(),
    },
}
SAMPLING = (
    {"temperature": 0},
    {"top_p": 0.9, "n": 3},
    {"top_k": 7, "logprobs": 0},
    {"min_p": 0.1, "logprobs": 5, "repetition_penalty": 1.2},
    {"temperature": 0, "prompt_logprobs": 1, "logit_bias": {7: 1}},
)


def checks(device):
    if device.is_gpu:
        yield "a wrong kernel stops the start", partial(check_wrong_kernel, device)
        for name, page_format in (("state", "float16"), ("windows", "int8"), ("a latent", "k8v4")):
            yield f"the start accepts a model with {name}", partial(check_acceptance, device, MODELS[name], page_format)
        for name, settings in SERVERS.items():
            yield f"requests compile nothing, with {name}", partial(check_nothing_compiles, device, settings)


@contextmanager
def new_home():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, KVTIDE_HOME=folder):
        yield Path(folder)


def check_acceptance(device, config, page_format):
    from kvtide.backends.torch.startup.selfcheck import prepare_kernels
    from kvtide.backends.torch.startup.verdicts import Verdicts

    workload = Workload(options=Options(graph_tokens=4), max_tokens=80, max_sequences=4)
    with new_home() as folder:
        prepare_kernels(small_model(config, device, page_format=page_format), workload, Verdicts(device.name, ""))
        assert len([*folder.glob("kernel-checks/*/*")]) > 5


def check_wrong_kernel(device):
    """All others have passed by then, and one has been launched that loses the last word of each block."""
    from kvtide.backends.torch.startup.selfcheck import prepare_kernels
    from kvtide.backends.torch.startup.verdicts import Verdicts
    from tests.gpu.wrong import copy_too_little

    model, right = small_model(TINY, device, torch.bfloat16), device.kernels
    workload = Workload(options=Options(), max_tokens=64, max_sequences=4)
    wrong = SimpleNamespace(**vars(right) | {"copy": copy_too_little})
    with new_home():
        prepare_kernels(model, workload, verdicts := Verdicts(device.name, ""))
        refusing = TestCase().assertRaisesRegex(KvtideError, "the GPU kernel _copy_too_little is wrong")
        with patch.object(device, "kernels", wrong), refusing:
            prepare_kernels(model, workload, verdicts)


def check_nothing_compiles(device, settings):
    if not find_spec("transformers"):
        raise SkipTest("transformers is not installed")
    from triton import knobs

    from tests.tiny import make_checkpoint

    compiled = []
    with new_home() as folder, start(make_checkpoint(folder / "model", "llama"), device.place, settings) as runtime:
        with knobs.compilation.scope():
            knobs.compilation.listener = lambda src, **_: compiled.append(src.name)
            serve_varied_requests(runtime)
        assert not compiled, compiled


def start(model, place, settings):
    from kvtide.models.config import ModelConfig
    from kvtide.runtime import load
    from kvtide.settings import Settings

    pool = ModelConfig.read(model).cache.block_bytes * (8 if "kv_overflow" in settings else 24)
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": 100, "max_model_len": 700, "speculate": 2}
    return closing(
        load(Settings(model=model, device=str(place), **{"kv_cache_memory_bytes": pool} | limits | settings))
    )


def serve_varied_requests(runtime, lengths=(1, 16, 17, 32, 48, 131, 560)):
    """Alone and together, with counts that Triton would specialize on and others, and again once they are evicted."""
    engine, random = runtime.engine, np.random.default_rng(0)
    prompts = [random.integers(3, runtime.model_config.vocab_size, length).tolist() for length in lengths]
    caches = [CacheOptions(), CacheOptions(exact=True)]
    if not (runtime.settings.kv_overflow or runtime.settings.kv_read_budget or runtime.plan.layout.state_arrays):
        caches += [CacheOptions(retention=name, budget=96) for name in ("window", "snapkv")]
    deadline = time.monotonic() + 100
    for turn, batch in enumerate([*([prompt] for prompt in prompts), prompts[-2:], prompts]):
        for index, prompt in enumerate(batch, turn):
            params = SamplingParams(max_tokens=3, ignore_eos=True, seed=index, **SAMPLING[index % len(SAMPLING)])
            cache = caches[0] if params.prompt_logprobs else caches[index % len(caches)]
            engine.add(Request(prompt, params, kv_cache=cache))
        while engine.has_work:
            assert time.monotonic() < deadline
            assert not any(delta.finish_reason not in (None, "length") for delta in engine.step())
