"""The kinds of value that settings have, each read as people write it."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kvtide.kv.events.config import KVEventsConfig
from kvtide.settings.given import read_object, read_switch
from kvtide.support.sizes import parse_count, parse_size

_POSITION_FIELDS = ("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta")


def from_text(parse: Callable[[str], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _read_origins(given: list[str]) -> list[str]:
    """vLLM takes them as one JSON list. Browsers send an origin in lower case, and without a final slash."""
    origins = [origin.rstrip("/").lower() for text in given for origin in re.findall(r"[^\s,\"']+", _unlisted(text))]
    if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[^/]+", origin) for origin in origins):
        raise ValueError("must be * or a scheme and a host, such as https://chat.example.com")
    return origins


def _read_hosts(given: list[str]) -> list[str]:
    hosts = [re.sub(r"\.?(:\d+)?$", "", host.strip().lower()) for text in given for host in text.split(",")]
    if not all(re.fullmatch(r"\*|[\w.-]+", host) for host in hosts):
        raise ValueError("must be * or a host's name, such as llm.example.com")
    return hosts


def _unlisted(text: str) -> str:
    return re.sub(r"^\s*\[|(?<=[\"'\s\[])\]\s*$", "", text) if text.strip() != "[]" else ""


def _check_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError("must be cpu, cuda or cuda:N")
    return name


def _spell_dtype(dtype: object) -> str:
    others = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "half": "float16", "float": "float32"}
    name = str(dtype).lower().removeprefix("torch.")
    return others.get(name, name)


def _read_overrides(given: dict[str, Any]) -> dict[str, Any]:
    """Any other field would be read in one place and not in the next."""
    fields = given | read_object(given.get("text_config") or {})
    fields.pop("text_config", None)
    if not fields.keys() <= set(_POSITION_FIELDS):
        raise ValueError(f"must set only {', '.join(_POSITION_FIELDS)} (for others, edit a copy of config.json)")
    return fields


def _check_read_budget(rows: int) -> int:
    from kvtide.contract.sketches import LEAST_ROWS, WHY_LEAST  # --help must not wait for NumPy

    if rows and rows < LEAST_ROWS:
        raise ValueError(f"must be at least {LEAST_ROWS} ({WHY_LEAST}), or 0 to read all rows")
    return rows


def _check_events(given: dict[str, Any]) -> dict[str, Any]:
    KVEventsConfig.read(given)
    return given


def _read_tenants(given: object) -> dict[str, list[str]]:
    """No error quotes a value, since any may be a key."""
    tenants = {name: own if isinstance(own, list) else [own] for name, own in read_object(given).items()}
    if not tenants or not all(tenants.values()):
        raise ValueError("must name at least one tenant, and give each a key")
    if not all(isinstance(text, str) and text.strip() for name, own in tenants.items() for text in (name, *own)):
        raise ValueError("must hold names and keys as text that is not empty; put numbers in quotes")
    tenants = {name: [*dict.fromkeys(map(str.strip, own))] for name, own in tenants.items()}
    if len({key for own in tenants.values() for key in own}) < sum(map(len, tenants.values())):
        raise ValueError("must not give two tenants the same key")
    return tenants


def _read_root_path(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Positive = Annotated[Integer, Field(gt=0)]
Count = Annotated[Positive, from_text(parse_count)]
ReadBudget = Annotated[Integer, from_text(parse_count), AfterValidator(_check_read_budget)]
Size = Annotated[Positive, from_text(parse_size)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str | os.PathLike) else v)]
Json = Annotated[dict[str, Any], BeforeValidator(read_object)]
Origins = Annotated[Texts, AfterValidator(_read_origins)]
BackendName = Annotated[Literal["auto", "cpu", "torch", "reference"], from_text(str.lower)]
Device = Annotated[str, from_text(str.lower), AfterValidator(_check_device)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_spell_dtype)]
Share = Annotated[float, BeforeValidator(_refuse_bool), Field(gt=0, le=1)]
RetentionName = Annotated[Literal["window", "snapkv", "dms", "none"], from_text(str.lower)]
KVCacheDtype = Annotated[Literal["auto", "int8", "k8v4", "int4"], from_text(str.lower)]
Quantization = Annotated[Literal["int8", "int4", "w8a8"], from_text(str.lower)]
Hosts = Annotated[Texts, AfterValidator(_read_hosts)]
Overrides = Annotated[Json, AfterValidator(_read_overrides)]
EventsConfig = Annotated[Json, AfterValidator(_check_events)]
Tenants = Annotated[dict[str, list[str]], BeforeValidator(_read_tenants)]
RootPath = Annotated[str, AfterValidator(_read_root_path)]
# vLLM's `hf_token=True` asks for the saved token, which is the default.
HubToken = Annotated[Text | None, BeforeValidator(lambda value: value if read_switch(value) is None else None)]
