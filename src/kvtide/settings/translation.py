"""Turns what a launch line for vLLM asks for into settings, and finds what has no effect or cannot be done."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvtide.settings.given import Given, flag, read_object, read_switch
from kvtide.settings.vllm_flags import FLAGS

Values = Mapping[str, Any]

# These name the format that a checkpoint has, which kvtide reads from the checkpoint.
_STORED_FORMATS = re.compile(
    r"(auto[_-])?(awq|gptq|round)\w*|compressed[_-]tensors|gguf|\w*fp4|modelopt\w*|marlin|moe_wna16|quark"
)
# These name that too, but have vLLM quantize a checkpoint of floats.
ONLINE_FORMATS = {"fp8": "int8", "bitsandbytes": "int4"}
_POOL_FORMATS = {
    r"b?float16": "auto",
    r"fp8(_e4m3|_e5m2|_inc|_ds_mla|_per_token_head)?|int8_per_token_head": "int8",
    r"turboquant_k8v4": "k8v4",
    r"int4_per_token_head|nvfp4|turboquant_4bit_nc": "int4",
}
_UNSET = {
    "device": ("auto",),
    "kv_events_config": ("none", ""),
    "max_model_len": ("auto", "-1"),
    "quantization": ("none",),
}
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_SUFFIX_DEPTH = 24  # vLLM's default
_HEAD_BYTES = 2**16  # the server's own bound on a request's head is no looser than this


@dataclass
class Translation:
    settings: dict[str, Given]
    changed: list[str] = field(default_factory=list)  # what was read as something else
    harmless: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def translate(given: Mapping[str, Given], settings: Collection[str]) -> Translation:
    """`settings` are the names that stand for themselves. Any other name must be in `FLAGS`."""
    result = Translation({name: entry for name, entry in given.items() if name in settings})
    refused: dict[str, list[str]] = {}
    for name, entry in given.items():
        values = {other: each.value for other, each in {**given, **result.settings}.items()}
        try:
            if name in settings:
                _respell(name, entry, result)
            elif FLAGS[name].kind == "harmless" or _is_empty(entry.value):
                result.harmless.append(flag(name))
            elif FLAGS[name].kind == "translated":
                _apply(name, entry, _TRANSLATIONS[name](entry.value, values), result)
            elif _asks_for_nothing(name, entry.value, values):
                result.harmless.append(flag(name))
            else:
                # Other values may be long, or hold a password.
                shown = f" {entry.value}" if FLAGS[name].neutral else ""
                refused.setdefault(FLAGS[name].note, []).append(entry.origin + shown)
        except ValueError as error:
            result.faults.append(f"{entry.origin} {error}")
    for advice, origins in refused.items():
        result.faults.append(f"{' and '.join(origins)} cannot be served; {advice}")
    return result


def _apply(name: str, entry: Given, changes: Values, result: Translation) -> None:
    applied = []
    for setting, value in changes.items():
        rival = result.settings.get(setting)
        if not rival or rival.precedence <= entry.precedence or isinstance(value, list | dict):  # those include it
            result.settings[setting] = entry._replace(value=value)
            applied.append(flag(setting))
    if applied:
        result.changed.append(f"{flag(name)} as {' '.join(applied)}")
    else:
        result.harmless.append(flag(name))


def _respell(name: str, entry: Given, result: Translation) -> None:
    """vLLM's values for a setting that both have."""
    text = str(entry.value).lower()
    if text in _UNSET.get(name, ()):
        del result.settings[name]
    elif name == "max_logprobs" and text == "-1":
        result.settings[name] = entry._replace(value=2**31 - 1)
    elif name == "quantization" and _STORED_FORMATS.fullmatch(text):
        del result.settings[name]
        result.harmless.append(f"--quantization {text}")
    elif name == "quantization" and text in ONLINE_FORMATS:
        result.settings[name] = entry._replace(value=ONLINE_FORMATS[text])
        result.changed.append(f"--quantization {text} as {ONLINE_FORMATS[text]}, unless the model is quantized")
    elif name == "kv_cache_dtype":
        for ours in (ours for theirs, ours in _POOL_FORMATS.items() if re.fullmatch(theirs, text)):
            result.settings[name] = entry._replace(value=ours)
            result.changed.append(f"--kv-cache-dtype {text} as {ours}")


def _is_empty(value: object) -> bool:
    return value is None or value in ("", "None", "{}", [], {})


def _asks_for_nothing(name: str, value: object, values: Values) -> bool:
    if name in _IS_NEUTRAL:
        return _IS_NEUTRAL[name](value, values)
    if FLAGS[name].takes == "nothing":
        return read_switch(value) is False
    return str(value).strip("[]'\" ").lower() in FLAGS[name].neutral  # a list of one, too


def _number(value: object, kind: type[int] | type[float] = int) -> float:
    try:
        return kind(str(value))
    except ValueError:
        raise ValueError(f"must be a {'whole ' * (kind is int)}number, not {value!r}") from None


def _speculation(value: object, _: Values) -> Values:
    """A draft model changes no answer, so a line that names one starts without it."""
    config = read_object(value)
    method = str(config.get("method") or config.get("model")).strip("[]")
    if method not in ("ngram", "ngram_gpu", "suffix"):
        return {}
    depth = config.get("suffix_decoding_max_tree_depth", _SUFFIX_DEPTH) if method == "suffix" else None
    if (count := config.get("num_speculative_tokens") or depth) is None:
        raise ValueError("must have num_speculative_tokens")
    return {"speculate": count}


def _draft_length(value: object, values: Values) -> Values:
    model = values.get("spec_model") or values.get("speculative_model")
    return _speculation({"method": values.get("spec_method"), "model": model, "num_speculative_tokens": value}, values)


def _memory_tier(value: object, values: Values) -> Values:
    if not 0 <= (size := _number(value, float)) < 2**20:
        raise ValueError(f"must be a number of GiB, not {value!r}")
    tiers = values.get("kv_tier") or []
    slower = tiers if isinstance(tiers, list | tuple) else [tiers]
    return {"kv_tier": [f"memory://?size={int(size * 2**30)}", *slower]} if size else {}


def _role(value: object, _: Values) -> Values:
    """The shared tier stands in for the connector."""
    if (role := str(read_object(value).get("kv_role"))) not in _ROLES:
        raise ValueError(f"must have a kv_role of {' or '.join(_ROLES)}")
    return {"kv_role": _ROLES[role]}


def _overriding(values: Values, **fields: object) -> Values:
    return {"hf_overrides": read_object(values.get("hf_overrides") or {}) | fields}


_TRANSLATIONS: dict[str, Callable[[object, Values], Values]] = {
    "data_parallel_size": lambda value, _: {} if _number(value) == 1 else {"replicas": value},
    "device_memory_utilization": lambda value, _: {"gpu_memory_utilization": value},
    "kv_offloading_size": _memory_tier,
    "kv_transfer_config": _role,
    "max_num_active_seqs": lambda value, _: {"max_num_seqs": value},
    "max_num_queued_reqs": lambda value, _: {"max_waiting_requests": value},
    "num_speculative_tokens": _draft_length,
    "rope_scaling": lambda value, values: _overriding(values, rope_scaling=read_object(value)),
    "rope_theta": lambda value, values: _overriding(values, rope_theta=_number(value, float)),
    "spec_tokens": _draft_length,
    "speculative_config": _speculation,
}

_IS_NEUTRAL: dict[str, Callable[[object, Values], bool]] = {
    "attention_config": lambda value, _: not read_object(value).get("use_non_causal"),
    "data_parallel_size_local": lambda value, values: str(value) == str(values.get("data_parallel_size", 1)),
    "h11_max_incomplete_event_size": lambda value, _: _number(value) >= _HEAD_BYTES,
    # Tags alone only repeat what the template says. A phrase would be written into the reply.
    "reasoning_config": lambda value, _: all(
        key.startswith("reasoning_parser") or re.fullmatch(r"\s*[<\[]\S+\s*", str(text))
        for key, text in read_object(value).items()
    ),
    "structured_outputs_config": lambda value, _: all(
        key in ("backend", "disable_fallback", "reasoning_parser", "reasoning_parser_plugin") or not wanted
        for key, wanted in read_object(value).items()
    ),
    "tokenizer_revision": lambda value, values: (
        value == (values.get("revision") or "main") and values.get("tokenizer") in (None, values.get("model"))
    ),
}
