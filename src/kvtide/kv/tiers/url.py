"""Tier URLs. Any part of a mistyped one may be a password, so no message quotes what was not understood."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from kvtide.kv.codecs.base import CODECS, QUALITIES, CodecSpec
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import parse_size

_CODEC_OPTIONS = ("codec", "quality", "calibration")
_OPTIONS = {
    "memory": (*_CODEC_OPTIONS, "size", "device"),
    "file": (*_CODEC_OPTIONS, "size"),
    "redis": (*_CODEC_OPTIONS, "size", "timeout"),
    "rediss": (*_CODEC_OPTIONS, "size", "timeout", "ssl_ca_certs"),
    "s3": (*_CODEC_OPTIONS, "ttl", "timeout", "endpoint", "region"),
}
_FORMS = "a folder, memory://, file:///PATH, redis://HOST:PORT/DB or s3://BUCKET/PREFIX"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*(ms|s|m|h|d)?", re.IGNORECASE)


@dataclass(frozen=True)
class TierURL:
    scheme: str
    name: str  # safe to show
    host: str = ""
    port: int | None = None
    path: str = ""
    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def codec(self) -> CodecSpec:
        name = self.options.get("codec", "raw").lower()
        quality, calibration = self.options.get("quality"), self.options.get("calibration")
        if name not in CODECS:
            raise self.error(f"codec must be one of {', '.join(CODECS)}")
        if quality and not CODECS[name]:
            raise self.error(f"codec {name} has no quality; {', '.join(filter(CODECS.get, CODECS))} do")
        if quality and quality not in map(str, QUALITIES):
            raise self.error(
                f"quality must be a whole number from {QUALITIES[0]} (smallest) to {QUALITIES[-1]} (most accurate)"
            )
        if calibration and name != "svd":
            raise self.error("only codec=svd takes a calibration")
        return CodecSpec(name, int(quality) if quality else CODECS[name], calibration)

    @property
    def is_on_gpu(self) -> bool:
        device = self.options.get("device", "cpu").lower()
        if device not in ("cpu", "cuda"):
            raise self.error("device must be cpu or cuda")
        if device == "cuda" and (self.codec.name not in ("raw", "int8", "int4") or "quality" in self.options):
            raise self.error("with device=cuda, codec must be raw, int8 or int4, and has no quality")
        return device == "cuda"

    def size(self, default: int) -> int:
        try:
            size = parse_size(self.options.get("size", str(default)))
        except ValueError as error:
            raise self.error(f"size {error}") from None
        if not 0 < size <= 2**50:  # beyond this, ranks would lose digits in Redis
            raise self.error("size must be above 0 and at most 1024TiB")
        return size

    def seconds(self, option: str, default: float) -> float:
        match = _DURATION.fullmatch(self.options.get(option, str(default)))
        seconds = float(match[1]) * _SECONDS[(match[2] or "s").lower()] if match else 0
        if not 0 < seconds <= 3650 * _SECONDS["d"]:
            raise self.error(f"{option} must be a time such as 500ms, 30s, 10m, 12h or 7d, of at most 3650d")
        return seconds

    def error(self, reason: str) -> KvtideError:
        return KvtideError(f"tier {self.name}: {reason}")


def parse_url(text: str) -> TierURL:
    text = text.strip()
    location, _, query = text.partition("?")
    scheme, has_scheme, rest = location.partition("://")
    scheme = scheme.lower()
    if not text.isprintable():
        raise KvtideError("a tier's URL must not hold control characters")
    # "memory", "localhost:6379" and "redis//:password@host" are slips, which must not quietly become folders.
    is_slip = scheme.partition("//")[0] in _OPTIONS or ":" in location.split("/")[0] or re.search(":.*@", location)
    if not has_scheme and location and not is_slip:
        return _folder(location, query)
    if not has_scheme or scheme not in _OPTIONS:
        raise KvtideError(f"a tier must be {_FORMS}")
    if scheme == "file":
        if not (path := rest.removeprefix("localhost")).startswith("/"):
            raise KvtideError("a file:// tier needs three slashes, as in file:///var/kv; or give a plain path")
        return _folder(unquote(path), query)
    if scheme == "memory":
        if rest.strip("/"):
            raise KvtideError("a memory tier takes only options, as in memory://?size=2GiB")
        url = TierURL(scheme, "memory://", options=_options(scheme, "memory://", query))
        return replace(url, name="memory://?device=cuda") if url.is_on_gpu else url
    parts = _split(scheme, text)
    name = f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    path, username, password = (unquote(part or "") for part in (parts.path.strip("/"), parts.username, parts.password))
    options = _options(scheme, name, query)
    return TierURL(scheme, name, parts.hostname or "", parts.port, path, username, password, options)


def _folder(path: str, query: str) -> TierURL:
    try:
        folder = Path(path).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise KvtideError(f"tier {path!r} is not a usable path: {error}") from None
    name = f"file://{folder}"
    return TierURL("file", name, path=str(folder), options=_options("file", name, query))


def _split(scheme: str, text: str) -> SplitResult:
    try:
        parts = urlsplit(text)
        # An @ anywhere later means that a password's / or ? has cut the address short.
        if parts.hostname and parts.port != 0 and "#" not in text and "@" not in parts.path + parts.query:
            return parts
    except ValueError:
        pass
    form = "s3://[KEY:SECRET@]BUCKET/PREFIX" if scheme == "s3" else f"{scheme}://[USER:PASSWORD@]HOST:PORT/DB"
    raise KvtideError(f"a tier's URL does not have the form {form}; percent-encode any of @ / ? # [ ] in a password")


def _options(scheme: str, name: str, query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        option, has_value, value = pair.partition("=")
        option = option.strip().lower()
        if option not in _OPTIONS[scheme]:
            shown = f" {option!r}" if has_value and re.fullmatch(r"[a-z_-]{1,24}", option) else ""
            raise KvtideError(f"tier {name}: unknown option{shown}; it takes {', '.join(_OPTIONS[scheme])}")
        if option in options or not value.strip():
            raise KvtideError(f"tier {name}: give {option} once, with a value")
        options[option] = unquote(value).strip()
    return options
