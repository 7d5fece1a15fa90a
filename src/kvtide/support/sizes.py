"""Sizes and counts as people write them."""

import re
from fractions import Fraction

_PREFIXES = "kmgt"
_NUMBER = r"(?P<number>\d+(?:_\d+)*(?:\.\d+)?|\.\d+)"
_SIZE = re.compile(rf"{_NUMBER}\s*(?:(?P<prefix>[{_PREFIXES}])(?P<unit>ib?|b)?|b)?", re.IGNORECASE)
_COUNT = re.compile(rf"{_NUMBER}\s*(?P<prefix>[{_PREFIXES}])?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes. GiB and Gi are binary and GB is decimal, in any letter case. As in vLLM, G is binary and g is decimal."""
    return _parse(_SIZE, text, "a size such as 134217728, 128MiB, 2G or 1.5GB")


def parse_count(text: str) -> int:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    return _parse(_COUNT, text, "a whole number such as 4096, 4k (4,000) or 4K (4,096)")


def format_size(num_bytes: int) -> str:
    if num_bytes < 1024:
        return f"{num_bytes} B"
    value = num_bytes / 1024
    for unit in ("KiB", "MiB", "GiB"):
        if round(value, 1) < 1024:
            return f"{value:.1f} {unit}"
        value /= 1024
    return f"{value:.1f} TiB"


def _parse(pattern: re.Pattern[str], text: str, expected: str) -> int:
    match = pattern.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"must be {expected}")
    value = Fraction(match["number"])
    if prefix := match["prefix"]:
        unit = match.groupdict().get("unit")
        binary = unit.lower().startswith("i") if unit else prefix.isupper()
        return int(value * (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1))
    if "." in match["number"]:  # a forgotten unit, or a thousands separator
        raise ValueError(f"must be {expected}")
    return int(value)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
