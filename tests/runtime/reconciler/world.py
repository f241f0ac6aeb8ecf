"""The reconciler on a fake clock. Its actions wait in `pending` until a test says how each one ends."""

from dataclasses import replace

from pdctl.engine.settings import EngineSettings
from pdctl.errors import PdctlError
from pdctl.plan.result import Instance, Plan, Proxy, Transfer
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.messages import EngineReport, ProxyReport
from pdctl.runtime.reconciler import actions, events
from pdctl.runtime.reconciler.reconcile import initial_state, reconcile
from pdctl.topology.schema import ProxySpec, SupervisorSpec


def make_plan(
    names="prefill-0 decode-0", changed="", devices=(), proxy=None, adapters="", model="", **policy
):
    """The `changed` instances get another command line. The `model` is their fingerprint."""
    flags = {"enable-lora": True, "lora-modules": [f"{name}=/{name}" for name in adapters.split()]}
    instances = [
        Instance(
            *(name, role, (0,), ((0,),), (), (), (0,), devices, 8100 + port, ()),
            *(
                ("vllm",),
                EngineSettings({**flags, "seed": 1} if name in changed.split() else flags),
                1,
                0,
                False,
            ),
            fingerprint=model,
            adapter_stamps=dict.fromkeys(adapters.split(), "stamp"),
        )
        for name in names.split()
        for role, number in [name.split("-")]
        for port in [100 * ["prefill", "decode", "unified"].index(role) + int(number)]
    ]
    transfer = Transfer("none", "") if "unified" in names else Transfer("tmpfs", "", kv_dir="/kv")
    front = Proxy("127.0.0.1", 8000, (0,), ProxySpec(**{"routing": "always", **(proxy or {})}))
    plan = Plan("d", "m", "m", "cpu", "float32", 4096, 128, tuple(instances), transfer, (), front)
    return replace(plan, supervisor=SupervisorSpec(**policy))


def vary(plan, **fields):
    """Each field's list has a value for each instance."""
    values = (dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True))
    pairs = zip(plan.instances, values, strict=True)
    return replace(plan, instances=tuple(replace(each, **own) for each, own in pairs))


class World:
    def __init__(self, plan, fallback=None):
        self.plan, self.state, self.now = plan, initial_state(plan, None, fallback), 0
        self.names, self.pending, self.replies, self.said = {}, {}, [], []
        self.sent, self.on_disk = None, {}
        self.totals = {"transfer_bytes": 0, "failed_loads": 0, "pools": 99}
        self.commands = 0

    def send(self, event):
        """Returns the actions in words."""
        decision = reconcile(self.plan, self.state, replace(event, at=self.now))
        self.plan, self.state = decision.plan, decision.state
        return [label for action in decision.actions if (label := self.note(action))]

    def note(self, action):
        match action:
            case actions.Say():
                return self.said.append(action.text)
            case actions.SendTable():
                self.sent = action
                entries = [("~" if each.draining else "") + each.name for each in action.table.engines]
                return " ".join(["closed" if action.refuses_requests else "table", *entries])
            case actions.EndCommand():
                self.replies.append(action)
                return f"reply {action.error.message if action.error else 'ok'}"
            case actions.StartEngine():
                self.names[action.generation] = action.instance.name
                label = f"start {action.instance.name}"
            case actions.StartProxy():
                self.names[action.generation], label = "proxy", "start proxy"
            case actions.StopEngine() | actions.StopProxy():
                self.cancel(action.generation)
                label = f"stop {self.names[action.generation]}"
            case actions.RunCanary():
                kind = "long canary" if action.crosses_step else "canary"
                label = " ".join([kind, *map(self.names.get, action.generations)])
            case actions.ChangeAdapter():
                verb = "add" if action.loads else "drop"
                label = f"{verb} {action.adapter.name} {self.names[action.generation]}"
            case actions.DismissProxy():
                label = "dismiss proxy"
            case actions.MeasureSplit():
                label = f"measure {self.names[action.generation]}"
            case _:
                label = {actions.CheckHealth: "health", actions.LoadPlan: "load"}[type(action)]
        self.pending[object()] = label, action
        return label

    def cancel(self, generation):
        for key, (_, action) in list(self.pending.items()):
            if generation in getattr(action, "generations", [getattr(action, "generation", None)]):
                del self.pending[key]

    def result_of(self, action, error=None):
        match action:
            case actions.StartEngine() | actions.StartProxy() if error:
                return events.ProcessFailed(action.generation, error)
            case actions.StartEngine() | actions.StartProxy():
                return events.ProcessStarted(action.generation)
            case actions.StopEngine():
                return events.ProcessStopped(action.generation, action.diagnose)
            case actions.StopProxy():
                return events.ProcessStopped(action.generation)
            case actions.DismissProxy():
                return events.ProcessFailed(action.generation, PdctlError("the proxy exited with status 0"))
            case actions.RunCanary():
                return events.CanaryEnded(action.generations, error)
            case actions.ChangeAdapter():
                return events.AdapterChanged(action.generation, action.adapter, error)
            case actions.MeasureSplit():
                return events.SplitMeasured(action.generation, None if error else 77)
            case actions.CheckHealth():
                return events.HealthChecked(error)
            case actions.LoadPlan(command) if error:
                return events.PlanRefused(error, command=command)
            case actions.LoadPlan(command):
                return events.PlanLoaded(*self.on_disk[command], command=command)

    def finish(self, key, error=None):
        return self.send(self.result_of(self.pending.pop(key)[1], error))

    def ok(self, label, error=None):
        keys = [key for key, (each, _) in self.pending.items() if each == label]
        assert keys, f"{label} is not among {[each for each, _ in self.pending.values()]}"
        return self.finish(keys[0], error)

    def bad(self, label):
        return self.ok(label, PdctlError("it broke"))

    def die(self, name):
        generation = max(number for number, each in self.names.items() if each == name)
        return self.send(events.ProcessFailed(generation, PdctlError(f"{name} died")))

    def wait(self, seconds):
        self.now += float(seconds)
        return self.send(events.Tick(**self.totals))

    def report(self, busy="", ejected=""):
        """The proxy has the latest table. The `busy` engines have a request each."""
        engines = tuple(
            EngineReport(
                each.name, each.epoch, each.name in ejected.split(), "", int(each.name in busy.split())
            )
            for each in self.sent.table.engines
        )
        return self.send(events.ProxiesReported(self.sent, ProxyReport(len(busy.split()), engines=engines)))

    def eject(self, name):
        return self.report(ejected=name)

    def restart(self, target=None, timeout=None):
        self.commands += 1
        return self.send(events.RestartRequested(self.commands, target, timeout))

    def reload(self, plan, api_key=None, timeout=None):
        """The keys are separated by commas."""
        self.commands += 1
        keys = dict.fromkeys(api_key.split(","), "") if api_key else {}
        asked = self.send(events.KeysRead(keys)) + self.send(events.ReloadRequested(self.commands, timeout))
        if "load" in asked:
            self.on_disk[self.commands] = plan, Credentials(keys)
        return asked

    def leave(self, command=None):
        return self.send(events.ClientLeft(command or self.commands))

    def replace_files(self, key, plan):
        """The pending start finds other files than its plan describes."""
        generation = self.pending.pop(key)[1].generation
        return self.send(events.FilesChanged(generation, ("/model",), self.plan, plan))

    def key_of(self, label):
        return next((key for key, (each, _) in self.pending.items() if each == label), None)

    def run_until(self, label):
        """Everything succeeds, until this action is pending."""
        for _ in range(1000):
            if self.key_of(label):
                return
            self.finish(next(iter(self.pending))) if self.pending else (self.report(), self.wait(1))
        raise AssertionError(f"{label} never came")

    def down(self, at_once=""):
        return self.send(events.StopRequested(bool(at_once)))

    def settle(self, seconds=1):
        """Everything succeeds, until nothing more happens."""
        done = []
        for _ in range(1000):
            step = [*self.wait(seconds), *self.report()]
            if not step and not self.pending:
                return done
            done += step
            while self.pending:
                done += self.finish(next(iter(self.pending)))
        raise AssertionError(f"it does not come to rest: {done[-20:]}")

    def play(self, script):
        """Each line is an event, and after `->` all the actions that must follow from it."""
        for line in filter(str.strip, script.splitlines()):
            event, _, expected = map(str.strip, line.partition("->"))
            verb, _, argument = event.partition(" ")
            assert ", ".join(getattr(self, verb)(*filter(None, [argument]))) == expected, line


def serving(*args, **options):
    world = World(make_plan(*args, **options))
    world.settle()
    assert world.state.has_served
    return world
