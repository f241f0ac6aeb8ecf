"""What plans assume, against vLLM's source: the engine's, or a release's at PDCTL_TEST_VLLM_SOURCE."""

import os
import re
from pathlib import Path

import pytest

from pdctl.engine import metrics
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.versions import OLD_SERVER_MODULE, SERVER_MODULE, Feature, supports
from tests.plan.builders import cards, engine, machine, plan

pytestmark = pytest.mark.engine

CONNECTORS = "distributed/kv_transfer/kv_connector"
SIGNS = {
    Feature.LEGACY_KV_KEYS: ("config/kv_transfer.py", "    kv_rank: int"),
    Feature.KV_LOAD_FAILURE_POLICY: ("config/kv_transfer.py", "    kv_load_failure_policy:"),
    Feature.MODEL_RUNNER_CHOICE: ("envs.py", '"VLLM_USE_V2_MODEL_RUNNER": '),
    Feature.AUTO_MODEL_LENGTH: ("engine/arg_utils.py", "human_readable_int_or_auto"),
    Feature.P2P_NCCL_CONNECTOR: (f"{CONNECTORS}/factory.py", '"P2pNcclConnector"'),
    Feature.EXAMPLE_CONNECTOR: (f"{CONNECTORS}/factory.py", '"ExampleConnector"'),
    Feature.NIXL_PULL_AND_PUSH: (f"{CONNECTORS}/factory.py", '"NixlPullConnector"'),
}


class Source:
    def __init__(self, folder):
        self.folder = folder
        self.version = re.search(r"__version__ = version = .([^+'\"]+)", self.text("_version.py"))[1]

    def text(self, *patterns):
        return "\n".join(file.read_text() for pattern in patterns for file in self.folder.glob(pattern))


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
    assert {flag for flag in flags if known.isdisjoint((flag, flag.replace("-", "_")))} == set()


def test_every_metric_that_is_read_exists(source):
    known = set(re.findall(r'"(vllm:\w+)"', source.text("v1/metrics/*.py", f"{CONNECTORS}/v1/nixl/*.py")))
    read = {re.sub("_(total|sum|count)$", "", name) for name in metrics._NAMES if "tmpfs" not in name}
    assert read - known == set()
