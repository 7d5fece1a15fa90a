"""Places that keep blocks outside the pool."""

import logging

from kvtide.kv.tiers.base import Tier, TierError, TierRefusedError
from kvtide.kv.tiers.disk import DiskTier
from kvtide.kv.tiers.memory import MemoryTier
from kvtide.kv.tiers.url import TierURL, parse_url

logger = logging.getLogger(__name__)


def open_tier(url: str) -> Tier:
    """A bad URL, an unwritable folder or refused credentials raise KvtideError.

    A server that does not answer is only logged, since it may come back.
    """
    parsed = parse_url(url)
    if parsed.scheme == "memory":
        return MemoryTier(parsed)
    if parsed.scheme == "file":
        return DiskTier(parsed)
    return _open_remote(parsed)


def _open_remote(url: TierURL) -> Tier:
    extra = "s3" if url.scheme == "s3" else "redis"
    try:
        if extra == "s3":
            from kvtide.kv.tiers.s3 import S3Tier

            tier: S3Tier | RedisTier = S3Tier(url)
        else:
            from kvtide.kv.tiers.redis import RedisTier

            tier = RedisTier(url)
    except ModuleNotFoundError as error:
        raise url.error(f"it needs the package {error.name}; run: pip install 'kvtide[{extra}]'") from None
    try:
        tier.ping()
    except TierRefusedError:
        tier.close()
        raise
    except TierError as error:
        logger.warning("%s; it will be used once it answers", error)
    return tier
