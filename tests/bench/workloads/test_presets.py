import pytest

from pdctl.bench.experiments.run import bench
from pdctl.bench.loadgen.connect import connect
from pdctl.bench.loadgen.server import CHAT, COMPLETIONS, BenchServer
from pdctl.bench.workloads.presets import Span
from pdctl.bench.workloads.sizing import Options, Sizer
from pdctl.bench.workloads.workload import all_turns
from pdctl.errors import BadInputError
from tests.proxy.mock_engine import MODEL, timed_engine


def load_of(preset, limit=None, **options):
    options = Options(preset, **{"num_prompts": 500, "request_rate": 10, **options})
    return Sizer(BenchServer("", MODEL, max_model_len=limit), options).load()


def test_a_chat_has_long_and_short_turns_and_an_agent_only_long_ones():
    chat, agent = (
        [turn.new_len for request in load_of(preset).requests for turn in request.later_turns]
        for preset in ("multi-turn", "agent")
    )
    assert sum(length >= 256 for length in chat) / len(chat) == pytest.approx(1 / 3, abs=0.05)
    assert min(chat) < 16 and min(agent) >= 400


def test_the_seed_fixes_lengths_arrivals_and_think_times():
    assert load_of("multi-turn").requests == load_of("multi-turn").requests
    assert load_of("multi-turn").requests != load_of("multi-turn", seed=1).requests


def test_the_count_and_the_rate_are_of_turns():
    load = load_of("agent", num_prompts=42, turns=Span(4, 4))
    assert [len(request.turns) for request in load.requests] == [4] * 10 + [2]
    assert load.count == 42 and load.requests[-1].at == pytest.approx(4.2, rel=0.1)


@pytest.mark.parametrize("preset", ["multi-turn", "agent"])
@pytest.mark.parametrize(("limit", "turns"), [(256, None), (2048, None), (2048, Span(30, 30))])
def test_every_turn_fits_the_context(preset, limit, turns):
    longest = max(t.input_len + t.output_len for t in all_turns(load_of(preset, limit, turns=turns).requests))
    assert limit / 4 < longest < limit


def test_more_turns_than_the_context_holds_are_refused():
    with pytest.raises(BadInputError, match="exceed the model's 512") as refusal:
        load_of("agent", 512, turns=Span(100, 100))
    assert "--turns" in refusal.value.fix


@pytest.mark.parametrize("option", [{"turns": Span(2, 2)}, {"think_time": 0}])
def test_the_flags_of_conversations_are_refused_elsewhere(option):
    with pytest.raises(BadInputError, match="are for conversations"):
        Options("rag", **option)


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_a_run_reports_first_and_later_turns_apart(route):
    with timed_engine(context=512, paths=(route,)) as engine:
        run = bench(connect(engine.url), Options("agent", num_prompts=12, turns=Span(4, 4), think_time=0))
    counts = {name: (group.completed, group.failed) for name, group in run.groups.items()}
    assert counts == {"first turns": (3, 0), "later turns": (9, 0)}
    assert not any("planned" in warning for warning in run.warnings)
