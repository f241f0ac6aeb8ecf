import json
from pathlib import Path

import pytest
import yaml

from pdctl.errors import BadInputError
from pdctl.topology.load import load_topology, locate, shipped_configs
from pdctl.topology.schema import RoleSpec, Topology
from pdctl.units import GIB

CLEAN = """\
model: org/m
platform: cpu
prefill:
  socket: 0
  kv_cache: 40GiB
decode:
  cpus: 0-3,8
  kv_cache: 40GiB
"""
EXPECTED = Topology(
    name="t",
    model="org/m",
    platform="cpu",
    prefill=RoleSpec(socket=0, kv_cache=40 * GIB),
    decode=RoleSpec(cpus=(0, 1, 2, 3, 8), kv_cache=40 * GIB),
)
MERGED = """\
model: org/m
platform: cpu
{holder}: &base {{kv-cache: 40G}}
prefill: &prefill {{<<: *base, socket: 0}}
decode: {{<<: [*base, {{kv_cache: 1G, CPUs: 9}}], cpus: 0-3,8}}
"""
SAVED_FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": f"# café\n{CLEAN}".encode("cp1252"),
    "case": CLEAN.replace("socket", "Socket").replace("cpu", "CPU"),
    "dashes": CLEAN.replace("kv_cache", "kv-cache"),
    "camel": CLEAN.replace("kv_cache", "kvCache"),
    "sizes": CLEAN.replace("40GiB", "40 GiB", 1).replace("40GiB", "40Gi"),
    "list": CLEAN.replace("0-3,8", "[8, 0-2, 3]"),
    "quoted": CLEAN.replace(": 0\n", ': "0"\n'),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "zero-width spaces": CLEAN.replace("org/m", "org/m\u200b"),
    "markers": f"---\n{CLEAN}...\n---\n",
    "json": json.dumps(yaml.safe_load(CLEAN)),
    "empty sections": f"{CLEAN}proxy:\nengine:\n  args:\n  env:\n",
    "x- anchor": MERGED.format(holder="x-base"),
    "named anchor": MERGED.format(holder="common"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them(load, form):
    assert load(SAVED_FORMS[form]) == EXPECTED


def test_a_model_alone_runs_both_roles(load):
    assert load("model: org/m").roles == {"prefill": RoleSpec(), "decode": RoleSpec()}


def test_an_empty_unified_section_still_counts(load):
    assert load("model: m\nunified:\n").roles == {"unified": RoleSpec()}


def test_one_number_is_one_cpu_and_never_octal(load):
    assert load("model: m\nprefill: {cpus: 010}").prefill.cpus == (10,)


def test_one_value_stands_for_a_list_of_one(load):
    assert load("model: m\nkubernetes: {groups: 107}").kubernetes.groups == (107,)


def test_times_take_units(load):
    topology = load("model: m\nsupervisor: {start_timeout: 5min}\ntransfer: {lease_seconds: 30s}")
    assert (topology.supervisor.start_timeout, topology.transfer.lease_seconds) == (300, 30)


@pytest.mark.parametrize(
    "text", ["010", "on", "no", "1.10", "0x1F", "12:30", "null", "2024-01-01", "$(id)", ""]
)
def test_env_values_stay_the_users_text(load, text):
    assert load(f"model: m\nengine:\n  env:\n    http_Proxy: {text}\n").engine.env == {"http_Proxy": text}
    option = "engine.env={A: 'null'}" if text == "null" else f"engine.env.A={text}"
    assert load("model: m", option).engine.env == {"A": text}


@pytest.mark.parametrize("section", ["engine", "decode"])
@pytest.mark.parametrize("option", ["{}.env.A=null", "{}.env={{A: null}}", "{}={{env: {{A: null}}}}"])
def test_null_in_an_option_removes_a_variable(load, section, option):
    text = f"model: m\n{section}: {{env: {{A: 1, B: null}}}}"
    topology = load(text, option.format(section), f"{section}.env.C=null", f"{section}.env.D=~")
    assert getattr(topology, section).env == {"B": "null", "D": "~"}


def test_engine_args(load):
    args = load("""
model: m
engine:
  args:
    --Max_Model_Len: 8192
    enforce-eager: yes
    no-enable-prefix-caching: true
    revision: 1.10
    code-revision: 1234e56
    gpu-memory-utilization: 0.8
    served-model-name: ["no", 007]
    -q: fp8
    compilation_config.cudagraph_mode: NONE
    hf-overrides: {rms_norm_eps: 1e-5, rope_scaling: null, factor: 4.00, lang: no, args: {a_b: true}}
""").engine.args
    assert args == {
        "max-model-len": 8192,
        "enforce-eager": True,
        "enable-prefix-caching": False,
        "revision": "1.10",
        "code-revision": "1234e56",
        "gpu-memory-utilization": 0.8,
        "served-model-name": ["no", "007"],
        "quantization": "fp8",
        "compilation-config.cudagraph_mode": "NONE",
        "hf-overrides": {
            "rms_norm_eps": 1e-5,
            "rope_scaling": None,
            "factor": 4,
            "lang": "no",
            "args": {"a_b": True},
        },
    }


def test_a_raw_connector_keeps_its_keys_and_types(load):
    raw = {"kv_connector": "My", "kv_connector_extra_config": {"Port": 1, "id": "1", "on": [True]}}
    assert load(f"model: m\ntransfer: {{connector: {json.dumps(raw)}}}").transfer.connector == raw


def test_transports_may_be_a_list(load):
    assert load("model: m\ntransfer: {ucx_tls: [sm, TCP]}").transfer.ucx_tls == "sm,tcp"


def test_overrides_win_in_order(load):
    topology = load(CLEAN, "decode.replicas=3", "Decode.Replicas=2", "prefill.kv-cache=null", model="other/m")
    assert (topology.model, topology.decode.replicas, topology.prefill) == ("other/m", 2, RoleSpec(socket=0))
    assert topology.decode.kv_cache == 40 * GIB


def test_a_new_placement_replaces_the_old(load):
    assert load(CLEAN, "prefill.cpus=[4, 5]").prefill == RoleSpec(cpus=(4, 5), kv_cache=40 * GIB)


def test_overrides_reach_into_args_and_keep_text(load):
    text = "model: m\nengine: {args: {seed: 1, hf-overrides: {a: 1}}}"
    engine = load(
        text, "engine.args.hf_overrides.b=2", "engine.args.seed=null", 'engine.env.J={"a": 1} # ='
    ).engine
    assert (engine.args, engine.env) == ({"hf-overrides": {"a": 1, "b": 2}}, {"J": '{"a": 1} # ='})


def test_overrides_can_turn_a_pair_into_unified(load):
    assert list(load(CLEAN, "prefill=null", "decode=null", "unified.replicas=2").roles) == ["unified"]


def test_paths_start_at_the_file_and_options_at_the_working_folder(tmp_path, monkeypatch):
    for folder in ("conf/weights", "weights"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "conf/t.yaml").write_text(
        "model: weights\nengine: {python: v/python}\nproxy: {api_key_file: ~/k}"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    topology = load_topology("conf/t.yaml")
    assert topology.model == str(tmp_path / "conf/weights")
    assert topology.engine.python == str(tmp_path / "conf/v/python")
    assert topology.proxy.api_key_file == "/home/me/k"
    assert load_topology("conf/t.yaml", "weights").model == str(tmp_path / "weights")
    assert load_topology("conf/t.yaml", "./absent").model == str(tmp_path / "absent")
    assert load_topology("conf/t.yaml", None, ["engine.python=python3"]).engine.python == "python3"
    assert load_topology("conf/t.yaml", python="./w/python").engine.python == str(tmp_path / "w/python")


def test_default_names_are_safe(tmp_path):
    file = tmp_path / "-my file; (1).yaml"
    file.write_text("model: m")
    assert load_topology(str(file)).name == "my-file-1"
    assert load_topology(None, "Qwen/Qwen3-8B").name == "qwen3-8b"


def test_a_models_web_address_means_its_id():
    assert load_topology(None, "https://huggingface.co/Qwen/Qwen3-8B").model == "Qwen/Qwen3-8B"


@pytest.mark.parametrize("config", shipped_configs(), ids=lambda config: config.stem)
def test_shipped_configs_load_by_name(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate(config.stem) == locate(config.name) == config
    assert load_topology(config.stem) == load_topology(str(config))


def test_a_local_file_wins_over_a_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("two-socket.yaml").write_text("model: mine")
    assert load_topology("two-socket.yaml").model == "mine"


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("two-sockt", "Did you mean two-socket?"),
        (".", "folder"),
        ("x" * 5000, "Check the path"),
        (None, "--model"),
    ],
    ids=["typo", "folder", "too long", "nothing"],
)
def test_bad_references(reference, words):
    with pytest.raises(BadInputError) as caught:
        load_topology(reference)
    assert words in caught.value.fix
