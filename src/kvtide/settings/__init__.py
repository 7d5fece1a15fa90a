"""Every setting, declared once. Flags, KVTIDE_* variables, --config keys and LLM's keywords all come from here."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kvtide.engine.config import MAX_DRAFT, EngineConfig, SchedulingPolicy
from kvtide.settings.config_file import CONFIG_VERSION, read_config
from kvtide.settings.given import Given, flag, read_object
from kvtide.settings.translation import ONLINE_FORMATS, translate
from kvtide.settings.vllm_flags import FLAGS
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import parse_count, parse_size

__all__ = ["CONFIG_VERSION", "ServerSettings", "Settings", "flag"]

_FROM_VARIABLE, _EXPLICIT = 1, 2
_POSITION_FIELDS = ("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta")

logger = logging.getLogger(__name__)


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


def _read_root_path(path: str) -> str:
    return f"/{path.strip('/')}".rstrip("/")


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Positive = Annotated[Integer, Field(gt=0)]
Count = Annotated[Positive, _from_text(parse_count)]
Size = Annotated[Positive, _from_text(parse_size)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str | os.PathLike) else v)]
Json = Annotated[dict[str, Any], BeforeValidator(read_object)]
Origins = Annotated[Texts, AfterValidator(_read_origins)]
BackendName = Annotated[Literal["auto", "cpu", "torch", "reference"], _from_text(str.lower)]
Device = Annotated[str, _from_text(str.lower), AfterValidator(_check_device)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_spell_dtype)]
Share = Annotated[float, BeforeValidator(_refuse_bool), Field(gt=0, le=1)]
RetentionName = Annotated[Literal["window", "snapkv", "dms", "none"], _from_text(str.lower)]
KVCacheDtype = Annotated[Literal["auto", "int8", "k8v4", "int4"], _from_text(str.lower)]
Quantization = Annotated[Literal["int8", "int4", "w8a8"], _from_text(str.lower)]


class Settings(BaseModel):
    """A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True, defer_build=True
    )

    model: Text
    """A Hugging Face name (with :Q4_K_M or the like for GGUF), a folder or a GGUF file."""
    revision: Text | None = None
    """The model's branch, tag or commit."""
    tokenizer: Text | None = None
    """A Hugging Face name or a folder whose tokenizer and chat template replace the model's."""
    chat_template: Text | None = None
    """A Jinja template, or a file with one, in place of the model's."""
    default_chat_template_kwargs: Json = {}
    """Variables for the chat template, as JSON. A request's chat_template_kwargs beat them."""
    generation_config: Text = "auto"
    """Where sampling defaults come from: auto (the model), vllm (nowhere) or a folder with a generation_config.json."""
    override_generation_config: Json = {}
    """Sampling defaults, as JSON, that beat those of --generation-config."""
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    """Makes sampling repeatable, for the same requests in the same order."""
    hf_overrides: Annotated[Json, AfterValidator(_read_overrides)] = {}
    """Changes to the RoPE and the context in the model's config, as JSON."""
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
    speculate: Integer = Field(default=MAX_DRAFT, ge=0)
    """The most tokens to guess for a sequence in a step; 0 is off, and the default except on the cpu backend."""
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
    scheduling_policy: Annotated[SchedulingPolicy, _from_text(str.lower)] = EngineConfig.scheduling_policy
    """weighed puts short prompts first and sizes steps by their measured cost. fcfs goes by arrival, in full steps."""
    max_n: Positive = EngineConfig.max_n
    """The most samples of one request."""
    max_logprobs: Integer = Field(default=EngineConfig.max_logprobs, ge=0)
    """The most top logprobs for a token."""
    max_stop_strings: Integer = Field(default=EngineConfig.max_stop_strings, ge=0)
    """The most stop strings in a request."""

    _read_as: tuple[str, ...] = ()  # vLLM's flags, each with what it became
    _without_effect: tuple[str, ...] = ()
    _quantizes_only_floats: bool = False

    @classmethod
    def resolve(cls, given: Mapping[str, object], *, as_flags: bool = False) -> Self:
        """`given` beats the variables, which beat the file that `config` names. None means not given.

        vLLM's names are taken too, and one error lists all that is wrong. `as_flags` has it spell names as flags.
        """
        explicit = {name: value for name, value in given.items() if value is not None}
        config = explicit.pop("config", None) or os.environ.get("KVTIDE_CONFIG")
        merged, faults = {}, list[str]()
        if (key := os.environ.get("VLLM_API_KEY")) is not None:  # as in vLLM: one key, and any other setting beats it
            merged["api_key"] = Given(key.strip(), "VLLM_API_KEY")
        merged.update(_from_file(Path(str(config)), faults) if config else {})
        merged.update(_from_variables(cls))
        known = [*cls.model_fields, *FLAGS]
        for name, value in explicit.items():
            if name in known:
                merged[name] = Given(value, flag(name) if as_flags else name, _EXPLICIT)
            elif as_flags:
                faults.append(f"there is no flag {flag(name)}{_suggest(flag(name), [*map(flag, known)])}")
            else:
                faults.append(f"there is no setting {name!r}{_suggest(name, known)}")
        translation = translate(merged, ServerSettings.model_fields)
        faults += translation.faults
        values = {}
        for name, entry in translation.settings.items():
            if name in cls.model_fields:  # one file can serve all commands: each takes the keys that it has a use for
                values[name] = entry.value
            elif entry.precedence == _EXPLICIT:
                faults.append(f"{entry.origin} is only for `kvtide serve`; leave it out")
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            by_name = {str(fault["loc"][0]): fault for fault in reversed(error.errors())}
            faults += [cls._explain(name, by_name[name], translation.settings.get(name)) for name in reversed(by_name)]
        if len(faults) > 1:
            listed = " ".join(f"({number}) {fault}{'.' * (fault[-1] != '?')}" for number, fault in enumerate(faults, 1))
            raise KvtideError(f"{len(faults)} things stand in the way: {listed}")
        if faults:
            raise KvtideError(faults[0])
        settings._read_as, settings._without_effect = tuple(translation.changed), tuple(translation.harmless)
        asked = merged.get("quantization")
        settings._quantizes_only_floats = asked is not None and str(asked.value).lower() in ONLINE_FORMATS
        return settings

    @classmethod
    def _explain(cls, name: str, fault: Mapping[str, Any], given: Given | None) -> str:
        if given is None:
            return "no model given; name one, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder"
        if fault["type"] in ("string_too_short", "too_short"):
            return f"{given.origin} must not be empty"
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "must").split(", unable to")[0]
        return f"{given.origin} {reason}" + (f", not {given.value!r}" if cls.model_fields[name].repr else "")

    def reported(self, *without_effect: str) -> Self:
        """Logs in one line what became of vLLM's flags. The result does not repeat it."""
        idle = ", ".join((*self._without_effect, *without_effect))
        parts = [f"Taking {', '.join(self._read_as)}"] * bool(self._read_as) + [f"No effect here: {idle}"] * bool(idle)
        if parts:
            logger.warning("%s", ". ".join(parts))
        settings = self.model_copy()
        settings._read_as = settings._without_effect = ()
        return settings

    def for_quantized_model(self) -> Self:
        """vLLM's `--quantization fp8` is also the way to say that a checkpoint is quantized so."""
        return self.model_copy(update={"quantization": None}) if self._quantizes_only_floats else self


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
    allow_credentials: bool = False
    """Let pages from --allowed-origins send cookies."""
    root_path: Annotated[str, AfterValidator(_read_root_path)] = ""
    """The prefix of a proxy in front of the server. Each route answers with it and without."""
    ssl_certfile: Text | None = None
    """Serve HTTPS with this certificate chain, in PEM."""
    ssl_keyfile: Text | None = None
    """The certificate's private key, unless --ssl-certfile holds it."""
    ssl_ca_certs: Text | None = None
    """The authorities that sign clients' certificates, in PEM."""
    ssl_cert_reqs: Integer = Field(default=0, ge=0, le=2)
    """Whether clients show a certificate: 0 for no, 1 if they have one, 2 always."""
    ssl_ciphers: Text | None = None
    """The cipher suites of TLS 1.2, as OpenSSL lists them."""
    disable_fastapi_docs: bool = False
    """Do not serve /openapi.json."""
    shutdown_timeout: Annotated[Integer, Field(ge=0, le=86400)] | None = None
    """The seconds that requests in progress get after SIGTERM. By default, 20."""
    download_dir: Text | None = None
    """The folder for downloaded models, in place of HF_HUB_CACHE."""
    hf_token: Text | None = Field(default=None, repr=False)
    """The token for Hugging Face, in place of HF_TOKEN."""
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
    max_stored_response_bytes: Annotated[Integer, Field(ge=0), _from_text(parse_size)] = 256 * 2**20
    """Memory for the responses that previous_response_id can continue. 0 stores none."""
    max_json_depth: Positive = 64
    """The deepest nesting in a request body."""
    max_json_values: Count = 2**20
    """The most values in a request body, each token id being one."""


def _suggest(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, n=1, cutoff=0.75)
    return f"; did you mean {close[0]!r}?" if close else "; `kvtide serve --help` lists them"


def _from_variables(settings: type[Settings]) -> Iterator[tuple[str, Given]]:
    for name, field in settings.model_fields.items():
        variable = f"KVTIDE_{name.upper()}"
        text = os.environ.get(variable)
        # An empty secret is more likely a failed substitution than a wish for an open server: let it be refused.
        if text is None or (not text.strip() and field.repr):
            continue
        if name == "port" and text.startswith("tcp://"):  # Kubernetes sets this for a Service named kvtide
            continue
        repeats = get_origin(field.annotation) is list
        value = [part.strip() for part in text.split(",")] if repeats else text.strip()
        yield name, Given(value, variable, _FROM_VARIABLE)


def _from_file(path: Path, faults: list[str]) -> Iterator[tuple[str, Given]]:
    fields = ServerSettings.model_fields
    switches = [name for name, field in fields.items() if field.annotation is bool]
    switches += [name for name, theirs in FLAGS.items() if theirs.takes == "nothing"]
    scalars = [name for name, field in fields.items() if get_origin(field.annotation) is not dict]
    for name, entry in read_config(path, switches=switches, scalars=scalars).items():
        if name not in fields and name not in FLAGS:
            known = [other.replace("_", "-") for other in (*fields, *FLAGS)]
            advice = _suggest(name.replace("_", "-"), known)
            nesting = ", and settings do not nest" * isinstance(entry.value, dict)
            faults.append(f"{entry.origin} is not a setting{nesting}{advice}")
        elif entry.value is not None:
            yield name, entry
        elif name in fields and not fields[name].repr and name != "hf_token":
            yield name, entry._replace(value="")  # refused, as an empty variable is
