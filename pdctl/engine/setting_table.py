"""All that pdctl knows about single flags and variables of vLLM. One without a row is passed on as it is.

Which flags exist, and what they take, is the engine's to say: see capabilities.py.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pdctl.engine.flag_values import Reader, count, count_unless, dtype, fraction, mapping, plain, synonyms

# How KV is stored; what it holds for given tokens; which tokens a request becomes; how blocks are named.
KvAspect = Literal["layout", "values", "tokens", "hashes"]


@dataclass(frozen=True)
class Setting:
    name: str  # a flag's, without dashes, or a variable's
    parse: Reader = plain
    parts: Mapping[str, str] = field(default_factory=dict)  # other flags that each set one key of it
    shapes: KvAspect | None = None  # engines that differ in it must not exchange KV
    kv_part: Callable[[Any], Any] = lambda value: value  # where not all of its value shapes KV
    must_match: bool = False  # roles that differ in it are refused, and not just warned
    is_planned: bool = False  # the plan has a value for it, which a topology may repeat
    owned_fix: str | None = None  # no value but the plan's will do; this says what to write in its place
    unsupported: str | None = None  # what pdctl lacks for any value but the default
    retired_fix: str | None = None  # vLLM once had it
    no_effect: str | None = None  # why it does nothing under pdctl


def _rows(names: str, **fields: Any) -> Iterator[Setting]:
    return (Setting(name, **fields) for name in names.split())


def _draft_layers(config: Any) -> dict[str, Any]:
    """The keys of speculative-config that decide which KV layers a draft adds."""
    given = config if isinstance(config, Mapping) else {}
    if (given.get("method") or given.get("model")) in _DRAFTS_WITHOUT_KV:
        return {}
    keys = ("method", "model", "revision", "code_revision", "parallel_drafting", "kv_cache_dtype")
    return {key: given[key] for key in keys if given.get(key)}


_DRAFTS_WITHOUT_KV = ("ngram", "[ngram]", "ngram_gpu", "suffix", "custom_class", "medusa", "mlp_speculator")
_DRAFT_FLAGS = {"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens"}

_SHAPING_KV = (
    Setting("dtype", dtype, shapes="layout", must_match=True, is_planned=True),
    Setting("block-size", count, shapes="layout", must_match=True, is_planned=True),
    *_rows("kv-cache-dtype attention-backend disable-sliding-window", shapes="layout", must_match=True),
    *_rows("attention-config kv-cache-dtype-skip-layers model-impl", shapes="layout"),
    *_rows("disable-hybrid-kv-cache-manager kv-sharing-fast-prefill", shapes="layout"),
    Setting("mamba-cache-mode", shapes="layout", retired_fix="remove it"),
    *_rows("mamba-cache-dtype mamba-ssm-cache-dtype", shapes="layout"),
    Setting("mamba-block-size", count, shapes="layout"),
    *_rows(
        "decode-context-parallel-size cp-kv-cache-interleave-size", parse=count_unless("1"), shapes="layout"
    ),
    *_rows("VLLM_KV_CACHE_LAYOUT VLLM_SSM_CONV_STATE_LAYOUT VLLM_MLA_DISABLE", shapes="layout"),
    *_rows("VLLM_ATTENTION_BACKEND VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", shapes="layout"),
    Setting("speculative-config", mapping, parts=_DRAFT_FLAGS, shapes="layout", kv_part=_draft_layers),
    Setting("hf-overrides", mapping, shapes="values", must_match=True),
    *_rows("quantization revision", shapes="values", must_match=True),
    *_rows("hf-config-path code-revision model-class-overrides", shapes="values", must_match=True),
    *_rows("quantization-config default-mm-loras", shapes="values", must_match=True),
    # For these, a value and vLLM's own choice often come to the same.
    *_rows("config-format lora-dtype runner convert", shapes="values"),
    Setting("calculate-kv-scales", shapes="values", retired_fix="use a checkpoint that has KV scales"),
    *_rows(
        "rope-scaling rope-theta", shapes="values", must_match=True, retired_fix="put it in `hf-overrides`"
    ),
    Setting("load-format", shapes="values", kv_part=lambda name: name == "dummy", must_match=True),
    *_rows("tokenizer tokenizer-mode tokenizer-revision chat-template", shapes="tokens", must_match=True),
    *_rows("default-chat-template-kwargs chat-template-content-format", shapes="tokens", must_match=True),
    *_rows("mm-processor-kwargs media-io-kwargs", shapes="tokens", must_match=True),
    *_rows("interleave-mm-strings video-pruning-rate", shapes="tokens", must_match=True),
    Setting("language-model-only", shapes="tokens"),  # that role refuses media, and text is the same
    *_rows("prefix-caching-hash-algo PYTHONHASHSEED", shapes="hashes"),
)

_LIMITING_REQUESTS = (
    Setting("max-model-len", count_unless("auto", "-1"), must_match=True, is_planned=True),
    Setting("served-model-name", must_match=True, is_planned=True),
    *_rows("enable-lora lora-modules", must_match=True),
    *_rows("max-num-seqs max-num-batched-tokens max-loras", parse=count),
    Setting("max-num-scheduled-tokens", count_unless("0")),
    Setting("gpu-memory-utilization", fraction),
)

PLACEMENT_FIX = "Use a role's `socket`, `numa`, `cpus` or `devices` in its place."
_KV_SIZE = "Give the size once, as a role's `kv_cache`, such as 8GiB."
_EXECUTOR = (
    "Remove it: only `mp` keeps the workers on their planned cores. For Ray or several hosts, start the "
    "engines yourself, and put `pdctl proxy --prefill URL --decode URL` in front."
)
_DATA_SIZE = "Give it once, as a role's `data_parallel`."
_ALL_RANKS = "Remove it: all of an engine's `data_parallel` ranks run on one host."
_BINDING = "Name those CPUs as the role's `cpus`, and pdctl gives each rank its part."
_TLS = "Use `proxy.tls_cert_file` and `proxy.tls_key_file`: clients talk to the proxy."
_HTTP = "Remove it: pdctl talks HTTP to each engine, and reads its metrics."


def _planned(name: str, fix: str, parse: Reader = plain) -> Setting:
    return Setting(name, parse, is_planned=True, owned_fix=fix)


_OWNED = (
    _planned("model", "Use the top-level `model`."),
    _planned("device", "Use the top-level `platform`.", synonyms({"npu": "ascend"})),
    _planned("host", "Use `proxy.host`: clients talk to the proxy.", synonyms({"localhost": "127.0.0.1"})),
    _planned("port", "Use a role's `port` in its place. Clients use `proxy.port`."),
    _planned("distributed-executor-backend", _EXECUTOR),
    _planned("tensor-parallel-size", "Give it once, as a role's `tensor_parallel`.", count),
    _planned("data-parallel-size", _DATA_SIZE, count),
    _planned("VLLM_DP_SIZE", _DATA_SIZE),
    _planned("data-parallel-size-local", _ALL_RANKS),
    _planned("data-parallel-start-rank", _ALL_RANKS),
    _planned("data-parallel-backend", _EXECUTOR),
    _planned("kv-cache-memory-bytes", _KV_SIZE, count),
    _planned("VLLM_CPU_KVCACHE_SPACE", _KV_SIZE),
    _planned("UCX_TLS", "Give it once, as `transfer.ucx_tls`."),
    _planned("VLLM_NIXL_SIDE_CHANNEL_PORT", "Use a role's `side_port` in its place."),
    _planned("VLLM_CPU_OMP_THREADS_BIND", _BINDING),
    _planned("CUDA_DEVICE_ORDER", PLACEMENT_FIX),
    Setting("config", owned_fix="Put that file's flags under `engine.args`."),
    Setting("num-gpu-blocks-override", owned_fix=_KV_SIZE),
    Setting("VLLM_PORT", owned_fix="Remove it: each engine gets its own."),
    *_rows("ssl-keyfile ssl-certfile", owned_fix=_TLS),
    *_rows("uds grpc headless disable-log-stats", owned_fix=_HTTP),
    *_rows("device-ids numa-bind numa-bind-nodes numa-bind-cpus", owned_fix=PLACEMENT_FIX),
    *_rows("CPU_VISIBLE_MEMORY_NODES GOMP_CPU_AFFINITY KMP_AFFINITY OMP_PLACES", owned_fix=PLACEMENT_FIX),
    *_rows("ROCR_VISIBLE_DEVICES ZE_ENABLE_PCI_ID_DEVICE_ORDER", owned_fix=PLACEMENT_FIX),
)

ONE_HOST = "`pdctl up` manages one host, the one that it runs on"
_ONE_PORT = "pdctl runs all of an engine's data-parallel ranks on one host, behind one port"

_UNSUPPORTED = (
    Setting("pipeline-parallel-size", count_unless("1"), unsupported="pdctl has no pipeline parallelism"),
    Setting(
        "prefill-context-parallel-size",
        count_unless("1"),
        unsupported="pdctl has no context parallelism for prefill",
    ),
    Setting("nnodes", count_unless("1"), unsupported=ONE_HOST),
    Setting("node-rank", count_unless("0"), unsupported=ONE_HOST),
    *_rows("data-parallel-rank data-parallel-external-lb data-parallel-hybrid-lb", unsupported=_ONE_PORT),
    *_rows("data-parallel-multi-port-external-lb VLLM_DP_RANK VLLM_DP_RANK_LOCAL", unsupported=_ONE_PORT),
    Setting("enable-elastic-ep", unsupported="the plan fixes the number of ranks"),
)

_RETIRED = (
    Setting(
        "disable-log-requests",
        retired_fix="remove it, since requests are logged only with `enable-log-requests`",
    ),
    Setting("enable-reasoning", retired_fix="`reasoning-parser` alone does that"),
    Setting("task", retired_fix="use `runner` and `convert`"),
    Setting("guided-decoding-backend", retired_fix="use `structured-outputs-config: {backend: NAME}`"),
    Setting("cuda-graph-sizes", retired_fix="use `cudagraph-capture-sizes`"),
    Setting("disable-mm-preprocessor-cache", retired_fix="use `mm-processor-cache-gb: 0`"),
    *_rows("speculative-model num-speculative-tokens", retired_fix="put it in `speculative-config`"),
    *_rows("swap-space preemption-mode num-scheduler-steps worker-use-ray", retired_fix="remove it"),
    *_rows("max-seq-len-to-capture use-v2-block-manager tokenizer-pool-size", retired_fix="remove it"),
    *_rows("disable-frontend-multiprocessing disable-async-output-proc", retired_fix="remove it"),
)

_FOR_CLIENTS = "clients talk to the proxy, and not to an engine"

_WITHOUT_EFFECT = (
    *_rows(
        "allowed-origins allowed-methods allowed-headers allow-credentials",
        no_effect=f"{_FOR_CLIENTS}; use `proxy.allowed_origins`",
    ),
    *_rows(
        "root-path enable-request-id-headers ssl-ca-certs ssl-cert-reqs ssl-ciphers", no_effect=_FOR_CLIENTS
    ),
    Setting(
        "enable-ssl-refresh", no_effect=f"{_FOR_CLIENTS}; use `proxy.tls_cert_file` and `proxy.tls_key_file`"
    ),
    Setting("data-parallel-address", no_effect="an engine's ranks run on one host, and meet on loopback"),
    Setting("data-parallel-rpc-port", no_effect="each engine gets its own"),
    Setting(
        "api-server-count",
        count_unless("1"),
        no_effect="each engine has one API server, so use `replicas` for more",
    ),
    Setting(
        "VLLM_USE_RUST_FRONTEND",
        lambda name, value: None if value == "0" else value,
        no_effect="pdctl runs vLLM's Python front end",
    ),
    Setting(
        "VLLM_NIXL_ABORT_REQUEST_TIMEOUT",
        no_effect="in today's vLLM, `transfer.lease_seconds` takes its place",
    ),
    Setting(
        "VLLM_CPU_NUM_OF_RESERVED_CPU",
        no_effect="the plan sets cores aside for the API server and the scheduler",
    ),
)

SETTINGS: Mapping[str, Setting] = {
    row.name: row
    for row in (*_SHAPING_KV, *_LIMITING_REQUESTS, *_OWNED, *_UNSUPPORTED, *_RETIRED, *_WITHOUT_EFFECT)
}

# The keys of --kv-transfer-config. vLLM ignored the legacy ones for long, and now rejects them.
LEGACY_KV_KEYS = ("kv_rank", "kv_parallel_size", "kv_ip", "kv_buffer_size")
KV_CONFIG_KEYS = (
    *("kv_connector", "kv_connector_extra_config", "kv_role", "engine_id", "kv_port", "kv_buffer_device"),
    *("kv_connector_module_path", "kv_load_failure_policy", "enable_permute_local_kv", *LEGACY_KV_KEYS),
)
