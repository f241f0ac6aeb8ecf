import pytest

from pdctl.engine.versions import assumed_engine
from pdctl.plan.render.documents import as_json, as_shell
from pdctl.plan.render.text import draw
from tests.plan.builders import GPT2, cards, engine, flag, machine, plan

INTEL = engine(libiomp="/venv/lib/libiomp5.so")
ALWAYS = {"lending": {"mode": "always"}}


def borrowing(host, **settings):
    return {each.name: list(each.borrow_cpus) for each in plan(host, using=INTEL, **settings).instances}


def reason(made):
    return next(f"{choice.value}: {choice.reason}" for choice in made.choices if choice.subject == "lending")


@pytest.mark.parametrize(
    ("host", "settings"),
    [
        (machine(smt=2), {}),
        (machine(sockets=2), {"prefill": {"socket": 0}, "decode": {"socket": 0}}),
        (machine(), {"prefill": {"socket": 0}, "decode": {"socket": 1}, "fallback": "split"}),
        (machine(), {"prefill": {"cpus": "0-3"}, "decode": {"cpus": "4-7"}, **ALWAYS}),
    ],
)
def test_each_role_may_borrow_one_cpu_of_each_of_the_others_cores(host, settings):
    assert borrowing(host, **settings) == {"prefill-0": [4, 5, 6, 7], "decode-0": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("host", "settings"),
    [
        (machine(), {"lending": {"mode": "never"}}),
        (machine(sockets=2), {}),
        (machine(nodes=2), {"prefill": {"socket": 0}, "decode": {"socket": 0}}),
        (machine(efficiency=8), {}),
        (machine(), {"prefill": {"cpus": "0-3"}, "decode": {"cpus": "4-7"}}),
        (machine(), {"decode": {"cpus": "4-7"}}),
        (machine(), {"unified": {"replicas": 2}}),
    ],
)
def test_auto_keeps_to_a_node_a_kind_of_core_and_what_was_named(host, settings):
    for each in plan(host, using=INTEL, **settings).instances:
        assert (each.borrow_cpus, each.lender, flag(each, "worker-cls")) == ((), None, None)


def test_replicas_borrow_from_every_peer_and_leave_the_other_role_as_it_is():
    assert borrowing(machine(), decode={"replicas": 2})["decode-1"] == [0, 1, 2, 3, 4, 5]
    one, two = (plan(machine(cores=64), using=INTEL, decode={"replicas": n}).instances[0] for n in (1, 2))
    assert one.env == two.env and one.borrow_cpus == two.borrow_cpus


def test_always_crosses_nodes_and_says_that_this_is_unmeasured():
    made = plan(machine(sockets=2, cores=4), using=INTEL, **ALWAYS)
    assert made.instances[0].borrow_cpus == (4, 5, 6, 7) and made.instances[0].memory_nodes == (0,)
    assert "Nobody has measured" in " ".join(made.warnings)
    assert "Nobody has measured" not in " ".join(plan(machine(), using=INTEL, **ALWAYS).warnings)


def test_always_stays_on_a_node_that_has_both_roles():
    roles = {"prefill": {"cpus": "0-1,4-5"}, "decode": {"cpus": "2-3,6-7"}}
    found = borrowing(machine(sockets=2, cores=4), **roles, **ALWAYS)
    assert found == {"prefill-0": [2, 3], "prefill-1": [6, 7], "decode-0": [0, 1], "decode-1": [4, 5]}


@pytest.mark.parametrize(
    ("word", "host", "settings"),
    [
        ("NIXL", machine(), {"transfer": {"connector": "nixl"}}),
        ("tensor parallelism", machine(), {"prefill": {"tensor_parallel": 2}}),
        ("share cores", machine(cores=1), {"oversubscribe": True}),
        ("GNU", machine(), {"using": engine()}),
        ("worker-cls", machine(), {"decode": {"args": {"worker-cls": "my.Worker"}}}),
        ("vLLM 0.27.1", machine(), {"using": engine(libiomp=INTEL.libiomp, version="0.27.1")}),
        ("vLLM 0.99.0", machine(), {"using": engine(libiomp=INTEL.libiomp, version="0.99.0")}),
        ("accelerators", machine(devices=cards("cuda", 0, 0)), {"using": engine("cuda")}),
    ],
)
def test_the_plan_says_why_nothing_is_lent(word, host, settings):
    made = plan(host, GPT2, **{"using": INTEL, **ALWAYS, **settings})
    assert word in reason(made) and any(
        word in warning and "no effect" in warning for warning in made.warnings
    )
    assert not any(each.borrow_cpus for each in made.instances)


@pytest.mark.parametrize(
    ("written", "gap", "shown"),
    [(None, "auto", "auto"), ("Auto", "auto", "auto"), ("200ms", 0.2, "200 ms"), (0, 0, "unpaced")],
)
def test_the_token_gap_changes_no_engine(written, gap, shown):
    plain = plan(machine(), using=INTEL)
    made = plan(machine(), using=INTEL, lending={} if written is None else {"token_gap": written})
    assert made.instances == plain.instances and made.warnings == plain.warnings
    assert made.token_gap == gap
    assert [choice.value for choice in made.choices if choice.subject == "token gap"] == [shown]
    assert f"echo {made.token_gap} > {made.transfer.kv_dir}/token-gap" in as_shell(made, "python")


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"decode": {"replicas": 2}}, "too few cores"),
        ({"decode": {"args": {"scheduler-cls": "a.B"}}}, "scheduler"),
    ],
)
def test_the_plan_says_why_streams_are_not_paced(settings, word):
    made = plan(machine(), using=INTEL, **settings)
    (choice,) = (each for each in made.choices if each.subject == "token gap")
    assert choice.value == "unpaced" and word in choice.reason
    assert not any("token_gap" in warning for warning in made.warnings)


@pytest.mark.parametrize(
    "section",
    [{"token_gap": 200}, {"token_gap": -1}, {"token_gap": "fast"}, {"token_gap": 1, "mode": "never"}],
)
def test_a_token_gap_that_cannot_be_meant_is_refused(section):
    with pytest.raises(ValueError, match=r"token_gap|lending"):
        plan(machine(), lending=section)


def test_the_plan_shows_own_and_borrowed_cpus_apart():
    made = plan(machine(), using=INTEL)
    prefill = as_json(made)["instances"][0]
    assert (prefill["cpus"], prefill["borrow_cpus"]) == ((0, 1, 2, 3), (4, 5, 6, 7))
    assert "CPUs 0-3, may borrow 4-7" in "\n".join(draw(made, machine()))


def test_an_engine_that_neither_lends_nor_borrows_is_left_alone():
    one, two = (
        plan(machine(sockets=2), using=INTEL, decode={"replicas": n}, lending={"token_gap": 0.2})
        for n in (1, 2)
    )
    assert one.instances[0].argv == two.instances[0].argv and two.instances[1].borrow_cpus
    assert any("token_gap has no effect" in warning for warning in two.warnings)


def test_an_x86_engine_that_is_yet_to_be_installed_will_lend():
    prefill = plan(machine(smt=2), using=assumed_engine(None)).instances[0]
    assert (prefill.borrow_cpus, prefill.sibling_cpus) == ((4, 5, 6, 7), (8, 9, 10, 11))


def test_compiled_engines_lend():
    made = plan(machine(), using=INTEL, engine={"args": {"enforce-eager": False}})
    assert all(each.borrow_cpus for each in made.instances)
