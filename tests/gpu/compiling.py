"""Compiles, for a GPU that is not here, the kernels that a server's warm-up launches, and says what came of each.

    python -m tests.gpu.compiling sm_90,latent,int4    some cases, as JSON
    python -m tests.gpu.compiling --all                every kernel, format and architecture; fails on a miss
    python -m tests.gpu.compiling --launches           those of a decode step of an 8B Llama

It needs a process of its own, since it replaces Triton's driver.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton

from kvtide.backends.torch import kernels
from kvtide.backends.torch.backend import Options
from kvtide.backends.torch.operands import Epilogue, ExpertWeights, Routing
from kvtide.backends.torch.startup.warmup import Workload, warmup_cases
from kvtide.backends.torch.tiles import TOKEN_COUNTS
from kvtide.backends.torch.tuning import TRIED
from kvtide.backends.torch.weights.loading import Packer
from kvtide.models.layers import ExpertsSpec, LatentSpec, LayerSpec, RecurrenceSpec, RopeSpec
from kvtide.support import host
from tests.gpu.check.packed import SCHEMES, random_weight
from tests.gpu.check.rig import FORMATS, LLAMA_8B, vary
from tests.gpu.hollow import SHARED_BYTES, AbsentDriver, HollowDevice, Recorder, count_launches, hollow_model

CONFIG = vary(LLAMA_8B, num_layers=1, vocab_size=320, qk_norm=True)
_LATENT = {"latent": LatentSpec(512, 64, 128, 128, 1536), "score_scale": 0.1, "rope": RopeSpec(partial=(32, 64))}
_EXPERTS = ExpertsSpec(128, 8, 768, True, (("router", "gate_ups", "downs"),))
_GROUPED = replace(_EXPERTS, count=512, sigmoid_scores=True, expert_groups=(8, 4), own_norms=True, activation="relu2")
_CLAMPED = replace(_EXPERTS, activation="clamped_swiglu", clamp=(1.702, 7), expert_bias=True)
_OTHER_LAYERS = (
    LayerSpec(RecurrenceSpec("delta_net", 4, 32, 128, 16, 128), _EXPERTS),
    LayerSpec(RecurrenceSpec("mamba2", 4, 64, 64, 8, 128, convolution_bias=True), _GROUPED),
    LayerSpec(RecurrenceSpec("short_convolution", 3, 1, 4096, 0, 0), _CLAMPED),
)
# At the sizes of published models, but for the first: the quantized formats compile three times as fast for it.
MODELS = {
    "narrow": vary(CONFIG, head_dim=32),
    "64": vary(CONFIG, head_dim=64),
    "96": vary(CONFIG, head_dim=96),
    "128": CONFIG,
    "hybrid": replace(CONFIG, vocab_size=49_155, layers=vary(CONFIG, sinks=True).layers + _OTHER_LAYERS),
    "256": vary(CONFIG, num_heads=16, num_kv_heads=2, head_dim=256),
    "512": vary(CONFIG, num_heads=16, num_kv_heads=1, head_dim=512),
    "latent": vary(CONFIG, num_heads=128, num_kv_heads=1, head_dim=288, qk_norm=False, **_LATENT),
}
MATRIX = [
    f"sm_{capability},{case}"
    for capability in SHARED_BYTES
    for case in (
        *(f"128,{each}" for each in FORMATS),
        *(f"{model},{each},_attend" for model in ("narrow", "64", "96", "256", "512", "latent") for each in FORMATS),
        "hybrid,float16",
        *(f"{scheme},bfloat16" for scheme in SCHEMES),
    )
]


def launch_everything(device, config, page_format, is_quick):
    model = hollow_model(config, device, page_format)
    buffers = [(False, None), *[(True, 8), (True, 4)] * (page_format == "float16")]
    for overflow_blocks in (0, 1):  # no server has both retention and an overflow
        options = Options(overflow_blocks=overflow_blocks, has_sketches=True)
        limits = {"max_tokens": 2048, "max_sequences": 1}
        workload = Workload(options=options, has_gates=not overflow_blocks, buffers=buffers, **limits)
        for name, work in warmup_cases(model, workload, 0):
            is_repeat = overflow_blocks and "overflow" not in name
            if not (is_repeat or (is_quick and name == "each size")):
                work()


def launch_packed(device, scheme, dtype):
    """Each kernel once, but the dense product for each tile, and as a head whose rows are not aligned."""
    weight = random_weight(scheme, 1, 4096).take(np.zeros(4096, int))
    pack, empty = Packer(device.place, dtype), partial(torch.empty, dtype=dtype, device="meta")
    matrix, stacked = pack(weight, "linear"), pack(weight.regroup(1, -1), "linear")
    head = pack(weight.take(np.zeros(4099, int)), "head")
    for count in TOKEN_COUNTS:
        device.multiply(empty(count, 4096), matrix, empty(count, 4096), Epilogue(empty(4096), adds=True))
        device.logits(empty(count, 4096), head)
    kernels.look_up(matrix, empty(3, dtype=torch.int32))
    spec = replace(_EXPERTS, count=1, top_k=1, activation="relu2")
    x, routing = empty(512, 4096), Routing(empty(512, 1, dtype=torch.int32), empty(512, 1, dtype=torch.float32))
    kernels.experts(x, routing, spec, ExpertWeights(stacked, stacked), x, device.tiles.pick(stacked, 512, spec))


def resources(kernel):
    """Registers of a thread, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "stack_bytes": int(stack)}


def narrow_fillers(ttgir):
    """The `other` of each masked load of numbers narrower than a word: a constant, or else the value's name."""
    constants = dict(re.findall(r"(%\w+) = arith\.constant (?:dense<)?([^> ]+)", ttgir))
    names = re.findall(r"tt\.load %\S+, %\S+, (%\w+).*!tt\.ptr<(?:i8|i16|f16|bf16)>", ttgir)
    return sorted({constants.get(name, name) for name in names})


def products_in_fours(constants):
    """How many products in attention's two loops `multiply_rows` expects Triton to deal in fours."""
    shape, tile = constants["S"], constants["TILE"]
    return 2 * shape.halves * sum(map(len, shape.pieces)) * (shape.key_bits < 16 and tile < 64)


def describe(case, kernel, constants):
    ptx = kernel.asm["ptx"]
    facts = {
        "target": re.search(r"\.target (sm_\d+)", ptx)[1],
        "case": case,
        "name": kernel.name,
        "binary_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        **resources(kernel),
        "has_tensor_cores": "mma." in ptx or "mma_async" in ptx,
        "has_wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg\S* .*0x10|cp\.async\.bulk", ptx)),
        "assemblers": [each.decode() for each in re.findall(rb"release (\d+\.\d+), V", kernel.asm["cubin"])],
        "operand_widths": [int(each) for each in re.findall(r"tt\.dot .*?kWidth = (\d+)", kernel.asm["ttgir"])],
        "reordered": products_in_fours(constants) if kernel.name == "_attend" else None,
        "is_pipelined": "cp.async" in ptx,
        "narrow_fillers": narrow_fillers(kernel.asm["ttgir"]),
        "load_fillers": sorted(set(re.findall(r"mov\.u\d+ %\w+, (0x\w+);\s+(?=mov\.u|@%p\d+ ld\.)", ptx))),
    }
    return facts | {"misses": misses(facts)}


def kernels_in_source():
    """Those that anything launches. One that the warm-up does not reach would be neither compiled nor checked."""
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*.py"))
    return {
        name for name in re.findall(r"@triton\.jit.*?\ndef (\w+)", source, re.S) if re.search(rf"\b{name}\[", source)
    }


def is_product(name):
    return name.startswith(("_multiply", "_attend"))


def misses(kernel):
    """Spills mean nothing unless ptxas optimizes."""
    is_hot, limit = is_product(kernel["name"]), SHARED_BYTES[int(kernel["target"].removeprefix("sm_"))]
    is_optimized = not triton.knobs.nvidia.disable_ptxas_opt
    faults = {
        f"takes {kernel['shared_bytes']:,} bytes of shared memory": kernel["shared_bytes"] > limit,
        "uses no tensor cores": is_hot and not kernel["has_tensor_cores"],
        f"spills {kernel['stack_bytes']} bytes": is_hot and is_optimized and kernel["stack_bytes"],
        "would sum in another order than other tiles": kernel["reordered"]
        not in (None, kernel["operand_widths"].count(4)),
        "does not pipeline its loads": kernel["name"] == "_attend" and not kernel["is_pipelined"],
        "has no wide loads": (is_hot or kernel["name"] in ("_copy", "_scan")) and not kernel["has_wide_loads"],
        "fills a narrow load with more than zeros": any(map(float, kernel["narrow_fillers"])),
    }
    return [fault for fault, is_there in faults.items() if is_there]


def compile_case(case, is_quick=False):
    """An architecture, then a model and a format or a scheme and a dtype, and then perhaps kernels' names."""
    architecture, model, page_format, *names = case.split(",")
    triton.runtime.driver.set_active(driver := AbsentDriver(int(architecture.removeprefix("sm_"))))
    device, launches = HollowDevice(driver.capability), defaultdict(list)
    with closing(Recorder()) as recorder:
        for rank in range(1 if is_quick or names else TRIED):  # each tile that tuning could choose
            device.tiles.chosen = {each: device.tiles.candidates(each)[: rank + 1][-1] for each in device.tiles.chosen}
            with recorder.collecting():
                if model in MODELS:
                    launch_everything(device, MODELS[model], page_format, is_quick)
                else:
                    launch_packed(device, model, getattr(torch, page_format))
        for variant, launch in recorder.binaries.items():
            if not names or variant.name in names:
                launches[variant.kernel].append(launch.result())

    for kernel, own in launches.items():
        if is_quick:
            del own[1 : -1 if is_product(kernel.__name__) else None]
    return [
        describe(
            case, kernel.run(*args, grid=None, warmup=True, **options), dict(zip(kernel.arg_names, args, strict=False))
        )
        for kernel, own in launches.items()
        for args, options in own
    ]


def compile_cases(cases):
    with ProcessPoolExecutor(host.usable_threads(), multiprocessing.get_context("spawn")) as pool:
        yield from zip(cases, pool.map(compile_case, cases), strict=True)


def check_matrix(cases):
    found, names = [], defaultdict(set)
    for case, compiled in compile_cases(cases):
        own = [f"{case}: {kernel['name']} {miss}" for kernel in compiled for miss in kernel["misses"]]
        registers, shared = (max(kernel[name] for kernel in compiled) for name in ("registers", "shared_bytes"))
        print(
            f"{case}: {len(compiled)} variants, at most {registers} registers and {shared:,} bytes shared", flush=True
        )
        found += own
        names[case.partition(",")[0]] |= {kernel["name"] for kernel in compiled}
    if cases is MATRIX:
        found += [
            f"{target}: {name} is never launched" for target in names for name in kernels_in_source() - names[target]
        ]
    print(*found, f"{len(found)} misses", sep="\n")
    return bool(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--all", action="store_true", help="check these cases, or the whole matrix")
    parser.add_argument("--quick", action="store_true", help="only one variant of each kernel, and two of a product")
    parser.add_argument("--launches", action="store_true")
    options = parser.parse_args()
    if options.all:
        sys.exit(check_matrix(options.cases or MATRIX))
    if options.launches:
        triton.runtime.driver.set_active(AbsentDriver(90))
        counts = count_launches(LLAMA_8B, HollowDevice(90))
        print(json.dumps({"in all": counts.total(), **dict(counts.most_common())}))
    else:
        print(json.dumps([kernel for case in options.cases for kernel in compile_case(case, options.quick)]))


if __name__ == "__main__":
    main()
