"""Binds the codecs that the tiers' URLs name to the model."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]
from xxhash import xxh3_128_hexdigest

from kvtide.contract.pages import Pages
from kvtide.kv.codecs import make_codec
from kvtide.kv.codecs.base import Block, Codec, CodecSpec
from kvtide.kv.codecs.calibration import KIND, Calibration
from kvtide.kv.codecs.joint import JointCodec
from kvtide.kv.codecs.requantized import Requantized
from kvtide.kv.tiers.base import Tier
from kvtide.models.checkpoints.checkpoint import Checkpoint
from kvtide.models.config import ModelConfig
from kvtide.models.groups import AttentionGroup
from kvtide.models.rope import page_frequencies
from kvtide.support.artifacts import default_path
from kvtide.support.errors import KvtideError

_JOINT_FEATURES = {"attention", "window", "qk_norm", "qkv_bias", "output_bias", "mlp", "mlp_bias"}

# By the file that a URL names: for each group, and then for joint records if the model may have any.
Calibrations = Mapping[str | None, Sequence[Calibration]]
GroupQuantizer = Callable[[Block, int, int], Block]  # a Quantizer that is also told the group


def model_digest(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """Whom a calibration is for. It holds however the weights and the pool are quantized."""
    identity = config.identity()
    rope = [identity[name] for name in ("rope", "no_rope") if name in identity]
    return xxh3_128_hexdigest(json.dumps([checkpoint.digest(), *rope]).encode())


def page_numbers(config: ModelConfig, group: AttentionGroup) -> list[int]:
    """Of a group's pages among all of the model's, as a calibration counts them."""
    return [page for page, (layer, _) in enumerate(_pages(config)) if layer in group.layers]


def read_calibrations(tiers: Sequence[Tier], name: str, config: ModelConfig, checkpoint: Checkpoint) -> Calibrations:
    """`name` is the model as the user gave it."""
    calibrations: dict[str | None, list[Calibration]] = {}
    for tier in (tier for tier in tiers if tier.codec.name == "svd"):
        if (given := tier.codec.calibration) not in calibrations:
            model = model_digest(config, checkpoint)
            path = Path(given) if given else default_path(KIND, model)
            if not given and not path.exists():
                raise KvtideError(
                    f"tier {tier.name}: codec=svd needs a calibration of this model; run `kvtide calibrate "
                    f"{shlex.quote(name)}` once, or add calibration=FILE to the tier's URL"
                )
            whole = Calibration.read(path, model, [head_dim for _, head_dim in _pages(config)])
            groups = filter(None, (*config.groups, _joint_group(config)))
            calibrations[given] = [whole.of_block(page_numbers(config, group)) for group in groups]
    return calibrations


def basis_bytes(tiers: Sequence[Tier], calibrations: Calibrations) -> int:
    """The memory that the svd codecs will take."""
    specs = {tier.codec for tier in tiers if tier.codec.name == "svd"}
    return sum(
        one.basis_bytes(spec.quality) for spec in specs if spec.quality for one in calibrations[spec.calibration]
    )


def make_codecs(
    tiers: Sequence[Tier],
    config: ModelConfig,
    pages: Sequence[Pages],
    calibrations: Calibrations,
    quantizer: GroupQuantizer | None,
) -> list[list[Codec]]:
    """For each tier, a codec for each group. A tier's all have one name and identity."""
    if calibrations or (pages[0].layout.is_quantized and any(tier.codec.name != "raw" for tier in tiers)):
        # Batches are coded side by side already, and BLAS's own threads would spin on the cores that a step needs.
        threadpool_limits(1, "blas")

    def make(spec: CodecSpec) -> list[Codec]:
        return [_make(spec, group, pages[at], calibrations, at) for at, group in enumerate(config.groups)]

    return _for_pool(tiers, pages, quantizer, make)


def make_joint_codecs(
    tiers: Sequence[Tier],
    config: ModelConfig,
    pages: Sequence[Pages],
    calibrations: Calibrations,
    quantizer: GroupQuantizer | None,
) -> list[list[Codec]] | None:
    """As `make_codecs`, but they only decode, and from records with all layers. None if the model can have none."""
    if not (joint := _joint_group(config)):
        return None

    def make(spec: CodecSpec) -> list[Codec]:
        codec = _make(spec, joint, pages[0], calibrations, -1)
        return [JointCodec(codec, group.layers) for group in config.groups]

    return _for_pool(tiers, pages, quantizer, make)


def _joint_group(config: ModelConfig) -> AttentionGroup | None:
    """Tiers may hold a Llama-like model's layers in one record, whatever their windows."""
    if len(config.groups) == 1 or "windows" not in config.identity() or not config.features <= _JOINT_FEATURES:
        return None
    mixers = {layer: mixer for one in config.groups for layer, mixer in zip(one.layers, one.mixers, strict=True)}
    return AttentionGroup(tuple(sorted(mixers)), tuple(mixers[layer] for layer in sorted(mixers)))


def _pages(config: ModelConfig) -> list[tuple[int, int]]:
    """The layer and the head size of each."""
    return sorted((layer, one.head_dim) for one in config.groups for layer in one.layers * one.num_kv_heads)


def _make(spec: CodecSpec, group: AttentionGroup, pages: Pages, calibrations: Calibrations, at: int) -> Codec:
    """Of blocks as the pool has them if it is raw, and else of float16 ones."""
    layout = replace(group.layout, format=pages.layout.format) if spec.name == "raw" else group.layout
    calibration = calibrations[spec.calibration][at] if spec.name == "svd" else None
    return make_codec(spec, layout, page_frequencies(group), calibration)


def _for_pool(
    tiers: Sequence[Tier],
    pages: Sequence[Pages],
    quantizer: GroupQuantizer | None,
    make: Callable[[CodecSpec], list[Codec]],
) -> list[list[Codec]]:
    def adapt(codec: Codec, group: int) -> Codec:
        if codec.is_lossless or not pages[group].layout.is_quantized:
            return codec
        return Requantized(codec, pages[group], (lambda block, at: quantizer(block, at, group)) if quantizer else None)

    specs = [tier.codec for tier in tiers]
    codecs = {spec: [adapt(codec, group) for group, codec in enumerate(make(spec))] for spec in set(specs)}
    return [codecs[spec] for spec in specs]
