"""Real users' machines, as /sys and /proc trees."""

import subprocess

import pytest

from pdctl.errors import BadInputError
from pdctl.host.detect import detect
from tests.plan.builders import LLAMA_1B, MISTRAL, QWEN_8B, engine, flag, plan

XEON_WISH = {
    "prefill": {"socket": 0},
    "decode": {"socket": 1},
    "transfer": {"tmpfs": {"path": "/mnt/kv-cache"}},
}

pytestmark = pytest.mark.slow


@pytest.fixture
def reference(shared, tmp_path):
    def unpack(name):
        subprocess.run(["tar", "xf", shared / "reference" / f"{name}.tar.gz", "-C", tmp_path], check=True)
        return detect(tmp_path / name)

    return unpack


def cores_of(host, cpus):
    return [core for core in host.cores if set(core.cpus) & set(cpus)]


def test_xeon_with_two_sockets(reference):
    host = reference("xeon-2s")
    made = plan(host, MISTRAL, **XEON_WISH)
    sockets = {(i.role, core.socket) for i in made.instances for core in cores_of(host, i.cpus)}
    assert sockets == {("prefill", 0), ("decode", 1)}
    assert {node for i in made.instances for node in i.memory_nodes} == {node.id for node in host.nodes}
    assert (made.transfer.connector, made.mounts[0].path) == ("tmpfs", "/mnt/kv-cache")
    assert (made.dtype, made.max_model_len, made.warnings) == ("bfloat16", 32768, ())


def test_xeon_with_one_socket_is_told_so_and_offered_a_split(reference):
    host = reference("xeon-1s")
    with pytest.raises(BadInputError, match="only socket 0") as error:
        plan(host, MISTRAL, **XEON_WISH)
    assert "fallback: split" in error.value.fix
    made = plan(host, MISTRAL, fallback="split", **XEON_WISH)
    cores = [core for i in made.instances for core in cores_of(host, i.cpus)]
    assert len(cores) == len(set(cores)) >= len(host.cores) - 1
    assert made.transfer.connector == "tmpfs"


def test_two_arc_b60_use_shared_memory_and_never_ze_ipc(reference):
    host = reference("xeon-2s-arc-b60")
    offered = frozenset({"cma", "posix", "self", "sysv", "tcp", "ze_copy"})
    made = plan(host, QWEN_8B, using=engine("xpu", version="0.27.1", ucx_transports=offered))
    assert [i.env["ZE_AFFINITY_MASK"] for i in made.instances] == ["0", "1"]
    assert "no working card-to-card path" in made.transfer.reason
    for instance, device in zip(made.instances, host.devices, strict=True):
        assert (instance.env["UCX_TLS"], flag(instance, "block-size")) == ("sm,self,tcp", "64")
        assert {core.node for core in cores_of(host, instance.cpus)} == {device.numa_node}


def test_hybrid_desktop_hides_its_gpus_and_never_mixes_cores(reference):
    host = reference("desktop-hybrid")
    made = plan(host, LLAMA_1B, platform="cpu")
    kinds = [{core.kind for core in cores_of(host, team)} for i in made.instances for team in i.rank_cpus]
    assert kinds == [{"performance"}, {"efficiency"}]
    assert {i.env["CUDA_VISIBLE_DEVICES"] for i in made.instances} == {""}
    assert made.dtype == "float32"
    assert ("kernels", "AVX2") in [(choice.subject, choice.value) for choice in made.choices]


def test_kunpeng_on_its_cpus_and_on_its_npus(reference):
    host = reference("kunpeng-ascend")
    made = plan(host, QWEN_8B, platform="cpu")
    assert [i.memory_nodes for i in made.instances] == [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert made.dtype == "float32"
    made = plan(host, QWEN_8B)
    assert (made.platform, made.transfer.connector) == ("ascend", "mooncake")
    assert sorted(device for i in made.instances for device in i.devices) == list(range(8))
    node_of = {device.index: device.numa_node for device in host.devices}
    assert all(set(i.memory_nodes) == {node_of[d] for d in i.devices} for i in made.instances)
