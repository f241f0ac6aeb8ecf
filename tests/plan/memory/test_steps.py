from dataclasses import replace

import pytest

from tests.plan.builders import QWEN_8B, SITE, SMOL, cards, engine, flag, machine, plan

BUDGET = "max-num-batched-tokens"
THRESHOLD = "long-prefill-token-threshold"
STEP_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"


def prefill(host, model=SMOL, **args):
    return plan(host, model, prefill={"args": args}).instances[0]


@pytest.mark.parametrize(
    ("cores", "ranks", "tokens"),
    [(2, 1, 256), (8, 1, 512), (24, 1, 1024), (36, 1, 2048), (36, 2, 2048), (64, 1, 4096)],
)
def test_a_prefill_step_grows_with_the_cores(cores, ranks, tokens):
    made = plan(machine(2, cores=cores, gib=128), QWEN_8B, prefill={"tensor_parallel": ranks})
    assert flag(made.instances[0], BUDGET) == str(tokens)
    assert made.instances[0].step_tokens == tokens
    assert [choice.value for choice in made.choices if choice.subject == BUDGET] == [str(tokens)]


@pytest.mark.parametrize(
    ("args", "budget", "step"),
    [
        ({BUDGET: "2K"}, "2K", 2048),
        ({"max-num-seqs": 1000}, "4096", 4096),
        ({"max-num-seqs": 5000}, None, None),
        ({"enable-chunked-prefill": False}, None, None),
        ({"long-prefill-token-threshold": 200}, "256", 256),
        ({"long-prefill-token-threshold": 0}, "256", 256),
        ({"disable-chunked-mm-input": True}, "4096", 4096),
    ],
)
def test_the_step_follows_the_topologys_own_flags(args, budget, step):
    instance = prefill(machine(), **args)
    assert (flag(instance, BUDGET), instance.step_tokens) == (budget, step)


@pytest.mark.parametrize(
    ("change", "step"),
    [
        ({"has_state_layers": True}, 4096),
        ({"is_multimodal": True}, 4096),
        ({"latent_size": 576}, None),
    ],
)
def test_a_model_that_needs_room_keeps_the_large_step(change, step):
    instance = prefill(machine(), replace(SMOL, **change))
    assert (flag(instance, BUDGET), instance.step_tokens) == ("4096", step)


def test_a_devices_step_does_not_depend_on_cores():
    assert prefill(machine(cores=4, devices=cards("cuda", 0, 0))).step_tokens == 8192


@pytest.mark.parametrize(
    ("version", "args", "is_ordered", "budget", "threshold"),
    [
        ("0.32.0+cpu", {}, True, "256", None),
        ("0.35.1", {"async-scheduling": False}, True, "256", None),
        ("0.32.0", {"max-num-seqs": 300}, True, "512", None),
        ("0.31.0", {}, False, "512", "384"),
        ("0.37.0", {}, False, "512", "384"),
        ("0.1.dev1", {}, False, "512", "384"),
        ("0.32.0", {"async-scheduling": True}, False, "512", "256"),
        ("0.32.0", {"scheduler-cls": "my.Scheduler"}, False, "512", None),
        ("0.32.0", {"scheduling-pol": "priority"}, False, "512", None),
        ("0.32.0", {"enable-chunked-prefill": False}, False, None, None),
    ],
)
def test_prefill_takes_the_shortest_prompt_first_over_tmpfs(version, args, is_ordered, budget, threshold):
    made = plan(machine(cores=4), using=engine(version=version), prefill={"args": args})
    first, decode = made.instances
    assert ("shortest_first" in str(flag(first, "scheduler-cls"))) == is_ordered
    assert (flag(first, BUDGET), flag(first, THRESHOLD)) == (budget, threshold)
    is_known = version.startswith(("0.32", "0.35"))
    assert ("streams_first" in str(flag(decode, "scheduler-cls"))) == is_known and not flag(decode, THRESHOLD)


@pytest.mark.parametrize(
    ("settings", "threshold"),
    [
        ({}, "4096"),
        ({"using": engine(version="0.27.1")}, "6144"),
        ({"prefill": {"args": {BUDGET: 512}}}, "256"),
        ({"prefill": {"args": {BUDGET: 512}}, "using": engine(version="0.27.1")}, None),
        ({"prefill": {"args": {THRESHOLD: 0}}}, "0"),
        ({"prefill": {"args": {"max-num-seqs": 1}}}, None),
        ({"engine": {"args": {"max-model-len": 2048}}}, None),
        ({"model": replace(SMOL, assumed=True)}, None),
        ({"model": replace(SMOL, is_multimodal=True)}, None),
        ({"model": QWEN_8B, "transfer": {"buffer": "host"}}, None),
        ({"transfer": {"connector": {"kv_connector": "ExampleConnector"}}}, None),
    ],
)
def test_with_other_connectors_a_long_prompt_leaves_room_in_each_step(settings, threshold):
    first = plan(machine(gib=128, devices=cards("cuda", 0, 0)), **settings).instances[0]
    assert (flag(first, THRESHOLD), flag(first, "scheduler-cls")) == (threshold, None)
    assert first.step_tokens == int(flag(first, BUDGET))


def test_vllms_step_limit_follows_a_longer_freeze_timeout():
    def limits(**settings):
        return {instance.env.get(STEP_TIMEOUT) for instance in plan(machine(), **settings).instances}

    patient = {"freeze_timeout": 900.5}
    assert limits() == limits(supervisor={"freeze_timeout": 20}) == {None}
    assert limits(supervisor=patient) == {"901"}
    assert limits(supervisor=patient, engine={"env": {STEP_TIMEOUT: "50"}}) == {"50"}
    assert limits(supervisor=patient, site=replace(SITE, inherited_env={STEP_TIMEOUT: "50"})) == {None}
