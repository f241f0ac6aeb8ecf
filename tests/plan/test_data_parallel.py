from dataclasses import replace

import pytest
import yaml

from pdctl.engine.model_config import model_from_config
from pdctl.errors import BadInputError
from pdctl.export.kubernetes.render import export_kubernetes
from pdctl.plan.render.documents import as_shell
from pdctl.units import GIB
from tests.plan.builders import SMOL, cards, engine, flag, kv_config, machine, plan, topology

CONFIG = {
    **{"architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 2048, "num_hidden_layers": 48},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "rms_norm_eps": 1e-6},
}
EXPERTS = model_from_config("experts", {**CONFIG, "max_position_embeddings": 8192})
TWO = {"data_parallel": 2}
BOTH = {"prefill": TWO, "decode": TWO}


def gpus(number, kind="cuda", gib=48):
    return machine(cores=64, gib=512, devices=cards(kind, *[0] * number, gib=gib))


def test_ranks_share_the_experts_out_and_so_fit_cards_that_a_replica_would_not():
    assert 0.94 < EXPERTS.expert_share < 0.97
    made = plan(gpus(4), EXPERTS, **BOTH)
    assert [(i.devices, i.data_parallel, i.tensor_parallel) for i in made.instances] == [
        ((0, 1), 2, 1),
        ((2, 3), 2, 1),
    ]
    assert 10 * GIB < made.instances[0].kv_cache_bytes < 13 * GIB  # of 43, beside 30 of weights
    with pytest.raises(BadInputError, match="short"):
        plan(gpus(4), replace(EXPERTS, expert_share=0), **BOTH)


def test_on_cpus_each_rank_has_a_node_a_team_and_a_pool():
    host = machine(sockets=2, nodes=2, cores=4, gib=128, shm=512 * GIB)
    made = plan(host, EXPERTS, using=engine(libiomp="/l/libiomp5.so"), **BOTH, lending={"mode": "always"})
    assert [(i.rank_nodes, i.env["VLLM_CPU_OMP_THREADS_BIND"]) for i in made.instances] == [
        ((0, 1), "0-3|4-7"),
        ((2, 3), "8-11|12-15"),
    ]
    assert made.mounts[0].size_bytes > sum(2 * each.kv_cache_bytes for each in made.instances)
    assert not any(each.borrow_cpus for each in made.instances)


@pytest.mark.parametrize("connector", ["tmpfs", "nixl"])
def test_on_cpus_experts_are_sliced_and_get_pdctls_collectives(connector):
    host, args = machine(gib=512, shm=512 * GIB), {"enable-expert-parallel": True}
    made = plan(host, EXPERTS, **BOTH, engine={"args": args}, transfer={"connector": connector})
    for each in made.instances:
        assert "--enable-expert-parallel" not in each.argv
        assert (flag(each, "worker-cls").rpartition(".")[2], each.env["PYTHONPATH"]) == (
            "ExpertWorker",
            "/connector",
        )
    assert "`enable-expert-parallel` is left out" in made.warnings[0]
    assert "install_connector()" in as_shell(made, "python")


@pytest.mark.parametrize("kind", ["cuda", "ascend"])
def test_no_two_ranks_share_a_port(kind):
    role = {**TWO, "tensor_parallel": 2, "replicas": 2}
    events = {"kv-events-config": {"enable_kv_cache_events": True}, "data-parallel-rpc-port": 9100}
    made = plan(gpus(16, kind), EXPERTS, prefill=role, decode=role, engine={"args": events})
    bound = []
    for each in made.instances:
        first = int(each.env.get("VLLM_NIXL_SIDE_CHANNEL_PORT") or kv_config(each)["kv_port"])
        events = int(each.settings.get("kv-events-config").get("endpoint", ":5557").rpartition(":")[2])
        own = [*range(first, first + (2 if kind == "cuda" else 4)), events, events + 1]
        bound += (own := [*own, int(flag(each, "data-parallel-rpc-port"))])
        assert sorted(own) == sorted(each.side_ports)
    assert len(bound) == len(set(bound))


def test_vllms_own_flags_mean_the_same_as_the_key():
    args = {"dp": 2, "data-parallel-size-local": 2, "data-parallel-start-rank": 0, "dpa": "192.0.2.1"}
    by_flags = plan(gpus(4), EXPERTS, engine={"args": args})
    by_variable = plan(gpus(4), EXPERTS, engine={"env": {"VLLM_DP_SIZE": "2"}})
    assert by_flags.instances == by_variable.instances == plan(gpus(4), EXPERTS, **BOTH).instances
    assert "`data-parallel-address` has no effect" in by_flags.warnings[0]


@pytest.mark.parametrize(
    ("role", "words"),
    [
        ({**TWO, "args": {"data-parallel-size": 4}}, "as a role's `data_parallel`"),
        ({**TWO, "args": {"data-parallel-size-local": 1}}, "run on one host"),
        ({"data_parallel": 8}, "Lower `data_parallel`"),
    ],
)
def test_what_cannot_run_is_refused(role, words):
    with pytest.raises(BadInputError) as error:
        plan(gpus(4, gib=80), EXPERTS, unified=role)
    assert words in error.value.fix


def test_a_dense_model_is_pointed_to_replicas():
    made = plan(gpus(4), SMOL, **BOTH, engine={"args": {"enable-expert-parallel": True}})
    assert "`replicas` would do" in " ".join(made.warnings) and "no experts" in made.warnings[0]


def test_the_proxy_admits_what_all_ranks_run():
    made = plan(gpus(4), EXPERTS, prefill=TWO, decode={**TWO, "args": {"max-num-seqs": 8}})
    assert made.proxy.settings.max_active == 16


@pytest.mark.parametrize("layout", ["pod", "split"])
@pytest.mark.parametrize("platform", ["cuda", "cpu"])
def test_an_export_asks_for_every_ranks_hardware(platform, layout):
    role, cluster = {**TWO, "tensor_parallel": 2}, {"pdctl_image": "pdctl", "layout": layout}
    wanted = topology(EXPERTS, platform=platform, prefill=role, decode=role, kubernetes=cluster)
    objects = yaml.safe_load_all(export_kubernetes(wanted, EXPERTS).text)
    pods = [each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment"]
    engines = [each for pod in pods for each in pod["containers"] if each["name"] != "proxy"]
    ports = {each["args"][each["args"].index("--data-parallel-rpc-port") + 1] for each in engines}
    assert (len(engines), len(ports)) == (2, 2 if layout == "pod" else 1)
    for each in engines:
        assert "--data-parallel-size" in each["args"]
        limits = each["resources"]["limits"]
        assert limits["nvidia.com/gpu"] == "4" if platform == "cuda" else "--ranks=4" in each["command"]


def test_an_open_decode_is_no_larger_than_mooncake_takes():
    made = plan(gpus(8, "ascend", gib=36), EXPERTS, prefill=TWO, engine={"args": {"max-model-len": 2000}})
    assert {each.tensor_parallel for each in made.instances} == {2}
