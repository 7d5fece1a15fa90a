"""Compiles, for a GPU that is not here, the kernels that real launches ask for. Prints what came of each, as JSON.

Run as `python -m tests.gpu.compiling sm_90,latent,int4`, in a process of its own: it replaces Triton's driver. The
tensors have shapes but no contents, so any step that made the host wait for a value would fail here too.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvtide.backends.torch import kernels
from kvtide.backends.torch.batch import make_batch, pack, unpack
from kvtide.backends.torch.blocks.buffer import BlockBuffer
from kvtide.backends.torch.blocks.pool import Pool
from kvtide.backends.torch.blocks.sketches import SketchStore
from kvtide.backends.torch.devices.base import Device, InlineStream
from kvtide.backends.torch.model import Extras, Model
from kvtide.backends.torch.operands import Epilogue, ExpertWeights, FarPages, Routing, Skipping
from kvtide.backends.torch.readers import Reading
from kvtide.backends.torch.sampling import sample
from kvtide.backends.torch.weights.loading import Packer
from kvtide.contract.step import EDIT, Masks, PageLists, States
from kvtide.models.layers import ExpertsSpec, LatentSpec, LayerSpec, RecurrenceSpec, RopeSpec
from kvtide.models.weights import load_weights
from tests.gpu.check.budgets import with_budgets
from tests.gpu.check.packed import random_weight
from tests.gpu.check.rig import LLAMA_8B, RandomCheckpoint, make_pages, make_step, vary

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
    "128": CONFIG,
    "hybrid": replace(CONFIG, layers=vary(CONFIG, sinks=True).layers + _OTHER_LAYERS),
    "256": vary(CONFIG, num_heads=16, num_kv_heads=2, head_dim=256),
    "512": vary(CONFIG, num_heads=16, num_kv_heads=1, head_dim=512),
    "latent": vary(CONFIG, num_heads=128, num_kv_heads=1, head_dim=288, qk_norm=False, **_LATENT),
}


class AbsentDriver:
    def __init__(self, capability=0):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def set_current_device(self, device):
        pass

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class HollowStream(InlineStream):
    def upload(self, array):
        return super().upload(array).to("meta")


class HollowDevice(Device):
    def __init__(self):
        super().__init__()
        self.place, self.kernels, self.num_programs = torch.device("meta"), kernels, 1056
        self.compute = self.copies = HollowStream()

    def host_memory(self, num_bytes):
        return torch.empty(num_bytes, dtype=torch.uint8, device="meta")


def launch_everything(config, page_format):
    device = HollowDevice()
    weights = load_weights(
        RandomCheckpoint(is_hollow=True), config, lambda x, _: torch.empty(x.shape, dtype=torch.bfloat16, device="meta")
    )
    model = Model(config, weights, device, make_pages(config, page_format))
    pool = Pool(device, model.layout, model.heads[0], 100, 0)
    step = make_step(
        [np.zeros(3000)] * 3, [2999, 2900, 2999], [range(100)] * 3, temperature=1, top_p=0.9, num_logprobs=2
    )
    heads = model.pages[0].layout.shape[:2]
    step.draws["num_edits"][0] = 1
    step = step._replace(
        page_lists=[PageLists(2, np.zeros((*heads, 1), np.int32), np.ones(heads, np.int32), 1)],
        states=States(
            np.zeros((1, model.layout.state.num_blocks), np.int32), *(np.zeros(n, np.int32) for n in (3, 102))
        ),
        edits=np.zeros(1, EDIT),
        masks=Masks(np.zeros(1, np.int32), np.zeros((1, config.vocab_size // 32), np.int32)),
    )
    step = with_budgets(step, [9] + [0] * 101)
    batch, words = make_batch(step, model.tilings), SketchStore(device, model.heads[0], 100).words
    batch = Reading(step, lambda _, entries: entries).add_to(batch, model.tilings[0])
    far = FarPages(pool.layer_of(pool.storage, 0), 0, torch.empty(100, dtype=torch.int64, device="meta"))
    extras = Extras(observed=torch.empty(512, device="meta"), skipping=lambda _: Skipping(words, far))
    batch = unpack(device.compute.upload(pack(batch)), batch)
    sample(model.forward(batch, pool.pages, batch.owners.new_empty(3), extras), weights.head, step, device)
    pool.move_rows(np.arange(3), np.arange(3, 6))
    for bits in (None, 8, 4) if page_format == "float16" else (None,):
        pool.save_block(BlockBuffer(device, model.layout, 1, bits=bits), 0, 0).restore(1)
        pool.drain()


def launch_packed(scheme, dtype):
    """Each kernel once, but the dense product for one token and for many."""
    device, weight = HollowDevice(), random_weight(scheme, 1, 4096).take(np.zeros(4096, int))
    pack, empty = Packer(device.place, dtype), partial(torch.empty, dtype=dtype, device="meta")
    matrix, stacked = pack(weight, "linear"), pack(weight.regroup(1, -1), "linear")
    for count in (1, 512):
        device.multiply(empty(count, 4096), matrix, empty(count, 4096), Epilogue(empty(4096), adds=True))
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


def main(cases):
    """Each is an architecture, then a model and a format or a scheme and a dtype, and then perhaps kernels' names."""
    driver, run, compiled = AbsentDriver(), JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **options):
        if not names or function.__name__ in names:
            kernel = run(function, *args, grid=grid, warmup=True, **options)
            compiled.setdefault((case, kernel.hash), kernel)

    triton.runtime.driver.set_active(driver)
    JITFunction.run = compile_only
    for case in cases:
        architecture, model, page_format, *names = case.split(",")
        driver.capability = int(architecture.removeprefix("sm_"))
        if model in MODELS:
            launch_everything(MODELS[model], page_format)
        else:
            launch_packed(model, getattr(torch, page_format))
    return [
        {
            "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
            "case": case,
            "name": kernel.name,
            "binary_bytes": len(kernel.asm["cubin"]),
            "shared_bytes": kernel.metadata.shared,
            **resources(kernel),
            "has_tensor_cores": "mma." in kernel.asm["ptx"] or "mma_async" in kernel.asm["ptx"],
            "has_wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg\S* .*0x10", kernel.asm["ptx"])),
            "assemblers": [each.decode() for each in re.findall(rb"release (\d+\.\d+), V", kernel.asm["cubin"])],
            "narrow_fillers": narrow_fillers(kernel.asm["ttgir"]),
            "load_fillers": sorted(
                set(re.findall(r"mov\.u\d+ %\w+, (0x\w+);\s+(?=mov\.u|@%p\d+ ld\.)", kernel.asm["ptx"]))
            ),
        }
        for (case, _), kernel in compiled.items()
    ]


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1:])))
