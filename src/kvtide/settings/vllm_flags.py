"""The flags of `vllm serve` that are not settings of kvtide's: those of 0.36, and those dropped since 0.6.

`name` is a switch, `name=` takes a value, and `name=...` takes several. `name=a|b` lists the values that ask for
nothing. A switch that is off asks for nothing.
"""

from typing import Literal, NamedTuple

Kind = Literal["translated", "harmless", "refused"]

SHORT_FORMS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dc": "diffusion_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-dpa": "data_parallel_address",
    "-dpb": "data_parallel_backend",
    "-dpe": "data_parallel_external_lb",
    "-dph": "data_parallel_hybrid_lb",
    "-dpl": "data_parallel_size_local",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dpn": "data_parallel_rank",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-O": "optimization_level",
    "-pcp": "prefill_context_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-spec-draft-tp": "speculative_draft_tensor_parallel_size",
    "-tp": "tensor_parallel_size",
}

# translation.py has a function for each.
_TRANSLATED = """
    data-parallel-size= device-memory-utilization= kv-offloading-size= kv-transfer-config= max-num-active-seqs=
    max-num-queued-reqs= num-speculative-tokens= rope-scaling= rope-theta= spec-tokens= speculative-config=
"""

# By topic. Kernels and their rounding count as changing no answer, as kvtide's own backends do.
_HARMLESS = {
    "Tools and reasoning: the format comes from the chat template": """
        chat-template-content-format= cohere-is-reasoning-model enable-auto-tool-choice enable-reasoning
        guided-decoding-backend= guided-decoding-disable-fallback reasoning-parser= reasoning-parser-plugin=
        tool-call-parser= tool-parser-plugin=
    """,
    "Loading: no code of a checkpoint's is ever run": """
        allow-deprecated-quantization code-revision= fail-on-environ-validation ignore-patterns=...
        max-parallel-loading-workers= model-loader-extra-config= pt-load-map-location= release-weight-page-cache
        safetensors-load-strategy= safetensors-prefetch-block-size= safetensors-prefetch-num-threads=
        shuffle-safetensors-files trust-remote-code use-tqdm-on-load
    """,
    "Compilation and kernels": """
        additional-config= attention-backend= calculate-kv-scales compilation-config= cuda-graph-sizes=...
        cudagraph-capture-sizes=... disable-cascade-attn enable-cumem-allocator enable-flash-late-interaction
        enable-flashinfer-autotune enable-mamba-cache-stochastic-rounding enforce-eager engram-config=
        gdn-prefill-backend= ir-op-priority= kda-decode-backend= kda-prefill-backend= kernel-config= linear-backend=
        mamba-backend= mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssu-algorithm=
        max-cudagraph-capture-size= max-seq-len-to-capture= moe-backend= monokernel optimization-level=
        override-neuron-config= performance-mode= quantization-param-path= replayssm-buffer-len=
        sparse-indexer-topk-backend= use-fp64-gumbel use-replayssm
    """,
    "The cache's layout": """
        block-size= disable-hybrid-kv-cache-manager enable-extensible-kv-cache enable-mamba-shared-prefix-checkpoint
        kv-offloading-backend= kv-sharing-fast-prefill mamba-block-size= mamba-cache-mode= num-gpu-blocks-override=
        prefix-cache-retention-interval= prefix-caching-hash-algo= prefix-match-unit= swa-bounded-replay swap-space=
        use-v2-block-manager
    """,
    "Offloaded weights: a model that does not fit its device is refused": """
        cpu-offload-gb= cpu-offload-params=... offload-backend= offload-group-size= offload-num-in-group=
        offload-params=... offload-prefetch-step=
    """,
    "Scheduling: prompts are always chunked, and `priority` always counts": """
        async-scheduling async-scheduling-depth= cache-aware-admission-threshold= cache-aware-admission-window=
        disable-async-output-proc enable-chunked-prefill enable-prefill-hold long-prefill-token-threshold=
        long-prefill-token-threshold-adaptive max-async-kv-loads-per-step= max-long-partial-prefills=
        max-num-inflight-kv-loads= max-num-partial-prefills= max-num-scheduled-tokens= multi-step-stream-outputs
        num-lookahead-slots= num-scheduler-steps= preemption-mode= prefill-hold-max-wait= prefill-hold-ttft-weight=
        prefill-schedule-interval= scheduler-delay-factor= scheduler-reserve-full-isl
        stream-interval= watermark=
    """,
    "How drafts are made: kvtide takes them from earlier text": """
        disable-logprobs-during-spec-decoding ngram-prompt-lookup-max= ngram-prompt-lookup-min= spec-method= spec-model=
        speculative-disable-by-batch-size= speculative-disable-mqa-scorer speculative-draft-tensor-parallel-size=
        speculative-max-model-len= speculative-model= speculative-model-quantization=
        typical-acceptance-sampler-posterior-alpha= typical-acceptance-sampler-posterior-threshold=
    """,
    "How processes and devices work together": """
        all2all-backend= all2all-timeout-seconds= api-server-count= cp-kv-cache-interleave-size=
        cpu-distributed-timeout-seconds= data-parallel-address= data-parallel-backend=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port= data-parallel-supervisor-port=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= dcp-comm-backend=
        dcp-kv-cache-interleave-size= dcp-q-replicate disable-custom-all-reduce disable-frontend-multiprocessing
        disable-nccl-for-dp-synchronization distributed-executor-backend= distributed-timeout-seconds=
        dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-sync-interval= elastic-ep-max-dp-size= enable-batch-sharded-sampling enable-dbo enable-ep-weight-filter
        enable-eplb enable-expert-parallel enable-hc-sp enable-shm-tensor-arena endpoint-plugin-stop-timeout=
        eplb-config= eplb-log-balancedness eplb-step-interval= eplb-window-size= expert-placement-strategy=
        fault-tolerance-config= master-addr= master-port= num-redundant-experts= numa-bind numa-bind-cpus=...
        numa-bind-nodes=... pp-microbatch-min-tokens= renderer-num-workers= tokenizer-pool-extra-config=
        tokenizer-pool-size= tokenizer-pool-type= ubatch-size= worker-use-ray
    """,
    "Pictures, sound and video: kvtide reads text, and fetches nothing": """
        allowed-local-media-path= allowed-media-domains=... disable-chunked-mm-input disable-mm-preprocessor-cache
        ec-manager-config= enable-multimodal-encoder-data-parallel encoder-cache-size= interleave-mm-strings
        language-model-only limit-mm-per-prompt= media-io-kwargs= mm-device-do-normalize mm-encoder-attn-backend=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode= mm-hasher-algorithm=
        mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-processor-kwargs=
        mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb= mm-tensor-ipc= skip-mm-profiling
        trust-request-mm-kwargs video-pruning-method= video-pruning-rate=
    """,
    "Details of adapters and of sleep mode, which do nothing alone": """
        enable-lora-bias enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-nccl-comm-suspend enable-tower-connector-lora fully-sharded-loras long-lora-scaling-factors=...
        lora-dtype= lora-extra-vocab-size= lora-split-k-reduction= lora-target-modules=... max-cpu-loras=
        max-expert-lora-rank= max-lora-cls-labels= max-lora-rank= max-loras= max-prompt-adapter-token=
        max-prompt-adapters= sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=...
        specialize-active-lora
    """,
    "Logs, metrics and traces: no log of kvtide's holds a prompt": """
        aggregate-engine-logging collect-detailed-traces=... cudagraph-metrics custom-histogram-buckets=
        disable-access-log-for-endpoints= disable-log-requests disable-log-stats disable-uvicorn-access-log
        enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs enable-log-requests
        enable-logging-iteration-details enable-mfu-metrics enable-offline-docs enable-per-request-metrics
        enable-request-id-headers enable-server-load-tracking fingerprint-mode= fingerprint-value= jit-monitor-mode=
        jit-monitor-verbose kv-cache-metrics kv-cache-metrics-sample= log-config-file= log-error-stack log-level=
        logging-config= max-log-len= otlp-traces-endpoint= per-request-spec-decode-metrics= profiler-config=
        ray-workers-use-nsight show-hidden-metrics-for-version= uvicorn-log-level= watchdog-config=
    """,
    "Always on: cached tokens in `usage`, and comments in an idle stream": """
        enable-prompt-tokens-details sse-keep-alive-interval=
    """,
}

# By what to do instead. translation.py has a test for each value that no list can describe.
_REFUSED = {
    "a model runs on one device: leave it out, and use --quantization to fit or --replicas to use more": """
        decode-context-parallel-size=1 nnodes=1 node-rank=0 pipeline-parallel-size=1 prefill-context-parallel-size=1
        tensor-parallel-size=1
    """,
    "for several machines, use --replicas with --ray-address": """
        data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb data-parallel-rank=
        data-parallel-size-local= data-parallel-start-rank=0 enable-elastic-ep enable-fault-tolerance headless
        headless-client-handshake-address=
    """,
    "choose the GPU with --device cuda:N or CUDA_VISIBLE_DEVICES": "device-ids=",
    "merge the adapter into the model, and serve that": """
        default-mm-loras= enable-lora enable-prompt-adapter lora-modules=... prompt-adapters=...
        qlora-adapter-name-or-path=
    """,
    "kvtide only generates text, token by token: serve this model with vLLM": """
        convert=auto|none diffusion-config= ec-events-config= ec-transfer-config= mm-encoder-only
        override-pooler-config= pooler-config= runner=auto|generate task=auto|generate
    """,
    "kvtide runs no code of yours: leave it out, or stay with vLLM": """
        io-processor-plugin= logits-processor-pattern= logits-processors=... model-class-overrides=
        model-impl=auto|vllm|transformers scheduler-cls= worker-cls=auto worker-extension-cls=
    """,
    "give a model in Hugging Face's format or GGUF, and leave it out": """
        cohere-format=cmd4 config-format=auto|hf|mistral hf-config-path=
        load-format=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer|mistral|gguf|bitsandbytes
        model-share-config= skip-tokenizer-init tokenizer-mode=auto|hf|slow|mistral
    """,
    "the tokenizer is read at --revision: give a folder as --tokenizer": "tokenizer-revision=",
    "all layers are computed and stored alike: leave it out, and choose --quantization and --kv-cache-dtype": """
        attention-config= disable-sliding-window kv-cache-dtype-skip-layers=... override-attention-dtype=
        mamba-cache-dtype=auto|float32|float16|bfloat16 mamba-ssm-cache-dtype=auto|float32|float16|bfloat16
        quantization-config=
    """,
    "tokens are drawn and scored as the request says: leave it out, or have clients send logit_bias": """
        logprobs-mode=raw_logprobs masked-token-ids=... spec-decoding-acceptance-method=rejection_sampler
        watermark-config=
    """,
    "leave it out, and say it in each request's schema, or with `strict` in its tools": """
        guided-decoding-disable-additional-properties guided-decoding-disable-any-whitespace structured-outputs-config=
        tool-strict-level=auto
    """,
    "the chat template decides this: leave it out, or give --chat-template": """
        anthropic-disabled-thinking-effort=auto exclude-tools-when-tool-choice-none reasoning-config=
        reasoning-effort-map= response-role=assistant trust-request-chat-template
    """,
    "leave it out, and have clients send stream_options.include_usage": "enable-force-include-usage",
    "leave it out, and have clients run the tools": "tool-server=",
    "kvtide has no such route or field: leave it out, unless clients need it": """
        aux-output-config= checkpoint-prepare-on-startup enable-mm-embeds enable-prompt-embeds enable-prompt-token-ids
        enable-return-routed-experts enable-scale-out enable-sleep-mode enable-tokenizer-info-endpoint
        enable-trace-replay grpc grpc-port= mm-tensor-refs-config= return-sampling-mask return-tokens-as-token-ids
        tokens-only weight-transfer-config=
    """,
    "bound requests with --max-waiting-requests, --max-request-tokens and --max-body-bytes": """
        max-num-queued-tokens= max-tokenize-tokens=
    """,
    "have a proxy in front of kvtide do this": """
        allowed-headers=* allowed-methods=* enable-ssl-refresh h11-max-header-count=256 h11-max-incomplete-event-size=
        middleware= uds=
    """,
}


class Flag(NamedTuple):
    kind: Kind
    takes: Literal["nothing", "one", "many"]
    neutral: tuple[str, ...]  # the values with which a refused flag is harmless
    note: str  # its topic, or what to do instead


def _read(kind: Kind, groups: dict[str, str]) -> dict[str, Flag]:
    flags = {}
    for note, words in groups.items():
        for name, equals, values in (word.partition("=") for word in words.split()):
            takes: Literal["nothing", "one", "many"] = "many" if values == "..." else "one" if equals else "nothing"
            neutral = tuple(values.split("|")) if values.strip(".") else ()
            flags[name.replace("-", "_")] = Flag(kind, takes, neutral, note)
    return flags


FLAGS = _read("translated", {"": _TRANSLATED}) | _read("harmless", _HARMLESS) | _read("refused", _REFUSED)
