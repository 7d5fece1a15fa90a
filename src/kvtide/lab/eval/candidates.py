"""The KV settings to compare, and their short names, such as int4+dms:4x, read:8x or tier:svd:3."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Self, get_args
from urllib.parse import quote

from kvtide.contract.layout import PageFormat
from kvtide.kv.codecs.base import CODECS, CodecSpec
from kvtide.kv.retention import KEEP_ALL
from kvtide.kv.table import CacheOptions
from kvtide.kv.tiers.url import parse_url
from kvtide.settings import Settings
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import parse_count

FORMATS: tuple[PageFormat, ...] = get_args(PageFormat)
POLICIES = ("window", "snapkv", "dms")
DEFAULTS = (
    *FORMATS[1:],
    *(f"tier:{codec}" for codec in CODECS if codec != "raw"),
    "read:4x",
    *(f"{policy}:4x" for policy in POLICIES),
    "int4+dms:4x",
)
_FORMS = (
    f"a pool format ({', '.join(FORMATS[1:])}), a retention ({', '.join(POLICIES)}) with its budget (dms:256 or "
    "dms:4x), a read budget (read:512 or read:8x), the overflow with its pool (overflow:1024 or overflow:4x), a tier's "
    "codec (tier:svd, or tier:svd:3 with a quality), or several of these joined by +"
)


@dataclass(frozen=True)
class Candidate:
    format: PageFormat = "float16"
    retention: str | None = None
    budget: int | None = None
    codec: CodecSpec | None = None
    read_budget: int | None = None
    pool_tokens: int | None = None  # if the rest of a sequence is in the overflow

    @property
    def options(self) -> CacheOptions:
        return replace(self.prompt_options, read_budget=self.read_budget or 0)

    @property
    def prompt_options(self) -> CacheOptions:
        """Those that decide how a prompt is computed."""
        return CacheOptions(store=False, retention=self.retention, budget=self.budget, read_budget=0)

    @property
    def name(self) -> str:
        parts = [] if self.format == "float16" else [str(self.format)]
        if self.pool_tokens:
            parts.append(f"overflow:{self.pool_tokens}")
        if self.read_budget:
            parts.append(f"read:{self.read_budget}")
        if self.retention:
            parts.append(f"{self.retention}:{self.budget}")
        if self.codec:
            parts.append(":".join(map(str, filter(None, ("tier", self.codec.name, self.codec.quality)))))
        return "+".join(parts) or "exact"

    @classmethod
    def parse(cls, text: str, context: int) -> Self:
        """A budget such as 4x is that share of `context`."""
        candidate, kinds = cls(), set()
        for part in text.lower().split("+"):
            match [word.strip() for word in part.split(":")]:
                case ["exact" | "auto"]:
                    kind = "pool format"
                case [name] if name in FORMATS:
                    kind, candidate = "pool format", replace(candidate, format=name)
                case [name, budget] if name in POLICIES:
                    rows = _parse_budget(budget, context, text)
                    kind, candidate = "retention", replace(candidate, retention=name, budget=rows)
                case ["read", budget]:
                    rows = _parse_budget(budget, context, text)
                    kind, candidate = "read budget", replace(candidate, read_budget=rows)
                case ["overflow", pool]:
                    kind, candidate = "pool's size", replace(candidate, pool_tokens=_parse_budget(pool, context, text))
                case ["tier", name, *quality] if name and len(quality) < 2 and all(quality):
                    kind, candidate = "codec", replace(candidate, codec=_parse_codec(name, "".join(quality), text))
                case _:
                    raise KvtideError(f"--kv {text!r} must be {_FORMS}")
            if kind in kinds:
                raise KvtideError(f"--kv {text!r} names a {kind} twice; to compare the two, join them with a comma")
            kinds.add(kind)
        if candidate.pool_tokens and (candidate.retention or candidate.codec):
            raise KvtideError(f"--kv {text!r}: join the overflow only with a pool format and a read budget")
        return candidate

    @classmethod
    def served_by(cls, settings: Settings) -> list[Self]:
        """What `serve` would do with these settings: in the pool, and from each lossy tier, which is never opened."""
        page_format = "float16" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
        retention = None if settings.kv_retention == KEEP_ALL else settings.kv_retention
        if (retention is None) != (settings.kv_budget is None):
            raise KvtideError("give --kv-retention and --kv-budget together")
        pooled = cls(page_format, retention, settings.kv_budget, read_budget=settings.kv_read_budget or None)
        codecs = [parse_url(url).codec for url in settings.kv_tier]
        return [pooled, *(replace(pooled, codec=codec) for codec in codecs if codec.name != "raw")]


EXACT = Candidate()


def choose_candidates(names: Collection[str], settings: Settings, context: int) -> list[Candidate]:
    """Those that the user asked for, in order and once each."""
    named = [Candidate.parse(name, context) for listed in names for name in listed.split(",")]
    served = [candidate for candidate in Candidate.served_by(settings) if candidate != EXACT]
    return list(dict.fromkeys(served + named))


def codecs_of(candidates: Iterable[Candidate]) -> list[CodecSpec]:
    return list(dict.fromkeys(each.codec for each in candidates if each.codec))


def _parse_budget(budget: str, context: int, text: str) -> int:
    try:
        if not budget.endswith("x"):
            rows = parse_count(budget)
        else:
            rows = int(context / ratio) if (ratio := float(budget[:-1])) >= 1 else 0
    except ValueError:
        rows = 0
    if rows < 1:
        raise KvtideError(f"the budget in --kv {text!r} must be a number of rows such as 256, or a ratio such as 4x")
    return rows


def memory_tier(codec: CodecSpec, size: int) -> str:
    return _memory_url(size=size, codec=codec.name, quality=codec.quality, calibration=codec.calibration)


def _parse_codec(name: str, quality: str, text: str) -> CodecSpec:
    try:
        return parse_url(_memory_url(codec=name, quality=quality)).codec
    except KvtideError as error:
        raise KvtideError(f"--kv {text!r}: {str(error).removeprefix('tier memory://: ')}") from None


def _memory_url(**options: object) -> str:
    return "memory://?" + "&".join(f"{option}={quote(str(value))}" for option, value in options.items() if value)
