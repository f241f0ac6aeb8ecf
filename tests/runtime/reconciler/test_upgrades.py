"""A change of fingerprint, and drains that wait. In a table, `~` marks a draining engine."""

from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.result import Transfer
from tests.runtime.reconciler.world import World, make_plan, serving, vary

NEW = make_plan(model="new")
UNTIL_THE_NEW_PREFILL_SERVES = """
    ok load             -> table ~prefill-0 decode-0
    report              -> table decode-0, stop prefill-0
    ok stop prefill-0   -> start prefill-0
    ok start prefill-0  -> canary prefill-0
    ok canary prefill-0 -> table prefill-0 ~decode-0
"""


def models(world):
    return [entry.fingerprint for entry in world.sent.table.engines]


def steps(world):
    done = [label for label in world.settle() if not label.endswith(" proxy")]
    return [label for label in done if label.startswith(("start", "stop", "reply"))]


def started(plan):
    world = World(plan)
    world.settle()
    return world


def test_each_role_serves_alone_in_turn_and_only_the_new_pair_is_proven():
    world = serving(model="old")
    world.reload(NEW)
    world.play(UNTIL_THE_NEW_PREFILL_SERVES)
    assert models(world) == ["new", "old"] and world.sent.table.upgrading
    world.play("""
        report decode-0                   ->
        wait 100000                       ->
        report                            -> table prefill-0, stop decode-0
        ok stop decode-0                  -> start decode-0
        ok start decode-0                 -> canary decode-0
        ok canary decode-0                -> long canary prefill-0 decode-0
        ok long canary prefill-0 decode-0 -> table prefill-0 decode-0
        report                            -> reply ok
    """)
    assert models(world) == ["new", "new"] and not world.sent.table.upgrading
    assert "decode-0 is waiting for 1 request" in world.said


@pytest.mark.parametrize(
    "label",
    [
        "start prefill-0",
        "canary prefill-0",
        "start decode-0",
        "canary decode-0",
        "long canary prefill-0 decode-0",
    ],
)
def test_a_failure_at_any_stage_rolls_back(label):
    world = serving(model="old")
    world.reload(NEW)
    world.run_until(label)
    world.bad(label)
    assert steps(world)[-1] == "reply the reload was rolled back: it broke"
    assert models(world) == ["old", "old"]


def test_the_old_decode_goes_back_to_work_if_the_new_prefill_dies():
    world = serving(model="old")
    world.reload(NEW)
    world.play(UNTIL_THE_NEW_PREFILL_SERVES + "die prefill-0 -> table decode-0, stop prefill-0")
    assert steps(world) == ["start prefill-0", "reply the reload was rolled back: prefill-0 died"]


def test_a_change_counts_as_planned_until_its_roll_back_ends():
    world = serving(model="old")
    world.reload(NEW)
    world.play(UNTIL_THE_NEW_PREFILL_SERVES + "die prefill-0 -> table decode-0, stop prefill-0")
    while world.pending:
        assert world.sent.table.upgrading
        world.finish(next(iter(world.pending)))
    assert not world.sent.table.upgrading


def test_an_old_engine_that_dies_comes_back_at_once_as_a_new_one():
    world = serving(model="old")
    world.reload(NEW)
    world.run_until("start prefill-0")
    world.play("""
        die decode-0        -> table, stop decode-0
        ok stop decode-0    -> start decode-0
        ok start prefill-0  -> canary prefill-0
        ok canary prefill-0 -> table prefill-0
    """)
    assert steps(world) == ["reply ok"] and models(world) == ["new", "new"]


def test_with_more_engines_both_models_keep_both_roles():
    names = "prefill-0 prefill-1 decode-0 decode-1"
    world = serving(names, model="old")
    world.reload(make_plan(names, model="new"))
    order = ["prefill-0", "decode-0", "prefill-1", "decode-1"]
    assert steps(world) == [*(f"{verb} {name}" for name in order for verb in ("stop", "start")), "reply ok"]


def test_split_and_unified_roles_replace_each_other():
    world = serving(model="old")
    world.reload(make_plan("unified-0", model="new"))
    assert steps(world) == ["stop prefill-0", "start unified-0", "stop decode-0", "reply ok"]
    world.reload(make_plan(model="old"))
    assert steps(world) == ["start prefill-0", "stop unified-0", "start decode-0", "reply ok"]


def test_the_engine_that_gives_up_cores_goes_first():
    world = started(vary(make_plan(model="old"), cpus=[(0, 1), (2, 3)]))
    world.reload(vary(NEW, cpus=[(0, 1, 2), (3,)]))
    assert steps(world) == [
        "stop decode-0",
        "start decode-0",
        "stop prefill-0",
        "start prefill-0",
        "reply ok",
    ]


def test_a_new_engine_waits_for_each_old_owner_of_its_cores():
    names = "prefill-0 prefill-1 decode-0"
    world = started(vary(make_plan(names, model="old"), cpus=[(0, 1), (2, 3), (4,)]))
    world.reload(vary(make_plan(names, model="new"), cpus=[(0, 2), (1, 3), (4,)]))
    done = steps(world)
    assert max(done.index(f"stop prefill-{n}") for n in "01") < min(
        done.index(f"start prefill-{n}") for n in "01"
    )


def test_an_upgrade_that_has_no_room_is_refused_before_anything_stops():
    gib = [2**30] * 2
    world = started(vary(make_plan(model="old"), kv_cache_bytes=gib, memory_nodes=[(0,), (1,)]))
    before = world.plan
    world.reload(vary(NEW, kv_cache_bytes=gib, memory_nodes=[(1,), (0,)]))
    (reply,) = steps(world)
    assert "the old decode-0 and the new prefill-0 can't share the memory of NUMA node 1" in reply
    assert world.plan is before and isinstance(world.replies[0].error, BadInputError)


def test_each_engine_keeps_its_own_connectors_protocol():
    world = serving(model="old")
    world.reload(replace(NEW, transfer=Transfer("mooncake", "")))
    world.play(UNTIL_THE_NEW_PREFILL_SERVES)
    assert [entry.connector for entry in world.sent.table.engines] == ["mooncake", "tmpfs"]


def test_the_shortest_split_is_measured_again_on_the_new_model():
    world = serving(model="old", proxy={"routing": "auto"})
    world.reload(make_plan(model="new", proxy={"routing": "auto"}))
    done = world.settle()
    assert done.index("measure decode-0") > done.index("start decode-0")


def test_files_that_were_replaced_in_place_make_healing_an_upgrade():
    world = serving(model="old")
    world.play("die prefill-0 -> table decode-0, stop prefill-0\nok stop prefill-0 -> start prefill-0")
    assert world.replace_files(world.key_of("start prefill-0"), NEW) == ["table decode-0", "stop prefill-0"]
    assert steps(world) == ["start prefill-0", "stop decode-0", "start decode-0"]
    assert models(world) == ["new", "new"]


def test_the_last_old_engine_stays_while_no_other_can_start():
    world = serving(model="old", max_restarts=0)
    world.reload(make_plan(model="new", max_restarts=0))
    world.run_until("start prefill-0")
    world.bad("start prefill-0")
    world.run_until("start prefill-0")  # the old files are gone too
    world.replace_files(world.key_of("start prefill-0"), make_plan(model="new", max_restarts=0))
    world.run_until("start prefill-0")
    world.bad("start prefill-0")
    assert "decode-0 goes on serving, since prefill-0 can't start" in steps(world)[-1]
    assert models(world) == ["old"]
    world.reload(NEW)
    assert steps(world)[-1] == "reply ok" and models(world) == ["new", "new"]


@pytest.mark.parametrize(("policy", "timeout"), [({"drain_timeout": 60}, None), ({"drain_timeout": 5}, 60)])
def test_only_an_explicit_limit_cuts_a_request_and_then_the_command_fails(policy, timeout):
    world = serving(**policy)
    world.restart("decode", timeout)
    world.play("report decode-0 ->\nwait 59 ->\nwait 1 -> table prefill-0, stop decode-0")
    assert steps(world)[-1] == "reply the limit on draining cut 1 request on decode-0 after 60 s"


def test_an_old_proxy_has_as_long_as_its_streams_take():
    serving().play("""
        restart proxy  -> start proxy
        ok start proxy -> dismiss proxy
        wait 100000    -> canary prefill-0 decode-0, reply ok
    """)


def abandoned_upgrade():
    world = serving(model="old")
    world.reload(NEW)
    world.play(UNTIL_THE_NEW_PREFILL_SERVES + "report decode-0 ->\nleave -> reply ok")
    return world


@pytest.mark.parametrize("command", ["reload", "restart"])
def test_a_new_command_limits_an_abandoned_change_which_can_still_be_rolled_back(command):
    world = abandoned_upgrade()
    if command == "reload":
        assert world.reload(NEW, timeout=0) == ["load"]  # a bad file must cut nothing
    done = world.ok("load") if command == "reload" else world.restart("decode", 0)
    assert "stop decode-0" in done
    world.run_until("start decode-0")
    world.bad("start decode-0")
    assert "rolled back" in steps(world)[-1] and models(world) == ["old", "old"]


def test_a_refused_reload_leaves_an_abandoned_change_its_way_back():
    world = abandoned_upgrade()
    world.reload(NEW, timeout=0)
    world.play("bad load -> reply it broke")
    world.run_until("start decode-0")
    world.bad("start decode-0")
    world.settle()
    assert models(world) == ["old", "old"]


def test_a_reload_overtakes_an_abandoned_download():
    world = serving(model="old")
    world.reload(make_plan(model="mistaken"))
    world.leave()
    world.reload(NEW)
    world.play("ok load ->")
    assert steps(world)[-1] == "reply ok" and models(world) == ["new", "new"]
