import json
import os
import random
import subprocess
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from pdctl.engine import capability_probe
from pdctl.engine.capabilities import shipped
from pdctl.engine.capability_probe import capabilities_of, module_exists, store_capabilities
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.model_config import model_from_config

V1 = "vllm.distributed.kv_transfer.kv_connector.v1"
SMALL_VLLM = {
    "vllm-0.23.0.dist-info/METADATA": "",
    "vllm/__init__.py": "import sys\nopen(sys.prefix + '/imports', 'a').write('.')",
    "vllm/platforms.py": "class current_platform:\n    device_type = ''",
    "vllm/utils/argparse_utils.py": "from argparse import ArgumentParser as FlexibleArgumentParser",
    "vllm/entrypoints/openai/cli_args.py": """
from vllm.platforms import current_platform
def make_arg_parser(parser):
    assert current_platform.device_type, "Failed to infer device type"
    parser.add_argument("--acme-lanes", "-al", type=lambda text: int(text))
    parser.add_argument("--acme-device", choices=["cpu", current_platform.device_type])
    parser.add_argument("--acme-mode", choices=["fast"], type=str.lower)
    return parser
""",
    "vllm/distributed/kv_transfer/kv_connector/factory.py": """
class KVConnectorFactory:
    _registry = {"Acme": (lambda module_path: lambda: module_path)("acme.kv")}
""",
    "vllm/model_executor/layers/quantization.py": """
QUANTIZATION_METHODS = ["exl3"]
class QuantizationConfig:
    override_quantization_method = classmethod(lambda cls: None)
_CUSTOMIZED_METHOD_TO_QUANT_CONFIG = {"exl3": type("Exl3", (QuantizationConfig,), {})}
""",
}


class SmallEngine:
    """An environment whose vLLM is laid out as 0.23's, sees no device, and counts its imports."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder, "platbase": folder}))
        self.write(SMALL_VLLM)

    def write(self, files):
        for name, text in files.items():
            (self.site / name).parent.mkdir(parents=True, exist_ok=True)
            (self.site / name).write_text(text)

    @property
    def engine(self):
        return inspect_engine(str(self.folder / "bin/python"))

    @property
    def imports(self):
        return sum(path.stat().st_size for path in self.folder.glob("imports"))


@pytest.fixture
def small(tmp_path, home):
    return SmallEngine(tmp_path / "engine")


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("max-model-len", ["max-model-len"]),
        ("max_model_len", ["max-model-len"]),
        ("tp", ["tensor-parallel-size"]),
        ("gpu-memory-util", ["gpu-memory-utilization"]),
        ("quantization", ["quantization"]),
        ("quantiz", ["quantization", "quantization-config"]),
        ("hf-over.rope_theta", ["hf-overrides"]),
        ("no-enable-prefix-cach", ["no-enable-prefix-caching"]),
        ("disable-prefix-caching", ["no-enable-prefix-caching"]),
        ("no-max-model-len", []),
        ("calculate-kv-scales", []),
        ("", []),
    ],
)
def test_a_spelling_means_what_vllm_takes_it_for(spelling, expected):
    assert list(shipped().matches(spelling)) == expected


def test_the_nearest_flag_is_offered_only_if_it_is_near():
    assert shipped().nearest("max_modle_len") == "max-model-len"
    assert shipped().nearest("make-it-quick") is None


@pytest.mark.parametrize(
    ("flag", "good", "bad", "words"),
    [
        ("dtype", "half", "bflaot16", "the nearest is `bfloat16`"),
        ("max-model-len", "25.6k", "1.5K", "a size"),
        ("max-model-len", "auto", True, "needs a value"),
        ("max-num-seqs", "8", 8.5, "a whole number"),
        ("max-lora-rank", 64, 48, "one of"),
        ("gpu-memory-utilization", 1, "90%", "a number"),
        ("enforce-eager", False, "false", "true or false"),
        ("disable-log-stats", True, False, "no `no-disable-log-stats`"),
        ("compilation-config", {"mode": 0}, "{mode: 0}", "JSON"),
        ("kv-transfer-config", '{"size": 80m}', "nixl", "JSON"),
        ("cudagraph-capture-sizes", [1, 2], "1,2", "a whole number"),
        ("tokenizer", ["a"], ["a", "b"], "one value"),
    ],
)
def test_a_wrong_value_is_explained(flag, good, bad, words):
    assert shipped().flags[flag].fault(good) is None
    assert words in shipped().flags[flag].fault(bad)


def test_the_shipped_table_is_not_narrowed_to_one_device():
    assert not shipped().is_installed
    assert shipped().flags["mm-processor-device"].fault("cuda") is None


def test_connectors_are_judged_as_vllms_factory_does():
    fault = shipped().connector_fault
    assert fault("NixlConnector", None) is fault("NixlConnector", f"{V1}.nixl") is None
    assert fault("Mine", "my_connector") is None
    assert "the nearest is `NixlConnector`" in fault("NIXLConnector", None)
    assert fault("SharedStorageConnector", None).endswith("has no connector `SharedStorageConnector`")
    assert f"is in `{V1}.nixl`" in fault("NixlConnector", f"{V1}.nixl_connector")
    assert "empty" in fault("NixlConnector", "")


def test_quantization_methods_are_known_by_their_checkpoints_names_too():
    for method in ("awq", "GPTQ", "compressed_tensors", "auto-round", "modelopt_nvfp4", "None"):
        assert shipped().quantization_fault(method) is None
    assert "no quantization method `exl3`" in shipped().quantization_fault("exl3")
    assert "the nearest is `gptq`" in shipped().quantization_fault("gtpq")
    assert replace(shipped(), has_quantization_overrides=True).quantization_fault("exl3") is None


@pytest.mark.parametrize(
    ("config", "method"),
    [
        ({}, None),
        ({"quantization_config": {"quant_method": 4}}, None),
        ({"quantization_config": {"quant_method": "exl3"}}, "exl3"),
        ({"text_config": {"compression_config": {"quant_method": "awq"}}}, "awq"),
        ({"quantization_config": {"quant_method": "nvfp4", "producer": {"name": "modelopt"}}}, "modelopt"),
    ],
)
def test_a_model_has_its_checkpoints_method(config, method):
    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    assert model_from_config("m", {**shape, **config}).quant_method == method


@pytest.mark.slow
def test_an_engine_is_asked_once_until_its_packages_change(small):
    found = capabilities_of(small.engine)
    assert (found.version, found.is_installed, found.connectors) == ("0.23.0", True, {"Acme": "acme.kv"})
    assert found.matches("al") == ("acme-lanes",)
    assert found.flags["acme-lanes"].fault("many")
    assert found.flags["acme-device"].fault("npu") is found.flags["acme-mode"].fault("FAST") is None
    assert found.quantization_fault("exl3") is None
    assert found.quantization_fault("awq")
    assert (capabilities_of(small.engine), small.imports) == (found, 1)
    small.write({"plugin-1.0.dist-info/METADATA": ""})
    assert (capabilities_of(small.engine), small.imports) == (found, 2)
    assert not list(small.folder.glob("pdctl*"))


@pytest.mark.slow
def test_a_failure_gives_the_shipped_table_and_is_retried_only_later(small, home):
    small.write({"vllm/platforms.py": "raise ImportError('no torch')"})
    assert (
        capabilities_of(None) is capabilities_of(small.engine) is capabilities_of(small.engine) is shipped()
    )
    assert small.imports == 1
    small.write({"vllm/platforms.py": SMALL_VLLM["vllm/platforms.py"]})
    os.utime(next(home.rglob("*.json")), (0, 0))
    assert capabilities_of(small.engine).is_installed


@pytest.mark.parametrize("text", ["", "[]", '{"version": 99}'])
def test_a_damaged_or_later_cache_is_made_again(small, home, text):
    found = capabilities_of(small.engine)
    next(home.rglob("*.json")).write_text(text)
    assert capabilities_of(small.engine) == found


def test_an_answer_needs_no_writable_cache(small, home):
    home.write_text("not a folder")
    assert capabilities_of(small.engine).is_installed


@pytest.mark.slow
def test_concurrent_runs_leave_one_whole_file(small, home):
    with ThreadPoolExecutor(4) as pool:
        assert all(found.is_installed for found in pool.map(capabilities_of, [small.engine] * 4))
    (path,) = (home / "cache/capabilities").iterdir()
    assert json.loads(path.read_text())["flags"]


@pytest.mark.slow
def test_installs_answer_serves_every_home_and_install_retries_a_failure(small, home):
    small.write({"vllm/platforms.py": "raise ImportError('no torch')"})
    assert "no torch" in store_capabilities(small.engine)
    small.write({"vllm/platforms.py": SMALL_VLLM["vllm/platforms.py"]})
    assert store_capabilities(small.engine) is store_capabilities(small.engine) is None
    assert capabilities_of(small.engine).is_installed
    assert (small.imports, home.exists()) == (2, False)


@pytest.mark.slow
def test_a_module_is_found_without_importing_anything(small, tmp_path):
    (tmp_path / "mine/acme/spaces").mkdir(parents=True)
    (tmp_path / "mine/acme/__init__.py").write_text("import vllm")
    (tmp_path / "mine/acme/spaces/kv.py").touch()
    env, engine = {"PYTHONPATH": str(tmp_path / "mine")}, small.engine
    assert module_exists(engine, "acme.spaces.kv", env)
    assert module_exists(engine, "vllm.platforms", {})
    assert not module_exists(engine, "acme.spaces.kv", {})
    for name in ("acme.kv", "acme.spaces.kv.Connector", "capabilities", ".acme"):
        assert not module_exists(engine, name, env)
    assert small.imports == 0


def words_of(name, value):
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in value)]
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]


def real_parser(engine, lists):
    env = {
        "PYTHONPATH": os.pathsep.join(
            [str(Path(capability_probe.__file__).with_name("probes")), os.environ.get("PYTHONPATH", "")]
        ),
        "LD_LIBRARY_PATH": os.pathsep.join(engine.library_dirs),
        "HF_HUB_OFFLINE": "1",
    }
    command = [engine.python, Path(__file__).with_name("ask_parser.py")]
    done = subprocess.run(
        command, input=json.dumps(lists), env={**os.environ, **env}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.engine
def test_the_real_parser_agrees(engine_python, home):
    engine = inspect_engine(engine_python)
    found, seeded = capabilities_of(engine), random.Random(0)
    assert found.is_installed
    assert found.connector_fault("NixlConnector", found.connectors["NixlConnector"]) is None
    assert found.quantization_fault("fp8") is None
    common = [True, False, 0, 8, -1, 0.5, "", "None", "auto", "word", "4k", {}, [1, 2]]
    rare = [1e-5, 2.0, "AUTO", "none", " 8 ", "1_000", "1.5K", "2.5g", "inf", "1,2", "[]", '["*"]', "null"]
    rare += ['{"a": 1k}', "{a: 1}", {"a": 1}, ["a"], ["a", "b"], [{}], "08", "model,worker", "true"]
    values = [
        (flag, value)
        for flag in found.flags.values()
        for value in [*common, *seeded.sample(rare, 3), *flag.choices, *map(str.upper, flag.choices[:1])]
    ]
    names = [name for flag in found.flags.values() for name in (flag.name, *flag.negations)]
    starts = [name[: seeded.randint(5, max(5, len(name)))] for name in names * 2]
    starts += [name.replace("-", "_") for name in names] + [f"{name}x" for name in names]
    results = real_parser(
        engine, [words_of(flag.name, value) for flag, value in values] + [[f"--{s}", "1"] for s in starts]
    )

    faults = {True: [], False: []}
    for (flag, value), real in zip(values, results, strict=False):
        # `--no-NAME` may be the start of another flag, which is then the one that is turned off.
        faults[not real["refusal"] and real["flag"] == flag.name].append(flag.fault(value))
    assert list(filter(None, faults[True])) == []
    assert len(faults[True]) > 1000
    assert sum(map(bool, faults[False])) > 0.8 * len(faults[False])

    for start, real in zip(starts, results[len(values) :], strict=True):
        ours = {name.removeprefix("no-") for name in found.matches(start)}
        if real["flag"]:
            assert len(found.matches(start)) == 1, start
            assert ours == {name.removeprefix("no-") for name in found.matches(real["flag"])}, start
        elif "ambiguous" in real["refusal"]:
            assert ours, start
        else:
            assert bool(ours) != ("unrecognized" in real["refusal"]), (start, real)
