"""The torch backend as the conformance suite drives it. KVTIDE_TEST_DEVICE names its device: cpu or cuda."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from kvtide.backends.torch.backend import Options, TorchBackend
from kvtide.backends.torch.model import Model, read_weights
from tests.gpu.check.rig import open_any_device


class MirroredBackend:
    """`pool` is a copy on the host, which the tests may read and write between calls."""

    def __init__(self, config, checkpoint, num_blocks, pages=None, quantization=None):
        device = open_any_device(os.environ.get("KVTIDE_TEST_DEVICE", "cpu"))
        model = Model(config, read_weights(checkpoint, config, device, torch.float32, quantization), device, pages)
        self._backend = TorchBackend(model, num_blocks, Options(graph_tokens=2, has_sketches=True))
        self.pool = np.zeros((num_blocks, *model.layout.block.shape), np.float16)

    def __getattr__(self, name):
        return getattr(self._backend, name)

    @property
    def blocks(self):
        names = "copy_blocks", "repack", "read_block", "write_block"
        return SimpleNamespace(**{name: self._mirroring()(getattr(self._backend.blocks, name)) for name in names})

    def submit(self, step):
        with self._mirroring():
            return self._backend.submit(step)

    def run(self, step):
        return self.submit(step).result()

    @contextmanager
    def _mirroring(self):
        blocks, mirror = self._backend.blocks, torch.from_numpy(self.pool.view(np.uint8)).flatten(1)
        blocks.storage.copy_(mirror)
        blocks.drain()
        yield
        blocks.drain()
        mirror.copy_(blocks.storage)
