"""The sampling parameters of a request that names none: the checkpoint's, unless the settings say otherwise."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvtide.models.checkpoints.gguf.config import read_metadata
from kvtide.models.checkpoints.gguf.file import is_gguf
from kvtide.sampling_params import SamplingParams
from kvtide.settings import Settings
from kvtide.support.errors import InvalidRequestError, KvtideError
from kvtide.support.files import read_json

_FILE = "generation_config.json"
_SAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_NAMES = {name: name for name in _SAME} | {"max_new_tokens": "max_tokens"}
_GGUF_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplingDefaults:
    values: Mapping[str, Any] = field(default_factory=dict)  # by the names of SamplingParams' fields
    max_tokens: int | None = None  # the operator's limit on every reply

    def params(self, **given: Any) -> SamplingParams:
        """None means not given, and a `max_tokens` that nobody gives runs to the end of the context."""
        values = {**self.values, **{name: value for name, value in given.items() if value is not None}}
        limits = [limit for limit in (values.get("max_tokens"), self.max_tokens) if limit is not None]
        values["max_tokens"] = min(limits, default=None)
        return SamplingParams(**values)


def read_sampling_defaults(settings: Settings, model: Path) -> SamplingDefaults:
    """As in vLLM, a model's `max_new_tokens` is a default, and the operator's is a limit."""
    source, override = settings.generation_config, settings.override_generation_config
    values = read_override(settings)
    if unused := [key for key in override if key not in _NAMES]:
        logger.warning("--override-generation-config takes %s; no effect: %s", ", ".join(_NAMES), ", ".join(unused))
    limit = values.get("max_tokens")
    if source.lower() != "vllm":
        is_own = source.lower() == "auto"
        path = model if is_own and is_gguf(model) else (model if is_own else Path(source)) / _FILE
        stored = {key: value for key, value in _read(path, is_own).items() if key not in override}
        values = _checked(stored, str(path), "correct the file, or pass it over with --generation-config vllm") | values
        limit = limit if is_own else values.get("max_tokens")
    return SamplingDefaults(values, limit)


def read_override(settings: Settings) -> dict[str, Any]:
    if settings.override_generation_config.get("skip_special_tokens") is False:
        raise KvtideError("--override-generation-config cannot show special tokens; leave out skip_special_tokens")
    return _checked(settings.override_generation_config, "--override-generation-config", "correct it")


def check_generation_config(settings: Settings) -> None:
    if settings.generation_config.lower() not in ("auto", "vllm"):
        _read(Path(settings.generation_config) / _FILE, is_own=False)


def _read(path: Path, is_own: bool) -> Mapping[str, Any]:
    if path.name != _FILE:
        fields = read_metadata(path).fields
        return {name: fields.get(f"general.sampling.{key}") for key, name in _GGUF_NAMES.items()}
    if path.is_file():
        return read_json(path)
    if not is_own:
        raise KvtideError(f"there is no {path}; --generation-config must be auto, vllm or a folder with that file")
    return {}


def _checked(config: Mapping[str, Any], origin: str, advice: str) -> dict[str, Any]:
    values = {name: config[key] for key, name in _NAMES.items() if config.get(key) is not None}
    for name in ("top_k", "max_tokens"):
        if isinstance(values.get(name), float) and values[name].is_integer():
            values[name] = int(values[name])
    try:
        SamplingParams(**values)
    except InvalidRequestError as error:
        raise KvtideError(f"{origin}: {error}; {advice}") from None
    return values
