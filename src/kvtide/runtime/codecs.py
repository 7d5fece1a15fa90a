"""Binds the codecs that the tiers' URLs name to the model."""

import json
import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]
from xxhash import xxh3_128_hexdigest

from kvtide.contract.pages import Pages
from kvtide.kv.codecs import make_codec
from kvtide.kv.codecs.base import Codec
from kvtide.kv.codecs.calibration import KIND, Calibration
from kvtide.kv.codecs.requantized import Quantizer
from kvtide.kv.keys import digest_files
from kvtide.kv.tiers.base import Tier, TierError
from kvtide.models.checkpoints.safetensors import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.rope import rope_frequencies
from kvtide.support.artifacts import default_path
from kvtide.support.errors import KvtideError

Calibrations = Mapping[str | None, Calibration]  # by the file that a URL names

logger = logging.getLogger(__name__)


def model_digest(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """Whom a calibration is for. It holds however the weights and the pool are quantized."""
    return xxh3_128_hexdigest(json.dumps([digest_files(checkpoint.files), asdict(config.rope)]).encode())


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
        _compare_with_peers(tier, calibrations[given])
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
    frequencies, _ = rope_frequencies(config)
    codecs = {
        spec: make_codec(spec, pages.layout, frequencies, calibrations.get(spec.calibration), pages.profile, quantizer)
        for spec in set(specs)
    }
    return [codecs[spec] for spec in specs]


def _compare_with_peers(tier: Tier, calibration: Calibration) -> None:
    """Replicas that each made their own calibration would otherwise just never hit each other's blocks."""
    note, digest = f"svd-{calibration.model}", calibration.digest.encode()
    with suppress(TierError):
        if (last := tier.read_note(note)) == digest:
            return
        if last:
            logger.warning(
                "tier %s was last used with another calibration of this model, whose blocks will not be found; "
                "replicas share blocks only if they have the same file",
                tier.name,
            )
        tier.write_note(note, digest)
