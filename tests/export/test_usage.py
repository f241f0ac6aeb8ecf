import pytest

from tests.export.manifests import export
from tests.export.test_disk_cache import claims

KEYS = "proxy.api_key_file=keys.txt"


@pytest.mark.parametrize(("layout", "mode"), [("pod", "ReadWriteOnce"), ("split", "ReadWriteMany")])
def test_usage_goes_to_a_claim_that_the_proxy_can_write(layout, mode):
    exported = export("two-socket", layout, KEYS, "kubernetes.usage.storage_class=nfs")
    claim = claims(exported)["two-socket-usage"]
    assert (claim["accessModes"], claim["storageClassName"]) == ([mode], "nfs")
    pod = exported.of_kind("Deployment")[-1]["spec"]["template"]["spec"]
    assert {"name": "usage", "persistentVolumeClaim": {"claimName": "two-socket-usage"}} in pod["volumes"]
    assert pod["securityContext"]["fsGroup"] and "usage" not in exported.warnings


def test_an_existing_claim_is_not_created_and_a_team_without_one_is_told():
    exported = export("two-socket", "pod", "kubernetes.usage.claim=mine")
    assert not claims(exported)
    assert exported.volumes()["usage"]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert "kubernetes.usage.storage_class" in export("two-socket", "pod", KEYS).warnings
