"""The `pod` layout on a real kubelet, with the stand-in engine. One boot serves every test."""

import json
import re
import zlib
from array import array

import pytest

from tests.export.manifests import export
from tests.kubelet import images
from tests.kubelet.node import SECONDS, observe_on_node
from tests.kubelet.observe import PROMPT

pytestmark = [pytest.mark.long, pytest.mark.timeout(SECONDS + 600)]

SETTINGS = (
    *(f"kubernetes.pdctl_image={images.PDCTL}", f"kubernetes.engine_image={images.ENGINE}"),
    *(f"kubernetes.{role}={{cpus: 1, memory: 1GiB}}" for role in ("prefill", "decode")),
    *(f"{role}.kv_cache=256MiB" for role in ("prefill", "decode")),
    *("engine.args.max-model-len=1024", "engine.env.STANDIN_TOKEN_SECONDS=0.05", "proxy.routing=always"),
)
ENGINES = ("decode-0", "prefill-0")


@pytest.fixture(scope="module")
def pod():
    """The Deployment's template as a static pod, which may name no Secret, for a node with one CPU."""
    (template,) = export("one-socket", "pod", *SETTINGS).templates
    for container in (*template["spec"]["initContainers"], *template["spec"]["containers"]):
        container["env"] = [each for each in container.get("env", ()) if "valueFrom" not in each]
        container["resources"]["requests"] = {**container["resources"]["requests"], "cpu": "100m"}
    metadata = {**template["metadata"], "name": "pdctl"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.fixture(scope="module")
def seen(pod, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    seen = observe_on_node(pod, folder)
    assert "error" not in seen, f"{seen['error']}\nThe logs are in {folder}/output.json."
    return seen


def expected(tokens):
    """What the stand-in answers when its KV is right."""
    sequence = list(PROMPT)
    for _ in range(tokens):
        sequence.append(zlib.crc32(array("q", sequence).tobytes()) % 1000)
    return "".join(f" w{token}" for token in sequence[len(PROMPT) :])


def count(moment, series):
    return float(re.search(rf"^{re.escape(series)} (\S+)", moment["metrics"], re.MULTILINE)[1])


def test_it_turns_ready_once_the_pair_is_proven_and_answers_through_it(seen):
    ready = seen["ready"]
    assert (json.loads(ready["health"])["status"], ready["answer"]) == ("ok", expected(8))
    assert count(ready, "pdctl_canaries_total") == count(ready, "pdctl_handovers_total") == 1
    assert count(ready, "pdctl_failed_canaries_total") == 0
    assert {each["restartCount"] for each in ready["containers"].values()} == {0}


def test_no_container_is_root_or_can_write_to_its_root(seen):
    confined = {
        "Uid": "2000",
        "Gid": "2000",
        "CapEff": "0" * 16,
        "NoNewPrivs": "1",
        "Seccomp": "2",
        "root": "ro",
    }
    assert seen["confinement"] == dict.fromkeys(("proxy", *ENGINES), confined)


def test_only_the_proxy_can_be_reached(seen):
    assert seen["engine_port"] == 0


@pytest.mark.parametrize(("name", "canaries"), [("decode-0", 2), ("prefill-0", 3)])
def test_a_killed_engine_is_restarted_and_proven_again_while_the_proxy_answers(seen, name, canaries):
    after = seen[name]
    assert {*after["answers"], after["answer"]} == {expected(8)}
    assert set(after["states"]) == {"degraded", "ok"}
    assert count(after, "pdctl_canaries_total") - count(after, "pdctl_failed_canaries_total") == canaries
    assert (after["survivors"], after["files"].count(".pool")) == ([], 1)
    assert after["containers"]["proxy"]["restartCount"] == 0


def test_a_deleted_pod_finishes_its_request_and_needs_no_kill(seen, pod):
    drain = seen["drain"]
    assert drain["was_in_flight"] and drain["answer"] == expected(500)
    assert drain["seconds"] < pod["spec"]["terminationGracePeriodSeconds"]
