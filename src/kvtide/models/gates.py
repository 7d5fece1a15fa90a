"""The trained gates of Dynamic Memory Sparsification (arXiv:2506.05345), and where they are found.

Each layer of the cache's first group has one linear gate for each KV head. A token's score there is

    weight[layer, head] @ norm(x, mixer_gain) + bias[layer, head] - decay[layer, head] * ln(age)

on the same normalized input as the layer's queries, keys and values. The newest row's age is 1. A higher score is worth
keeping. Unlike the paper's, these gates are trained at many ratios at once, and all layers and heads share one scale.
So one file serves any budget: of the rows older than `window`, over all layers and heads together, the lowest scores
are dropped. Version 1 has no decay.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from kvtide.contract.step import Floats
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.groups import AttentionGroup
from kvtide.support.artifacts import Artifact, default_path
from kvtide.support.errors import KvtideError

KIND = "gates"
_SHIPPED = Path(__file__).parent / "shipped_gates"


@dataclass(frozen=True, eq=False)
class Gates:
    weight: Floats  # [layers, KV heads, hidden]; stored as float16
    bias: Floats  # [layers, KV heads]
    window: int  # the delay: a token sees at least this many of the last rows, its own included
    model: str  # `fingerprint` of the model
    notes: Mapping[str, str] = field(default_factory=dict)  # how they were trained
    decay: Floats | None = None  # [layers, KV heads]
    origin: str | None = None  # the digest of the file, if these are only some of its layers

    @cached_property
    def digest(self) -> str:
        """For the keys of sparsified state."""
        return self.origin or self._artifact().digest

    @classmethod
    def read(cls, path: Path) -> Self:
        artifact = Artifact.read(path, KIND, 1, 2)
        try:
            weight, bias, window = (artifact.tensors[name].astype(np.float32) for name in ("weight", "bias", "window"))
            decay = artifact.tensors["decay"].astype(np.float32) if artifact.version > 1 else None
        except KeyError as error:
            raise KvtideError(f"{path} lacks the tensor {error}; train the gates again") from error
        by_head = [bias] if decay is None else [bias, decay]
        shaped = weight.ndim == 3 and {each.shape for each in by_head} == {weight.shape[:2]} and window.shape == (1,)
        finite = all(tensor.size and np.isfinite(tensor).all() for tensor in (weight, window, *by_head))
        if not (shaped and finite and window[0] >= 1):
            raise KvtideError(f"{path} holds tensors of the wrong shape or range; train the gates again")
        return cls(weight, bias, int(window[0]), artifact.model, artifact.notes, decay)

    def write(self, path: Path) -> None:
        self._artifact().write(path)

    def _artifact(self) -> Artifact:
        tensors: dict[str, NDArray[np.generic]] = {
            "weight": self.weight.astype(np.float16),
            "bias": self.bias.astype(np.float32),
            "window": np.array([self.window], np.int32),
        }
        if self.decay is not None:
            tensors["decay"] = self.decay.astype(np.float32)
        return Artifact(KIND, 1 if self.decay is None else 2, self.model, tensors, self.notes)


def fingerprint(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """Names a model by its shape and by the value projections of three layers, which fine-tunes and adapters change.

    A sample will do here, unlike in a block's key: gates only choose rows, and every start would pay for a full read.
    """
    group = _first_groups(config)[0]
    shape = (group.num_kv_heads * group.head_dim, config.hidden_size)
    state = xxh3_128(json.dumps([config.num_layers, group.num_heads, config.vocab_size, *shape]).encode())
    for at in sorted({0, group.num_layers // 2, group.num_layers - 1}):
        mixer, rows = group.mixers[at], shape[0]
        name = "kv_a_proj_with_mqa" if mixer.latent else "k_proj" if mixer.values_are_keys else "v_proj"
        name = f"model.layers.{group.layers[at]}.{config.names.attention}.{name}.weight"
        # Widened, so that a copy saved in float32 is the same model.
        state.update(checkpoint.tensor(name, (2 * rows if mixer.latent else rows, shape[1])).astype("<f4").data)
    return state.hexdigest()


def find_gates(config: ModelConfig, checkpoint: Checkpoint, path: Path | None = None) -> Gates | None:
    """The gates at `path`, or else those that the user trained, or else those in the package, if there are any.

    They are cut down to the layers of the first group, which has more of them when the context is shorter.
    """
    model = fingerprint(config, checkpoint)
    if path is None:
        trained = default_path(KIND, model)
        path = next((place for place in (trained, _SHIPPED / trained.name) if place.is_file()), None)
        if path is None:
            return None
    gates, served = Gates.read(path), config.groups[0]
    by_shape = {(group.num_layers, group.num_kv_heads, config.hidden_size): group for group in _first_groups(config)}
    if gates.model != model or gates.weight.shape not in by_shape:
        raise KvtideError(f"{path} holds the gates of another model; train this one's with `kvtide train-dms MODEL`")
    layers = by_shape[gates.weight.shape].layers
    if lacking := [
        mixer.window for layer, mixer in zip(served.layers, served.mixers, strict=True) if layer not in layers
    ]:
        raise KvtideError(
            f"{path} has no gates for the layers with a window of {lacking[0]:,} tokens; raise --max-model-len "
            "above that, or train gates with a --context within it"
        )
    own = [layers.index(layer) for layer in served.layers]
    decay = None if gates.decay is None else gates.decay[own]
    return replace(gates, weight=gates.weight[own], bias=gates.bias[own], decay=decay, origin=gates.digest)


def _first_groups(config: ModelConfig) -> list[AttentionGroup]:
    """At ever longer contexts. Each has the layers of the one before, or fewer."""
    windows = {mixer.window or 0 for group in config.groups for mixer in group.mixers}
    return [replace(config, served_positions=window + 1).groups[0] for window in sorted(windows | {0})]
