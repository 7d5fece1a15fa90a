"""What is timed, and its targets. A timing has the card alone, and finds its kernels compiled by a warm-up."""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import SkipTest

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.graphs import MAX_TOKENS
from kvtide.contract.layout import blocks_for
from kvtide.contract.sketches import LEAST_PAGES
from tests.gpu.check import ABSENT, measure
from tests.gpu.check.packed import SCHEMES
from tests.gpu.check.restores import first_token
from tests.gpu.check.rig import FORMATS, large_model, vary
from tests.gpu.check.running.plan import TIMINGS, WARM_UP, Task
from tests.gpu.check.running.report import Figure, Target
from tests.gpu.check.serving import server
from tests.gpu.check.serving.checkpoint import write_checkpoint
from tests.gpu.check.serving.engine import STEP_TOKENS, EngineClient
from tests.gpu.check.serving.profile import profiles
from tests.gpu.check.serving.workloads import Workloads

TARGETS = {
    "unequal": Target(0, is_ceiling=True),
    "one_stream": Target(210, 196),
    "prefill.short": Target(40_000, 36_300),
    "prefill.long": Target(28_000, 24_400),
    "streams": Target(13_500, 10_200),
    "attention.float16.many": Target(3900, 3420),
    "attention.float16.one": Target(3000, 2180),
    "attention.int8.many": Target(0.7, 2.4, is_ceiling=True),
    "attention.int8.one": Target(0.7, 2.1, is_ceiling=True),
    "attention.int4.many": Target(0.6, 2.4, is_ceiling=True),
    "attention.int4.one": Target(0.6, 2.1, is_ceiling=True),
    "retention.window": Target(1, 0.48),
    "retention.snapkv": Target(1, 0.37),
    "retention.window.decoding": Target(1),
    "retention.snapkv.decoding": Target(1),
    "restore.disk.long": Target(6, 2.4),
}
_SERVE, _CHECKPOINT = "kvtide serve over HTTP, with two layers", "writing the checkpoint"


def tasks(device, size, folders):
    brief = replace(size, config=vary(size.config, num_layers=2), new_tokens=8, repeats=1)
    warm_ups = {f"attention, {each}": partial(attention, device, brief, [each]) for each in FORMATS}
    warm_ups |= {"a read budget": partial(read_budget, device, brief), "experts": partial(experts, device, brief)}
    warm_ups |= {f"{each} weights": partial(packed, device, brief, each) for each in ("Q8_0", "Q4_K")}
    warm_ups = warm_ups if device.is_gpu else {}
    if server.missing():
        warm_ups["the engine"] = partial(serve, device, brief, folders)
    else:
        yield Task(WARM_UP, _CHECKPOINT), partial(write_checkpoint, size.config, folders.memory / "model")
    yield from ((Task(WARM_UP, name), partial(_discard, work)) for name, work in warm_ups.items())
    yield Task("serve", _SERVE), partial(check_server, device, brief, folders)

    engine = (_SERVE, "the engine") * device.is_gpu
    for name, needs, work in (
        ("serving", (*engine, _CHECKPOINT), partial(serve, device, size, folders)),
        ("decode attention", [f"attention, {each}" for each in FORMATS], partial(attention, device, size, FORMATS)),
        ("restores", engine, partial(restores, device, size, folders)),
        ("the profile", engine, lambda: profiles(_model(device, size, folders), size)),
        ("a read budget", ["attention, float16", "a read budget"], partial(read_budget, device, size)),
        ("experts", ["experts"], partial(experts, device, size)),
        ("packed weights", ["Q8_0 weights", "Q4_K weights"], partial(packed, device, size, "Q8_0", "Q4_K")),
    ):
        yield Task(TIMINGS, name, tuple(needs)), work


def check_server(device, size, folders):
    """All that is timed later, beside other checks. So its pool is fixed, and what it tunes is not kept."""
    if lacks := server.missing():
        raise SkipTest(f"for want of {', '.join(lacks)}")
    write_checkpoint(size.config, model := folders.memory / "two-layers")
    pool = "--kv-cache-memory-bytes", str(_pool_blocks(size) * size.config.cache.block_bytes)
    with server.serving(device, model, folders.disk / "two-layers", *pool) as client:
        figures = {figure.key: figure.value for figure in Workloads(client, size).figures()}
    assert not (device.is_gpu and figures["unequal"]), f"{figures['unequal']} of 16 replies differ from those alone"


def serve(device, size, folders):
    with _client(device, size, folders) as client:
        if not server.missing():
            yield Figure(
                "start", "a start, with kernels compiled but not yet tuned or checked", client.start_seconds, "s"
            )
        for figure in Workloads(client, size).figures():
            yield figure
            assert not (device.is_gpu and figure.key == "unequal" and figure.value), figure.name


@contextmanager
def _client(device, size, folders):
    if server.missing():
        yield EngineClient(
            TorchBackend(
                _model(device, size, folders), _pool_blocks(size), Options(graph_tokens=MAX_TOKENS * device.is_gpu)
            )
        )
        return
    pool = "--kv-cache-memory-bytes", str(_pool_blocks(size) * size.config.cache.block_bytes)
    # Random weights repeat themselves, so drafts would flatter it.
    flags = () if size == measure.SIZES["8B"] else pool
    with server.serving(device, folders.memory / "model", folders.disk / "home", "--speculate", "0", *flags) as client:
        yield client


def _pool_blocks(size):
    count, length, new_tokens, _ = size.retention
    streams = size.streams * (1 + blocks_for(size.prompt_tokens + size.new_tokens))
    return max(streams, 2 * count * blocks_for(length + new_tokens), 2 * blocks_for(size.long_prompts[-1]))


def attention(device, size, formats):
    """A smaller format's figure is its time, since it has fewer bytes to read."""
    yield Figure("copy", "a plain copy", measure.copy_rate(device, size) / 1e9, "GB/s", "read and written")
    plain = {}
    for page_format in formats:
        block_bytes = size.config.cache.in_format(page_format).block_bytes
        for key, (count, rows) in zip(("many", "one"), size.attention, strict=True):
            rate = measure.attention_rate(device, size, page_format, count, rows)
            share = block_bytes / rate / plain.setdefault(key, block_bytes / rate)
            key, name = f"attention.{page_format}.{key}", f"decode attention, {page_format}, {count} of {rows:,}"
            if page_format == "float16":
                yield Figure(key, name, rate / 1e9, "GB/s")
            else:
                yield Figure(key, name, share, "x float16's time", f"{rate / 1e9:,.0f} GB/s")


def read_budget(device, size):
    for key, (count, rows) in zip(("many", "one"), size.attention, strict=True):
        budget, rate = max(LEAST_PAGES, blocks_for(rows) // 8), partial(measure.attention_rate, device, size, "float16")
        name = f"decode attention, {count} of {rows:,}, reading {budget} pages"
        yield Figure(f"read_budget.{key}", name, rate(count, rows, budget) / rate(count, rows), "x as fast")


def experts(device, size):
    for key, count in (("one", 1), ("many", size.batch)):
        rate = measure.experts_rate(device, size, count)
        yield Figure(f"experts.{key}", f"experts, a batch of {count}", rate / 1e9, "GB/s", "of the chosen weights")


def packed(device, size, *names):
    for name in names:
        rate, num_bytes = measure.one_stream(device, size, SCHEMES[name])
        note = f"{rate * num_bytes / 1e9:,.0f} GB/s of weights; through the engine"
        yield Figure(f"one_stream.{name}", f"one stream on {name} weights", rate, "tokens/s", note)


def restores(device, size, folders):
    model, length = _model(device, size, folders), size.long_prompts[-1]

    def figure(key, source, computed, restored, note=""):
        name = f"the first token of {length:,} from {source}"
        note = f"{1000 * restored:,.0f} ms{note}, against {1000 * computed:,.0f}"
        return Figure(f"restore.{key}.long", name, computed / restored, "x sooner than recomputed", note)

    for tier, folder in (("memory", None), ("disk", folders.disk / "restores")):
        computed, restored, num_loaded, uncached = first_token(model, size, length, folder)
        yield figure(tier, f"a {tier} tier", computed, restored, f" with {num_loaded:,} loaded")
    yield figure("uncached", "files that are not in the page cache", computed, uncached)


def _model(device, size, folders):
    """With a server's tiles: those that it stored, if one ran."""
    model = large_model(size.config, device, measure.dtype_for(device))
    if device.is_gpu:
        from kvtide.backends.torch.tuning import tune, tune_afresh

        os.environ["KVTIDE_HOME"] = str(folders.disk / "home")
        (tune_afresh if ABSENT else tune)(model, STEP_TOKENS)
    return model


def _discard(work):
    for _ in work():
        pass
