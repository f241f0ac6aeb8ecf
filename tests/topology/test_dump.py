import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pdctl.topology.dump import dump_topology
from pdctl.topology.schema import EngineSpec, Topology, TransferSpec


def test_only_what_differs_from_the_defaults_is_written(load):
    topology = load("model: m\nplatform: auto\ndecode: {cpus: [0, 1, 2], kv_cache: 1.5G}")
    assert (
        dump_topology(topology)
        == "version: 1\nname: t\nmodel: m\ndecode:\n  cpus: 0-2\n  kv_cache: 1536MiB\n"
    )


def test_every_kind_of_value_loads_back(load):
    topology = load("""
model: m
unified:
engine: {args: {a: 1e-05, b: 0.90, c: "8", d: [x, 1], e: false, f: "oFF", g: {h: 1e-7}}}
lending: {token_gap: 0, mode: never}
transfer: {lease_seconds: 1min, tmpfs: {path: /mnt/a b}}
proxy: {host: "::1", max_body: 1001B, fallback: no, token_gap_timeout: 500ms}
""")
    assert load(dump_topology(topology)) == topology


TEXT = st.sampled_from(["010", "1e5", "tRuE", "null", "~", "", "<<", ".5", "a:\xa0b"]) | st.text(
    st.characters(codec="utf-8", min_codepoint=1), max_size=8
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(TEXT, JSON)
def test_any_text_and_json_load_back(load, text, extra):
    topology = Topology(
        name="t",
        model="m",
        engine=EngineSpec(env={"A": text}),
        transfer=TransferSpec(connector={"kv_connector": "C", "extra": extra}),
    )
    assert load(dump_topology(topology)) == topology
