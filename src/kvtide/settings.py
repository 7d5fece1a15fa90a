"""Every setting, declared once. Flags, KVTIDE_* variables, --config keys and LLM's keywords all come from here."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_origin

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from kvtide.engine.config import EngineConfig
from kvtide.support.errors import KvtideError
from kvtide.support.files import read_text
from kvtide.support.sizes import parse_count, parse_size

CONFIG_VERSION = "1"


def _from_text(parse: Callable[[str], object]) -> BeforeValidator:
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


def _spell_dtype(name: str) -> str:
    others = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "half": "float16", "float": "float32"}
    return others.get(name.lower(), name.lower())


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Positive = Annotated[Integer, Field(gt=0)]
Count = Annotated[Positive, _from_text(parse_count)]
Size = Annotated[Positive, _from_text(parse_size)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str | os.PathLike) else v)]
Origins = Annotated[Texts, AfterValidator(_read_origins)]
BackendName = Annotated[Literal["auto", "cpu", "torch", "reference"], _from_text(str.lower)]
Device = Annotated[str, _from_text(str.lower), AfterValidator(_check_device)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], _from_text(_spell_dtype)]
Share = Annotated[float, BeforeValidator(_refuse_bool), Field(gt=0, le=1)]
RetentionName = Annotated[Literal["window", "snapkv", "dms", "none"], _from_text(str.lower)]
KVCacheDtype = Annotated[Literal["auto", "int8", "k8v4", "int4"], _from_text(str.lower)]
Quantization = Annotated[Literal["int8", "int4"], _from_text(str.lower)]


class _Given(NamedTuple):
    value: object
    origin: str  # where the user wrote it, for errors


class Settings(BaseModel):
    """A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True, defer_build=True
    )

    model: Text
    """A Hugging Face name (with :Q4_K_M or the like for GGUF), a folder or a GGUF file."""
    revision: Text | None = None
    """The model's branch, tag or commit."""
    chat_template: Text | None = None
    """A Jinja template, or a file with one, in place of the model's."""
    default_chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, as JSON. A request's chat_template_kwargs beat them."""
    quantization: Quantization | None = None
    """Quantize the weights at load. By default they stay as the checkpoint has them."""
    max_model_len: Count | None = None
    """The most tokens in a prompt and its output together. By default, the model's context."""
    backend: BackendName = "auto"
    """What computes: native kernels (cpu), PyTorch and Triton (torch), or NumPy (reference). auto prefers a GPU."""
    device: Device | None = None
    """Where the torch backend computes: cuda, cuda:N or cpu. By default, a GPU if there is one."""
    dtype: Dtype = "auto"
    """What the torch backend computes in. auto is 16-bit on a GPU, and float32 on a CPU."""
    gpu_memory_utilization: Share | None = None
    """The share of the GPU's memory that the weights, the steps and the pool may take. By default, 0.9."""
    threads: Annotated[Positive, Field(le=1024)] | None = None
    """Compute threads. By default, one for each physical core within the affinity and the cgroup quota."""
    speculate: Integer = Field(default=EngineConfig.speculate, ge=0)
    """Draft this many tokens a step by prompt lookup."""
    profile: Text | None = None
    """Write a timeline of steps and transfers to this file, for Perfetto."""
    kv_cache_dtype: KVCacheDtype = "auto"
    """The KV pool's format. auto is 16-bit; the others are smaller and faster, and change answers a little."""
    kv_cache_memory_bytes: Size | None = None
    """The KV pool's size, such as 2GiB. By default it follows free memory."""
    enable_prefix_caching: bool = True
    """Reuse the blocks of earlier requests that began with the same tokens."""
    kv_tier: Texts = Field(default=[], repr=False)
    """Keep blocks beyond the pool: a folder, memory://, redis://HOST or s3://BUCKET. Repeats, fastest first."""
    kv_warming: bool = True
    """While idle, load from the tiers the blocks that are likely to be asked for."""
    kv_overflow: Text | None = None
    """A folder on a fast disk. A context longer than the pool keeps its older blocks there, with the same results."""
    kv_overflow_bytes: Size | None = None
    """The most that the overflow may take, such as 20GiB. By default, one whole context."""
    kv_retention: RetentionName | None = None
    """Drop rows of each sequence to stay within --kv-budget: window, snapkv or dms. This changes answers."""
    kv_budget: Count | None = None
    """The most rows that a sequence keeps under --kv-retention, on average over its heads."""
    kv_gates: Text | None = None
    """A file of `kvtide train-dms`. By default, those trained or shipped for the model."""
    max_num_seqs: Positive = EngineConfig.max_num_seqs
    """The most sequences that run at once."""
    max_num_batched_tokens: Count = EngineConfig.max_num_batched_tokens
    """The most tokens in a step. Longer prompts are computed in chunks."""
    max_n: Positive = EngineConfig.max_n
    """The most samples of one request."""
    max_logprobs: Integer = Field(default=EngineConfig.max_logprobs, ge=0)
    """The most top logprobs for a token."""
    max_stop_strings: Integer = Field(default=EngineConfig.max_stop_strings, ge=0)
    """The most stop strings in a request."""

    @classmethod
    def resolve(cls, given: Mapping[str, object], *, as_flags: bool = False) -> Self:
        """`given` beats the variables, which beat the file that `config` names. None means not given.

        `as_flags` has errors spell the given names as flags.
        """
        explicit = {name: value for name, value in given.items() if value is not None}
        config = explicit.pop("config", None) or os.environ.get("KVTIDE_CONFIG")
        for name in explicit.keys() - cls.model_fields.keys():
            raise KvtideError(f"there is no setting {name!r}{_suggest(name, cls.model_fields)}")
        merged = {}
        if (key := os.environ.get("VLLM_API_KEY")) is not None:  # as in vLLM: one key, and any other setting beats it
            merged["api_key"] = _Given(key.strip(), "VLLM_API_KEY")
        merged.update(_from_file(Path(str(config))) if config else {})
        merged.update(_from_variables(cls))
        merged.update({name: _Given(value, flag(name) if as_flags else name) for name, value in explicit.items()})
        if "model" not in merged:
            raise KvtideError("no model given; name one, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder")
        try:
            # One file can serve all commands: each takes the keys that it has a use for.
            return cls.model_validate({name: merged[name].value for name in merged.keys() & cls.model_fields.keys()})
        except ValidationError as error:
            fault = error.errors()[0]
        name = str(fault["loc"][0])
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "must").split(", unable to")[0]
        if fault["type"] in ("string_too_short", "too_short"):
            raise KvtideError(f"{merged[name].origin} must not be empty")
        shown = f", not {merged[name].value!r}" if cls.model_fields[name].repr else ""
        raise KvtideError(f"{merged[name].origin} {reason}{shown}")


class ServerSettings(Settings):
    host: Text = "127.0.0.1"
    """The address to listen on; 0.0.0.0 for all."""
    port: Integer = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 for any free one."""
    api_key: Texts = Field(default=[], repr=False)
    """Require this key. Repeats; each key is a tenant. By default, VLLM_API_KEY."""
    served_model_name: Texts = []
    """The name that clients use for the model, in place of MODEL. Repeats."""
    request_log: Annotated[Literal["text", "json", "off"], _from_text(str.lower)] = "text"
    """The form of each request's line on standard error. It never holds a prompt."""
    allowed_origins: Origins = []
    """Let pages from this origin, such as https://chat.example.com, call the server; * for any. Repeats."""
    allowed_hosts: Annotated[Texts, AfterValidator(_read_hosts)] = []
    """A further Host that a server without a key answers to on loopback, such as a proxy's name. Repeats."""
    replicas: Positive | None = None
    """Run this many engines on Ray Serve, behind one address."""
    ray_address: Text | None = None
    """The Ray cluster for the replicas, as HOST:PORT or auto. By default, a private one on this machine."""
    max_waiting_requests: Positive = EngineConfig.max_waiting_requests
    """The most samples in the server's queue; more get status 429."""
    max_request_tokens: Count = 2**21
    """The most prompt tokens in a request, counted once for each sample."""
    max_request_logprobs: Count = 2**23
    """The most logprobs that a reply holds at once, over all its samples."""
    max_body_bytes: Size = 32 * 2**20
    """The largest request body."""
    max_json_depth: Positive = 64
    """The deepest nesting in a request body."""
    max_json_values: Count = 2**20
    """The most values in a request body, each token id being one."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _suggest(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]!r}?" if close else "; `kvtide serve --help` lists them"


def _from_variables(settings: type[Settings]) -> Iterator[tuple[str, _Given]]:
    for name, field in settings.model_fields.items():
        variable = f"KVTIDE_{name.upper()}"
        text = os.environ.get(variable)
        # An empty secret is more likely a failed substitution than a wish for an open server: let it be refused.
        if text is None or (not text.strip() and field.repr):
            continue
        if name == "port" and text.startswith("tcp://"):  # Kubernetes sets this for a Service named kvtide
            continue
        repeats = get_origin(field.annotation) is list
        yield name, _Given([part.strip() for part in text.split(",")] if repeats else text.strip(), variable)


def _from_file(path: Path) -> Iterator[tuple[str, _Given]]:
    """Values stay text, or YAML would read the revision 0123 as the number 83."""
    fields = ServerSettings.model_fields
    lines: dict[str, int] = {}
    # The version first, since another may have other keys.
    for key, node in sorted(_read_yaml(path), key=lambda entry: str(entry[0].value).lower() != "version"):
        line = key.start_mark.line + 1
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in (key, *items)):
            raise KvtideError(f"{path}, line {line}: settings do not nest; write `name: value` lines")
        values = [None if item.tag.endswith(":null") else item.value for item in items]
        value = values if isinstance(node, yaml.SequenceNode) else values[0]
        name, origin = key.value.strip().lower().lstrip("-").replace("-", "_"), f"{path}, line {line}: {key.value}"
        if name.startswith("no_") and name[3:] in fields and fields[name[3:]].annotation is bool:
            name = name[3:]
            with suppress(ValidationError):  # refused later, by name, with the other values
                value = not TypeAdapter(bool).validate_python(value)
        if name in lines:
            raise KvtideError(f"{origin} is already set on line {lines[name]}; keep one of them")
        lines[name] = line
        if name == "version":
            if value != CONFIG_VERSION:
                raise KvtideError(f"{path} has version {value!r}, but this kvtide reads version {CONFIG_VERSION}")
        elif name not in fields:
            known = [flag(name).lstrip("-") for name in fields]
            raise KvtideError(f"{origin} is not a setting{_suggest(name.replace('_', '-'), known)}")
        elif value is not None or not fields[name].repr:
            yield name, _Given("" if value is None else value, origin)


def _read_yaml(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    text = re.sub(r"(?m)^([\w-]+):\xa0", r"\1: ", read_text(path))  # a no-break space, pasted from a web page
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, and a problem may quote a word of it: either may be a key.
        problem = re.sub(r" '[\w!-][^' ]+'", "", error.problem or "")
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise KvtideError(f"{path}{line}: not valid YAML ({problem})") from None
    except yaml.YAMLError:
        raise KvtideError(f"{path} holds control characters; save it as plain text") from None
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise KvtideError(f"{path} must hold lines such as `max-model-len: 4096`")
    return list(root.value)
