from tests.export.manifests import export
from tests.export.test_systemd import settings, unit

CACHE = "cache={disk: 50GiB, path: /data/my kv}"


def claims(exported):
    return {each["metadata"]["name"]: each["spec"] for each in exported.of_kind("PersistentVolumeClaim")}


def test_a_pods_engines_and_proxy_share_a_claim():
    exported = export("two-socket", "pod", CACHE)
    assert claims(exported) == {
        "two-socket-kv": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "58Gi"}}}
    }
    assert exported.volumes()["disk-cache"]["persistentVolumeClaim"] == {"claimName": "two-socket-kv"}
    for container in exported.containers.values():
        assert {"name": "disk-cache", "mountPath": "/disk-cache"} in container["volumeMounts"]
    extra = exported.kv_config("decode-0")["kv_connector_extra_config"]
    assert extra["disk_path"] == "/disk-cache/kv"
    assert {"name": "PDCTL_WRITES_DIR", "value": extra["path"]} in exported.containers["decode-0"]["env"]
    assert "--disk-cache=/disk-cache/kv" in exported.containers["proxy"]["args"]
    assert "cache.path does not carry over" in exported.warnings


def test_an_existing_claim_is_not_created():
    exported = export("two-socket", "pod", CACHE, "kubernetes.disk_cache.claim=mine")
    assert not claims(exported)
    assert exported.volumes()["disk-cache"]["persistentVolumeClaim"] == {"claimName": "mine"}


def test_in_split_only_unified_engines_have_it():
    split = export("two-socket", "split", CACHE)
    assert not claims(split) and "cache.disk has no effect" in split.warnings
    unified = export("two-socket", "split", CACHE, "prefill=null", "decode=null", "unified.replicas=2")
    assert claims(unified)["two-socket-kv"]["accessModes"] == ["ReadWriteMany"]


def test_a_unit_waits_for_the_folders_disk():
    exported = unit(overrides=[CACHE], account="serve")
    assert settings(exported.text)["RequiresMountsFor"] == '"/data/my kv"'
    assert "install -d -m 700 -o serve '/data/my kv'" in exported.warnings[-1]
    assert "RequiresMountsFor" not in unit().text
