"""Places that keep blocks outside the pool."""

from kvtide.errors import KvtideError
from kvtide.kv.tiers.base import Tier


def open_tier(url: str) -> Tier:
    """A bad URL, an unwritable folder or refused credentials raise KvtideError.

    A server that does not answer is only logged, since it may come back.
    """
    raise KvtideError("this build has no tiers")
