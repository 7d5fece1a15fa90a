"""Every setting, declared once. Flags, KVTIDE_* variables, --config keys and LLM's keywords all come from here."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvtide.engine.config import MAX_DRAFT, EngineConfig, SchedulingPolicy
from kvtide.settings.given import Given, flag
from kvtide.settings.sources import EXPLICIT, gather
from kvtide.settings.translation import ONLINE_FORMATS, translate
from kvtide.settings.values import (
    BackendName,
    Count,
    Device,
    Dtype,
    EventsConfig,
    Hosts,
    HubToken,
    Integer,
    Json,
    KVCacheDtype,
    Origins,
    Overrides,
    Positive,
    Quantization,
    ReadBudget,
    RetentionName,
    RootPath,
    Share,
    Size,
    Tenants,
    Text,
    Texts,
    from_text,
)
from kvtide.support.errors import KvtideError
from kvtide.support.sizes import parse_size

Check = Callable[[Any], object]  # of settings; it raises KvtideError
_IDLE_WITHOUT_A_SERVER = ("served_model_name", "shutdown_timeout")  # vLLM's LLM takes them

logger = logging.getLogger(__name__)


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
    hf_overrides: Overrides = {}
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
    """The most tokens to guess for a sequence in a step; 0 is off, and the default for reference and torch on a CPU."""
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
    kv_read_budget: ReadBudget | None = None
    """Keep every row, but have each KV head read only about this many for a generated token. This changes answers."""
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
    scheduling_policy: Annotated[SchedulingPolicy, from_text(str.lower)] = EngineConfig.scheduling_policy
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
    def resolve(cls, given: Mapping[str, object], *, as_flags: bool = False, checks: Iterable[Check] = ()) -> Self:
        """`given` beats the variables, which beat the file that `config` names. None means not given.

        vLLM's names are taken too, and one error lists all that is wrong: with it, each value that is a KvtideError,
        and what each of `checks` raises for the settings that are valid. `as_flags` has it spell names as flags.
        """
        merged, faults = gather(given, cls.model_fields, ServerSettings.model_fields, as_flags)
        translation = translate(merged, ServerSettings.model_fields)
        faults += translation.faults
        values = {}
        for name, entry in translation.settings.items():
            if name in cls.model_fields:  # one file can serve all commands: each takes the keys that it has a use for
                values[name] = entry.value
            elif entry.precedence == EXPLICIT and name in _IDLE_WITHOUT_A_SERVER:
                translation.harmless.append(flag(name))
            elif entry.precedence == EXPLICIT:
                faults.append(f"{entry.origin} is only for `kvtide serve`; leave it out")
        try:
            settings = cls.model_validate(values)
        except ValidationError as error:
            by_name = {str(fault["loc"][0]): fault for fault in reversed(error.errors())}
            faults += [cls._explain(name, by_name[name], translation.settings.get(name)) for name in reversed(by_name)]
            settings = cls.model_validate(
                {"model": "unknown"} | {name: values[name] for name in values.keys() - by_name}
            )
        for check in checks:
            try:
                check(settings)
            except KvtideError as error:
                faults.append(str(error))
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


class LibrarySettings(Settings):
    """With those of the server's that vLLM's `LLM` takes too."""

    download_dir: Text | None = None
    hf_token: HubToken = Field(default=None, repr=False)


class ServerSettings(Settings):
    host: Text = "127.0.0.1"
    """The address to listen on; 0.0.0.0 for all."""
    port: Integer = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 for any free one."""
    api_key: Texts = Field(default=[], repr=False)
    """Require this key. Repeats; each key is a tenant. By default, VLLM_API_KEY."""
    tenants: Tenants = Field(default={}, repr=False)
    """Names, each with its key or a list of keys. A named tenant keeps its cache when its keys change."""
    served_model_name: Texts = []
    """The name that clients use for the model, in place of MODEL. Repeats."""
    request_log: Annotated[Literal["text", "json", "off"], from_text(str.lower)] = "text"
    """The form of each request's line on standard error. It never holds a prompt."""
    allowed_origins: Origins = []
    """Let pages from this origin, such as https://chat.example.com, call the server; * for any. Repeats."""
    allowed_hosts: Hosts = []
    """A further Host that a server without a key answers to on loopback, such as a proxy's name. Repeats."""
    allow_credentials: bool = False
    """Let pages from --allowed-origins send cookies."""
    root_path: RootPath = ""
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
    hf_token: HubToken = Field(default=None, repr=False)
    """The token for Hugging Face, in place of HF_TOKEN."""
    replicas: Positive | None = None
    """Run this many engines on Ray Serve, behind one address."""
    prefill_replicas: Positive | None = None
    """Beside the replicas, run this many that only compute long prompts, and hand them over through --kv-tier."""
    min_split_tokens: Count = 512
    """The fewest uncached tokens for which a prompt goes to one of --prefill-replicas."""
    kv_role: Annotated[Literal["prefill", "decode", "both"], from_text(str.lower)] | None = None
    """The server's part when a router sends prompts and replies to different servers, which share --kv-tier."""
    ray_address: Text | None = None
    """The Ray cluster for the replicas, as HOST:PORT or auto. By default, a private one on this machine."""
    kv_events_config: EventsConfig = {}
    """Tell cache-aware routers what the pool holds, in vLLM's KV events, as JSON. The events carry prompts."""
    max_waiting_requests: Positive = EngineConfig.max_waiting_requests
    """The most samples in the server's queue; more get status 429."""
    max_request_tokens: Count = 2**21
    """The most prompt tokens in a request, counted once for each sample."""
    max_request_logprobs: Count = 2**23
    """The most logprobs that a reply holds at once, over all its samples."""
    max_body_bytes: Size = 32 * 2**20
    """The largest request body."""
    max_stored_response_bytes: Annotated[Integer, Field(ge=0), from_text(parse_size)] = 256 * 2**20
    """Memory for the responses that previous_response_id can continue. 0 stores none."""
    max_json_depth: Positive = 64
    """The deepest nesting in a request body."""
    max_json_values: Count = 2**20
    """The most values in a request body, each token id being one."""

    @property
    def tenant_names(self) -> dict[str, str | None]:
        """By API key. None for a key that is a tenant of its own."""
        named = {key: name for name, own in self.tenants.items() for key in own}
        return {**dict.fromkeys(self.api_key), **named}

    @property
    def num_engines(self) -> int:
        return (self.replicas or 1) + (self.prefill_replicas or 0)

    @property
    def num_tenants(self) -> int:
        return len(self.tenants) + sum(name is None for name in self.tenant_names.values())
