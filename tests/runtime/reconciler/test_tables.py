"""Tables of events, and the actions that each must cause. In a table, `~` marks a draining engine."""

import sys
from copy import deepcopy
from dataclasses import replace

import pytest

from pdctl.errors import PdctlError
from pdctl.runtime.reconciler import events
from pdctl.runtime.reconciler.reconcile import reconcile
from pdctl.runtime.reconciler.state import Stage
from tests.runtime.reconciler.world import World, make_plan, serving, vary

TWO_DECODES = "prefill-0 decode-0 decode-1"
UNTIL_THE_PAIR_CANARY = """
    wait 0                            -> table, start prefill-0, start decode-0, start proxy
    ok start proxy                    ->
    ok start decode-0                 -> canary decode-0
    ok canary decode-0                ->
    ok start prefill-0                -> canary prefill-0
    ok canary prefill-0               -> long canary prefill-0 decode-0
"""


def test_a_start_lets_nobody_in_until_every_pair_is_proven():
    world = World(make_plan(proxy={"routing": "auto"}))
    world.play(UNTIL_THE_PAIR_CANARY)
    world.play("""
        ok long canary prefill-0 decode-0 -> measure decode-0
        ok measure decode-0               -> table prefill-0 decode-0, health
        ok health                         ->
    """)
    assert (world.state.stage, world.sent.table.min_split_tokens) == (Stage.SERVING, 77)


def test_each_engine_sees_the_long_prompt_but_not_with_each_peer():
    names = "prefill-0 prefill-1 prefill-2 decode-0 decode-1 decode-2"
    pairs = [label.split() for label in World(make_plan(names)).settle() if label.count("-") == 2]
    long = [words[2:] for words in pairs if words[0] == "long"]
    assert len([words for words in pairs if "canary" in words]) == 9 and len(long) < 6
    assert {name for pair in long for name in pair} == set(names.split())


def test_a_failed_canary_ends_the_start_and_is_not_said_twice():
    world = World(make_plan())
    world.play(UNTIL_THE_PAIR_CANARY)
    world.play("""
        bad long canary prefill-0 decode-0 -> stop decode-0
        ok stop decode-0                   -> closed, stop proxy, stop prefill-0
    """)
    world.settle()
    assert (world.state.stage, world.state.error.message, world.said) == (
        Stage.ENDED,
        "it broke",
        ["Stopped"],
    )


def test_a_failed_canary_gives_way_to_the_fallback_plan():
    fallback = make_plan(changed="prefill-0 decode-0")
    world = World(make_plan(), fallback)
    world.play(UNTIL_THE_PAIR_CANARY + "bad long canary prefill-0 decode-0 -> stop decode-0, stop prefill-0")
    world.settle()
    assert world.plan is fallback and world.state.has_served and "host buffer" in world.state.warnings[0]


def test_engines_on_one_device_start_in_turn():
    World(make_plan(devices=(0,))).play("""
        wait 0             -> table, start prefill-0, start proxy
        ok start prefill-0 -> canary prefill-0, start decode-0
    """)


def test_healing_backs_off_and_gives_up_with_the_first_failure():
    world = serving(max_restarts=2)
    world.play("""
        die decode-0       -> table prefill-0, stop decode-0
        ok stop decode-0   -> start decode-0
        bad start decode-0 -> stop decode-0
        ok stop decode-0   ->
        wait 0.9           ->
        wait 0.2           -> start decode-0
        wait 1801          -> stop decode-0
        ok stop decode-0   ->
        wait 100           ->
    """)
    assert world.state.engines["decode-0"].last_error == "decode-0 died"
    world.play("restart decode -> table prefill-0, start decode-0")


def test_a_minute_of_service_forgives_earlier_failures():
    world = serving(max_restarts=1)
    for _ in range(3):
        world.wait(61)
        world.play("die decode-0 -> table prefill-0, stop decode-0\nok stop decode-0 -> start decode-0")
        world.settle()


def test_when_every_engine_has_failed_the_deployment_ends():
    world = serving("unified-0", max_restarts=0)
    world.play("die unified-0 -> table, stop unified-0\nok stop unified-0 -> closed, dismiss proxy")
    world.settle()
    assert (world.state.stage, world.state.error.message) == (Stage.ENDED, "unified-0 died")


def test_a_late_event_about_an_earlier_start_is_dropped():
    world = serving()
    old = world.state.engines["decode-0"].generation
    world.die("decode-0")
    world.settle()
    for event in (
        events.ProcessFailed(old, PdctlError("late")),
        events.CanaryEnded((old,), PdctlError("late")),
    ):
        assert world.send(event) == []


def test_a_peer_that_a_restart_poisoned_is_replaced_and_may_not_blame_back():
    serving().play("""
        die prefill-0                      -> table decode-0, stop prefill-0
        ok stop prefill-0                  -> start prefill-0
        ok start prefill-0                 -> canary prefill-0
        ok canary prefill-0                -> long canary prefill-0 decode-0
        bad long canary prefill-0 decode-0 -> table prefill-0 ~decode-0
        report                             -> table prefill-0, stop decode-0
        ok stop decode-0                   -> start decode-0
        ok start decode-0                  -> canary decode-0
        ok canary decode-0                 -> long canary prefill-0 decode-0
        bad long canary prefill-0 decode-0 -> stop decode-0
    """)


@pytest.mark.parametrize(("verdict", "table"), [("ok", "decode-0"), ("bad", "~decode-0")])
def test_a_canary_decides_on_an_engine_that_the_proxy_took_out(verdict, table):
    serving().play(f"""
        eject decode-0            -> table prefill-0 decode-0, canary decode-0
        eject decode-0            ->
        {verdict} canary decode-0 -> table prefill-0 {table}
    """)


def test_the_proxy_hears_of_a_planned_removal_first_even_with_no_time_to_drain():
    serving(TWO_DECODES, drain_timeout=0).play("""
        restart decode    -> table prefill-0 ~decode-0 decode-1
        wait 5            ->
        report decode-0   -> table prefill-0 decode-1, stop decode-0
    """)


def test_a_restart_takes_one_engine_at_a_time_and_waits_for_its_requests():
    serving(TWO_DECODES).play("""
        restart decode                    -> table prefill-0 ~decode-0 decode-1
        restart                           -> reply a restart or reload is under way
        report decode-0                   ->
        report                            -> table prefill-0 decode-1, stop decode-0
        ok stop decode-0                  -> start decode-0
        ok start decode-0                 -> canary decode-0
        ok canary decode-0                -> long canary prefill-0 decode-0
        ok long canary prefill-0 decode-0 -> table prefill-0 decode-0 ~decode-1
        report decode-1                   ->
        wait 200                          ->
        report                            -> table prefill-0 decode-0, stop decode-1
        ok stop decode-1                  -> start decode-1
        bad start decode-1                -> stop decode-1
        ok stop decode-1                  -> table prefill-0 decode-0, reply it broke, start decode-1
    """)


def test_a_reload_waits_for_a_healing_engine_before_it_stops_the_last_one():
    world = serving()
    world.play("die decode-0 -> table prefill-0, stop decode-0\nok stop decode-0 -> start decode-0")
    world.reload(make_plan(changed="prefill-0"))
    world.play("""
        ok load                           -> table prefill-0
        ok start decode-0                 -> canary decode-0
        ok canary decode-0                -> long canary prefill-0 decode-0
        ok long canary prefill-0 decode-0 -> table ~prefill-0 decode-0
    """)
    assert "Waiting for decode-0 to come back before stopping prefill-0" in world.said


def test_a_drain_is_called_off_when_the_other_engine_dies():
    world = serving()
    world.play("""
        restart prefill -> table ~prefill-0 decode-0
        die decode-0    -> table prefill-0, stop decode-0
    """)
    assert world.settle()[-1] == "reply ok"
    assert [engine.restarts for engine in world.state.engines.values()] == [1, 1]


def test_a_reload_removes_first_and_adds_as_soon_as_there_is_room():
    world = serving(TWO_DECODES)
    world.reload(make_plan("prefill-0 prefill-1 decode-0", changed="decode-0"))
    steps = [label for label in world.settle() if label.startswith(("start", "stop", "reply"))]
    assert steps == ["stop decode-1", "start prefill-1", "stop decode-0", "start decode-0", "reply ok"]


def test_a_reload_applies_the_supervisors_policy_to_its_own_engines():
    world = serving()
    world.reload(make_plan(changed="decode-0", start_timeout=7))
    world.play("""
        ok load          -> table prefill-0 ~decode-0
        report           -> table prefill-0, stop decode-0
        ok stop decode-0 -> start decode-0
        wait 8           -> stop decode-0
    """)


def test_a_failed_reload_rolls_every_engine_and_the_key_back():
    world = serving()
    before = world.plan
    world.reload(make_plan(changed="prefill-0 decode-0"), "new key")
    world.run_until("start decode-0")
    world.bad("start decode-0")
    steps = [label for label in world.settle() if label.startswith(("start", "reply"))]
    assert steps == ["start decode-0", "start prefill-0", "reply the reload was rolled back: it broke"]
    assert (world.plan, world.state.credentials.keys) == (before, {})
    assert tuple(engine.instance for engine in world.state.engines.values()) == before.instances


def test_a_reload_returns_only_when_every_proxy_has_the_new_key():
    world = serving()
    world.reload(world.plan, "new key")
    world.play("ok load -> table prefill-0 decode-0\nwait 100 ->\nreport -> reply ok")
    assert world.said[0] == "The API keys have changed" and "new key" in world.sent.config.credentials.keys


def test_clients_feel_new_settings_only_when_no_roll_back_can_follow():
    def in_force():
        config = world.sent.config
        return [*config.credentials.keys], config.settings["max_queue"] == 5, config.settings["api_key_file"]

    world = serving()
    world.reload(make_plan(changed="decode-0", proxy={"max_queue": 5}), "new key")
    world.play("ok load -> table prefill-0 ~decode-0\ndie proxy -> stop proxy, start proxy")
    assert in_force() == ([], False, None)
    world.settle()
    assert in_force() == (["new key"], True, None)


@pytest.mark.parametrize(("keys", "valid"), [("a", "a"), ("c", "c"), ("c,d,a", "c,a"), (None, "a,b")])
@pytest.mark.parametrize("failure", ["load", "start decode-0"])
def test_a_key_is_revoked_at_once_and_for_good(keys, valid, failure):
    world = serving()
    world.reload(world.plan, "a,b")
    world.settle()
    world.reload(make_plan(changed="decode-0"), keys)
    assert ",".join(world.sent.config.credentials.keys) == valid
    world.run_until(failure)
    world.bad(failure)
    world.settle()
    assert world.replies[-1].error and ",".join(world.sent.config.credentials.keys) == valid


def test_a_reload_that_must_wait_its_turn_still_revokes():
    world = serving()
    world.reload(world.plan, "a,b")
    world.settle()
    world.reload(make_plan(changed="decode-0"), "a,b")
    assert world.reload(world.plan, "a")[-1] == "reply a restart or reload is under way"
    assert world.settle()[-1] == "reply ok" and [*world.sent.config.credentials.keys] == ["a"]


@pytest.mark.parametrize(("file", "valid"), [("/keys", ["a", "b"]), ("/others", ["a"])])
@pytest.mark.parametrize("step", ["load", "start decode-0"])
@pytest.mark.parametrize("fails", [False, True])
def test_an_added_key_holds_at_once_and_outlasts_a_reload_under_way(file, valid, step, fails):
    world, proxy = serving(), {"api_key_file": "/keys"}
    world.reload(make_plan(proxy=proxy), "a")
    world.settle()
    world.reload(make_plan(changed="decode-0", proxy=proxy), "a")
    world.run_until(step)
    world.send(events.KeysRead({"a": "", "b": ""}, file))
    assert [*world.sent.config.credentials.keys] == valid
    if fails:
        world.bad(step)
    world.settle()
    assert [*world.sent.config.credentials.keys] == valid


def test_other_cpus_for_the_proxy_replace_it():
    world = serving()
    world.reload(replace(world.plan, proxy=replace(world.plan.proxy, cpus=(1,))))
    assert "dismiss proxy" in world.settle()


def test_a_proxy_that_cannot_start_is_tried_for_ever_and_no_engine_is_touched():
    world = serving()
    world.play("die proxy -> stop proxy, start proxy\nok stop proxy ->")
    for _ in range(25):
        world.play("bad start proxy -> stop proxy\nok stop proxy ->\nwait 10 -> start proxy")


def test_down_waits_for_requests_and_ends_a_rollout():
    serving().play("""
        restart proxy   -> start proxy
        ok start proxy  -> dismiss proxy
        down            -> closed prefill-0 decode-0, reply the deployment was stopped meanwhile
        report decode-0 ->
        die prefill-0   -> closed decode-0, stop prefill-0
        ok stop prefill-0 ->
        report          -> closed, dismiss proxy, dismiss proxy, stop decode-0
        wait 5          -> stop proxy, stop proxy
    """)


@pytest.mark.parametrize("impatience", ["down", "wait 60"])
def test_down_does_not_wait_for_ever(impatience):
    serving().play(f"""
        down            -> closed prefill-0 decode-0
        report decode-0 ->
        {impatience}    -> closed, dismiss proxy, stop prefill-0, stop decode-0
    """)


def audit_times(totals_at):
    world, times = serving(), []
    start = world.now
    for second in range(1, 1000):
        world.totals |= totals_at(second)
        if world.wait(1):
            times.append(world.now - start)
            world.ok("canary prefill-0 decode-0")
    return times


def test_an_idle_deployment_gets_a_canary_every_five_minutes():
    first, second, third = audit_times(lambda _: {})
    assert 295 < first <= 300 and second - first == third - second == 300


def test_traffic_that_moves_kv_needs_no_canary():
    assert audit_times(lambda second: {"transfer_bytes": second // 60}) == []


def test_failed_loads_prompt_a_canary_at_once_but_not_a_flood():
    def totals(second):
        return {"transfer_bytes": second, "failed_loads": min(max(second - 49, 0), 5)}

    assert audit_times(totals) == [50, 60]


@pytest.mark.parametrize(
    ("other", "table"), [("ok", "prefill-0 ~decode-0 decode-1"), ("bad", "~prefill-0 decode-0 decode-1")]
)
def test_a_prefill_that_works_with_another_decode_is_innocent(other, table):
    world = serving(TWO_DECODES)
    world.totals["pools"] = 0
    world.play(f"""
        wait 1                            -> canary prefill-0 decode-0
        bad canary prefill-0 decode-0     -> table prefill-0 decode-0 decode-1, canary prefill-0 decode-1
        {other} canary prefill-0 decode-1 -> table {table}
    """)


def test_two_engines_that_come_back_together_are_proven_with_each_other():
    world = serving(TWO_DECODES)
    world.die("prefill-0")
    world.die("decode-0")
    done = world.settle()
    assert "long canary prefill-0 decode-0" in done and world.state.engines["decode-1"].restarts == 0
    assert not world.sent.table.degraded


@pytest.mark.slow
def test_the_work_for_an_event_grows_no_faster_than_the_engines():
    def lines_per_event(count):
        names = [f"{role}-{number}" for role in ("prefill", "decode") for number in range(count)]
        world, lines, calls = World(make_plan(" ".join(names))), 0, 0

        def trace(frame, kind, _):
            nonlocal lines, calls
            lines += kind == "line"
            calls += kind == "call" and frame.f_code is reconcile.__code__
            return trace if "/pdctl/" in frame.f_code.co_filename else None

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            world.settle()
        finally:
            sys.settrace(earlier)
        assert world.state.has_served
        return lines / calls

    assert lines_per_event(20) < 4 * lines_per_event(5)


def canaries_and_partners(count):
    """For a start and for an upgrade, with so many engines a role."""
    names = " ".join(f"{role}-{number}" for role in ("prefill", "decode") for number in range(count))
    world, results = World(make_plan(names, model="old")), []
    for _ in range(2):
        canaries = sum("canary" in label for label in world.settle())
        results.append(
            (canaries, [each.partners for each in world.sent.table.engines if each.role == "prefill"])
        )
        world.reload(make_plan(names, model="new"))
    return results


def test_up_to_eight_engines_a_role_prove_and_use_every_pair():
    for canaries, partners in canaries_and_partners(8):
        assert canaries == 16 + 64 and partners == [None] * 8


@pytest.mark.slow
def test_canaries_grow_with_the_engines_and_not_with_their_pairs():
    for canaries, partners in canaries_and_partners(50):
        assert canaries < 13 * 100  # there are 2,500 pairs
        assert all(each is None or len(each) >= 8 for each in partners)
        assert len({name for each in partners for name in each or ()}) == 50


def test_reconcile_changes_neither_argument():
    world = serving()
    state, copied = world.state, deepcopy(world.state)
    world.die("decode-0")
    world.restart()
    world.settle()
    assert state == copied


def test_a_cache_that_shrinks_goes_before_one_that_grows():
    world = World(vary(make_plan(), kv_cache_bytes=[2, 2]))
    world.settle()
    world.reload(vary(make_plan(), kv_cache_bytes=[3, 1]))
    world.play("ok load -> table prefill-0 ~decode-0")


def test_new_limits_give_a_failed_engine_another_try():
    world = serving(max_restarts=0)
    world.play("die decode-0 -> table prefill-0, stop decode-0\nok stop decode-0 ->")
    world.reload(make_plan(start_timeout=9000))
    assert "start decode-0" in world.ok("load")
