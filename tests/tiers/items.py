import hashlib

from kvtide.kv.tiers.base import Item, Key, tenant_id

SIZE = 100


def chain(name, length, tenant="a", size=SIZE):
    """The blocks of one sequence, each with bytes of its own."""
    items = []
    for depth in range(length):
        content = hashlib.shake_128(f"{tenant} {name} {depth}".encode()).digest(size)
        key = Key(tenant_id(tenant), hashlib.shake_128(f"{name} {depth}".encode()).digest(16))
        items.append(Item(key, [content[:7], memoryview(content)[7:]], depth, items[-1].key.digest if items else None))
    return items


def singles(name, count, **options):
    return [chain(f"{name} {index}", 1, **options)[0] for index in range(count)]


def keys(items):
    return [item.key for item in items]


def contents(items):
    return [b"".join(item.parts) for item in items]


def held(tier, items):
    return tier.contains(keys(items))


def stored(tier, items):
    return [None if record is None else bytes(record) for record in tier.get(keys(items))]
