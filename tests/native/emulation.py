"""Runs the kernels of instruction sets that this processor lacks: NEON under qemu, AVX-512 through SIMDe."""

import shutil
import subprocess
import threading
import weakref
from functools import cache, partial
from pathlib import Path

import numpy as np

from kvtide.backends.cpu import _native

ROOT = Path(__file__).parents[2]
EMULATED = [
    isa
    for isa in ("neon", "avx512", "avx512_vnni")
    if isa not in _native.supported_isas() and (isa == "neon" or "avx2" in _native.supported_isas())
]


def missing_package(isa):
    """The Debian package that emulating `isa` needs and this machine lacks, if any."""
    if isa != "neon":
        return None if Path("/usr/include/simde").is_dir() else "libsimde-dev"
    programs = {"aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu", "qemu-aarch64": "qemu-user"}
    return next((package for program, package in programs.items() if not shutil.which(program)), None)


@cache
def build(isa):
    """Bring the driver up to date, and return the command that starts it. All workers share one build."""
    program = Path("build/emulated", isa)
    (ROOT / program.parent).mkdir(parents=True, exist_ok=True)
    make = ["make", "--silent", "--jobs=2", "--file=tests/native/emulation.mk", program]
    subprocess.run(["flock", program.with_name("lock"), *make], cwd=ROOT, check=True)
    return ["qemu-aarch64", "-cpu", "neoverse-n1", ROOT / program] if isa == "neon" else [ROOT / program]


class PipedModel:
    """`_native.Model`, in a process that runs driver.cpp. A method that is not spelled out takes no keywords."""

    def __init__(self, isa, threads, pool, epsilon):
        self._process = subprocess.Popen(build(isa), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self._process.communicate)
        self._pool, self._pipe_lock = pool, threading.Lock()  # codes are packed on other threads
        self._call("create", threads, len(pool), pool[0].nbytes, epsilon)

    def __getattr__(self, name):
        return partial(self._call, name)

    def add_group(
        self,
        layers,
        heads,
        kv_heads,
        head_dim,
        frequencies,
        rope_factor=1,
        trained_length=2**31 - 1,
        coding=None,
        uses_rope=(),
        is_latent=False,
        share_pages=True,
        may_round=False,
    ):
        *bits, profile, turns = coding or (16, 16, None, None)
        shape, rope = (
            (layers, heads, kv_heads, head_dim, *bits, is_latent),
            (frequencies, rope_factor, trained_length, turns),
        )
        return self._call("add_group", shape, rope, share_pages, profile, np.array(uses_rope, bool), may_round)

    def add_matrix(self, rows, source, gated, target, smoothing):
        return self._call("add_matrix", _source(rows, source), gated, target, smoothing)

    def add_table(self, rows, source):
        return self._call("add_table", _source(rows, source))

    def pack_codes(self, scheme, inputs, gated, codes, target):
        with self._pipe_lock:
            self._send("pack_codes", scheme, inputs, gated, codes, target)
            target[:], _ = self._receive(np.uint8), self._receive(np.int32)

    def embed(self, matrix, scale=1):
        return self._call("embed", matrix, scale)

    def linear(self, x, gain, matrix, bias, residual, scale=1, activation=(0, 0, 0)):
        return self._call("linear", x, gain, matrix, bias, residual, scale, activation)

    def convolve(self, x, places, weights, bias, squash):
        return self._call("convolve", x, places, weights, bias, squash)

    def scan(self, qkv, rates, places, is_delta, sizes, decay, step_bias, skip, step_limits):
        return self._call("scan", qkv, rates, places, is_delta, sizes, step_limits, decay, step_bias, skip)

    def experts(self, x, routed_by, router, gate_up, down, activation, routing, choice_bias, gains, residual):
        mixture = router, gate_up, down, activation, routing, choice_bias, gains
        return self._call("experts", x, routed_by, mixture, residual)

    def attend(
        self,
        qkv,
        layer,
        window,
        query_gain,
        key_gain,
        scale=None,
        position_scaling=None,
        group=0,
        sinks=None,
        value_norm=False,
        has_keys=True,
        uses_rope=None,
    ):
        options = scale, position_scaling or (0, 1), sinks, value_norm, has_keys, uses_rope
        return self._call("attend", qkv, group, layer, window, query_gain, key_gain, options)

    def head(self, x, gain, matrix, scale=1, cap=None):
        self._call("head", x, gain, matrix, scale, cap)

    def quantize_block(self, halves, first_position, block, group=0):
        self._send("quantize_block", group, first_position, halves, block)
        block[:], _ = self._receive(np.uint16), self._receive(np.int32)

    def run(self, *arguments):
        tokens, positions, slots, token_counts, row_counts, block_tables, draws, edits, logits = arguments[:9]
        page_lists, masks, gate_logits, further_rows, states, read_budgets, _ = arguments[9:]
        assert masks is gate_logits is None, "the driver has neither"
        rows = (slots, row_counts, block_tables), *further_rows
        step = tokens, positions, token_counts, draws, edits, len(rows), rows, len(page_lists), tuple(page_lists)
        states = (states.blocks.shape[1], states) if states else (0, None, None, None)
        self._send("run", self._pool, logits, step, states, read_budgets or (None, None))
        for output in (self._pool, logits, *(lists.attention for lists in page_lists)):
            output = np.empty(0) if output is None else output
            output[...] = self._receive(output.dtype).reshape(output.shape)
        tokens, logprobs, *tops, out_of_range, _ = map(self._receive, (np.int32, np.float32) * 2 + (np.int32,) * 2)
        tops = [top.reshape(len(tokens), top.size // max(len(tokens), 1)) for top in tops]
        return tokens, logprobs, *tops, out_of_range.tolist(), (0, 0, 0)

    def _call(self, *arguments):
        with self._pipe_lock:
            self._send(*arguments)
            return int(self._receive(np.int32)[0])

    def _send(self, *arguments):
        self._process.stdin.write(_encode(arguments))
        self._process.stdin.flush()

    def _receive(self, dtype):
        size = self._process.stdout.read(8)
        assert size, f"the driver died with status {self._process.wait()}"
        return np.frombuffer(self._process.stdout.read(int.from_bytes(size, "little")), dtype)


def _source(rows, source):
    return source, rows, len(rows), rows.shape[1] // (4 if source == 2 else 2)


def _encode(argument):
    """A tuple is its parts, and a list is an array of integers. Other arrays of floats are float32."""
    if isinstance(argument, tuple):
        return b"".join(map(_encode, argument))
    if isinstance(argument, str):
        data = argument.encode()
    elif isinstance(argument, np.ndarray):
        data = (np.float32(argument) if argument.dtype == np.float64 else argument).tobytes()
    elif isinstance(argument, list):
        data = np.int32(argument).tobytes()
    else:
        data = b"" if argument is None else np.float64(argument).tobytes()
    return len(data).to_bytes(8, "little") + data
