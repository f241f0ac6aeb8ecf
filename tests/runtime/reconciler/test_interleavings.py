"""Random interleavings of deaths, freezes, restarts, reloads, upgrades and `down`, checked at each step."""

import random
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.command.adapters import adapters_of, can_become
from pdctl.plan.memory.result import WORKER_BYTES
from pdctl.runtime.reconciler import actions, events
from pdctl.runtime.reconciler.state import Phase, Stage
from tests.runtime.reconciler.world import World, make_plan, vary

RUNS, STEPS, BATCHES = 2000, 60, 4
SPLIT = [
    f"prefill-0 {p} decode-0 {d}" for p in ("", "prefill-1") for d in ("", "decode-1", "decode-1 decode-2")
]
UNIFIED = ["unified-0", "unified-0 unified-1"]


class Chaos(World):
    """It keeps its own account of what runs and what was proven, and trusts none of the reconciler's."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layouts = [UNIFIED, UNIFIED + SPLIT, SPLIT, SPLIT, SPLIT][seed % 5]
        self.models = ["a", "b", "c"] if seed % 3 else ["a"]
        super().__init__(self.random_plan())
        if seed % 7 < 2:  # as in a large deployment, where only some pairs are proven
            self.state.proofs.partner_limit = 1
        self.living, self.instances, self.proven, self.late = set(), {}, set(), []
        self.faulty, self.frozen, self.told_draining = set(), set(), set()
        self.adapters, self.refused, self.broken = {}, set(), set()
        self.busy, self.loads, self.most_memory = set(), {}, 0
        self.allowed, self.wants_keys, self.had_keys = None, False, False

    def random_plan(self):
        choice, names = self.random.choice, self.random.choice(self.layouts)
        changed = " ".join(name for name in names.split() if choice([0, 1]))
        proxy = {"routing": choice(["always", "auto"])}
        policy = {"max_restarts": choice([0, 2, 50, 50]), "start_timeout": 200}
        policy |= choice([{}, {}, {"drain_timeout": 0}, {"drain_timeout": 5}])
        adapters = choice(["", "", "a", "a b", "b"])
        plan = make_plan(names, changed, proxy=proxy, adapters=adapters, model=choice(self.models), **policy)
        if len(self.models) == 1:
            return plan
        # Each model takes the machine in its own way, so that its engines get in the old ones' way.
        size, count = choice([1, 2, 3]) * 2**30, len(plan.instances)
        cpus = [(cpu,) for cpu in self.random.sample(range(5), count)]
        return vary(plan, cpus=cpus, kv_cache_bytes=[size] * count, adapter_limit=[3] * count)

    def send(self, event):
        for plan in (self.plan, getattr(event, "plan", self.plan)):
            memory = sum(each.kv_cache_bytes + WORKER_BYTES for each in plan.instances)
            self.most_memory = max(self.most_memory, memory)
        match event:
            case events.CanaryEnded(error=None):
                self.proven.add(event.generations)
                self.broken.discard(event.generations)
            case events.CanaryEnded():
                self.broken.add(event.generations)
                self.faulty.update(event.generations)  # either side may now be blamed
            case events.AdapterChanged(error=None):
                self.adapters[event.generation] ^= {event.adapter}
            case events.AdapterChanged():
                self.refused.add(event.generation)
            case events.KeysRead(keys):
                self.allowed = keys or self.allowed
                self.wants_keys = bool(keys)
            case events.ProcessFailed():
                self.faulty.add(event.generation)
            case events.ProcessStopped():
                self.living.discard(event.generation)
            case events.ProxiesReported():
                self.told_draining |= {self.running(e.name) for e in event.sent.table.engines if e.draining}
        if isinstance(event, events.ProxiesReported):
            self.busy = {each.name for each in event.report.engines if each.in_flight}
        self.before = self.sent.table.engines if self.sent else ()
        labels = super().send(event)
        self.check_table()
        if self.state.stage in (Stage.STARTING, Stage.SERVING):
            self.check_keys(self.sent.config.credentials.keys)
        return labels

    def note(self, action):
        match action:
            case actions.StartEngine():
                assert self.running(action.instance.name) is None, "two processes for one port"
                self.living.add(action.generation)
                self.instances[action.generation] = action.instance
                self.adapters[action.generation] = adapters_of(action.instance)
                self.loads[action.generation] = len(adapters_of(action.instance))
                self.check_memory()
            case actions.ChangeAdapter():
                assert action.loads != (action.adapter in self.adapters[action.generation])
                self.loads[action.generation] += action.loads
                assert self.loads[action.generation] <= (
                    self.instances[action.generation].adapter_limit or 99
                )
            case actions.RunCanary():
                busy = {
                    each for _, task in self.pending.values() for each in getattr(task, "generations", ())
                }
                assert busy.isdisjoint(action.generations), "two canaries share an engine's counters"
                assert len({self.instances[each].fingerprint for each in action.generations}) == 1
                roles = [self.instances[each].role for each in action.generations]
                assert len(roles) == 1 or roles == ["prefill", "decode"]
            case actions.StartProxy():
                self.living.add(action.generation)
            case actions.StopEngine() if self.state.stage is Stage.SERVING:
                self.check_stop(action.generation)
        return super().note(action)

    def cancel(self, generation):
        """A task may post its event just before it is cancelled."""
        before = dict(self.pending)
        super().cancel(generation)
        self.late += [action for key, (_, action) in before.items() if key not in self.pending]

    def running(self, name):
        return next((number for number in self.living if self.names[number] == name), None)

    def check_table(self):
        active = [self.running(each.name) for each in self.sent.table.engines if not each.draining]
        roles = {number: self.instances[number].role for number in active}
        assert all((number,) in self.proven for number in active), "an unproven engine gets traffic"
        partners = {self.running(each.name): each.partners for each in self.sent.table.engines}
        for pair in [(p, d) for p in active for d in active if (roles[p], roles[d]) == ("prefill", "decode")]:
            one, other = (self.instances[each].fingerprint for each in pair)
            is_used = one == other and (partners[pair[0]] is None or self.names[pair[1]] in partners[pair[0]])
            assert pair in self.proven or not is_used, "an unproven pair gets traffic"
            if self.state.proofs.partner_limit > 1:
                assert is_used == (one == other) or pair in self.broken, "a small deployment spares a pair"
        for entry in self.sent.table.engines:  # the proxy pairs by this
            assert entry.fingerprint == self.instances[self.running(entry.name)].fingerprint
        was_active = [self.running(each.name) for each in self.before if not each.draining]
        if (
            not active
            and self.state.stage is Stage.SERVING
            and was_active
            and self.faulty.isdisjoint(was_active)
        ):
            self.check_nobody_is_on_the_way_back(was_active)

    def check_keys(self, keys):
        assert self.allowed is None or keys.keys() <= self.allowed.keys(), "a revoked key is let in"
        assert keys or not (self.had_keys and self.wants_keys), "everyone is let in"
        self.had_keys = bool(keys)

    def check_stop(self, generation):
        name = self.names[generation]
        assert name not in [each.name for each in self.sent.table.engines], "it is killed with traffic"
        if name in [each.name for each in self.before] and generation not in self.faulty:
            assert generation in self.told_draining, "the proxy would count a planned removal as a death"
            has_limit = "drain_timeout" in self.plan.supervisor.model_fields_set
            assert has_limit or name not in self.busy, "a planned step cut a request"
            if all(each.draining for each in self.sent.table.engines):
                self.check_nobody_is_on_the_way_back([generation])

    def check_nobody_is_on_the_way_back(self, leaving):
        others = [each for each in self.state.engines.values() if each.generation not in leaving]
        # Where plans compete for room, deaths can leave one engine with all that its successors need.
        excused = (Phase.FAILED, Phase.DOWN) if len(self.models) > 1 else (Phase.FAILED,)
        assert all(each.phase in excused for each in others), "a planned step took the last engine"

    def check_memory(self):
        running = [self.instances[each] for each in self.living if each in self.instances]
        assert sum(each.kv_cache_bytes + WORKER_BYTES for each in running) <= self.most_memory

    def disturb(self):
        choice, roll = self.random.choice, self.random.random()
        error = PdctlError("it broke") if self.random.random() < 0.1 else None
        engines = sorted(number for number in self.living if number in self.instances)
        ready = [key for key, (_, action) in self.pending.items() if not self.is_stuck(action)]
        starts = [key for key in ready if isinstance(self.pending[key][1], actions.StartEngine)]
        if roll < 0.01 and starts and len(self.models) > 1:
            instances = (replace(each, fingerprint=f"at {self.now}") for each in self.plan.instances)
            self.replace_files(choice(starts), replace(self.plan, instances=tuple(instances)))
        elif roll < 0.5 and ready:
            self.finish(choice(ready), error)
        elif roll < 0.62:
            self.report(busy=choice(["", "", choice(self.plan.instances).name]))
        elif roll < 0.72:
            self.totals["failed_loads"] += self.random.random() < 0.2
            self.wait(choice([0.5, 0.5, 4, 70]))
        elif roll < 0.77 and engines:
            self.send(events.ProcessFailed(choice(engines), PdctlError("it died")))
        elif roll < 0.79 and engines:
            self.frozen.add(choice(engines))  # its canaries hang, until the watchdog notices
        elif roll < 0.81:
            self.notice_freezes()
        elif roll < 0.83:
            self.eject(choice(self.plan.instances).name)
        elif roll < 0.85:
            self.die("proxy")
        elif roll < 0.90:
            instance = choice(self.plan.instances)
            self.restart(choice([None, "proxy", instance.name, instance.role]))
        elif roll < 0.96:
            self.reload(self.random_plan(), choice([None, "a", "b", "a,b", "b,c,d"]))
        elif roll < 0.963:
            self.down(choice(["", "at once"]))
        elif roll < 0.985 and self.commands:
            self.leave_and_return()
        elif self.late:
            self.send(self.result_of(self.late.pop(), error))

    def leave_and_return(self):
        for command in range(1, self.commands + 1):
            self.leave(command)
        self.restart("proxy") if self.random.random() < 0.3 else self.reload(self.random_plan(), "a,b")
        errors = [
            reply.error.message for reply in self.replies if reply.error and reply.command == self.commands
        ]
        assert "a restart or reload is under way" not in errors

    def is_stuck(self, action):
        return not self.frozen.isdisjoint(getattr(action, "generations", ()))

    def notice_freezes(self):
        while self.frozen:
            self.send(events.ProcessFailed(self.frozen.pop(), PdctlError("it is frozen")))

    def check_converged(self):
        state = self.state
        if state.rollout:  # old engines stay, since no new one can start
            assert (
                state.rollout.command is None and state.engines_in(Phase.FAILED) and self.sent.table.engines
            )
            return
        assert not state.canaries
        assert {each.name: each.instance for each in state.engines.values()} == {
            each.name: each for each in self.plan.instances
        }
        serving = [each for each in state.engines.values() if each.phase is not Phase.FAILED]
        assert {each.name for each in self.sent.table.engines if not each.draining} == {
            e.name for e in serving
        }
        assert not any(self.living.issuperset(each) for each in self.broken), "a failed canary had no effect"
        (proxy,) = state.proxies.values()
        assert self.living == {proxy.generation, *(each.generation for each in serving)}
        for each in serving:
            assert can_become(self.instances[each.generation], each.instance)
            assert (
                self.adapters[each.generation] == adapters_of(each.instance)
                or each.generation in self.refused
            )
        if state.credentials.keys.keys() == (self.allowed.keys() if self.wants_keys else set()):
            assert self.sent.config.credentials == state.credentials
        assert self.sent.config.settings["routing"] == self.plan.proxy.settings.routing


@pytest.mark.parametrize("batch", range(BATCHES))
def test_whatever_overlaps_it_stays_safe_converges_and_leaves_nothing(batch):
    converged = 0
    for seed in range(batch, RUNS, BATCHES):
        world = Chaos(seed)
        try:
            world.settle() if seed % 10 else world.wait(0)
            for _ in range(STEPS):
                world.disturb()
            world.notice_freezes()
            world.settle(61)
            if world.state.stage is Stage.SERVING:
                world.check_converged()
                converged += 1
            world.down()
            world.settle(61)
            assert world.state.stage is Stage.ENDED and not world.living
            assert sorted(reply.command for reply in world.replies) == list(range(1, world.commands + 1))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert converged > RUNS / BATCHES / 2


@pytest.mark.parametrize("batch", range(BATCHES))
def test_something_always_serves_through_an_upgrade_and_its_roll_back(batch):
    """The only faults are of new engines that do not serve yet."""
    outcomes = set()
    for seed in range(batch, RUNS // 4, BATCHES):
        world = Chaos(3 * seed + 1)
        world.settle()
        old, new = world.plan, world.random_plan()
        if len(old.instances) == 1 and old.instances[0].name in [each.name for each in new.instances]:
            continue  # the only engine's replacement needs its name
        world.reload(vary(new, fingerprint=["new"] * len(new.instances)))
        while not world.replies:
            if world.pending and world.random.random() < 0.8:
                key = world.random.choice(list(world.pending))
                action = world.pending[key][1]
                is_new = isinstance(action, actions.StartEngine) and action.instance.fingerprint == "new"
                world.finish(key, PdctlError("it broke") if is_new and world.random.random() < 0.2 else None)
            else:
                world.wait(1)
                world.report(busy=world.random.choice(["", *world.state.engines]))
            assert not all(each.draining for each in world.sent.table.engines), f"seed {seed}"
        world.settle()
        world.check_converged()
        error = world.replies[0].error
        assert (world.plan is old) == bool(error and not error.message.startswith("the limit"))
        outcomes.add(type(error))
    assert outcomes == {type(None), PdctlError, BadInputError}
