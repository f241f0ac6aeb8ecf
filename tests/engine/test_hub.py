import hashlib
import json
import socket
from pathlib import Path

import pytest

from pdctl.engine import hub
from pdctl.engine.checkpoint import list_folder
from pdctl.engine.hub import download_model, read_model, resolve_model
from pdctl.errors import BadInputError, PdctlError
from tests.engine.stand_ins import serve, write_files

NAME = "owner/tiny-1B"
COMMIT = "a" * 40
CONFIG = json.dumps({"architectures": ["GPT2LMHeadModel"], "n_embd": 8, "n_head": 2, "n_layer": 3})


def safetensors(elements):
    tensor = {"dtype": "BF16", "shape": [elements], "data_offsets": [0, 2 * elements]}
    header = json.dumps({"__metadata__": {}, "weight": tensor}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(2 * elements)


FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
NEEDED = {
    "config.json": CONFIG.encode(),
    "tokenizer.json": b"{}",
    "tokenizer_config.json": b'{"chat_template": "{{ messages }}"}',
    "model.safetensors.index.json": b"{}",
    FIRST: safetensors(100),
    SECOND: safetensors(20),
}
NEEDLESS = dict.fromkeys(
    [
        *("params.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
        *("onnx/config.json", "original/model.safetensors", "README.md", "model.gguf"),
    ],
    b"x",
)


def hub_with(files, *, refusal=None, size=None, limited=0):
    refusals = iter(range(limited))

    def answer(path):
        if next(refusals, None) is not None:
            return 429, {}, b""
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for file, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": file, "size": size or len(data)} for file, data in files.items()]
            info = {
                "id": NAME,
                "sha": COMMIT,
                "siblings": siblings,
                "safetensors": {"total": 120, "parameters": {}},
            }
            return 200, {}, json.dumps(info).encode()
        if not path.startswith(f"/{NAME}/resolve/"):
            return 401, {}, b""
        if refusal:
            return 403, {"X-Error-Code": refusal}, b""
        data = files[path.split("/", 5)[5]]
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}, data

    return serve(answer)


@pytest.fixture(autouse=True)
def silent_hub(tmp_path, monkeypatch):
    """An empty cache, and a hub that takes connections and never answers."""
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield


def cache(home, files):
    folder = home / "hub/models--owner--tiny-1B"
    write_files(folder, {"refs/main": COMMIT})
    return write_files(folder / "snapshots" / COMMIT, files)


@pytest.mark.parametrize("function", [read_model, resolve_model, download_model])
def test_a_folder_or_a_cached_model_needs_no_network(tmp_path, function):
    snapshot = cache(tmp_path / "other", NEEDED)
    for model in (function(str(snapshot)), function(NAME, {"HF_HOME": str(tmp_path / "other")})):
        assert (model.path, model.parameters, model.dtype, model.layers) == (
            str(snapshot),
            120,
            "bfloat16",
            3,
        )
        assert not model.assumed


def test_the_caches_folder_may_name_a_variable(tmp_path):
    snapshot = cache(tmp_path / "other", NEEDED)
    env = {"SCRATCH": str(tmp_path), "HF_HOME": "${SCRATCH}/other", "HF_HUB_OFFLINE": "1", "PYTHONHOME": "/x"}
    assert resolve_model(NAME, env).path == str(snapshot)


@pytest.mark.parametrize("absent", [SECOND, "tokenizer.json"])
def test_half_a_download_serves_a_plan_but_no_engine(tmp_path, absent):
    cache(tmp_path / "hf", {file: data for file, data in NEEDED.items() if file != absent})
    assert read_model(NAME).layers == 3
    with pytest.raises(PdctlError, match="HF_HUB_OFFLINE"):
        resolve_model(NAME, {"HF_HUB_OFFLINE": "1"})


def test_a_hub_that_never_answers(monkeypatch):
    monkeypatch.setattr(hub, "_PLANNING_SECONDS", 0.1)
    monkeypatch.setattr(hub, "_SERVING_SECONDS", 0.1)
    guess = read_model(NAME)
    assert (guess.assumed, guess.parameters) == (True, 10**9)
    with pytest.raises(PdctlError, match="can't be reached"):
        resolve_model(NAME)


def test_resolving_sends_the_token_and_fetches_no_weights():
    with hub_with(NEEDED) as server:
        model = resolve_model(NAME, {"HF_ENDPOINT": server.url, "HF_TOKEN": "secret"})
    assert (model.path, model.parameters) == (None, 120)
    assert {headers["Authorization"] for _, headers in server.requests} == {"Bearer secret"}
    assert not [path for path, _ in server.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(("name", "message"), [(NAME, "is gated"), ("owner/typo", "does not offer it")])
def test_a_gated_or_unknown_model_stops_an_engine_but_no_plan(name, message):
    with hub_with(NEEDED, refusal="GatedRepo") as server:
        assert read_model(name, {"HF_ENDPOINT": server.url}).assumed
        with pytest.raises(BadInputError, match=message) as raised:
            resolve_model(name, {"HF_ENDPOINT": server.url})
    assert "HF_TOKEN" in raised.value.fix


@pytest.mark.slow
def test_only_what_vllm_needs_is_fetched_and_only_once():
    with hub_with(NEEDED | NEEDLESS) as server:
        model = download_model(NAME, {"HF_ENDPOINT": server.url})
    assert {path.name for path in Path(model.path).iterdir()} == set(NEEDED)
    assert download_model(NAME) == model


@pytest.mark.slow
def test_of_mistrals_two_copies_the_one_that_vllm_takes_is_fetched():
    mistral = {"consolidated.safetensors": safetensors(120), "params.json": b"{}", "tekken.json": b"{}"}
    with hub_with(NEEDED | mistral) as server:
        env = {"HF_ENDPOINT": server.url}
        folder = Path(download_model(NAME, env).path)
        assert {path.name for path in folder.iterdir()} & {*mistral, FIRST} == set(mistral)
        download_model(NAME, env, load_format="hf")
        assert (folder / FIRST).exists()


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_and_never_gives_a_guess():
    with hub_with(NEEDED, limited=2) as server:
        assert read_model(NAME, {"HF_ENDPOINT": server.url}).layers == 3
    with hub_with(NEEDED, limited=100) as server, pytest.raises(PdctlError, match="HTTP 429"):
        read_model(NAME, {"HF_ENDPOINT": server.url})


@pytest.mark.slow
@pytest.mark.parametrize("token", ["sec\u200bret", "sec\x00ret"])
def test_a_damaged_token_is_named_and_not_shown(tmp_path, token):
    write_files(tmp_path / "hf", {"token": token})
    with hub_with(NEEDED) as server, pytest.raises(BadInputError, match="stray character"):
        resolve_model(NAME, {"HF_ENDPOINT": server.url})


@pytest.mark.slow
def test_a_web_page_in_place_of_the_hub():
    with (
        serve(lambda path: (200, {}, b"<html>")) as server,
        pytest.raises(PdctlError, match="as a model hub"),
    ):
        resolve_model(NAME, {"HF_ENDPOINT": server.url})


def test_a_model_larger_than_the_disk_is_refused_before_the_download():
    with hub_with(NEEDED, size=2**60) as server, pytest.raises(PdctlError) as raised:
        download_model(NAME, {"HF_ENDPOINT": server.url})
    assert "larger disk" in raised.value.fix


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.Q4.gguf": "x"}, "GGUF"),
        ({"adapter_config.json": "{}"}, "adapter"),
        ({"notes.txt": ""}, "no config.json"),
        ({"config.json": "{"}, "not JSON"),
        ({"config.json": "[" * 100_000}, "not JSON"),
        ({"config.json": CONFIG}, "no safetensors"),
        ({"config.json": CONFIG, FIRST: safetensors(1)}, "1 of 2"),
        ({"config.json": CONFIG, "model.safetensors": safetensors(9)[:-1]}, "cut short"),
        ({"config.json": CONFIG, "model.safetensors": "version git-lfs\noid sha256:0\n"}, "LFS pointer"),
    ],
)
def test_a_folder_that_cannot_be_served(tmp_path, files, message):
    with pytest.raises(BadInputError, match=message):
        resolve_model(str(write_files(tmp_path / "m", files)))


@pytest.mark.parametrize(
    "name", ["/no/such/folder", "../x", "a b", "~nobody-here/x", "x" * 5000], ids=range(5)
)
def test_what_is_neither_a_folder_nor_a_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_model(name).assumed
    with pytest.raises(BadInputError, match="neither"):
        resolve_model(name)


@pytest.mark.slow
def test_a_sentence_transformer_comes_with_its_pooling_step(tmp_path):
    files = NEEDED | {
        "modules.json": b'[{"path": "1_Pooling"}]',
        "sentence_bert_config.json": b'{"max_seq_length": 256}',
        "1_Pooling/config.json": b"{}",
        "2_Dense/model.safetensors": safetensors(4),
    }
    with hub_with(files | NEEDLESS) as server:
        env = {"HF_ENDPOINT": server.url}
        assert read_model(NAME, env).is_pooling
        cache(tmp_path / "hf", {name: data for name, data in files.items() if "/" not in name})
        model = download_model(NAME, env)
    assert (model.is_pooling, model.max_positions, model.parameters) == (True, 256, 120)
    assert set(list_folder(Path(model.path))) == set(files)
