"""Names a model and its format in the tiers, for an operator who may no longer have the model."""

import json
import os
from collections.abc import Sequence

from xxhash import xxh3_64_hexdigest

from kvtide.kv.codecs.base import CODECS, Codec
from kvtide.kv.tiers.base import Tier
from kvtide.kv.tiers.labels import Label
from kvtide.settings import Settings
from kvtide.support.files import absolute_path


def make_labels(
    settings: Settings, identity: str, tiers: Sequence[Tier], codecs: Sequence[Sequence[Codec]]
) -> list[Label | None]:
    """For each tier that outlives the process. `identity` is the model's, as in BlockManager."""
    # The same relative path may be another model in another folder.
    path = absolute_path(settings.model)
    model = path if os.path.exists(path) else settings.model  # noqa: PTH110 - Path's may raise
    return [
        Label(model, _format(settings, identity, tier, own)) if tier.is_durable else None
        for tier, own in zip(tiers, codecs, strict=True)
    ]


def _format(settings: Settings, identity: str, tier: Tier, codecs: Sequence[Codec]) -> str:
    fields = {
        "quantization": settings.quantization or "none",
        "kv-cache-dtype": settings.kv_cache_dtype,
        "codec": tier.codec.name,
        "quality": tier.codec.quality or CODECS[tier.codec.name],
        # Tells apart what no flag shows, such as two revisions of the weights or two calibrations.
        "id": xxh3_64_hexdigest(json.dumps([identity, *(codec.identity for codec in codecs)]).encode())[:8],
    }
    return ",".join(f"{name}={value}" for name, value in fields.items() if value)
