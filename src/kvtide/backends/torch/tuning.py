"""Times a few tiles for each of a model's products, and keeps the best for each card in KVTIDE_HOME."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import triton
from torch import Tensor

from kvtide.backends.torch.devices.base import Device, Work
from kvtide.backends.torch.model import Model
from kvtide.backends.torch.operands import Epilogue, ExpertWeights
from kvtide.backends.torch.sampling import CHUNK_LOGITS
from kvtide.backends.torch.startup.compiler import precompile
from kvtide.backends.torch.tiles import TOKEN_COUNTS, Product, Tile
from kvtide.backends.torch.weights.packed import Matrix
from kvtide.models.layers import ExpertsSpec, MlpSpec
from kvtide.models.operands import Experts, Linear, Mlp
from kvtide.models.weights.parts import LatentAttention
from kvtide.support.artifacts import Artifact, default_path
from kvtide.support.errors import KvtideError

KIND, VERSION = "tiles", 1
TRIED = 4  # of each product's candidates
_LAYERS = 8  # whose matrices take turns, so that the L2 cache holds none of them

logger = logging.getLogger(__name__)


@dataclass
class _Operation:
    """A product as the model does it, and the weights of the layers that do it."""

    matrix: Matrix
    dtype: torch.dtype  # of the result
    spec: MlpSpec | ExpertsSpec | None = None
    most_tokens: int = TOKEN_COUNTS[-1]
    layers: list[Matrix | ExpertWeights] = field(default_factory=list)

    def product(self, num_tokens: int) -> Product:
        return Product.of(self.layers[0], num_tokens, self.spec if isinstance(self.spec, ExpertsSpec) else None)

    def inputs(self, device: Device, product: Product) -> Tensor:
        num_tokens = min(product.tokens, self.most_tokens)
        *stacked, _, width = self.matrix.shape
        width *= stacked[0] if stacked and not self.spec else 1
        random = torch.Generator(device.place).manual_seed(0)
        return torch.randn((num_tokens, width), generator=random, dtype=self.matrix.dtype, device=device.place)

    def run(self, device: Device, x: Tensor, tile: Tile, *, is_timed: bool = False) -> Tensor:
        layers = self.layers[: _LAYERS if is_timed else 1]
        kernels, spec, epilogue = device.kernels, self.spec, Epilogue(activation=self.spec)
        if isinstance(spec, ExpertsSpec):
            logits = x[:, torch.arange(spec.count, device=x.device) % x.shape[1]].float().contiguous()
            routing, output = kernels.route(logits, x.new_zeros(len(x), dtype=torch.int32), spec), torch.zeros_like(x)
            for weights in layers:
                kernels.experts(x, routing, spec, weights, output, tile)
            return output
        output = x.new_empty((len(x), int(np.prod(self.matrix.shape[:-1])) // epilogue.halves), dtype=self.dtype)
        if not is_timed:
            output.zero_()  # it may hold the last tile's results
        for matrix in layers:
            kernels.multiply(x, matrix, output, epilogue, tile)
        return output


def tune(model: Model, max_tokens: int) -> None:
    """Choose the device's tiles for steps of up to `max_tokens`. Only what no earlier start has stored is timed."""
    device, digest = model.device, _digest(model.device)
    path, stored = default_path(KIND, digest), {}
    with suppress(KvtideError):
        artifact = Artifact.read(path, KIND, VERSION)
        stored = dict(artifact.tensors) if artifact.model == digest else {}
    missing = []
    for operation, product in _products(model, max_tokens):
        if _name(product) in stored:
            device.tiles.chosen[product] = Tile(*stored[_name(product)].tolist())
        else:
            missing.append((operation, product))
    if not missing:
        return
    _choose(device, missing)
    stored |= {_name(product): np.array(device.tiles.chosen[product]) for _, product in missing}
    try:
        Artifact(KIND, VERSION, digest, stored).write(path)
    except KvtideError as error:
        logger.warning("%s; set KVTIDE_HOME to a writable folder, or each start will tune again", error)


def tune_afresh(model: Model, max_tokens: int) -> None:
    """As `tune`, but nothing is read or stored."""
    _choose(model.device, list(_products(model, max_tokens)))


def _choose(device: Device, wanted: list[tuple[_Operation, Product]]) -> None:
    def launch_all() -> None:
        for operation, product in wanted:
            x = operation.inputs(device, product)
            for tile in (_standard(device, operation), *device.tiles.candidates(product)[:TRIED]):
                operation.run(device, x, tile)

    if device.is_gpu:
        precompile(launch_all, "tiles to tune")
    for operation, product in wanted:
        x, standard = operation.inputs(device, product), _standard(device, operation)
        equal = _equal_tiles(partial(operation.run, device, x), standard, device.tiles.candidates(product))
        tiles = list(islice(equal, TRIED)) or [standard]
        works = [partial(operation.run, device, x, tile, is_timed=True) for tile in tiles]
        times = _seconds(device, device.capture(works)) if len(tiles) > 1 else [0.0]
        device.tiles.chosen[product] = tiles[int(np.argmin(times))]


def _standard(device: Device, operation: _Operation) -> Tile:
    """The plainest tile, which serves any number of tokens."""
    return device.tiles.candidates(operation.product(1))[0]


def _equal_tiles(run: Callable[[Tile], Tensor], standard: Tile, tiles: list[Tile]) -> Iterator[Tile]:
    """Those that run, and give the standard's bits. If that one fails, the check of the kernels will say why."""

    def bits(tile: Tile) -> Tensor | None:
        try:
            return run(tile).view(torch.uint8)
        except triton.TritonError as error:
            logger.debug("%s is of no use on this card: %s", tile, error)
            return None

    if (expected := bits(standard)) is not None:
        yield from (tile for tile in tiles if (found := bits(tile)) is not None and torch.equal(found, expected))


def _seconds(device: Device, works: list[Work]) -> list[float]:
    """The least of a few rounds. They take turns, since the card's clock drifts."""
    times = np.empty((4, len(works)))
    for round_, index in np.ndindex(times.shape):
        device.compute.record().synchronize()
        start = time.perf_counter()
        works[index]()
        works[index]()
        device.compute.record().synchronize()
        times[round_, index] = time.perf_counter() - start
    return list(times.min(axis=0))


def _products(model: Model, max_tokens: int) -> Iterator[tuple[_Operation, Product]]:
    alike: dict[Product, _Operation] = {}
    matrix = model.weights.head
    head = _Operation(matrix, torch.float32, None, max(TOKEN_COUNTS[0], CHUNK_LOGITS // len(matrix)), [matrix])
    for operation in (head, *_operations((model.weights.layers, model.weights.per_layer), model.dtype)):
        first = alike.setdefault(operation.product(1), operation)
        first.most_tokens = max(first.most_tokens, operation.most_tokens)
        if first is not operation and first.spec == operation.spec:
            first.layers += operation.layers
    for operation in alike.values():
        most = operation.product(min(max_tokens, operation.most_tokens)).tokens
        yield from ((operation, operation.product(count)) for count in TOKEN_COUNTS if count <= most)


def _operations(part: object, dtype: torch.dtype) -> Iterator[_Operation]:
    if isinstance(part, Linear):
        yield _Operation(part.matrix, dtype, layers=[part.matrix])
    elif isinstance(part, Mlp):
        yield _Operation(part.gate_up.matrix, dtype, part.spec, layers=[part.gate_up.matrix])
        yield from _operations(part.down, dtype)
    elif isinstance(part, Experts):
        yield _Operation(
            part.gate_up.matrix, dtype, part.spec, layers=[ExpertWeights(part.gate_up.matrix, part.down.matrix)]
        )
        yield from _operations(part.router, torch.float32)
    elif isinstance(part, tuple | list):
        by_head = (Linear(part.absorb), Linear(part.expand)) if isinstance(part, LatentAttention) else ()
        for each in (*part, *by_head):
            yield from _operations(each, dtype)


def _name(product: Product) -> str:
    return " ".join(map(str, product))


def _digest(device: Device) -> str:
    """Of the card, the compiler and the kernels' source."""
    folder = Path(__file__).parent
    sources = [folder / "tiles.py", *sorted((folder / "kernels" / "products").glob("*.py"))]
    compiler = triton.__version__, triton.knobs.nvidia.ptxas.version
    card = device.name, device.tiles.shared_bytes, device.tiles.multiprocessors, *compiler
    return hashlib.sha256(b"".join([repr(card).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:32]
