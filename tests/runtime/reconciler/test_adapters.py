"""In these tables, `add` and `drop` load and unload an adapter."""

from dataclasses import replace

from tests.runtime.reconciler.world import World, make_plan, serving, vary

TABLE = "table prefill-0 decode-0"


def served(world):
    return [" ".join(entry.adapters) for entry in world.sent.table.engines]


def test_every_engine_has_the_new_adapter_before_any_loses_the_old():
    world = serving(adapters="old")
    world.reload(make_plan(adapters="new"))
    world.play(f"""
        ok load               -> add new prefill-0, add new decode-0
        ok add new prefill-0  -> {TABLE}
        ok add new decode-0   -> {TABLE}, drop old prefill-0, drop old decode-0
        ok drop old prefill-0 -> {TABLE}
        ok drop old decode-0  -> {TABLE}
        report                -> reply ok
    """)
    assert served(world) == ["new", "new"]
    world.die("decode-0")
    assert not [label for label in world.settle() if label.startswith(("add", "drop"))]
    assert served(world) == ["new", "new"]


def test_an_adapter_that_one_engine_refuses_is_rolled_back_on_all():
    world = serving(adapters="old")
    world.reload(make_plan(adapters="new"))
    world.play(f"""
        ok load               -> add new prefill-0, add new decode-0
        bad add new decode-0  ->
        ok add new prefill-0  -> {TABLE}, drop new prefill-0
        report                ->
        ok drop new prefill-0 -> {TABLE}
        report                -> reply the reload was rolled back: it broke
    """)
    assert served(world) == ["old", "old"]
    world.reload(make_plan(adapters="new"))
    world.settle()
    assert served(world) == ["new", "new"]


def test_an_adapter_that_kills_the_engine_is_rolled_back():
    world = serving("unified-0")
    world.reload(make_plan("unified-0", adapters="new"))
    world.ok("load")
    world.die("unified-0")
    world.ok("stop unified-0")
    world.bad("start unified-0")
    assert "reply the reload was rolled back: it broke" in world.settle()
    assert served(world) == [""]


def test_no_adapter_goes_before_the_engines_that_restart_are_back():
    world = serving(adapters="old")
    world.reload(make_plan(changed="decode-0"))
    done = world.settle()
    assert done.index("drop old prefill-0") > done.index("long canary prefill-0 decode-0")
    assert "stop prefill-0" not in done and served(world) == ["", ""]


def test_a_topology_that_forbids_the_routes_gets_a_restart():
    def forbidding(plan):
        env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}
        instances = (replace(each, settings=each.settings.with_env(env)) for each in plan.instances)
        return replace(plan, instances=tuple(instances))

    world = serving("unified-0")
    world.reload(forbidding(make_plan("unified-0")))
    world.settle()
    world.reload(forbidding(make_plan("unified-0", adapters="new")))
    assert "start unified-0" in world.settle() and served(world) == ["new"]


def test_an_engine_restarts_where_one_more_load_would_fill_its_last_slot():
    def plan(adapters):
        return vary(make_plan("unified-0", adapters=adapters), adapter_limit=[2])

    world = World(plan("a"))
    world.settle()
    world.reload(plan("b"))
    assert "stop unified-0" not in world.settle()
    world.reload(plan("c"))
    assert {each.name for each in world.pending[world.key_of("load")][1].adapters} == {"a", "b"}
    done = world.settle()
    assert "start unified-0" in done and "add c unified-0" not in done and served(world) == ["c"]
