"""What a tier holds, by model and format."""

from collections import defaultdict
from functools import cache, partial
from itertools import islice

from kvtide.kv.tiers.base import Entry, Tier
from kvtide.kv.tiers.labels import Label, read_label
from kvtide.kv.tiers.record import HEADER_BYTES, label_id_of

Inventory = dict[Label | None, list[Entry]]  # under None, the records whose model cannot be told

_BATCH_RECORDS = 1000


def take_inventory(tier: Tier) -> Inventory:
    """Slow: it reads every record's header."""
    inventory: Inventory = defaultdict(list)
    label_of, entries = cache(partial(read_label, tier)), tier.entries()
    while batch := list(islice(entries, _BATCH_RECORDS)):
        keys = [entry.key for entry in batch if entry.size >= HEADER_BYTES]
        headers = dict(zip(keys, tier.peek(keys, HEADER_BYTES), strict=True))
        for entry in batch:
            if (header := headers.get(entry.key, b"")) is not None:  # else it has been evicted since
                label_id = label_id_of(entry.key, header)
                inventory[label_of(label_id) if label_id else None].append(entry)
    return dict(inventory)
