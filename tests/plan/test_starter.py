import pytest

from pdctl.plan.planner import make_plan
from pdctl.plan.starter import suggest_parsers, write_starter
from pdctl.topology.load import load_topology
from tests.plan.builders import MISTRAL, SITE, cards, engine, machine, topology


@pytest.mark.parametrize(
    ("host", "line"),
    [
        (machine(), '# cpus: "0-3"'),
        (machine(sockets=2, nodes=2), "socket: 1"),
        (machine(nodes=4), "numa: [2, 3]"),
        (machine(devices=cards("xpu", 0, 0)), "devices: [1]"),
        (machine(devices=cards("cuda", 0)), "unified:"),
        (machine(gib=24), "unified:"),
    ],
)
def test_a_starter_loads_back_to_the_same_plan(host, line, tmp_path):
    text, made = write_starter(
        topology(MISTRAL), lambda t: (make_plan(t, host, engine(), MISTRAL, SITE), host)
    )
    assert line in text
    (tmp_path / "t.yaml").write_text(text)
    again = make_plan(load_topology(str(tmp_path / "t.yaml")), host, engine(), MISTRAL, SITE)
    assert again.instances == made.instances


@pytest.mark.parametrize(
    ("model", "parsers"),
    [
        ("Qwen/Qwen3-8B", ("hermes", "qwen3")),
        ("/models/Qwen3-4B-Instruct-2507/", ("hermes", "")),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", ("", "deepseek_r1")),
        ("/home/mistral/gpt2", ("", "")),
        ("mistralai/Mistral-7B-Instruct-v0.3", ("mistral", "")),
        ("mistralai/Mistral-7B-Instruct-v0.2", ("", "")),
        ("teknium/OpenHermes-2.5-Mistral-7B", ("", "")),
        ("Qwen/Qwen3-8B-Base", ("", "")),
        ("Qwen/Qwen3-Embedding-0.6B", ("", "")),
        ("meta-llama/Llama-3.1-8B", ("", "")),
    ],
)
def test_parsers_are_suggested_by_the_models_name(model, parsers):
    assert suggest_parsers(model) == parsers


@pytest.mark.parametrize("given", [{}, {"tool-call-parser": "qwen3_xml"}])
def test_a_known_models_parsers_are_turned_on_unless_others_are_named(given, tmp_path):
    wanted = topology(MISTRAL, engine={"args": given}).model_copy(update={"model": "Qwen/Qwen3-8B"})
    text, _ = write_starter(wanted, lambda t: (make_plan(t, machine(), engine(), MISTRAL, SITE), machine()))
    (tmp_path / "t.yaml").write_text(text)
    known = {"enable-auto-tool-choice": True, "tool-call-parser": "hermes", "reasoning-parser": "qwen3"}
    assert load_topology(str(tmp_path / "t.yaml")).engine.args == known | given
