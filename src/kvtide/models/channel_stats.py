"""A model's channel statistics, for the quantized pool formats: measured in one pass over a built-in text, and kept.

Replicas share blocks only if their statistics are equal, so the pass does not use a backend. It runs in float64, where
processors differ by parts in 10^13, and its results are then rounded to parts in 10^2.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from kvtide.contract.layout import FIRST_ROWS
from kvtide.contract.pages import ANCHOR_TOKENS, ChannelStats
from kvtide.contract.step import Floats
from kvtide.models.array_ops import FEATURES, ArrayOps
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode
from kvtide.models.groups import AttentionGroup
from kvtide.models.operands import Attention
from kvtide.models.ops import require
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import load_weights
from kvtide.support.artifacts import Artifact, default_path
from kvtide.support.errors import KvtideError

logger = logging.getLogger(__name__)
Wide = NDArray[Any]  # float64

_KIND = "profile"  # their name on disk
_VERSION = 1  # raise it when the same model and tokens come to give other statistics
_NAMES = ("key_means", "key_scales", "query_means", "value_means", "value_scales")
_MAX_TOKENS = 512
_TYPICAL_AGE = 3  # in positions, of the keys whose errors cost a query most
_GRID = 64  # results are rounded to about one part in this

TEXT = """\
The harbour town grew up around a salt market in the twelfth century, and by 1850 it had 14,000 inhabitants. After the \
railway opened, most of the fleet was sold; only the lighthouse, rebuilt in 1921, is still in use.

"You can't mean to go out in this," said her brother. She laughed, took the lamp from its hook, and was gone before he \
had found his boots.

User: My laptop gets hot and the battery lasts two hours. What should I check first?
Assistant: Start with these:
1. **Background programs.** Sort the task list by CPU use.
2. **Dust.** A blocked fan makes everything worse.

```python
def median(values: list[float]) -> float:
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2
```

Enzymes lower the activation energy of a reaction without being consumed. If the rate doubles every 10 degrees, then \
k(T) = k0 * 2^(T / 10), so a rise of 30 degrees gives a factor of 8.

{"name": "get_weather", "arguments": {"city": "Lisbon", "days": 3}}

The court held that the tenant was not liable, because the landlord had known of the defect. Shares in the company \
fell 4.2% on Tuesday, although its chief executive said that demand remained strong.

Le train part à huit heures, mais nous avons encore le temps. Morgen soll es regnen. 今天的会议改到下午三点。

The band's second album was released in March and reached number five. Critics praised the singer's voice, while the \
team lost the final in extra time, and the island's birds, which nest on cliffs, feed mainly on small fish.
"""


def load_stats(
    config: ModelConfig, checkpoint: Checkpoint, weights_digest: str, tokens: Sequence[int]
) -> list[ChannelStats]:
    """For each group: the kept ones, or else new ones. `tokens` are those of TEXT."""
    tokens = list(tokens[: min(_MAX_TOKENS, config.max_positions)])
    model = xxh3_128_hexdigest(
        json.dumps([_VERSION, weights_digest, config.identity(), tokens], sort_keys=True).encode()
    )
    path, artifact = default_path(_KIND, model), None
    try:
        if path.exists():
            artifact = Artifact.read(path, _KIND, _VERSION)
    except (KvtideError, OSError) as error:
        logger.warning("%s; the channel statistics will be worked out again", error)
    if artifact is None or artifact.model != model:
        logger.warning("Measuring the model for --kv-cache-dtype, this once; the result is kept in %s", path.parent)
        artifact = Artifact(_KIND, _VERSION, model, _measure(config, checkpoint, tokens))
        try:
            artifact.write(path)
        except KvtideError as error:
            logger.warning("%s; set KVTIDE_HOME to a writable folder, or each start will measure again", error)
    stacks = _stacks(config)

    def of(group: AttentionGroup) -> ChannelStats:
        suffix, layers = next(stack for stack in stacks.items() if group.layers[0] in stack[1])
        tensors = {name: artifact.tensors[name + suffix][np.isin(layers, group.layers)] for name in _NAMES}
        frequencies = rope_frequencies(group)[0]
        return ChannelStats(**tensors, frequencies=frequencies, digest=artifact.digest, uses_rope=group.uses_rope)

    return [of(group) for group in config.groups]


def _stacks(config: ModelConfig) -> dict[str, list[int]]:
    """The layers that share each tensor of the file, by the end of its name. They go by shape alone, since the groups
    depend on the context that is served.
    """
    shapes = {layer: (group.num_kv_heads, group.head_dim) for group in config.groups for layer in group.layers}
    by_shape: dict[tuple[int, int], list[int]] = {}
    for layer in sorted(shapes):
        by_shape.setdefault(shapes[layer], []).append(layer)
    return {f".{at}" if at else "": layers for at, layers in enumerate(by_shape.values())}


def _measure(config: ModelConfig, checkpoint: Checkpoint, tokens: list[int]) -> dict[str, Floats]:
    require(config, FEATURES, "--kv-cache-dtype")
    ops = _Observer(config, tokens)
    with np.errstate(all="ignore"):
        decode(ops, load_weights(checkpoint, config, lambda weight, role: weight, lazily=True))
        found = {layer: _derive(moments) for layer, moments in ops.moments.items()}
    tensors = {
        name + suffix: np.stack([found[layer][name] for layer in layers]).astype(np.float32)
        for suffix, layers in _stacks(config).items()
        for name in _NAMES
    }
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise KvtideError("cannot measure the model: its keys or values are not finite; check its weights")
    return tensors


@dataclass
class _Moments:
    """Of one layer's rows, by [KV head, channel], where a row is a key and then a value."""

    frequencies: Wide
    means: Wide
    variances: Wide
    # For each layer that reads them. A latent's queries and results span the row; others only its key, and its value.
    query_means: list[Wide] = field(default_factory=list)
    query_squares: list[Wide] = field(default_factory=list)
    output_squares: list[Wide] = field(default_factory=list)  # of the weights that read a channel of the result
    latent_scale: float | None = None  # of a latent's scores


class _Observer(ArrayOps):
    """Looks at queries, keys and values as they pass."""

    def __init__(self, config: ModelConfig, tokens: list[int]) -> None:
        super().__init__(config, tokens, np.arange(len(tokens)), np.float64)
        self._usual = slice(min(FIRST_ROWS, len(tokens) - 1), None)  # the first rows are unlike all others
        self._unexpanded: tuple[_Moments, Weight] | None = None  # a latent that was just read, and its layer's output
        self.moments: dict[int, _Moments] = {}  # by layer

    def select(self, x: Wide) -> Wide:
        return x[:0]

    def head(self, x: Wide, matrix: Weight, scale: float, cap: float | None) -> Wide:
        return x

    def before_rope(self, queries: Wide, keys: Wide, values: Wide, attention: Attention[Weight]) -> None:
        spec, group = attention.spec, self.spec.groups[attention.group]
        narrow, factor = rope_frequencies(group) if spec.rope else (np.zeros(spec.head_dim // 2), 1.0)
        factors = np.pad(np.where(np.tile(narrow, 2), factor, 1), (0, spec.head_dim), constant_values=1)
        if spec.keys_from is None:
            rows = np.concatenate([keys, values], axis=-1)[self._usual] * factors
            self.moments[group.layers[attention.layer]] = _Moments(
                narrow.astype(np.float64), rows.mean(axis=0), rows.var(axis=0)
            )
        moments, width = self.moments[group.layers[attention.layer]], queries.shape[-1]
        by_kv_head = (-1, spec.num_kv_heads, spec.num_heads // spec.num_kv_heads, width)
        queries = queries[self._usual].reshape(by_kv_head) * factors[:width]
        moments.query_means.append(queries.mean(axis=(0, 2)))
        moments.query_squares.append(np.square(queries).mean(axis=(0, 2)))
        if spec.latent:
            moments.latent_scale = spec.score_scale or spec.head_dim**-0.5
            self._unexpanded = moments, attention.output.matrix
        else:
            readers = attention.output.matrix.floats(np.float64).reshape(by_kv_head)
            moments.output_squares.append(np.square(readers).mean(axis=(0, 2)))

    def linear_by_head(self, x: Wide, matrices: Weight) -> Wide:
        if self._unexpanded:
            (moments, output), self._unexpanded = self._unexpanded, None
            by_head = np.split(output.floats(np.float64), matrices.shape[0], axis=1)
            squares = [
                np.square(own @ matrices[head].floats(np.float64)).mean(axis=0) for head, own in enumerate(by_head)
            ]
            moments.output_squares.append(np.mean(squares, axis=0)[None])
        return np.asarray(super().linear_by_head(x, matrices))


def _derive(moments: _Moments) -> dict[str, Wide]:
    frequencies = moments.frequencies
    (key_means, value_means), (key_variances, value_variances) = (
        np.split(both, 2, axis=-1) for both in (moments.means, moments.variances)
    )
    # An error in a channel counts by the size of what reads it: the queries for a key, the weights for a value.
    queries, outputs = np.mean(moments.query_squares, axis=0), np.mean(moments.output_squares, axis=0)
    if moments.latent_scale:
        # Both read all of a latent. An error of 1 in a score moves the output by about the spread of the rows there.
        per_score = (outputs * moments.variances).sum(axis=-1, keepdims=True) * moments.latent_scale**2
        queries, outputs = np.split(queries + outputs / (per_score + 1e-30), 2, axis=-1)
    query_sizes = _pair_sizes(queries, frequencies)
    # The average of a mean that turns through an anchor's positions is shorter than the mean.
    half_angles = np.tile(frequencies, 2) / (2 * np.pi)
    kept = np.sinc(half_angles * ANCHOR_TOKENS) / np.sinc(half_angles)
    key_spreads = _floor(_pair_sizes(key_variances + np.square(key_means) * (1 - np.square(kept)).clip(0), frequencies))
    value_spreads = _floor(np.sqrt(value_variances))
    first, second = np.split(np.mean(moments.query_means, axis=0)[:, : key_means.shape[-1]], 2, axis=-1)
    ahead = (first + 1j * second) / (1 - 1j * _TYPICAL_AGE * frequencies)  # averaged over ages
    return {
        "key_means": _round(key_means * kept, key_spreads),
        "key_scales": _balance(key_spreads, query_sizes),
        "query_means": _round(np.concatenate([ahead.real, ahead.imag], axis=-1), _floor(query_sizes)),
        "value_means": _round(value_means, value_spreads),
        "value_scales": _balance(value_spreads, np.sqrt(outputs)),
    }


def _pair_sizes(squares: Wide, frequencies: Wide) -> Wide:
    """RoPE mixes a channel with its partner, so the two have one size if they turn."""
    both = (squares + np.roll(squares, squares.shape[-1] // 2, axis=-1)) / 2
    return np.asarray(np.sqrt(np.where(np.tile(frequencies, 2), both, squares)))


def _floor(sizes: Wide) -> Wide:
    """A channel that was quiet on this text may not be so on another."""
    return np.asarray(np.maximum(sizes, np.median(sizes, axis=-1, keepdims=True) / 7) + 1e-6)


def _balance(spreads: Wide, readers: Wide) -> Wide:
    """Scales that bring a head to about 1, and make the least of even noise, given the size of what reads each channel.

    Their signs are fixed but irregular, or the rotation would pile what all channels have in common onto one.
    """
    scales = np.sqrt(_floor(readers) / spreads)
    scales /= np.sqrt(np.square(scales * spreads).mean(axis=-1, keepdims=True))
    channels = np.arange(scales.shape[-1])
    return _round(scales, scales) * np.where(channels**3 % 257 % 2, -1, 1)


def _round(x: Wide, sizes: Wide) -> Wide:
    unit = np.ldexp(1 / _GRID, np.frexp(sizes * 0.7)[1])  # 0.7: a size that is a power of two must not lie on an edge
    return np.asarray(np.round(x / unit) * unit + 0.0)  # and no -0.0
