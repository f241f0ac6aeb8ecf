import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pdctl.errors import BadInputError
from pdctl.export.kubernetes.text import dump, literal, object_name
from pdctl.units import GIB, parse_size
from tests.export.cluster import expand, resolve
from tests.export.manifests import AWKWARD, LAYOUTS, SHIPPED, export, export_case


@pytest.mark.parametrize("case", SHIPPED)
def test_every_container_is_guaranteed_probed_and_confined(case):
    exported = export_case(case)
    for pod in (template["spec"] for template in exported.templates):
        assert pod["automountServiceAccountToken"] is pod["enableServiceLinks"] is False
        assert not {"hostNetwork", "hostPID", "hostIPC"} & set(pod)
        for container in pod.get("initContainers", []) + pod["containers"]:
            resources, security = container["resources"], container["securityContext"]
            assert resources["requests"] == resources["limits"]
            assert resources["limits"]["cpu"].isdigit() and "memory" in resources["limits"]
            assert security["capabilities"]["drop"] == ["ALL"] and not security["allowPrivilegeEscalation"]
            assert security["runAsNonRoot"] or "vllm-ascend" in container["image"]
            assert not container["image"].endswith(":latest")
        for container in pod["containers"]:
            assert {"startupProbe", "readinessProbe", "livenessProbe", "lifecycle"} <= set(container)


def test_one_pod_shares_memory_and_processes():
    exported = export("2p2d", "pod", "prefill.kv_cache=4GiB", "kubernetes.replicas=3")
    (deployment,) = exported.of_kind("Deployment")
    assert deployment["spec"]["replicas"] == 3
    assert exported.templates[0]["spec"]["shareProcessNamespace"]
    engines = ["prefill-0", "prefill-1", "decode-0", "decode-1"]
    assert list(exported.containers) == [*engines, "proxy"]
    assert len({exported.flag(name, "--port") for name in engines}) == 4
    assert {exported.flag(name, "--host") for name in engines} == {"127.0.0.1"}
    assert {exported.kv_config(name)["kv_connector"] for name in engines} == {"TmpfsConnector"}
    shm = exported.volumes()["shm"]["emptyDir"]
    assert shm["medium"] == "Memory" and parse_size(shm["sizeLimit"]) > 8 * GIB
    frees_pools = [n for n in engines if "--kv-dir=/dev/shm/pdctl-kv" in exported.containers[n]["command"]]
    assert frees_pools == engines
    # The pool is charged to the container that first touches it.
    assert parse_size(exported.containers["prefill-0"]["resources"]["limits"]["memory"]) > 6 * GIB


@pytest.mark.parametrize(
    ("setting", "is_shared", "is_warned"),
    [
        ("kubernetes.replicas=1", True, False),
        ("kubernetes.shm=17GiB", True, False),
        ("kubernetes.shm=16GiB", False, True),
        ("decode.args.enable-prefix-caching=false", False, False),
    ],
)
def test_decode_shares_its_cache_where_dev_shm_has_room(setting, is_shared, is_warned):
    sizes = ("prefill.kv_cache=4GiB", "decode.kv_cache=4GiB")
    exported, usual = export("2p2d", "pod", *sizes, setting), export("2p2d", "pod", *sizes)
    assert ("share_cache" in exported.kv_config("decode-1")["kv_connector_extra_config"]) == is_shared
    assert "share_cache" not in exported.kv_config("prefill-0")["kv_connector_extra_config"]
    assert (parse_size(exported.volumes()["shm"]["emptyDir"]["sizeLimit"]) > 16 * GIB) == is_shared
    assert ("set it to 17Gi" in exported.warnings) == is_warned
    assert exported.containers["decode-1"]["resources"] == usual.containers["decode-1"]["resources"]


def test_a_cpu_engines_limit_holds_the_checkpoints_page_cache_too():
    exported = export("two-socket", "pod", "decode.kv_cache=30GiB", parameters=32 * 10**9)
    limit = parse_size(exported.containers["decode-0"]["resources"]["limits"]["memory"])
    assert limit > 2 * 64 * 10**9 + 30 * GIB


@pytest.mark.parametrize(
    ("settings", "tag", "arch"),
    [
        ([], "v0.32.0", "amd64"),
        (["kubernetes.node_selector={kubernetes.io/arch: arm64}"], "v0.33.0", "arm64"),
        (["kubernetes.engine_image=registry.example.com/vllm:mine"], "mine", None),
    ],
)
def test_arm_nodes_never_get_the_cpu_image_that_fails_there(settings, tag, arch):
    exported = export("one-socket", "pod", *settings)
    assert exported.containers["decode-0"]["image"].endswith(f":{tag}")
    assert exported.templates[0]["spec"].get("nodeSelector", {}).get("kubernetes.io/arch") == arch


def test_dev_shm_holds_the_collectives_of_tensor_parallelism():
    wide = ("unified.tensor_parallel=2", "kubernetes.unified.cpus=512")
    assert parse_size(export("unified", "pod", *wide).volumes()["shm"]["emptyDir"]["sizeLimit"]) > 2.25 * GIB
    assert "kubernetes.shm is under" in export("unified", "pod", *wide, "kubernetes.shm=2GiB").warnings


@pytest.mark.parametrize("config", ["xpu-pair", "cuda-pair", "rocm-pair"])
def test_accelerators_in_one_pod_use_shared_memory(config):
    exported = export(config)
    assert exported.kv_config("decode-0")["kv_buffer_device"] == "cpu"
    assert exported.env("decode-0")["UCX_TLS"].split(",")[0] == "sm"
    assert len({exported.env(name)["VLLM_NIXL_SIDE_CHANNEL_PORT"] for name in ("prefill-0", "decode-0")}) == 2
    assert "ze_ipc" not in exported.text and "_VISIBLE_DEVICES" not in exported.text
    assert "ZE_AFFINITY_MASK" not in exported.text


def test_split_finds_engines_by_name_and_peers_by_pod_address():
    exported = export("2p2d", "split", "name=shop", "transfer.connector=tmpfs")
    replicas = {item["metadata"]["name"]: item["spec"]["replicas"] for item in exported.of_kind("Deployment")}
    assert replicas == {"shop-prefill": 2, "shop-decode": 2, "shop-proxy": 1}
    headless = [item for item in exported.of_kind("Service") if item["spec"].get("clusterIP") == "None"]
    assert [item["metadata"]["name"] for item in headless] == ["shop-prefill", "shop-decode"]
    assert "--decode=dns+http://shop-decode:8100" in exported.containers["proxy"]["args"]
    assert exported.kv_config("prefill")["kv_connector"] == "NixlConnector"
    assert exported.env("prefill")["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "10.0.0.1"
    assert "127.0.0.1" not in exported.text
    assert "can't span pods" in exported.warnings and "image has no NIXL" in exported.warnings


def test_ascend_uses_mooncake_and_the_release_that_its_image_has():
    exported = export("ascend-pair", "split")
    assert exported.kv_config("decode")["kv_connector"] == "MooncakeConnectorV1"
    env = exported.env("decode")
    assert (env["HCCL_IF_IP"], env["HCCL_SOCKET_IFNAME"]) == ("10.0.0.1", "eth0")
    assert exported.flag("decode", "-m") == "vllm.entrypoints.openai.api_server"
    assert exported.volumes()["hccn"]["hostPath"]["path"] == "/etc/hccn.conf"


def test_rdma_is_granted_with_the_right_to_pin_memory():
    exported = export("xpu-pair", "split", "kubernetes.rdma=rdma/ib")
    decode = exported.containers["decode"]
    assert decode["resources"]["limits"]["rdma/ib"] == "1"
    assert decode["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert exported.kv_config("decode")["kv_buffer_device"] == "xpu"
    assert "add" not in exported.containers["proxy"]["securityContext"]["capabilities"]
    assert export("xpu-pair", "split").kv_config("decode")["kv_buffer_device"] == "cpu"


@pytest.mark.parametrize(
    ("platform", "resource"),
    [
        ("xpu", "gpu.intel.com/xe"),
        ("cuda", "nvidia.com/gpu"),
        ("rocm", "amd.com/gpu"),
        ("ascend", "huawei.com/Ascend910"),
    ],
)
def test_devices_come_from_a_plugin_or_a_claim(platform, resource):
    sizes = [
        f"{role}={{devices: [{ids}], tensor_parallel: 2}}"
        for role, ids in (("prefill", "0,1"), ("decode", "2,3"))
    ]
    plugin = export(f"{platform}-pair", "pod", *sizes)
    assert plugin.containers["decode-0"]["resources"]["limits"][resource] == "2"

    dra = export(
        f"{platform}-pair", "pod", *sizes, "kubernetes.devices={mode: dra, device_class: a.io, selector: x}"
    )
    assert resource not in dra.text
    (claim,) = dra.containers["decode-0"]["resources"]["claims"]
    names = {
        item["name"]: item["resourceClaimTemplateName"] for item in dra.templates[0]["spec"]["resourceClaims"]
    }
    templates = {item["metadata"]["name"]: item for item in dra.of_kind("ResourceClaimTemplate")}
    (request,) = templates[names[claim["name"]]]["spec"]["spec"]["devices"]["requests"]
    assert request["exactly"] == {
        "deviceClassName": "a.io",
        "count": 2,
        "selectors": [{"cel": {"expression": "x"}}],
    }


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    matches = all(labels.get(item["key"]) in item["values"] for item in expressions)
    return matches and selector["matchLabels"].items() <= labels.items()


def reaches(exported, source, target, port):
    policies = [item["spec"] for item in exported.of_kind("NetworkPolicy")]
    rules = [
        rule for policy in policies if selects(policy["podSelector"], target) for rule in policy["ingress"]
    ]
    return not rules or any(
        ("from" not in rule or any(selects(peer["podSelector"], source) for peer in rule["from"]))
        and ("ports" not in rule or port in [item["port"] for item in rule["ports"]])
        for rule in rules
    )


def test_only_the_proxy_is_reachable():
    split = export("two-socket", "split")
    prefill, decode, proxy = (template["metadata"]["labels"] for template in split.templates)
    neighbour = {**proxy, "app.kubernetes.io/instance": "other"}
    assert reaches(split, neighbour, proxy, 8000)
    for engine in (prefill, decode):
        assert not reaches(split, neighbour, engine, 8100) and not reaches(split, neighbour, engine, 5600)
        assert reaches(split, proxy, engine, 8100) and not reaches(split, proxy, engine, 5600)
    assert reaches(split, decode, prefill, 41234) and reaches(split, prefill, decode, 41234)

    pod = export("two-socket")
    labels = pod.templates[0]["metadata"]["labels"]
    assert [port for port in (8000, 8100, 8101, 5600) if reaches(pod, {}, labels, port)] == [8000]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_secrets_are_references_only(layout):
    exported = export(
        "two-socket",
        layout,
        *("engine.env.HF_TOKEN=hidden-1", "decode.env.HF_TOKEN=hidden-2", "engine.args.hf-token=-hidden-3"),
        *("engine.env.HTTPS_PROXY=http://me:hidden-4@proxy.example", "proxy.api_key_file=/etc/key"),
        'engine.args.model-loader-extra-config={"password": "hidden-5"}',
    )
    assert "hidden" not in exported.text + exported.warnings + exported.notes
    keys = [word.partition("=")[2] for word in exported.warnings.split() if word.startswith("--from-file=")]
    secrets = {key: f"<{key}>" for key in keys}
    prefill, decode, proxy = (resolve(item, secrets=secrets) for item in exported.containers.values())
    assert (prefill[1]["HF_TOKEN"], decode[1]["HF_TOKEN"]) == ("<HF_TOKEN>", "<HF_TOKEN_2>")
    assert {"--hf-token=<ARG_HF_TOKEN>", "<ARG_MODEL_LOADER_EXTRA_CONFIG>"} <= set(decode[0])
    assert proxy[1] == {"PDCTL_API_KEY": "<PDCTL_API_KEY>"}


def test_awkward_values_reach_the_engine_unchanged():
    exported = export(
        "two-socket",
        "pod",
        *(f"engine.env.NOTE={AWKWARD}", f"engine.args.chat-template={json.dumps(AWKWARD)}"),
        "model=/data/it's $(HOME) 100%",
    )
    assert exported.env("decode-0")["NOTE"] == exported.flag("decode-0", "--chat-template") == AWKWARD
    assert exported.flag("decode-0", "--served-model-name") == "/data/it's $(HOME) 100%"
    assert exported.volumes()["model"]["hostPath"]["path"] == "/data/it's $(HOME) 100%"
    assert exported.flag("decode-0", "--model") == "/model"


# st.text() would first spend seconds on a table of Unicode.
CODE_POINTS = st.integers(0, 0xFF) | st.integers(0x100, 0xD7FF) | st.integers(0xE000, 0x10FFFF)
SPECIAL = st.sampled_from([*"$()\"'\n\\% \x85\u2028\ufeff", "HOME", "$(HOME)"])


@given(st.lists(CODE_POINTS.map(chr) | SPECIAL).map("".join) | st.lists(SPECIAL).map("".join))
def test_any_text_survives_yaml_and_the_kubelet(text):
    assert expand(yaml.safe_load(dump([{"value": literal(text)}]))["value"], {"HOME": "/root"}) == text


@pytest.mark.parametrize("word", ["y", "N", "on", "1e3", "0o7", "null", "~", "-"])
def test_words_that_kubectl_would_not_read_as_text_are_quoted(word):
    assert dump([{"a": word}]).split()[-1] in (f'"{word}"', f"'{word}'")


def test_names_become_distinct_service_names():
    names = [object_name(name) for name in ("a-b", "a.b", "A_b", "8b", "a-", "x" * 63, "x" * 62 + "y")]
    assert names[0] == "a-b" and len(set(names)) == len(names)
    assert all(name[0].isalpha() and name.replace("-", "").isalnum() and len(name) <= 40 for name in names)


def test_what_belongs_to_one_host_is_left_out_with_a_warning():
    settings = {
        "prefill.cpus": "700-705",
        "engine.python": "/host/python",
        "engine.env.HF_HOME": "/host/hf",
        "decode.env.LD_PRELOAD": "/host/lib.so",
        "transfer.tmpfs.path": "/host/kv",
        "proxy.host": "192.0.2.7",
        "supervisor.max_restarts": "9",
    }
    exported = export("two-socket", "pod", *(f"{key}={value}" for key, value in settings.items()))
    assert [key for key in (*settings, "decode.socket") if key not in exported.warnings] == []
    assert [text for text in ("/host", "700", "192.0.2.7") if text in exported.text] == []
    assert exported.containers["prefill-0"]["resources"]["limits"]["cpu"] == "6"
    assert "--cpus=6" in exported.containers["prefill-0"]["command"]


def test_the_model_cache_may_be_a_new_claim_or_hold_a_local_model():
    created = export("two-socket", "split", "kubernetes.model_cache.size=50GiB")
    (claim,) = created.of_kind("PersistentVolumeClaim")
    assert claim["spec"] == {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "50Gi"}}}
    assert created.volumes()["model-cache"]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]

    local = export("two-socket", "pod", "kubernetes.model_cache.claim=mine", "model=/data/tuned")
    assert local.flag("decode-0", "--model") == "/model-cache/tuned"
    assert "hostPath" not in local.text and not local.of_kind("PersistentVolumeClaim")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_grace_period_outlasts_the_drain(layout):
    exported = export("two-socket", layout, "supervisor.drain_timeout=10min")
    pod = exported.templates[0]["spec"]
    hook = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    least, most = map(int, hook[hook.index("drain") + 2 :][:2])
    assert least + 600 <= most < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ("cuda-pair", ["platform=auto", "decode.devices=1"], "not their kind"),
        ("ascend-pair", ["kubernetes.devices.mode=dra"], "no usual DeviceClass"),
        ("two-socket", ["kubernetes.shm=64MiB"], "prefill's KV cache takes"),
        ("two-socket", ["decode.tensor_parallel=2", "kubernetes.decode.cpus=1"], "needs a CPU"),
        ("two-socket", ["kubernetes.pdctl_image=two words"], "expected an image"),
        ("two-socket", ["kubernetes.namespace=$(x)"], "lower-case"),
        ("two-socket", ["kubernetes.rdma=ib"], "with its domain"),
        ("two-socket", ["kubernetes.labels={a: 'b c'}"], "up to 63"),
    ],
)
def test_refusals(config, settings, message):
    with pytest.raises(BadInputError, match=message):
        export(config, "pod", *settings)


@pytest.mark.parametrize(
    ("setting", "is_open"), [("engine.env.HF_TOKEN=abc", True), ("proxy.api_key_file=/key", False)]
)
def test_a_public_service_without_a_key_is_warned_of_beside_other_secrets(setting, is_open):
    exported = export("unified", "pod", "kubernetes.service_type=LoadBalancer", setting)
    assert ("open to all" in exported.warnings) == is_open


def test_a_capped_context_is_told():
    assert "max-model-len: 32768 (capped from 131,072" in export("cuda-pair", max_positions=131072).notes


def test_weights_too_large_for_a_usual_card_are_warned_of():
    large = {"parameters": 70 * 10**9}
    assert "decode.tensor_parallel" in export("cuda-pair", **large).warnings
    wide = (f"{role}.devices=0-3" for role in ("prefill", "decode"))
    ranks = (f"{role}.tensor_parallel=4" for role in ("prefill", "decode"))
    assert "tensor_parallel" not in export("cuda-pair", "pod", *wide, *ranks, **large).warnings


@pytest.mark.parametrize(
    ("config", "settings", "flags"),
    [
        (
            "one-socket",
            ["engine.args={dtype: float32, max-num-batched-tokens: 1024}"],
            ["--prove", "--prove-dtype=float32", "--prove-ranks=1", "--prove-step-tokens=1024"],
        ),
        (
            "one-socket",
            [
                "prefill={tensor_parallel: 2, args: {max-num-batched-tokens: 8192}}",
                "decode.tensor_parallel=2",
            ],
            ["--prove", "--prove-dtype=bfloat16", "--prove-ranks=2"],
        ),
        (
            "ascend-pair",
            ["prefill.args.max-num-batched-tokens=8192"],
            ["--prove", "--prove-dtype=bfloat16", "--prove-ranks=0", "--prove-step-tokens=8192"],
        ),
        ("unified", [], []),
    ],
)
def test_the_proxy_runs_the_canary_that_up_would(config, settings, flags):
    arguments = export(config, "pod", *settings).containers["proxy"]["args"]
    assert sorted(word for word in arguments if word.startswith("--prove")) == flags


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_certificate_comes_from_a_secret_that_only_the_proxy_mounts(layout):
    exported = export_case(f"tls-{layout}")
    proxy = exported.containers["proxy"]
    mount, usage = proxy["volumeMounts"]
    assert proxy["args"][1:3] == ["--usage-file", f"{usage['mountPath']}/usage.sqlite"]
    assert f"--tls-key-file={mount['mountPath']}/tls.key" in proxy["args"] and "tls.pem" not in exported.text
    volumes = [volume for template in exported.templates for volume in template["spec"]["volumes"]]
    assert [each["secret"] for each in volumes if each["name"] == "tls"] == [{"secretName": "one-socket-tls"}]
    assert exported.text.count(f"mountPath: {mount['mountPath']}") == 1
    assert {proxy[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "readiness", "liveness")} == {
        "HTTPS"
    }
    assert "create secret tls one-socket-tls --cert=/etc/tls.pem --key=/etc/tls.pem" in exported.warnings
