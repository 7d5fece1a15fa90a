"""What the names of GGUF files say: which belong together, and how each model is quantized."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from kvtide.support.errors import KvtideError

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?F16|FP?32|FP16|(?:MX|NV)FP4)\w*", re.IGNORECASE)
_MOST_SHOWN = 40


def part_names(name: str) -> list[str]:
    """Of all the files of the model that has a file of this name."""
    if not (match := _PART.fullmatch(name)) or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def find_models(names: Iterable[str], wanted: str | None = None) -> list[str]:
    """The first file of each model among these. `wanted` is a quantization or a file's name, in any letter case."""
    # In this order a whole file takes the place of its own parts, which some repositories have beside it.
    by_stem = {_stem(name): part_names(name)[0] for name in sorted(names) if _is_model(name)}
    if wanted is None:
        return list(by_stem.values())
    wanted = _stem(wanted)
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)")
    return (
        [name for stem, name in by_stem.items() if stem == wanted]
        or [name for name in by_stem.values() if _quantization(name).lower() == wanted]
        or [name for stem, name in by_stem.items() if word.search(stem)]
    )


def choose_model(repository: str, names: Iterable[str], wanted: str | None) -> str:
    if len(found := find_models(names := list(names), wanted)) == 1:
        return found[0]
    if not (choices := found or find_models(names)):
        raise KvtideError(f"{repository} has no GGUF model; choose one that has, or leave out :{wanted}")
    labels = list(map(_quantization, choices))
    choices = [label if labels.count(label) == 1 else name for name, label in zip(choices, labels, strict=True)]
    cause = f"{len(found)} GGUF models" if found else "no GGUF model"
    cause += f" named {wanted}" if wanted else ""
    raise KvtideError(f"{repository} has {cause}; give {repository}:NAME with one of {listed(choices)}")


def listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + " and more" * (len(names) > _MOST_SHOWN)


def _is_model(name: str) -> bool:
    """Not a projector, the layers that predict further tokens, or an importance matrix. Quantized with one, it is."""
    own = PurePosixPath(name).name.lower()
    if not own.endswith(".gguf") or "mmproj" in own or own.startswith((".", "mtp-")):
        return False
    return "imatrix" not in own or bool(_QUANTIZATION.search(own))


def _stem(name: str) -> str:
    return match[1].lower() if (match := _PART.fullmatch(name)) else name.lower().removesuffix(".gguf")


def _quantization(name: str) -> str:
    """Or else the name."""
    found: str = [name, *_QUANTIZATION.findall(name)][-1]
    return found
