"""From a topology and a hub with two branches, to the versions that engines are told to load."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from pdctl.engine.model import Reference, Version
from pdctl.export.api import kubernetes_manifests
from pdctl.plan.command.adapters import adapters_of
from pdctl.plan.render.documents import as_shell
from pdctl.runtime import inputs
from pdctl.runtime.drafts import read_checkpoint
from pdctl.topology.schema import Topology
from tests.engine.stand_ins import serve, write_files
from tests.engine.test_hub import NEEDED, safetensors, silent_hub  # noqa: F401
from tests.export.manifests import IMAGE, Exported, export
from tests.plan.builders import SITE, SMOL, engine, flag, machine, plan

MAIN, OLD = "a" * 40, "b" * 40
LAYERS = {MAIN: 3, OLD: 5}
ON_HUB = replace(SMOL, version=Version(MAIN))


def files_of(name, commit):
    if name == "owner/adapter":
        return {"adapter_config.json": b"{}", "adapter_model.safetensors": safetensors(4)}
    config = json.loads(NEEDED["config.json"]) | {"n_layer": LAYERS[commit]}
    return NEEDED | {"config.json": json.dumps(config).encode()}


@pytest.fixture
def hub(monkeypatch):
    def answer(path):
        route = r"/(?:api/models/)?(owner/\w+)(?:/(\w+)/(\w+)/?(.*))?"
        name, kind, revision, file = re.fullmatch(route, path).groups()
        commit = OLD if revision in ("old", OLD) else MAIN
        files = files_of(name, commit)
        if kind == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]
        tree = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return 200, {}, json.dumps(tree if kind == "tree" else info).encode()

    with serve(answer) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield


def inputs_for(model="owner/model", **settings):
    topology = Topology.model_validate({"name": "t", "model": model, **settings})
    return inputs.Inputs(topology, machine(), engine(), read_checkpoint(topology), SITE)


@pytest.mark.slow
@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    "settings",
    [
        {"engine": {"args": {"revis": "old"}}},
        {"prefill": {"args": {"revision": "old"}}, "decode": {"args": {"revis": "old"}}},
    ],
)
def test_a_revision_is_sized_pinned_and_fetched_however_it_is_written(settings):
    before = inputs_for(**settings)
    by_name, fetched = before.plan().instances[0], inputs.fetch(before).plan().instances[0]
    assert (before.model.layers, flag(by_name, "revision"), before.plan().unpinned) == (5, OLD, ())
    assert Path(flag(fetched, "model")).name == OLD and fetched.checkpoint == "owner/model@bbbbbbbbbbbb"
    assert fetched.fingerprint == by_name.fingerprint


@pytest.mark.slow
@pytest.mark.usefixtures("hub")
def test_adapters_and_tokenizers_on_the_hub_are_fetched_and_held_to_their_commits():
    args = {"enable-lora": True, "lora-modules": ["sql=owner/adapter"], "tokenizer-revision": "old"}
    before = inputs_for(engine={"args": args})
    assert "owner/adapter in `lora-modules` is not pinned" in as_shell(before.plan(), "python")
    made = inputs.fetch(before).plan()
    (adapter,) = adapters_of(first := made.instances[0])
    assert (adapter.name, adapter.stamp, made.unpinned) == ("sql", MAIN, ())
    assert Path(adapter.path, "adapter_model.safetensors").is_file()
    assert (flag(first, "tokenizer"), flag(first, "tokenizer-revision")) == ("owner/model", OLD)
    assert Path(flag(first, "model")).name == MAIN


@pytest.mark.slow
@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(("settings", "commit"), [([], MAIN), (["engine.args.revis=old"], OLD)])
def test_the_export_pins_the_commit(settings, commit):
    made = kubernetes_manifests(None, "owner/model", [f"kubernetes.pdctl_image={IMAGE}", *settings])
    exported = Exported(made.text, "", "")
    assert {exported.flag(name, "--revision") for name in ("prefill-0", "decode-0")} == {commit}
    assert "pinned" not in str(made.warnings)


def test_an_export_says_when_no_commit_is_known():
    assert "is not pinned to a commit" in export("one-socket").warnings
    assert "pinned" not in export("one-socket", "pod", f"engine.args.revision={OLD}").warnings


def test_replaced_files_are_noticed_and_change_only_their_own_stamp(tmp_path):
    model = write_files(tmp_path / "model", NEEDED)
    folder = write_files(tmp_path / "sql", {"adapter_model.safetensors": "1"})
    settings = {"engine": {"args": {"enable-lora": True, "lora-modules": [f"sql={folder}"]}}}
    seen = [inputs_for(str(model), **settings)]
    for place, file in ((folder, "adapter_model.safetensors"), (model, "tokenizer.json")):
        assert inputs.changed_files(seen[-1]) == []
        write_files(place, {file: "2"})
        assert inputs.changed_files(seen[-1]) == [str(place)]
        seen.append(inputs_for(str(model), **settings))
    first, second, third = (each.plan().instances[0] for each in seen)
    assert first.fingerprint == second.fingerprint != third.fingerprint
    assert adapters_of(first) != adapters_of(second) == adapters_of(third)


def planned(model=ON_HUB, **args):
    return plan(
        machine(), model, engine={"args": {key.replace("_", "-"): each for key, each in args.items()}}
    )


def test_other_code_than_the_folders_needs_the_models_name():
    first = planned(replace(ON_HUB, path="/snapshot"), code_revision="v2").instances[0]
    assert [flag(first, name) for name in ("model", "revision", "code-revision")] == ["smol", MAIN, "v2"]


def test_the_models_commit_is_not_asked_of_another_repository():
    assert flag(planned(tokenizer="owner/words").instances[0], "tokenizer-revision") == "main"
    made = planned(hf_config_path="owner/config")
    assert flag(made.instances[0], "revision") is None and "shares its revision" in made.unpinned[0]


@pytest.mark.parametrize(
    ("args", "commit"), [({"spec_method": "mtp"}, MAIN), ({"spec_model": "owner/d"}, OLD)]
)
def test_a_draft_is_pinned_too(args, commit):
    model = replace(ON_HUB, references={Reference("speculative-config", "owner/d"): Version(OLD)})
    made = planned(model, spec_tokens=1, **args)
    config = json.loads(flag(made.instances[0], "speculative-config"))
    assert (config["revision"], config["num_speculative_tokens"], made.unpinned) == (commit, 1, ())
    assert flag(made.instances[0], "spec-tokens") is None
