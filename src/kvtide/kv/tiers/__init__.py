"""Places that keep blocks outside the pool."""

import logging
from typing import TYPE_CHECKING

from kvtide.kv.tiers.base import Tier, TierError, TierRefusedError
from kvtide.kv.tiers.disk import DiskTier
from kvtide.kv.tiers.memory import MemoryTier
from kvtide.kv.tiers.url import TierURL, parse_url

if TYPE_CHECKING:
    from kvtide.kv.tiers.redis import RedisTier
    from kvtide.kv.tiers.s3 import S3Tier

logger = logging.getLogger(__name__)


def open_tier(url: str, *, must_answer: bool = False) -> Tier:
    """A bad URL, an unwritable folder or refused credentials raise KvtideError.

    Unless it `must_answer`, a server that does not is only logged, since it may come back.
    """
    parsed = parse_url(url)
    if parsed.scheme == "memory":
        return MemoryTier(parsed)
    if parsed.scheme == "file":
        return DiskTier(parsed)
    tier = _remote_tier(parsed)
    try:
        tier.ping()
    except TierError as error:
        if must_answer or isinstance(error, TierRefusedError):
            tier.close()
            raise
        logger.warning("%s; it will be used once it answers", str(error).rstrip("."))
    return tier


def _remote_tier(url: TierURL) -> "RedisTier | S3Tier":
    try:
        if url.scheme == "s3":
            from kvtide.kv.tiers.s3 import S3Tier

            return S3Tier(url)
        from kvtide.kv.tiers.redis import RedisTier

        return RedisTier(url)
    except ModuleNotFoundError as error:
        extra = "s3" if url.scheme == "s3" else "redis"
        package = str(error.name).partition(".")[0]
        raise url.error(f"it needs the package {package}; run: pip install 'kvtide[{extra}]'") from None
