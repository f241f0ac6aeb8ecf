"""A real kube-apiserver and etcd on loopback, from conda-forge."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.deployment import wait_for

PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")
_PROGRAMS = ("kube-apiserver", "kubectl", "etcd")


def programs(folder, packages=PACKAGES, names=_PROGRAMS):
    """The folder with the programs: PDCTL_TEST_KUBE_BIN, or else a fresh install under `folder`."""
    if given := os.environ.get("PDCTL_TEST_KUBE_BIN"):
        return Path(given)
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not installer:
        pytest.fail(f"install micromamba, or set PDCTL_TEST_KUBE_BIN to a folder with {', '.join(names)}")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run(
        [installer, "create", "--yes", "--quiet", "--prefix", folder, *channel, *packages], check=True
    )
    return folder / "bin"


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [item.getsockname()[1] for item in sockets]


@contextmanager
def api_server(tools, folder):
    """Yields a function that runs kubectl against it."""
    client, peer, port = _free_ports(3)
    store, peer_url = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    token, key = secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").touch()
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = [
        *(tools / "etcd", f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer_url}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
    ]
    server = [
        *(tools / "kube-apiserver", f"--etcd-servers={store}", f"--cert-dir={folder}/certs"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/16"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=https://localhost", f"--token-auth-file={folder}/tokens.csv"),
        # No controller runs here to make each namespace's default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    options = [
        *(f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache", f"--token={token}"),
        *(f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify"),
    ]

    def kubectl(*args, text=None):
        return subprocess.run(
            [tools / "kubectl", *options, *args], input=text, capture_output=True, text=True
        )

    def ready():
        time.sleep(1)  # kubectl takes the CPU from the server
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-4000:]
        return kubectl("get", "--raw=/readyz").returncode == 0

    with (folder / "log").open("w") as log:
        processes = [subprocess.Popen(argv, stdout=log, stderr=log) for argv in (etcd, server)]
    try:
        wait_for(ready, 300, "the API server")
        yield kubectl
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()
