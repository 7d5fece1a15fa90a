"""Gathers what the file, the variables and the flags or keywords say."""

import os
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import get_origin

from pydantic.fields import FieldInfo

from kvtide.settings.config_file import read_config
from kvtide.settings.given import Given, flag
from kvtide.settings.vllm_flags import FLAGS
from kvtide.support.errors import KvtideError

Fields = Mapping[str, FieldInfo]
FROM_VARIABLE, EXPLICIT = 1, 2


def gather(
    given: Mapping[str, object], own: Fields, every: Fields, as_flags: bool
) -> tuple[dict[str, Given], list[str]]:
    """The values by name, and the faults. `own` are the settings of this command, and `every` those of all."""
    explicit = {name: value for name, value in given.items() if value is not None}
    config = explicit.pop("config", None) or os.environ.get("KVTIDE_CONFIG")
    merged, faults = {}, list[str]()
    if (key := os.environ.get("VLLM_API_KEY")) is not None:  # as in vLLM: one key, and any other setting beats it
        merged["api_key"] = Given(key.strip(), "VLLM_API_KEY")
    try:
        merged.update(_from_file(Path(str(config)), every, faults) if config else {})
    except KvtideError as error:
        faults.append(str(error))
        merged["model"] = Given("unknown", str(config))  # the file may well name one
    merged.update(_from_variables(own))
    known = [*every, *FLAGS]
    for name, value in explicit.items():
        if isinstance(value, KvtideError):
            faults.append(str(value))
        elif name in known:
            merged[name] = Given(value, flag(name) if as_flags else name, EXPLICIT)
        elif as_flags:
            faults.append(f"there is no flag {flag(name)}{_suggest(flag(name), [*map(flag, known)])}")
        else:
            faults.append(f"there is no setting {name!r}{_suggest(name, known)}")
    if "api_key" in merged and merged["api_key"].value in ([], ()):  # a list of keys that a script failed to fill
        merged["api_key"] = merged["api_key"]._replace(value="")
    return merged, faults


def _suggest(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, n=1, cutoff=0.75)
    return f"; did you mean {close[0]!r}?" if close else "; `kvtide serve --help` lists them"


def _guards_the_server(name: str, fields: Fields) -> bool:
    """Such a secret is refused if empty: that is more likely a failed substitution than a wish for an open server."""
    return name in fields and not fields[name].repr and name != "hf_token"


def _from_variables(fields: Fields) -> Iterator[tuple[str, Given]]:
    for name, field in fields.items():
        variable = f"KVTIDE_{name.upper()}"
        text = os.environ.get(variable)
        if text is None or not (text.strip() or _guards_the_server(name, fields)):
            continue
        if name == "port" and text.startswith("tcp://"):  # Kubernetes sets this for a Service named kvtide
            continue
        repeats = get_origin(field.annotation) is list
        value = [part.strip() for part in text.split(",")] if repeats else text.strip()
        yield name, Given(value, variable, FROM_VARIABLE)


def _from_file(path: Path, fields: Fields, faults: list[str]) -> Iterator[tuple[str, Given]]:
    switches = [name for name, field in fields.items() if field.annotation is bool]
    switches += [name for name, theirs in FLAGS.items() if theirs.takes == "nothing"]
    scalars = [name for name, field in fields.items() if get_origin(field.annotation) is not dict]
    for name, entry in read_config(path, faults, switches=switches, scalars=scalars).items():
        if name not in fields and name not in FLAGS:
            known = [other.replace("_", "-") for other in (*fields, *FLAGS)]
            advice = _suggest(name.replace("_", "-"), known)
            nesting = ", and settings do not nest" * isinstance(entry.value, dict)
            faults.append(f"{entry.origin} is not a setting{nesting}{advice}")
        elif entry.value is not None:
            yield name, entry
        elif _guards_the_server(name, fields):
            yield name, entry._replace(value="")
