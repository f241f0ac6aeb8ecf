import pytest

from pdctl.bench.experiments.steps import StepTuner, held_gap, with_steps
from pdctl.bench.metrics.costs import Costs
from pdctl.bench.progress import QUIET
from tests.bench.builders import MockTestbed, outcome, run_of
from tests.plan.builders import MISTRAL, machine, topology

EXPECTED = Costs(prefill_per_token=0.001, step=0.05, step_per_stream=0, batch=1)


def test_the_held_gap_is_the_tightest_itl_target_that_a_run_meets():
    streams = [outcome(0, 1, [0.01, gap / 8]) for gap in range(1, 21)]
    assert held_gap(run_of(*streams, outcome(0, 1))) == pytest.approx(18 / 8)
    assert run_of(*streams, targets={"itl": 18_001 / 8}).is_on_target
    assert not run_of(*streams, targets={"itl": 17_999 / 8}).is_on_target
    assert held_gap(run_of(outcome(0, 1))) is None


@pytest.mark.parametrize(
    ("gap_of", "may_restart", "tried", "holds"),
    [
        (lambda tokens: 0.05 + 0.001 * tokens, True, [128], True),
        (lambda tokens: 0.05 + 0.003 * tokens, True, [128, 48], True),
        (lambda tokens: 0.05 + 0.0003 * tokens, True, [128, 512], True),
        (lambda tokens: 0.1 if tokens <= 128 else 0.21, True, [128, 384, 128], True),
        (lambda tokens: 0.05 + 0.003 * tokens, False, [128], False),
        (lambda tokens: 3, True, [128, 16], False),
        (lambda tokens: 0.21, True, [128, 96, 64], False),
    ],
)
def test_the_size_follows_what_was_measured(gap_of, may_restart, tried, holds):
    testbed = MockTestbed(machine(gib=256))

    def sizes():
        return [testbed.plan(way).instances[0].step_tokens for way in testbed.ways]

    def trial(_):
        return run_of(outcome(0, 1, [gap_of(sizes()[-1])]))

    tuner = StepTuner(0.205, EXPECTED, trial, QUIET, lambda: may_restart)
    with tuner.serve(topology(MISTRAL, unified={}), testbed) as tuned:
        assert (sizes(), tuned.tokens, tuned.holds) == (tried, tried[-1], holds)


@pytest.mark.parametrize(("given", "kept"), [(None, None), (8, None), ("1k", 64)])
def test_no_more_sequences_than_tokens_as_vllm_demands(given, kept):
    base = topology(MISTRAL, unified={}, engine={"args": {"max-num-seqs": given} if given else {}})
    assert with_steps(base, 64).unified.args.get("max-num-seqs") == kept
