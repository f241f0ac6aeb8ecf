import pytest

from pdctl.bench.experiments.lineup import with_steps
from pdctl.bench.experiments.steps import MAX_TRIALS, SIZES, StepTuner, Trial, best_step, held_gap
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.progress import QUIET
from tests.bench.builders import MockTestbed, outcome, run_of
from tests.plan.builders import MISTRAL, machine, topology

EXPECTED = Costs(prefill_per_token=0.001, step=0.05, step_per_stream=0, batch=1)


def test_the_held_gap_leaves_room_for_other_misses():
    streams = [outcome(0, 1, [0.125, gap / 8]) for gap in range(1, 21)]
    assert held_gap(run_of(*streams, outcome(0, 1))) == pytest.approx(19 / 8)
    assert held_gap(run_of(*streams), "tpot") == pytest.approx(10 / 8)
    assert held_gap(run_of(outcome(0, 1))) == 0


@pytest.mark.parametrize("first", [16, 128, 1024])
@pytest.mark.parametrize("per_token", [0.003, 0.001, 0.0003])
def test_the_search_comes_close_to_the_largest_size_that_holds_the_gap(first, per_token):
    tried = []

    def trial(tokens):
        tried.append(tokens)
        return Trial((0.05 + per_token * tokens) / 0.205)

    tokens, found = best_step(first, trial)
    largest = max(size for size in SIZES if 0.05 + per_token * size <= 0.205)
    assert found.holds and tokens >= 0.8 * largest
    assert len(tried) == len(set(tried)) <= MAX_TRIALS


def test_a_gap_that_no_size_holds_does_not_cripple_the_engine():
    assert best_step(128, lambda _: Trial(3))[0] == 128


def test_a_size_that_holds_the_gap_loses_to_one_with_more_on_target():
    assert best_step(64, lambda tokens: Trial(tokens / 20, 0.8 if tokens == 64 else 0.1))[0] == 64


@pytest.mark.parametrize(("has_time", "tokens"), [(True, 48), (False, 128)])
def test_the_tuner_changes_the_size_with_no_restart(has_time, tokens):
    testbed = MockTestbed(machine(gib=256))

    def trial(_):
        return run_of(outcome(0, 1, [0.05 + 0.003 * testbed.step_tokens()]))

    tuner = StepTuner(0.205, EXPECTED, trial, QUIET, lambda: has_time)
    with tuner.serve(topology(MISTRAL, unified={}), testbed) as tuned:
        assert (tuned.tokens, testbed.step_tokens(), tuned.holds) == (tokens, tokens, has_time)
    assert tuned.topology.unified.args == {"max-num-batched-tokens": tokens}
    assert len(testbed.ways) == 1


@pytest.mark.parametrize(("given", "kept"), [(None, None), (8, None), ("1k", 64)])
def test_no_more_sequences_than_tokens_as_vllm_demands(given, kept):
    base = topology(MISTRAL, unified={}, engine={"args": {"max-num-seqs": given} if given else {}})
    assert with_steps(base, 64).unified.args.get("max-num-seqs") == kept
