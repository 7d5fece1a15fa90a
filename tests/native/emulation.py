"""Runs the kernels of instruction sets that this processor lacks: NEON under qemu, AVX-512 through SIMDe."""

import shutil
import subprocess
import weakref
from pathlib import Path

import numpy as np

from kvtide.backends.cpu import _native

HERE = Path(__file__).parent
_SIMDE = ["g++", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-DKVTIDE_EMULATED"]
_COMPILERS = {
    "neon": ["aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod", "-static"],
    "avx512": _SIMDE,
    "avx512_vnni": [*_SIMDE, "-DKVTIDE_EMULATED_VNNI"],
}
EMULATED = [
    isa
    for isa in _COMPILERS
    if isa not in _native.supported_isas() and (isa == "neon" or "avx2" in _native.supported_isas())
]


def missing_package(isa):
    """The Debian package that emulating `isa` needs and this machine lacks, if any."""
    if isa != "neon":
        return None if Path("/usr/include/simde").is_dir() else "libsimde-dev"
    programs = {"aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu", "qemu-aarch64": "qemu-user"}
    return next((package for program, package in programs.items() if not shutil.which(program)), None)


def start_build(isa, folder):
    """Return the running compiler, and the command that starts what it builds."""
    program = folder / isa
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-pthread", "-DKVTIDE_ISA=emulated", f"-I{HERE.parents[1]}/csrc"]
    once = ["flock", f"{program}.lock", "sh", "-c", 'test -x "$0" || "$@"', program]
    compiler = subprocess.Popen([*once, *_COMPILERS[isa], *flags, HERE / "driver.cpp", "-o", program])
    return compiler, ["qemu-aarch64", "-cpu", "neoverse-n1", program] if isa == "neon" else [program]


class PipedModel:
    """`_native.Model`, in a process that runs driver.cpp."""

    def __init__(
        self,
        command,
        isa,
        threads,
        pool,
        heads,
        epsilon,
        frequencies,
        rope_factor,
        share_pages,
        trained_length=2**31 - 1,
        coding=None,
        uses_rope=(),
    ):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self._process.communicate)
        self._pool = pool
        blocks, layers, kv_heads = pool.shape[:3]
        *bits, profile, turns = coding or (16, 16, np.empty(0), np.empty(0))
        sizes = [layers, heads, kv_heads, 2 * len(frequencies), blocks, *bits, trained_length, *uses_rope]
        self._call(b"n", sizes, [epsilon, rope_factor], frequencies, profile, turns)

    def add_matrix(self, rows, source, gated, target, smoothing):
        inputs = rows.shape[1] // (4 if source == 2 else 2)
        return self._call(b"m", [source, len(rows), inputs, gated, target], smoothing, (), rows)

    def weight_bytes(self):
        return self._call(b"w", [])

    def embed(self, matrix, scale=1):
        return self._call(b"e", [matrix], [scale])

    def linear(self, x, gain, matrix, bias, residual, scale=1):
        return self._call(b"l", [x, matrix, residual], gain, bias, np.float32(scale))

    def experts(self, x, gain, router, gate_ups, downs, top_k, renormalize, residual, scale=1):
        integers = [x, router, top_k, renormalize, residual]
        return self._call(b"x", integers, gain, [scale], np.int32(gate_ups), np.int32(downs))

    def attend(self, qkv, layer, window, query_gain, key_gain, scale=None, position_scaling=None):
        beta, period = position_scaling or (0, 1)
        scales = np.float32([] if scale is None else [scale])
        return self._call(b"a", [qkv, layer, window, period], query_gain, key_gain, scales, np.float32(beta))

    def select(self, x):
        return self._call(b"s", [x])

    def head(self, x, gain, matrix, scale=1):
        self._call(b"h", [x, matrix], gain, [scale])

    def quantize_block(self, halves, first_position, block):
        self._send(b"q", [first_position, block.size], (), (), halves)
        block[:], _ = self._receive(np.uint16), self._receive(np.int32)

    def run(self, *arrays):
        *step, logits = arrays[:9]
        self._send(b"r", [logits.size], (), (), self._pool, *step)
        self._pool.flat, logits[:] = self._receive(np.uint16), self._receive(np.float32)
        tokens, logprobs, *tops, out_of_range, _ = map(self._receive, (np.int32, np.float32) * 2 + (np.int32,) * 2)
        tops = [top.reshape(len(tokens), top.size // max(len(tokens), 1)) for top in tops]
        return tokens, logprobs, *tops, out_of_range.tolist()

    def _call(self, *arguments):
        self._send(*arguments)
        return int(self._receive(np.int32)[0])

    def _send(self, letter, integers, first=(), second=(), *others):
        arrays = (np.array(integers, np.int32), np.array(first, np.float32), np.array(second, np.float32), *others)
        self._process.stdin.write(
            letter + b"".join(array.nbytes.to_bytes(8, "little") + array.tobytes() for array in arrays)
        )
        self._process.stdin.flush()

    def _receive(self, dtype):
        size = self._process.stdout.read(8)
        assert size, f"the driver died with status {self._process.wait()}"
        return np.frombuffer(self._process.stdout.read(int.from_bytes(size, "little")), dtype)
