import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pdctl.errors import BadInputError

# Text that follows `model: m`, the line to blame, and words that the user must see.
MISTAKES = [
    ("prefil: {}", 2, "Did you mean `prefill`?"),
    ("prefil: &p {socket: 0}\ndecode: *p", 2, "Did you mean `prefill`?"),
    ("prefill:\n  replicas: 1\n  sockt: 0", 4, "Did you mean `socket`?"),
    ("decode: {tp: 2}", 2, "`tensor_parallel`"),
    ("decode: {tensor-parallel-size: 2}", 2, "`tensor_parallel`"),
    ("prefill:\nsocket: 0", 3, "`prefill.socket`"),
    ("max-model-len: 8", 2, "`engine.args`"),
    ("platform: cdua", 2, "Did you mean `cuda`?"),
    ("transfer:\n  connector: NixlConnector", 3, "Did you mean `nixl`?"),
    ("transfer:\n  connector: {kv_role: kv_both}", 3, "needs `kv_connector`"),
    ("transfer: {ucx_tls: sm,tcp}", 2, "quote a value that has commas"),
    ("transfer: {ucx_tls: 'a;b'}", 2, "sm,self,tcp"),
    ("transfer: {ucx_tls: [sm, ~]}", 2, "sm,self,tcp"),
    ("decode: {kv_cache: 'a: b'}", 2, "'a: b' is not a size"),
    ("x-a: &a {socket: 0}\nsomething: *a", 3, "unknown key"),
    ("prefill:\n  model: n", 3, "`model` holds for the whole deployment"),
    ("prefill: {host: 192.0.2.2}", 2, "manages one host"),
    ("prefill: {node: gpu-01}", 2, "manages one host"),
    ("prefill: {device: xpu}", 2, "share one platform"),
    ("prefill: {context_parallel: 2}", 2, "no context parallelism"),
    ("nodes: [a, b]", 2, "`pdctl export kubernetes`"),
    ("decode:\n  platform: cpu", 3, "all roles share one platform"),
    ("decode: {data-parallel-size: 2}", 2, "in decode | Did you mean `data_parallel`"),
    ("unified: {pp: 2}", 2, "no pipeline parallelism"),
    ("engine: {port: 8200}", 2, "`proxy.port`"),
    ("prefill: {connector: nixl}", 2, "`kv-transfer-config`"),
    ("encode: {devices: 0}", 2, "no role for encoders"),
    ("transfer:\n  connector: '{\"kv_connector\": '", 3, "not valid YAML"),
    ("transfer:\n  tmpfs:\n    path: kv", 4, "absolute path"),
    ("transfer: {tmpfs: {path: /mnt/..}}", 2, "absolute path"),
    ("oversubscribe: ture", 2, "Did you mean `true`?"),
    ("decode:\n  replicas: two", 3, "a whole number, not 'two'"),
    ("decode: {replicas: true}", 2, "a whole number"),
    ("decode: {replicas: 0}", 2, "1 or more"),
    ("decode: {socket: [0, 1]}", 2, "one value, not a list"),
    ("decode:\n  kv_cache: 40", 3, "has no unit | Write 40GiB"),
    ("decode: {kv_cache: 0G}", 2, "more than 0"),
    ("decode: {cpus: 3-1}", 2, "upwards"),
    ("decode: {cpus: []}", 2, "empty"),
    ("decode:\n  socket: 0\n  cpus: 1", 4, "`socket` already places"),
    ("decode: 2", 2, "`key: value` pairs"),
    ("decode: {}\nunified: {}", 3, "replaces `prefill` and `decode`"),
    ("proxy: {port: 70000}", 2, "65535 or less"),
    ("proxy: {host: 'localhost:80'}", 2, "no scheme or port"),
    ("lending: {token_gap: off}", 2, "expected `auto` or a time"),
    ("proxy: {token_gap_timeout: nan}", 2, "token_gap_timeout"),
    ("proxy:\n  clients:\n    a: {tokens_per_minute: 200.000}", 4, "write 200 or 200000"),
    ("proxy:\n  clients:\n    a: {max-active: 1, maxActive: 2}", 4, "duplicate key"),
    ("cache: {path: $HOME/kv}", 2, "variables are not expanded"),
    ("cache: {size: 5G}", 2, "Did you mean `disk`?"),
    ("name: ../x", 2, "Try x"),
    ("name: “x”", 2, "typographic"),
    ("sharding: 1\nversion: 2", 3, "Upgrade pdctl"),
    ("model: n", 2, "duplicate key 'model' (first on line 1)"),
    ("decode:\n  kv_cache: 1G\n  kv-cache: 2G", 4, "duplicate key"),
    ("engine:\n  args:\n    max_model_len: 1\n    --max-model-len: 2", 5, "duplicate key"),
    ("engine:\n  args: [--enforce-eager]", 3, "`enforce-eager: true`"),
    ("engine:\n  args:\n    enforce-eager:", 4, "has no value"),
    ("engine:\n  args:\n    seed 1: 2", 4, "not a flag's name"),
    ("engine:\n  env:\n    A-B: 1", 4, "a variable's name"),
    ("engine:\n  env:\n    A: [1]", 4, "quote it"),
    ('engine: {env: {A: "\\0"}}', 2, "no process can be given"),
    ("decode:\n\tsocket: 0", 3, "tab"),
    ("decode: {socket:0}", 2, "space after the colon"),
    ("platform:cpu\nname: x", 2, "space after the colon"),
    ("decode: {socket: 0\n\nname: x", 2, "close every quote and bracket"),
    ("decode:\n    socket: 0\n  replicas: 1", 4, "indentation"),
    ('engine: {python: "C:\\python"}', 2, "single quotes"),
    ("name: {{ name }}", 2, "placeholder"),
    ("decode: *role", 2, "&role"),
    ("decode: &a {args: *a}", 2, "anchor"),
    ("decode: {<<: 1}", 2, "merges mappings"),
    ("name: !!python/name:os.getcwd x", 2, "tags"),
    ("---\nmodel: n", 3, "second document"),
    ("name: \x07", 2, "control character"),
    ("```", 2, "Markdown"),
]


@pytest.mark.parametrize(("text", "line", "words"), MISTAKES)
def test_a_mistake_names_the_file_the_line_and_the_fix(refusal, text, line, words):
    message = refusal(f"model: m\n{text}\n")
    assert message.startswith(f"t.yaml:{line}: ")
    assert words in message


def test_all_faults_are_listed_at_once_in_the_files_order(refusal):
    text = """\
model: m
decode:
  replicas: two
  sockt: 0
  kv_cache: 4
platform: cdua
prefill: [a]
engine:
  env: {1A: x, B C: y}
transfer: {tmpfs: {path: kv}}
"""
    head, *lines = refusal(text, "proxy.port=x").splitlines()
    assert head == "t.yaml: there are 9 faults"
    places = [line.strip().partition(": ")[0] for line in lines if not line.startswith("    fix: ")]
    assert places == [*(f"t.yaml:{n}" for n in (3, 4, 5, 6, 7, 9, 9, 10)), "--set proxy.port"]
    assert "    fix: Write 4GiB, 4MiB or 4B." in lines


def test_a_missing_model_is_one_fault_among_others_unless_it_is_misspelt(refusal):
    assert all(words in refusal("decode: {replicas: 0}") for words in ("`model` is missing", "1 or more"))
    assert "missing" not in refusal("modle: m")


def test_an_option_does_not_hide_a_fault_of_the_file(refusal):
    assert "has no value" in refusal("model: m\nengine:\n  args:\n    seed:", "engine.args.dtype=half")


def test_another_kind_of_file_gets_a_short_list(refusal):
    message = refusal("".join(f"key{n}: 1\n" for n in range(500)))
    assert message.startswith("t.yaml: there are over 20 faults")
    assert message.count("unknown key") == 20


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "`model` is missing"),
        ("- a", "not a list"),
        ("model:m", "space"),
        ("model: --help", "Hugging Face id"),
    ],
)
def test_files_with_no_model(refusal, text, words):
    assert words in refusal(text)


@pytest.mark.parametrize(
    ("setting", "start", "words"),
    [
        ("decode.replica=2", "--set decode.replica:", "`replicas`"),
        ("decode.replicas=x", "--set decode.replicas:", "whole number"),
        ("decode.cpus=[1", "--set decode.cpus:", "not valid YAML"),
        ("decode.replicas", "--set 'decode.replicas'", "KEY=VALUE"),
    ],
)
def test_a_bad_override_is_blamed_and_not_the_file(refusal, setting, start, words):
    message = refusal("model: m\ndecode: {replicas: 1}", setting)
    assert message.startswith(start)
    assert words in message


@pytest.mark.parametrize("env", ["HF_TOKEN=hunter2", "{HF_TOKEN=hunter2: 1}", "[HF_TOKEN=hunter2]"])
def test_errors_show_no_secrets(refusal, env):
    assert "hunter2" not in refusal(f"model: m\nengine:\n  env: {env}")


def test_a_file_over_a_megabyte_is_refused(refusal):
    assert "over 1 MB" in refusal("model: m\n" + "#" * 10**6)


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}, *a{0}]}}"])
def test_an_alias_bomb_is_refused(refusal, level):
    lines = ["model: m", "x-0: &a0 {k: v}", *(f"x-{n + 1}: &a{n + 1} {level.format(n)}" for n in range(40))]
    assert "counting aliases" in refusal("\n".join(lines))


def test_deep_nesting_is_refused_even_through_aliases(refusal):
    assert "nested" in refusal("model: " + "[" * 5000)
    chain = (f"x-{n + 1}: &a{n + 1} [*a{n}]" for n in range(100))
    assert "nested" in refusal("\n".join(["x-0: &a0 1", *chain]))


PIECES = [
    "model",
    "decode",
    "engine",
    "args",
    "env",
    "cpus",
    "transfer",
    "connector",
    "version",
    "kubernetes",
]
PIECES += [
    ": ",
    ": ",
    "\n",
    "\n  ",
    "{",
    "}",
    "[",
    "]",
    ",",
    "- ",
    "? ",
    "&a ",
    "*a",
    "<<",
    "1",
    "~",
    "'",
    "\t",
]


@pytest.mark.slow
@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=14))
def test_any_text_loads_or_is_refused_with_its_place(load, pieces):
    try:
        assert load("".join(pieces), model="m").model == "m"
    except BadInputError as error:
        assert error.message.startswith("t.yaml:")
