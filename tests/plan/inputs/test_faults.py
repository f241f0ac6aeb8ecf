"""The engine checks the plan."""

import json
import re
from dataclasses import replace

import pytest

from pdctl.engine.capabilities import Flag, shipped
from pdctl.errors import BadInputError
from tests.plan.builders import SMOL, cards, engine, flag, machine, plan

HOST = machine(devices=cards("cuda", 0, 0))
OWN = replace(shipped(), is_installed=True)
DEAD_MODULE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl_connector"


def args(**flags):
    return {"engine": {"args": {name.replace("_", "-"): value for name, value in flags.items()}}}


def connector(name, **keys):
    return {"transfer": {"connector": {"kv_connector": name, **keys}}}


def refusal(model=SMOL, capabilities=OWN, **settings):
    with pytest.raises(BadInputError) as error:
        plan(HOST, model, using=engine(capabilities=capabilities), **settings)
    return f"{error.value.message} {error.value.fix}"


LACKS = [
    (args(enforce_eagre=True), "no flag of vLLM.*`enforce-eager`"),
    ({**args(calculate_kv_scales=True), "unified": {}}, "no longer has.*KV scales"),
    (args(rope_theta=5), "no longer has.*`hf-overrides`"),
    (args(max_num_partial_prefills=2), "no flag of vLLM"),
    (args(max_num=4), "`max-num-batched-tokens` or"),
    (args(scheduling_policy="priorty"), "the nearest is `priority`"),
    (args(seed="x"), "`seed` takes a whole number"),
    (args(quantization="bitsandbytes"), "no quantization method `bitsandbytes`"),
    (args(quantization=["exl3"]), "no quantization method `exl3`"),
    ({"model": replace(SMOL, quant_method="exl3")}, "`exl3`.*format of smol"),
    (connector("SharedStorageConnector"), "no connector `SharedStorageConnector`"),
    (connector("NixelConnector"), "the nearest is `NixlConnector`"),
    (connector("NixlConnector", kv_connector_module_path=DEAD_MODULE), "no module"),
]


@pytest.mark.parametrize(("settings", "words"), LACKS)
def test_what_the_installed_engine_lacks_is_refused(settings, words):
    assert re.search(words, refusal(**settings))


@pytest.mark.parametrize(("settings", "words"), LACKS)
def test_without_an_engine_it_is_only_warned_of(settings, words):
    assert any(re.search(words, warning) for warning in plan(HOST, **settings).warnings)


def test_a_plugins_names_are_accepted():
    flags = {**OWN.flags, "acme-mode": Flag("acme-mode")}
    plugged = replace(OWN, flags=flags, quantization_methods=("acme",))
    made = plan(HOST, using=engine(capabilities=plugged), **args(acme=1, quantization="acme"))
    assert (flag(made.instances[0], "acme-mode"), made.warnings) == ("1", ())


def test_an_abbreviation_is_planned_as_its_flag():
    short, full = (
        plan(HOST, **args(**{name: 0.3})) for name in ("gpu_memory_util", "gpu_memory_utilization")
    )
    assert short == full != plan(HOST)


def test_one_refusal_lists_every_fault_with_its_fix_and_no_secret():
    text = refusal(
        **args(swap_space=4, dtype="int3", sed=1, pipeline_parallel_size=2, kv_cache_dtyp="fp8"),
        prefill={"args": {"port": 9, "api-key": "hush", "revision": "a"}},
        decode={"env": {"VLLM_PORT": "20000"}},
    )
    names = (
        "swap-space",
        "dtype",
        "sed",
        "pipeline-parallel-size",
        "port",
        "api-key",
        "revision",
        "VLLM_PORT",
    )
    assert "there are 8 faults" in text and text.count("\n    fix: ") == 8
    assert all(f"`{name}" in text for name in names) and "8100" in text and "hush" not in text


def test_a_fault_in_the_placement_is_listed_beside_those_in_the_flags():
    text = refusal(**args(swap_space=4, port=9), decode={"devices": 7})
    assert "3 faults" in text and all(word in text for word in ("swap-space", "`port`", "device 7"))


def test_an_unknown_connector_is_told_what_it_must_do_and_gets_no_advice_on_transports():
    own = connector("Mine", kv_connector_module_path="mine")
    made = plan(HOST, using=engine(capabilities=OWN), transfer={**own["transfer"], "ucx_tls": "all"})
    (warning,) = made.warnings
    assert "Prefill must return a handle" in warning
    assert not re.search("UCX|TCP|NIXL", str((made.choices, made.assumptions, made.transfer.reason)))


def test_nixl_over_other_backends_claims_nothing_of_ucx():
    made = plan(HOST, **connector("NixlConnector", kv_connector_extra_config={"backends": ["LIBFABRIC"]}))
    assert not re.search(
        "UCX|cuda_ipc", str((made.choices, made.assumptions, made.transfer, made.instances[0].env))
    )


@pytest.mark.engine
def test_the_real_engine_refuses_a_file_before_anything_starts(pdctl, engine_python, tmp_path):
    topology = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        **args(enforce_eagre=True, scheduling_policy="priorty", quantization="exl3"),
        **connector("Mine", kv_connector_module_path="no_such_module"),
    }
    (tmp_path / "t.yaml").write_text(json.dumps(topology))
    unit = pdctl("export", "systemd", "-t", tmp_path / "t.yaml", "--python", engine_python)
    assert unit.returncode == 2 and "`enforce-eager`" in unit.stderr
    for command in ("plan", "up"):
        done = pdctl(command, "-t", tmp_path / "t.yaml", "--python", engine_python)
        assert done.returncode == 2 and "there are 4 faults" in done.stderr, done.stderr
        assert all(
            word in done.stderr for word in ("`enforce-eager`", "`priority`", "`exl3`", "no_such_module")
        )
