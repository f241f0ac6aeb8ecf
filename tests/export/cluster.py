"""A stand-in for kubelets: runs manifests' own commands and environments in Linux namespaces.

Each pod has its own network, IPC, process and mount namespaces, and a /dev/shm of the size that it asks
for. Pods are joined by a bridge that lives in a namespace too, so the machine's network stays untouched
and out of reach. Only image programs and volume paths are mapped. Processes stay root, without capabilities.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.deployment import wait_for

ROOT = Path(__file__).parent.parent.parent
# The first process of a pod. When its input closes it exits, and the kernel ends all the others.
_PAUSE = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
)
_FETCH = """
import json, sys, urllib.request
url, body, headers = json.load(sys.stdin)
request = urllib.request.Request(url, body and body.encode(), headers)
try:
    response = urllib.request.urlopen(request, timeout=300)
except urllib.error.HTTPError as error:
    response = error
except OSError as error:
    json.dump([0, str(error)], sys.stdout)
    sys.exit()
json.dump([response.status, response.read().decode()], sys.stdout)
"""
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def expand(text, variables):
    """As the kubelet does it: `$(NAME)` if that is set, and `$$` for `$`."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


def resolve(container, pod_ip="10.0.0.1", secrets=None):
    """The argv and the environment that a container starts with."""
    env = {}
    for variable in container.get("env", []):
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            env[variable["name"]] = {"status.podIP": pod_ip}[source["fieldRef"]["fieldPath"]]
        elif reference := source.get("secretKeyRef"):
            if reference["key"] in (secrets or {}) or not reference.get("optional"):
                env[variable["name"]] = secrets[reference["key"]]
        else:
            env[variable["name"]] = expand(variable["value"], env)
    return [expand(word, env) for word in container.get("command", []) + container.get("args", [])], env


class Sandbox:
    def __init__(self):
        namespaces = ["--net", "--ipc", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, sys.executable, "-S", "-c", _PAUSE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": _PATH},
        )
        assert self._holder.stdout.readline(), "could not make namespaces"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--ipc", "--uts", "--pid", "--mount"]
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *argv, **options):
        options = {"check": True, "text": True, "stdout": subprocess.PIPE, "env": {"PATH": _PATH}, **options}
        return subprocess.run([*self.enter, *map(str, argv)], **options)

    def fetch(self, url, body=None, headers=None):
        """The status and the text; status 0 if nothing answered."""
        request = [url, body and json.dumps(body), {"Content-Type": "application/json", **(headers or {})}]
        return json.loads(self.run(sys.executable, "-S", "-c", _FETCH, input=json.dumps(request)).stdout)

    def close(self):
        self._holder.stdin.close()
        self._holder.wait()


@dataclass
class Container:
    spec: dict
    pod: "Pod"
    cpus: list
    process: subprocess.Popen | None = None

    def _call(self, argv):
        _, env = resolve(self.spec, self.pod.ip, self.pod.cluster.secrets)
        programs, image_env = self.pod.cluster.image(self.spec["image"])
        argv = [*programs[argv[0]], *map(self._mapped, argv[1:])]
        env = {"PATH": _PATH, **image_env, **{name: self._mapped(value) for name, value in env.items()}}
        confine = ["setpriv", "--no-new-privs", "--bounding-set=-all", "taskset", "-c"]
        log = (self.pod.folder / f"{self.spec['name']}.log").open("a")
        with log:
            return subprocess.Popen(
                [*self.pod.sandbox.enter, *confine, ",".join(map(str, self.cpus)), *argv],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _mapped(self, text):
        for mount in self.spec.get("volumeMounts", []):
            if mount["mountPath"] not in ("/dev/shm", "/tmp"):
                folder = str(self.pod.volume(mount["name"]))
                text = re.sub(rf"^{mount['mountPath']}(?=/|$)", folder, text)
        return text

    def start(self):
        self.process = self._call(resolve(self.spec, self.pod.ip, self.pod.cluster.secrets)[0])
        return self.process

    def passes(self, probe):
        assert self.process.poll() is None, f"{self.spec['name']} exited:\n{self.log()[-6000:]}"
        action = self.spec[probe]
        if "exec" in action:
            return self._call(action["exec"]["command"]).wait() == 0
        port = self.port(action["httpGet"]["port"])
        return self.pod.cluster.fetch(f"http://{self.pod.ip}:{port}{action['httpGet']['path']}")[0] == 200

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.spec.get("ports", [])}.get(name, name)

    def log(self):
        return (self.pod.folder / f"{self.spec['name']}.log").read_text()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def terminate(self):
        """The preStop hook, then SIGTERM. Returns the exit status."""
        hook = self.spec["lifecycle"]["preStop"]
        if "sleep" in hook:
            time.sleep(hook["sleep"]["seconds"])
        else:
            assert self._call(hook["exec"]["command"]).wait() == 0, self.log()[-2000:]
        psutil.Process(self.process.pid).children()[0].send_signal(signal.SIGTERM)
        return self.process.wait(self.pod.spec["terminationGracePeriodSeconds"])


class Pod:
    def __init__(self, cluster, name, template):
        self.cluster, self.name = cluster, name
        self.spec, self.labels = template["spec"], template["metadata"]["labels"]
        self.folder = cluster.folder / name
        self.folder.mkdir()
        self.ready = False
        self.sandbox = cluster.sandbox()
        number = len(cluster.pods) + 2
        self.ip = f"10.244.0.{number}"
        # Process ids differ between namespaces, so the link is made from outside.
        ends = [f"veth{number}", "netns", cluster.node.pid, "type", "veth"]
        ends += ["peer", "name", "eth0", "netns", self.sandbox.pid]
        subprocess.run(["ip", "link", "add", *map(str, ends)], check=True, env={"PATH": _PATH})
        cluster.node.run("ip", "link", "set", f"veth{number}", "master", "bridge0", "up")
        self.sandbox.run("ip", "address", "add", f"{self.ip}/24", "dev", "eth0")
        self.sandbox.run("ip", "link", "set", "eth0", "up")
        self.sandbox.run("hostname", name)
        # UCX finds network devices there, and a sysfs shows those of the namespace that mounted it.
        self.sandbox.run("mount", "--no-mtab", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
        self.sandbox.run("mount", "--no-mtab", "--bind", cluster.hosts, "/etc/hosts")
        self.sandbox.run("mount", "--no-mtab", "--bind", cluster.nsswitch, "/etc/nsswitch.conf")
        limits = {
            volume["name"]: volume.get("emptyDir", {}).get("sizeLimit")
            for volume in self.spec.get("volumes", [])
        }
        size = (limits.get("shm") or "64Mi").removesuffix("i")
        self.sandbox.run("mount", "--no-mtab", "-t", "tmpfs", "-o", f"size={size}", "shm", "/dev/shm")
        assert len(self.spec["containers"]) == 1 or self.spec["shareProcessNamespace"]
        self.containers = {
            spec["name"]: Container(spec, self, cluster.grant(spec)) for spec in self.spec["containers"]
        }

    def volume(self, name):
        folder = self.cluster.volumes.get(name, self.folder / name)
        folder.mkdir(exist_ok=True)
        return folder

    def start(self):
        for spec in self.spec.get("initContainers", []):
            container = Container(spec, self, self.cluster.all_cpus)
            assert container.start().wait() == 0, container.log()
        for container in self.containers.values():
            container.start()

    def passes(self, probe):
        return all(container.passes(probe) for container in self.containers.values())


class Cluster(ExitStack):
    def __init__(self, objects, folder, *, engine_python, engine_env=None, volumes=None, secrets=None):
        super().__init__()
        self.objects, self.folder = objects, folder
        self.volumes, self.secrets = volumes or {}, secrets or {}
        self._engine = {"python3": [engine_python]}, engine_env or {}
        self.all_cpus = sorted(os.sched_getaffinity(0))
        self._granted = 0
        self.pods = []
        self.hosts = folder / "hosts"
        self.hosts.touch()
        self.nsswitch = folder / "nsswitch.conf"
        self.nsswitch.write_text("hosts: files\n")

    def start(self, probe_period=2):
        """Each probe is a process, which takes the CPU from the engines that are starting."""
        self.node = self.sandbox()
        self.node.run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        self.node.run("ip", "address", "add", "10.244.0.1/24", "dev", "bridge0")
        for deployment in self.of_kind("Deployment"):
            for replica in range(deployment["spec"]["replicas"]):
                name = f"{deployment['metadata']['name']}-{replica}"
                self.pods.append(Pod(self, name, deployment["spec"]["template"]))
        self.publish_names()
        for pod in self.pods:
            pod.start()
        what = f"every pod to be ready (logs: {self.folder})"
        wait_for(lambda: self._update_readiness(probe_period), 1200, what)
        wait_for(self._proxy_knows_all_engines, what="the proxy to find the engines")

    def _proxy_knows_all_engines(self):
        metrics = self.fetch(f"{self.url()}/metrics")[1]
        engines = self.containers("prefill") + self.containers("decode")
        return len(re.findall(r"^pdctl_engine_up\{.*\} 1", metrics, re.MULTILINE)) == len(engines)

    def _update_readiness(self, pause):
        time.sleep(pause)
        for pod in self.pods:
            if not pod.ready and pod.passes("startupProbe") and pod.passes("readinessProbe"):
                pod.ready = True
                self.publish_names()
        return all(pod.ready for pod in self.pods)

    def sandbox(self):
        sandbox = Sandbox()
        self.callback(sandbox.close)
        return sandbox

    def image(self, name):
        if "pdctl" not in name:
            return self._engine
        programs = {"python3": [sys.executable], "pdctl": [sys.executable, "-m", "pdctl"]}
        return programs, {"PYTHONPATH": str(ROOT)}

    def grant(self, container):
        """Engines get CPUs of their own, as under the static CPU manager."""
        if "pdctl" in container["image"]:
            return self.all_cpus
        first, self._granted = self._granted, self._granted + int(container["resources"]["limits"]["cpu"])
        return [self.all_cpus[index % len(self.all_cpus)] for index in range(first, self._granted)]

    def of_kind(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def endpoints(self, service):
        return [
            pod
            for pod in self.pods
            if pod.ready and service["spec"]["selector"].items() <= pod.labels.items()
        ]

    def publish_names(self):
        """A headless Service's name stands for its ready pods."""
        lines = ["127.0.0.1 localhost", *(f"{pod.ip} {pod.name}" for pod in self.pods)]
        for service in self.of_kind("Service"):
            if service["spec"].get("clusterIP") == "None":
                lines += [f"{pod.ip} {service['metadata']['name']}" for pod in self.endpoints(service)]
        # In place and never shorter, since it is bind-mounted and may be read at any moment.
        with self.hosts.open("r+") as file:
            file.write("\n".join(lines).ljust(4000, "\n"))

    def fetch(self, *request):
        return self.node.fetch(*request)

    def url(self):
        """Where the Service that clients use leads."""
        (service,) = (item for item in self.of_kind("Service") if "clusterIP" not in item["spec"])
        pod = self.endpoints(service)[0]
        return f"http://{pod.ip}:{pod.containers['proxy'].port(service['spec']['ports'][0]['targetPort'])}"

    def containers(self, role):
        return [item for pod in self.pods for name, item in pod.containers.items() if name.startswith(role)]

    def metrics(self, engine):
        argv, _ = resolve(engine.spec, secrets=self.secrets)
        port = argv[argv.index("--port") + 1]
        status, text = engine.pod.sandbox.fetch(f"http://127.0.0.1:{port}/metrics")
        assert status == 200, text
        return text

    def delete(self, pods):
        """As on `kubectl delete pod`: out of the Services, and every container told at once."""
        for pod in pods:
            pod.ready = False
        self.publish_names()
        containers = [container for pod in pods for container in pod.containers.values()]
        with ThreadPoolExecutor(len(containers)) as pool:
            return list(pool.map(Container.terminate, containers))


def lacking():
    """Why this machine can't make such a cluster, if so."""
    tools = ("ip", "unshare", "nsenter", "setpriv", "taskset", "mount", "hostname")
    if missing := [tool for tool in tools if not shutil.which(tool, path=_PATH)]:
        return f"needs {', '.join(missing)} (iproute2 and util-linux)"
    trial = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, env={"PATH": _PATH})
    return "needs root, to make namespaces" if trial.returncode else None
