"""What pdctl assumes, against vLLM's source: the engine's, or a release's at PDCTL_TEST_VLLM_SOURCE."""

import ast
import os
import re
from pathlib import Path

import pytest
from packaging.version import Version

import pdctl
from pdctl.connector.groups import Kind
from pdctl.connector.transfers import SKIP_FLAGS
from pdctl.engine import metrics, versions
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.versions import OLD_SERVER_MODULE, SERVER_MODULE, Feature, supports
from tests.engine.vllm_source import CONNECTORS, Source, attributes, classes, last_name, members, methods
from tests.plan.builders import cards, engine, machine, plan

pytestmark = pytest.mark.engine

SIGNS = {
    Feature.LEGACY_KV_KEYS: ("config/kv_transfer.py", "    kv_rank: int"),
    Feature.MODEL_RUNNER_CHOICE: ("envs.py", '"VLLM_USE_V2_MODEL_RUNNER": '),
    Feature.NEEDS_TRITON_CPU: ("platforms/cpu.py", "x86 CPUs requires Triton"),
    Feature.P2P_NCCL_CONNECTOR: (f"{CONNECTORS}/factory.py", '"P2pNcclConnector"'),
    Feature.EXAMPLE_CONNECTOR: (f"{CONNECTORS}/factory.py", '"ExampleConnector"'),
    Feature.NIXL_PULL_AND_PUSH: (f"{CONNECTORS}/factory.py", '"NixlPullConnector"'),
}
# pdctl's code that runs inside vLLM.
INSIDE = [
    ast.parse(file.read_text())
    for pattern in ("connector/*.py", "export/in_image/*_plugin.py")
    for file in Path(pdctl.__file__).parent.glob(pattern)
]
SUBCLASSES = {
    "TmpfsConnector": (f"{CONNECTORS}/v1/base.py", "KVConnectorBase_V1", "SupportsHMA"),
    "TmpfsStats": (f"{CONNECTORS}/v1/metrics.py", "KVConnectorStats"),
    "TmpfsMetrics": (f"{CONNECTORS}/v1/metrics.py", "KVConnectorPromMetrics"),
}
# vLLM's classes: the file of each, and what that code calls its instances.
OBJECTS = {
    "Request": ("v1/request.py", "request"),
    "RequestStatus": ("v1/request.py", "RequestStatus"),
    "LoRARequest": ("lora/request.py", "lora_request"),
    "MultiModalFeatureSpec": ("multimodal/inputs.py", "item"),
    "PlaceholderRange": ("multimodal/inputs.py", "mm_position"),
    "SchedulerOutput": ("v1/core/sched/output.py", "(scheduler_)?output"),
    "EngineCoreOutput": ("v1/engine/__init__.py", "core_output"),
    "CachedRequestData": ("v1/core/sched/output.py", "cached"),
    "NewRequestData": ("v1/core/sched/output.py", "new"),
    "KVConnectorOutput": ("v1/outputs.py", "connector_output"),
    "KVCacheBlocks": ("v1/core/kv_cache_manager.py", "blocks"),
    "KVCacheConfig": ("v1/kv_cache_interface.py", "_?kv_cache_config"),
    "VllmConfig": ("config/vllm.py", "(vllm_)?config"),
    "KVTransferConfig": ("config/kv_transfer.py", "_?kv_transfer_config"),
    "ModelConfig": ("config/model.py", "model"),
    "CacheConfig": ("config/cache.py", "cache_config"),
    "ParallelConfig": ("config/parallel.py", "parallel_config"),
    "KVConnectorFactory": (f"{CONNECTORS}/factory.py", "KVConnectorFactory"),
}
LATER_HOOK = "get_transfer_results"
# Staging tries each. A release that has the later hook has one of them.
PINNING_MODULES = {"vllm.v1.kv_offload.cpu.host_register", "vllm.v1.kv_offload.cpu.platforms.factory"}
# speculation.py imports from these, and is planned only for releases that have the V1 runner.
V1_RUNNER_MODULES = {"vllm.v1.worker", "vllm.v1.worker.cpu_model_runner", "vllm.v1.sample.logits_processor"}
# vLLM calls it only on a connector that sets `supports_load_range`.
OPTIONAL_HOOKS = {"update_state_after_alloc_for_range"}
# What the proxy and the canary add to a request.
COMMON_FIELDS = {"kv_transfer_params", "return_token_ids", "min_tokens", "cache_salt", "use_beam_search"}
CANARY_FIELDS = {"ignore_eos", "logprobs", "return_tokens_as_token_ids"}


@pytest.fixture(scope="module")
def source(request):
    if release := os.environ.get("PDCTL_TEST_VLLM_SOURCE"):
        return Source(Path(release, "vllm"))
    return Source(Path(inspect_engine(request.getfixturevalue("engine_python")).site_dirs[0], "vllm"))


@pytest.fixture(scope="module")
def instances(source):
    using = engine(version=source.version)
    hosts = [machine(), *(machine(devices=cards(kind, 0, 0)) for kind in ("xpu", "cuda", "rocm", "ascend"))]
    return [instance for host in hosts for instance in plan(host, using=using).instances]


@pytest.mark.parametrize("feature", SIGNS, ids=lambda feature: feature.name)
def test_the_table_says_what_the_release_has(source, feature):
    file, sign = SIGNS[feature]
    assert supports(source.version, feature) == (sign in source.text(file))


def test_the_server_runs_as_a_module(source):
    files = (
        f"{module.partition('.')[2].replace('.', '/')}.py" for module in (SERVER_MODULE, OLD_SERVER_MODULE)
    )
    assert '__name__ == "__main__"' in next(filter(None, map(source.text, files)))


def test_every_planned_variable_is_one_that_vllm_reads(source, instances):
    names = {name for instance in instances for name in instance.env if name.startswith("VLLM_")}
    assert names - set(re.findall(r'"(VLLM_\w+)": ', source.text("envs.py"))) == set()


def test_every_planned_flag_exists(source, instances):
    text = source.text("engine/arg_utils.py", "entrypoints/**/cli_args.py")
    known = {*re.findall(r'"--([\w-]+)"', text), *re.findall(r"(?m)^    (\w+): ", text.replace("-", "_"))}
    flags = {word[2:] for i in instances for word in i.argv[i.argv.index("-m") :] if word.startswith("--")}
    flags = {flag.removeprefix("no-") for flag in flags}
    assert {flag for flag in flags if known.isdisjoint((flag, flag.replace("-", "_")))} == set()


def test_every_metric_that_is_read_exists(source):
    known = set(re.findall(r'"(vllm:\w+)"', source.text("v1/metrics/*.py", f"{CONNECTORS}/v1/nixl/*.py")))
    read = {
        re.sub("_(total|sum|count)$", "", name)
        for name in metrics._NAMES
        if not re.search("tmpfs|pdctl", name)
    }
    if Version(source.version) < Version("0.35.0"):
        read.remove("vllm:nixl_num_declined_expired_reads")
    assert read - known == set()


def test_the_pins_are_the_releases_own(source):
    if not os.environ.get("PDCTL_TEST_VLLM_SOURCE"):
        pytest.skip("only a source release lists them")
    pins = source.text("../requirements/cuda.txt", "../requirements/kv_connectors.txt")
    pinned = dict(re.findall(r"(?m)^(torch|torchvision|nixl) ?== ?([\d.]+)", pins))
    assert pinned["torch"] == versions.torch_for(source.version, "cuda")
    assert pinned["nixl"] == versions.nixl_for(source.version)
    # The CPU build pins no torchvision, so any of the same series will do.
    assert Version(pinned["torchvision"]).minor == Version(versions.torchvision_for(source.version)).minor
    for build in ("cpu", "xpu"):
        torch = versions.torch_for(source.version, build)
        assert f"\ntorch=={torch}" in source.text(f"../requirements/{build}.txt")


def test_every_request_field_exists(source):
    completion = source.find_class("entrypoints/openai/completion/protocol.py", "CompletionRequest")
    chat = source.find_class("entrypoints/openai/chat_completion/protocol.py", "ChatCompletionRequest")
    assert (COMMON_FIELDS | CANARY_FIELDS) - members(completion) == set()
    assert COMMON_FIELDS - members(chat) == set()


def test_a_rejected_request_reaches_the_connector(source):
    assert ".notify_kv_transfer_request_rejected(" in source.text("entrypoints/generate/base/serving.py")


def test_every_import_from_vllm_exists(source):
    imports = [node for tree in INSIDE for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    wanted = {(node.module, alias.name) for node in imports for alias in node.names}
    wanted = {(module, name) for module, name in wanted if (module or "").startswith("vllm.")}
    missing = {module for module, name in wanted if name not in source.exports(module)}
    if not supports(source.version, Feature.MODEL_RUNNER_CHOICE):
        missing -= V1_RUNNER_MODULES
    assert wanted and missing <= PINNING_MODULES
    assert missing != PINNING_MODULES or not has_later_hook(source)
    if runtime := source.text("v1/kv_offload/cpu/platforms/base.py"):
        assert "def register_host(self, ptr" in runtime and "def unregister_host(self, ptr" in runtime


def has_later_hook(source):
    return Version(source.version) >= Version("0.32.0")


def bases(source, name):
    """As one class."""
    file, *names = SUBCLASSES[name]
    return ast.Module([node for base in names for node in source.find_class(file, base).body], [])


def hooks_of(source, name):
    hooks = methods(subclass(name))
    return {hook: method for hook, method in hooks.items() if hook != LATER_HOOK or has_later_hook(source)}


def subclass(name):
    return next(cls for tree in INSIDE for cls in classes(tree) if cls.name == name)


def signature(method):
    is_on_class = "classmethod" in map(last_name, method.decorator_list)
    arguments = method.args
    return is_on_class, [arg.arg for arg in arguments.args + arguments.kwonlyargs], bool(arguments.kwarg)


@pytest.mark.parametrize("name", SUBCLASSES)
def test_every_hook_overrides_one_with_its_signature(source, name):
    ours, theirs = hooks_of(source, name), methods(bases(source, name))
    hooks = [
        hook
        for hook in ours
        if not re.fullmatch("_[a-z_]*[a-z]|add|held_tokens", hook) and not ours[hook].args.vararg
    ]
    assert {hook: signature(ours[hook]) for hook in hooks} == {
        hook: signature(theirs[hook]) for hook in hooks if hook in theirs
    }


@pytest.mark.parametrize("name", SUBCLASSES)
def test_nothing_that_vllm_leaves_to_a_subclass_is_missing(source, name):
    left = {
        hook
        for hook, method in methods(bases(source, name)).items()
        if "abstractmethod" in map(last_name, method.decorator_list) or isinstance(method.body[-1], ast.Raise)
    }
    assert left
    assert left - members(subclass(name)) - OPTIONAL_HOOKS == set()


@pytest.mark.parametrize("name", SUBCLASSES)
def test_what_a_subclass_inherits_exists(source, name):
    used = {node.attr for node in attributes(subclass(name)) if last_name(node.value) == "self"}
    assert used - members(subclass(name)) - members(bases(source, name)) == set()


def test_vllm_calls_every_hook(source):
    """One that it has dropped may stay in the base class, and the connector would wait for it in vain."""
    callers = source.text(
        *("v1/core/sched/scheduler.py", "v1/engine/core.py", "v1/worker/**/*.py"),
        *(
            f"{CONNECTORS}/v1/base.py",
            f"{CONNECTORS}/v1/metrics.py",
            "model_executor/**/kv_transfer_utils.py",
        ),
    )
    hooks = [hook for hook in hooks_of(source, "TmpfsConnector") if not re.match("_|held_tokens", hook)]
    assert [hook for hook in hooks if f".{hook}(" not in callers] == []


@pytest.mark.parametrize("name", OBJECTS)
def test_every_attribute_that_is_used_exists(source, name):
    file, variable = OBJECTS[name]
    nodes = (node for tree in INSIDE for node in attributes(tree))
    used = {node.attr for node in nodes if re.fullmatch(variable, last_name(node.value) or "")}
    assert used
    assert used - members(source.find_class(file, name)) == set()


def test_what_differs_between_releases_has_a_known_form(source):
    group = source.find_class("v1/kv_cache_interface.py", "KVCacheGroup(Spec)?")
    if "manager_config" in members(group):
        assert {"kv_cache_specs", "block_size", "layer_names", "prefix_cacheable"} <= members(group)
        assert {"manager_cls", "params"} <= members(
            source.find_class("v1/kv_cache_interface.py", "ManagerConfig")
        )
        file, suffix = "v1/core/single_type_kv_cache_manager.py", "Manager"
    else:
        assert {"kv_cache_spec", "layer_names"} <= members(group)
        file, suffix = "v1/kv_cache_interface.py", "Spec"
    kinds = {kind: source.find_class(file, kind.value + suffix) for kind in Kind}
    assert "sliding_window: int" in ast.unparse(kinds[Kind.WINDOW])
    assert {"shapes", "dtypes"} <= members(source.find_class("v1/kv_cache_interface.py", "MambaSpec"))
    assert (LATER_HOOK in source.text(f"{CONNECTORS}/v1/base.py")) == has_later_hook(source)
    assert ("failed_recving:" in source.text(f"{CONNECTORS}/v1/base.py")) == has_later_hook(source)
    assert members(source.find_class("v1/request.py", "Request")) & set(SKIP_FLAGS)


def test_nixl_asks_for_its_cores_where_the_plugin_answers(source):
    assert "current_platform.discover_numa_topology()" in source.text(f"{CONNECTORS}/v1/nixl/*.py")


@pytest.mark.parametrize("name", ["ShortestFirstScheduler", "StreamsFirstScheduler"])
def test_the_scheduler_has_what_its_subclasses_use(source, instances, name):
    if not any("--scheduler-cls" in instance.argv for instance in instances):
        pytest.skip("this release keeps vLLM's own scheduler")
    ours = subclass(name)
    used = {node.attr for node in attributes(ours) if last_name(node.value) == "self"}
    theirs = source.text("v1/core/sched/scheduler.py")
    assert {name for name in used if not name.startswith("_") and f"self.{name}" not in theirs} == set()


def test_a_resumed_request_is_named_or_is_sent_as_a_new_one(source):
    is_named = "resumed_req_ids" in members(
        source.find_class(OBJECTS["CachedRequestData"][0], "CachedRequestData")
    )
    assert is_named == ("scheduled_resumed_reqs" in source.text("v1/core/sched/scheduler.py"))


def test_the_waiting_queue_can_be_refilled(source):
    queue = source.find_class("v1/core/sched/request_queue.py", "RequestQueue")
    assert {"remove_requests", "add_request"} <= members(queue)


def test_the_worker_has_what_lending_wraps(source):
    if not has_later_hook(source):
        pytest.skip("this release does not lend")
    workers = (("v1/worker/gpu_worker.py", "Worker"), ("v1/worker/cpu_worker.py", "CPUWorker"))
    steps = [methods(source.find_class(*worker)).get("execute_model") for worker in workers]
    assert {tuple(signature(step)[1]) for step in steps if step} == {("self", "scheduler_output")}
    warm_up = methods(source.find_class(*workers[1]))["compile_or_warm_up_model"]
    assert signature(warm_up)[1] == ["self"]
    assert "compile_or_warm_up_model" in source.text("v1/engine/core.py", "v1/executor/abstract.py")
    spin = source.find_class("distributed/device_communicators/shm_broadcast.py", "SpinCondition")
    assert {"busy_loop_s", "last_read"} <= members(spin)
    assert signature(methods(spin)["wait"])[1] == ["self", "timeout_ms"]
    assert re.search(r"\b(cpu_)?ops\.create_onednn_mm\(", source.text("model_executor/layers/utils.py"))
    assert '"cpp.dynamic_threads": True' in source.text("platforms/cpu.py")  # for compiled kernels
    int8 = source.text("_custom_ops.py", "_cpu_ops.py").partition("def create_onednn_scaled_mm(")[2]
    names = ["weight", "weight_scales", "output_type", "dynamic_quant", "use_azp", "primitive_cache_size"]
    assert re.findall(r"^    (\w+):", int8.partition("->")[0], re.MULTILINE) == names
    assert "self._process_engine_step()" in source.text("v1/engine/core.py")
    handlers = source.text("_custom_ops.py", "_cpu_ops.py").partition("class CPUDNNLGEMMHandler")[2]
    assert {"k", "n", "handler_tensor"} <= set(re.findall(r"self\.(\w+)", handlers.partition("\ndef ")[0]))


def test_blocks_are_zeroed_at_the_addresses_that_the_connector_gave_them(source):
    """The V2 runner notes them once, so that must come after it has registered the cache."""
    worker = methods(source.find_class("v1/worker/gpu_worker.py", "Worker"))
    start = ast.unparse(worker["initialize_from_config"])
    assert start.rindex(".initialize_kv_cache(") < start.index("._init_kv_zero_meta(")


def test_an_idle_data_parallel_ranks_dummy_step_names_no_block(source):
    """Otherwise it could write into a leased or indexed one."""
    tables = methods(source.find_class("v1/worker/gpu/block_table.py", "BlockTables"))
    assert ".fill_(PAD_SLOT_ID)" in ast.unparse(tables["get_dummy_slot_mappings"])
    assert ".zero_()" in ast.unparse(tables["get_dummy_block_tables"]) or not has_later_hook(source)
