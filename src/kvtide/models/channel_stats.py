"""A model's channel statistics, for the quantized pool formats: measured in one pass over a built-in text, and kept.

Replicas share blocks only if their statistics are equal, so the pass does not use a backend. It runs in float64, where
processors differ by parts in 10^13, and its results are then rounded to parts in 10^2.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from kvtide.contract.layout import FIRST_ROWS
from kvtide.contract.pages import ANCHOR_TOKENS, ChannelStats
from kvtide.contract.step import Floats
from kvtide.models.array_ops import FEATURES, ArrayOps
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.checkpoints.weight import Weight
from kvtide.models.config import ModelConfig
from kvtide.models.decoder import decode, require
from kvtide.models.rope import rope_frequencies
from kvtide.models.weights import Attention, load_weights
from kvtide.support.artifacts import Artifact, default_path
from kvtide.support.errors import KvtideError

logger = logging.getLogger(__name__)
Wide = NDArray[Any]  # float64

_KIND = "profile"  # their name on disk
_VERSION = 1  # raise it when the same model and tokens come to give other statistics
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


def load_stats(config: ModelConfig, checkpoint: Checkpoint, weights_digest: str, tokens: Sequence[int]) -> ChannelStats:
    """The kept ones, or else new ones. `tokens` are those of TEXT."""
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
        logger.info("measuring the model for --kv-cache-dtype, this once; the result is kept in %s", path.parent)
        artifact = Artifact(_KIND, _VERSION, model, _measure(config, checkpoint, tokens))
        try:
            artifact.write(path)
        except KvtideError as error:
            logger.warning("%s; set KVTIDE_HOME to a writable folder, or each start will measure again", error)
    frequencies, uses_rope = rope_frequencies(config)[0], config.uses_rope
    return ChannelStats(**artifact.tensors, frequencies=frequencies, digest=artifact.digest, uses_rope=uses_rope)


def _measure(config: ModelConfig, checkpoint: Checkpoint, tokens: list[int]) -> dict[str, Floats]:
    require(config, FEATURES, "--kv-cache-dtype")
    ops = _Observer(config, tokens)
    with np.errstate(all="ignore"):
        decode(ops, load_weights(checkpoint, config, lambda weight, role: weight, lazily=True))
    tensors = {name: np.stack(layers).astype(np.float32) for name, layers in ops.found.items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise KvtideError("cannot measure the model: its keys or values are not finite; check its weights")
    return tensors


class _Observer(ArrayOps):
    """Looks at queries, keys and values as they pass."""

    def __init__(self, config: ModelConfig, tokens: list[int]) -> None:
        super().__init__(config, tokens, np.arange(len(tokens)), np.float64)
        self._usual = slice(min(FIRST_ROWS, len(tokens) - 1), None)  # the first rows are unlike all others
        self.found: dict[str, list[Wide]] = defaultdict(list)

    def select(self, x: Wide) -> Wide:
        return x[:0]

    def head(self, x: Wide, matrix: Weight, scale: float) -> Wide:
        return x

    def before_rope(self, queries: Wide, keys: Wide, values: Wide, attention: Attention[Weight]) -> None:
        spec = attention.spec
        narrow, factor = rope_frequencies(self.spec) if spec.rope else (np.zeros(spec.head_dim // 2), 1.0)
        frequencies = narrow.astype(np.float64)
        by_kv_head = (-1, spec.num_kv_heads, spec.num_heads // spec.num_kv_heads, spec.head_dim)
        queries = queries[self._usual].reshape(by_kv_head) * factor
        keys, values = keys[self._usual] * factor, values[self._usual]
        # The average of a mean that turns through an anchor's positions is shorter than the mean.
        half_angles = np.tile(frequencies, 2) / (2 * np.pi)
        kept = np.sinc(half_angles * ANCHOR_TOKENS) / np.sinc(half_angles)
        means = keys.mean(axis=0)
        spreads = _floor(_pair_sizes(keys.var(axis=0) + np.square(means) * (1 - np.square(kept)).clip(0)))
        self.found["key_means"].append(_round(means * kept, spreads))
        query_sizes = _pair_sizes(np.square(queries).mean(axis=(0, 2)))
        self.found["key_scales"].append(_balance(spreads, query_sizes))
        first, second = np.split(queries.mean(axis=(0, 2)), 2, axis=-1)
        ahead = (first + 1j * second) / (1 - 1j * _TYPICAL_AGE * frequencies)  # averaged over ages
        self.found["query_means"].append(_round(np.concatenate([ahead.real, ahead.imag], axis=-1), _floor(query_sizes)))
        spreads = _floor(values.std(axis=0))
        self.found["value_means"].append(_round(values.mean(axis=0), spreads))
        # A value channel's error counts by the size of the weights that read it.
        readers = attention.output.matrix.floats(np.float64).reshape(by_kv_head)
        self.found["value_scales"].append(_balance(spreads, np.sqrt(np.square(readers).mean(axis=(0, 2)))))


def _pair_sizes(squares: Wide) -> Wide:
    """RoPE mixes a channel with its partner, so the two have one size."""
    return np.asarray(np.sqrt((squares + np.roll(squares, squares.shape[-1] // 2, axis=-1)) / 2))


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
