"""Every export against Kubernetes' schemas, and against a real API server."""

import json
from functools import cache

import kubernetes_validate
import pytest

from pdctl.export.kubernetes.text import dump
from tests.export.apiserver import api_server, programs
from tests.export.cluster import resolve
from tests.export.manifests import AWKWARD, CASES, export, export_case


@pytest.fixture(scope="module")
def validate():
    """The library would read its schemas, megabytes of them, again for each object."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "kubernetes_validate.utils.schema_contents", cache(kubernetes_validate.utils.schema_contents)
        )
        yield lambda item: kubernetes_validate.validate(item, "1.34", strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_strict_schemas_accept(validate, case):
    for item in export_case(case).objects:
        validate(item)


@pytest.mark.slow
def test_strict_schemas_refuse_an_unknown_field(validate):
    (deployment,) = export("two-socket").of_kind("Deployment")
    deployment["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(deployment)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with api_server(
        programs(tmp_path_factory.mktemp("conda") / "env"), tmp_path_factory.mktemp("api")
    ) as run:
        assert run("create", "namespace", "restricted").returncode == 0
        label = "pod-security.kubernetes.io/enforce=restricted"
        assert run("label", "namespace", "restricted", label).returncode == 0
        yield run


def try_to_apply(kubectl, text, *options):
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    return kubectl("apply", *flags, *options, "--filename=-", text=text)


def pods_of(exported):
    """As the Deployments' controller would make them. A pod is checked further than its template."""
    return dump(
        {
            **template,
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {**template["metadata"], "name": f"p{index}"},
        }
        for index, template in enumerate(exported.templates)
    )


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_a_real_api_server_accepts(kubectl, case):
    exported = export_case(case)
    done = try_to_apply(kubectl, exported.text)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(server dry run)") == len(exported.objects)

    # Ascend, RDMA and a model folder on the nodes need more than the `restricted` standard allows.
    needs_more = case.startswith(("ascend", "awkward")) or case == "everything-split"
    namespace = "default" if needs_more else "restricted"
    done = try_to_apply(kubectl, pods_of(exported), f"--namespace={namespace}", "--output=yaml")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("qosClass: Guaranteed") == len(exported.templates)


@pytest.mark.long
def test_the_api_server_reads_awkward_values_as_written(kubectl):
    done = try_to_apply(kubectl, pods_of(export_case("awkward-pod")), "--output=json")
    assert resolve(json.loads(done.stdout)["spec"]["containers"][0])[1]["NOTE"] == AWKWARD


@pytest.mark.long
def test_the_api_server_refuses_a_bad_selector_and_too_much_privilege(kubectl):
    broken = export("xpu-pair", "pod", "kubernetes.devices={mode: dra, selector: 'device.nothing =='}")
    assert "compilation failed" in try_to_apply(kubectl, broken.text).stderr
    as_root = pods_of(export("two-socket", "pod", "kubernetes.user=0"))
    assert "violates PodSecurity" in try_to_apply(kubectl, as_root, "--namespace=restricted").stderr
