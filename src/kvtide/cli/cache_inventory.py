"""How `kvtide cache` shows the models and formats in a tier, and chooses among them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

from kvtide.kv.tiers.base import Entry
from kvtide.kv.tiers.inventory import Inventory
from kvtide.kv.tiers.labels import Label
from kvtide.support.errors import KvtideError
from kvtide.support.files import absolute_path
from kvtide.support.sizes import format_count, format_size

T = TypeVar("T")


def describe(name: str, inventory: Inventory) -> Iterator[str]:
    """The lines of one tier's listing."""
    tenants: dict[bytes, list[Entry]] = defaultdict(list)
    models: dict[str, list[Entry]] = defaultdict(list)
    for label, entries in inventory.items():
        for entry in entries:
            tenants[entry.key.tenant].append(entry)
        if label:
            models[label.model] += entries
    yield f"{name}: {_total([entry for entries in inventory.values() for entry in entries])}"
    for tenant, total in _largest_first(tenants):
        yield f"  tenant {tenant.hex()}: {total}"
    for model, total in _largest_first(models):
        yield f"  model {_escape(model)}: {total}"
        formats = {label.format: entries for label, entries in inventory.items() if label and label.model == model}
        yield from (f"    format {_escape(text)}: {share}" for text, share in _largest_first(formats))
    if None in inventory:
        yield f"  unknown model: {_total(inventory[None])}"


def choose(inventories: Sequence[Inventory], model: str | None, wanted_format: str | None) -> set[Label | None]:
    """The labels of this model whose format has all the wanted pairs. Either may be None, for any."""
    labels = {label for inventory in inventories for label in inventory if label}
    hint = ". Only --unknown selects the blocks of an unknown model" * any(None in one for one in inventories)
    if model is not None:
        names = {_escape(label.model) for label in labels}
        # As listed, and else as it was given to the server.
        spellings = model, _escape(model), _escape(absolute_path(model))
        if (name := next((one for one in spellings if one in names), None)) is None:
            raise _no_match(f"no blocks are of the model '{model}'", "models", names, hint)
        labels = {label for label in labels if _escape(label.model) == name}
    if wanted_format is not None:
        formats = {label: _escape(label.format) for label in labels}
        labels = {label for label, text in formats.items() if _pairs(wanted_format) <= _pairs(text)}
        if not labels:
            blocks = "blocks" if model is None else "blocks of that model"
            raise _no_match(f"no {blocks} have the format '{wanted_format}'", "formats", formats.values(), hint)
    return {*labels}


def _no_match(fault: str, kind: str, found: Collection[str], hint: str) -> KvtideError:
    there_is = f"The {kind} are: {'; '.join(sorted(set(found)))}" if found else "No block names its model"
    return KvtideError(f"{fault}, so nothing was deleted. {there_is}{hint}")


def _pairs(text: str) -> set[str]:
    return {pair.strip() for pair in text.split(",")}


def _escape(text: str) -> str:
    """Safe for a terminal. Nothing is dropped, so that a name can be copied from the listing and selects no other."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text.replace("\\", "\\\\"))


def _largest_first(groups: Mapping[T, Sequence[Entry]]) -> list[tuple[T, str]]:
    order = sorted(groups, key=lambda name: (-_size(groups[name]), name))
    return [(name, _total(groups[name])) for name in order]


def _total(entries: Sequence[Entry]) -> str:
    return f"{format_count(len(entries), 'block')}, {format_size(_size(entries))}"


def _size(entries: Sequence[Entry]) -> int:
    return sum(entry.size for entry in entries)
