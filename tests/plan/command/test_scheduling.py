from dataclasses import replace

import pytest

from tests.plan.builders import QWEN_8B, SITE, SMOL, cards, flag, machine, plan

BUDGET = "max-num-batched-tokens"
STEP_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"


def prefill(host, model=SMOL, **args):
    return plan(host, model, prefill={"args": args}).instances[0]


@pytest.mark.parametrize(
    ("cores", "ranks", "tokens"), [(2, 1, 512), (24, 1, 1024), (36, 1, 2048), (36, 2, 2048), (64, 1, 4096)]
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
        ({"long-prefill-token-threshold": 200}, "512", 200),
        ({"long-prefill-token-threshold": 0}, "512", 512),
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
        ({"is_encoder_decoder": True}, None),
    ],
)
def test_a_model_that_needs_room_keeps_the_large_step(change, step):
    instance = prefill(machine(), replace(SMOL, **change))
    assert (flag(instance, BUDGET), instance.step_tokens) == ("4096", step)


def test_a_devices_step_does_not_depend_on_cores():
    assert prefill(machine(cores=4, devices=cards("cuda", 0, 0))).step_tokens == 8192


def test_vllms_step_limit_follows_a_longer_freeze_timeout():
    def limits(**settings):
        return {instance.env.get(STEP_TIMEOUT) for instance in plan(machine(), **settings).instances}

    patient = {"freeze_timeout": 900.5}
    assert limits() == limits(supervisor={"freeze_timeout": 20}) == {None}
    assert limits(supervisor=patient) == {"901"}
    assert limits(supervisor=patient, engine={"env": {STEP_TIMEOUT: "50"}}) == {"50"}
    assert limits(supervisor=patient, site=replace(SITE, inherited_env={STEP_TIMEOUT: "50"})) == {None}
