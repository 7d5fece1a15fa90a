"""What a server needs to take a part in separate prefill and decode."""

from kvtide.kv.tiers.url import parse_url
from kvtide.settings import ServerSettings
from kvtide.support.errors import KvtideError

# On a decode server a prompt's computing holds up every stream, and its loading only its own.
DECODE_COMPUTE_WEIGHT = 8


def check_role(settings: ServerSettings) -> None:
    if settings.kv_role and settings.prefill_replicas:
        raise KvtideError("--prefill-replicas gives each replica its role; leave out --kv-role")
    if settings.kv_role or settings.prefill_replicas:
        flag = f"--kv-role {settings.kv_role}" if settings.kv_role else "--prefill-replicas"
        if all(parse_url(url).scheme == "memory" for url in settings.kv_tier):
            raise KvtideError(f"{flag} needs a tier that the servers share; give --kv-tier a folder, Redis or S3")
