"""From --kv-events-config to a pool that publishes its events."""

import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kvtide.kv.cache import KVCache
from kvtide.kv.events.config import KVEventsConfig
from kvtide.kv.events.tracker import EventTracker
from kvtide.settings import ServerSettings
from kvtide.support.errors import KvtideError

if TYPE_CHECKING:  # it needs the extra
    from kvtide.kv.events.publisher import Publisher

logger = logging.getLogger(__name__)


def check_events(settings: ServerSettings) -> None:
    if not (config := KVEventsConfig.read(settings.kv_events_config)).is_on:
        return
    if not settings.enable_prefix_caching:
        raise KvtideError("--kv-events-config needs prefix caching; leave out either it or --no-enable-prefix-caching")
    if not (find_spec("zmq") and find_spec("msgpack")):
        raise KvtideError("--kv-events-config needs pyzmq and msgpack; run: pip install 'kvtide[events]'")
    try:
        addresses = [one for rank in range(settings.replicas or 1) for one in config.addresses(rank) if one]
    except ValueError as error:
        raise KvtideError(f"--kv-events-config: {error}; give a lower port") from None
    if len(set(addresses)) < len(addresses):
        raise KvtideError(
            "--kv-events-config has events and replays at one address; set endpoint and replay_endpoint at least as "
            "many ports apart as there are replicas"
        )


def open_publisher(settings: ServerSettings, rank: int) -> "Publisher | None":
    check_events(settings)
    if not (config := KVEventsConfig.read(settings.kv_events_config)).is_on:
        if config.model_fields_set and "enable_kv_cache_events" not in config.model_fields_set:
            logger.warning('--kv-events-config has no effect without "enable_kv_cache_events": true')
        return None
    from kvtide.kv.events.publisher import Publisher

    publisher = Publisher(config, rank)
    if exposed := [address.url for address in config.addresses(rank) if address and address.is_exposed]:
        logger.warning("Whoever can reach %s can read prompts and replies, without a key", " or ".join(exposed))
    return publisher


def publish_events(cache: KVCache, publisher: "Publisher") -> None:
    if cache.snapshots and not cache.snapshots.has_table:
        raise KvtideError(
            "--kv-events-config announces the blocks of layers that attend to every token, and this model has none; "
            "leave it out"
        )
    cache.blocks.events = EventTracker(cache.blocks.pool, publisher.publish)
