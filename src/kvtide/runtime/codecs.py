"""Binds the codecs that the tiers' URLs name to the model."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]
from xxhash import xxh3_128_hexdigest

from kvtide.contract.pages import Pages
from kvtide.kv.codecs import make_codec
from kvtide.kv.codecs.base import Codec
from kvtide.kv.codecs.calibration import KIND, Calibration
from kvtide.kv.codecs.requantized import Quantizer
from kvtide.kv.keys import digest_files
from kvtide.kv.tiers.base import Tier
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.rope import page_frequencies
from kvtide.support.artifacts import default_path
from kvtide.support.errors import KvtideError

Calibrations = Mapping[str | None, Calibration]  # by the file that a URL names


def model_digest(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """Whom a calibration is for. It holds however the weights and the pool are quantized."""
    rope = [config.identity()[name] for name in ("rope", "no_rope") if name in config.identity()]
    return xxh3_128_hexdigest(json.dumps([digest_files(checkpoint.files), *rope]).encode())


def read_calibrations(tiers: Sequence[Tier], name: str, config: ModelConfig, checkpoint: Checkpoint) -> Calibrations:
    """`name` is the model as the user gave it."""
    calibrations: dict[str | None, Calibration] = {}
    for tier in (tier for tier in tiers if tier.codec.name == "svd"):
        if (given := tier.codec.calibration) not in calibrations:
            model = model_digest(config, checkpoint)
            path = Path(given) if given else default_path(KIND, model)
            if not given and not path.exists():
                raise KvtideError(
                    f"tier {tier.name}: codec=svd needs a calibration of this model; run `kvtide calibrate "
                    f"{shlex.quote(name)}` once, or add calibration=FILE to the tier's URL"
                )
            calibrations[given] = Calibration.read(path, model, config.layout)
    return calibrations


def basis_bytes(tiers: Sequence[Tier], calibrations: Calibrations) -> int:
    """The memory that the svd codecs will take."""
    specs = {tier.codec for tier in tiers if tier.codec.name == "svd"}
    return sum(calibrations[spec.calibration].basis_bytes(spec.quality) for spec in specs if spec.quality)


def make_codecs(
    tiers: Sequence[Tier], config: ModelConfig, pages: Pages, calibrations: Calibrations, quantizer: Quantizer | None
) -> list[Codec]:
    specs = [tier.codec for tier in tiers]
    if calibrations or (pages.layout.is_quantized and any(spec.name != "raw" for spec in specs)):
        # Batches are coded side by side already, and BLAS's own threads would spin on the cores that a step needs.
        threadpool_limits(1, "blas")
    frequencies = page_frequencies(config)
    codecs = {
        spec: make_codec(spec, pages.layout, frequencies, calibrations.get(spec.calibration), pages.stats, quantizer)
        for spec in set(specs)
    }
    return [codecs[spec] for spec in specs]
