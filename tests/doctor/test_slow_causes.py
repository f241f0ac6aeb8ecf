"""Each cause of `doctor --slow`, on made-up /proc and /sys trees and metrics."""

import asyncio
import os
from dataclasses import asdict, replace

import pytest

from pdctl.cli.doctor_slow import report_lines
from pdctl.doctor.slow.report import explain
from pdctl.doctor.slow.window import Engine, Sample, Window, Work
from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.host.activity import CpuTime, read_activity, read_clocks
from pdctl.plan.outlook import lone_speed
from pdctl.runtime.inputs import Inputs
from pdctl.runtime.supervisor import slow
from pdctl.topology.workload import Lengths
from tests.host.sysroot import CPU, Sysroot
from tests.plan.builders import LLAMA_1B, SITE, XEON, cards, engine, machine, topology

TICKS, SECONDS = os.sysconf("SC_CLK_TCK"), 4
PIDS, SPARE, STRANGER = (100, 200), 300, 900
AVX2 = frozenset({"avx2", "hypervisor"})


class Scene:
    """A pair that has run for four seconds, each engine with one busy thread."""

    def __init__(self, folder, flags=AVX2, model=LLAMA_1B, host=None, **settings):
        self.root, roles = Sysroot(folder), {"prefill": {"replicas": 1}, "decode": {"replicas": 1}}
        self.host = host or machine(flags=flags)
        inputs = Inputs(topology(model, **roles | settings), self.host, engine(), model, SITE)
        self.plan = inputs.plan()
        self.inputs = inputs.as_read_for(self.plan)
        self.engines = [
            Engine(each, lone_speed(self.inputs, self.plan, each), each.role != "prefill", [pid])
            for each, pid in zip(self.plan.instances, PIDS, strict=False)
        ]
        self.prefill, self.decode = self.engines[0], self.engines[-1]
        for each in self.engines:
            each.samples = [Sample(EngineMetrics())] * 2
        self.cpus(0)
        self.root.write("sys/fs/cgroup/pod", {"cpu.stat": "nr_throttled 0\nthrottled_usec 0"})
        self.root.write("sys/fs/cgroup/cpu/v1", {"cpu.stat": "nr_throttled 0\nthrottled_time 0"})
        for pid in PIDS:
            self.process(pid, 0)
        self.before = read_activity(folder, PIDS)
        self.cpus(1)
        for pid in PIDS:
            self.process(pid, SECONDS)

    def cpus(self, busy, stolen=0, but=None):
        """The seconds of each, `but` for the busy ones of some."""
        every = {cpu: busy for core in self.host.cores for cpu in core.cpus} | (but or {})
        lines = [f"cpu{n} {int(s * TICKS)} 0 0 5 0 0 0 {int(stolen * TICKS)} 0 0" for n, s in every.items()]
        self.root.write(
            "proc", {"stat": "\n".join(["cpu  1 2 3 4 5 6 7 8 0 0", *lines, "ctxt 7", "intr" + " 1" * 9])}
        )

    def process(self, pid, ran, waited=0, faults=0, name="VLLM::Worker", swapped=0, cpu=None):
        fields = ["R", *[0] * 40]
        fields[9], fields[11], fields[36] = (
            faults,
            int(ran * TICKS),
            self.decode.instance.cpus[0] if cpu is None else cpu,
        )
        files = {
            "stat": f"{pid} ({name}) {' '.join(map(str, fields))}",
            f"task/{pid}/schedstat": f"{int(ran * 1e9)} {int(waited * 1e9)} 9",
            "status": f"VmSwap:\t {swapped} kB",
            "cgroup": "1:cpu:/v1\n0::/pod/engine",
        }
        self.root.write(f"proc/{pid}", files)

    def thread(self, pid, number, ran, waited):
        self.root.write(f"proc/{pid}/task/{number}", {"schedstat": f"{int(ran * 1e9)} {int(waited * 1e9)} 9"})

    def fill_all_cpus(self):
        """Each engine computes on all of its own, and its threads wait for each other half the time."""
        self.cpus(0, but={cpu: SECONDS for each in self.engines for cpu in each.instance.cpus})
        for each, pid in zip(self.engines, PIDS, strict=True):
            self.process(pid, SECONDS * len(each.instance.cpus))
            self.thread(pid, pid, 2, 2)

    def report(self, slower=None, info=None, **fields):
        """With `slower`, as if pdctl's own requests had taken so many times their forecast."""
        for each in self.engines if slower else ():
            each.probes = [Work(100, 0, slower, 1)]
        after, own = read_activity(self.root.path, PIDS), frozenset({*PIDS, SPARE})
        window = Window(
            self.plan, self.inputs, self.engines, SECONDS, self.before, after, own, info or {}, **fields
        )
        report = explain(window)
        self.text = " ".join(" ".join(line for line, _ in report_lines(asdict(report))).split())
        return report

    def serve(self, batch, slower=1, queued=0, **gauges):
        """Decode takes 20 steps."""
        step = slower * self.decode.speed.step_seconds(batch, 488)
        now = EngineMetrics(running=batch, kv_capacity=4096, **gauges)
        later = replace(
            now, steps=20, gaps=20 * batch, gap_seconds=20 * batch * step, generated_tokens=20 * batch
        )
        self.decode.samples = [Sample(now, batch, queued), Sample(later, batch, queued)]


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def costs(report):
    return {each.id: round(each.slowdown, 1) for each in report.causes}


def test_a_healthy_deployment_is_called_so_and_blind_spots_are_listed(scene):
    report = scene.report(1.2)
    assert report.is_healthy and "Nothing is wrong." in scene.text
    assert report.not_checked.keys() == {"clock", "small-kv-cache", "bottleneck", "cache-misses"}


def test_a_difference_without_a_cause_is_not_called_healthy(scene):
    assert not scene.report(3).is_healthy
    assert "No cause was found." in scene.text and "a factor of 3.0 stays unexplained" in scene.text


@pytest.mark.parametrize(("pid", "expected"), [(STRANGER, {"neighbours": 1.8}), (SPARE, {})])
def test_threads_that_wait_are_blamed_only_on_other_programs(scene, pid, expected):
    for each in PIDS:
        scene.process(each, 2, waited=2)
    scene.process(pid, 4, name="cc1) (\x1b[2J")
    assert costs(scene.report(2)) == expected
    assert ("(pid 900, 100%)" in scene.text) == bool(expected)


@pytest.mark.parametrize("smt", [1, 2])
def test_on_many_cores_only_a_program_on_an_engines_own_is_blamed(tmp_path, smt):
    scene = Scene(tmp_path, host=machine(sockets=2, cores=48, smt=smt, flags=XEON.flags))
    scene.fill_all_cpus()
    own = SECONDS * len(scene.decode.instance.cpus)
    scene.process(PIDS[1], 0.98 * own)  # it was read a moment apart from the CPUs
    scene.thread(PIDS[1], PIDS[1], 2, 2)
    assert scene.report(1).is_healthy
    scene.process(STRANGER, 2, cpu=scene.decode.instance.cpus[1])
    assert [(each.id, each.engine) for each in scene.report(2).causes] == [("neighbours", "decode-0")]


def test_a_program_on_the_proxys_core_is_not_blamed_for_the_engines_waits(tmp_path):
    scene = Scene(tmp_path, host=machine(sockets=2, cores=48, flags=XEON.flags))
    (cpu, *_) = set(scene.plan.proxy.cpus) - scene.prefill.reach - scene.decode.reach
    scene.fill_all_cpus()
    scene.cpus(
        0, but=dict.fromkeys((cpu, *scene.prefill.instance.cpus, *scene.decode.instance.cpus), SECONDS)
    )
    scene.process(STRANGER, SECONDS, cpu=cpu)
    assert scene.report(1).is_healthy


@pytest.mark.parametrize(("ran", "expected"), [(1, ["neighbours"]), (0.01, [])])
def test_a_starved_thread_counts_unless_it_only_takes_idle_time(scene, ran, expected):
    scene.cpus(1.5)
    scene.process(STRANGER, 3)
    scene.thread(PIDS[1], 201, ran, SECONDS - ran)
    assert list(costs(scene.report(1))) == expected


def test_waits_count_against_all_the_time_at_work(scene):
    """As of a thread that sleeps while its device computes."""
    scene.process(STRANGER, 4)
    scene.process(PIDS[1], 0.1, waited=0.3)
    scene.serve(4)
    assert scene.report().is_healthy


def test_an_idle_engine_has_no_neighbours(scene):
    for pid in PIDS:
        scene.process(pid, 0.05, waited=0.1)
    scene.process(STRANGER, 4)
    assert not scene.report().causes


def test_sleeping_cpus_do_not_count_as_stolen(scene):
    scene.cpus(0.02, stolen=0.3, but={scene.decode.instance.cpus[0]: 3.7})
    assert not scene.report(1).causes


@pytest.mark.parametrize("answer", [1, 80, 2000])
def test_a_cause_at_one_engine_explains_that_engines_time(scene, answer):
    """Whatever that engine's part in a request."""
    scene.process(PIDS[0], 4, faults=10_000)
    scene.prefill.probes, scene.decode.probes = [Work(100, 0, 4, 1)], [Work(0, 10, 1, 1)]
    report = scene.report(recent=Lengths(400, answer))
    assert list(costs(report)) == ["swapping"]
    assert (report.slowdown, report.unexplained) == pytest.approx((2.5, 1))


def test_an_engine_that_is_down_or_stalled_is_not_called_healthy(scene):
    scene.serve(4)
    scene.prefill.samples = [Sample(EngineMetrics(running=1), 1)] * 2
    assert not scene.report().is_healthy and "prefill-0: it had requests all along" in scene.text
    scene.engines.remove(scene.prefill)
    assert not scene.report().is_healthy and "prefill-0: it is not serving" in scene.text


def test_a_lone_clients_prompts_are_not_forecast_since_nothing_times_them(tmp_path):
    scene = Scene(tmp_path, prefill=None, decode=None, unified={"replicas": 1})
    scene.serve(1, slower=3)
    first, last = scene.decode.samples
    scene.decode.samples = [first, last._replace(metrics=replace(last.metrics, computed_tokens=4000))]
    assert scene.report().slowdown == pytest.approx(3, rel=0.02)


def test_engines_that_share_a_nodes_bandwidth_are_not_slow(tmp_path):
    host = machine(cores=48, flags=XEON.flags)
    scene = Scene(
        tmp_path, host=host, prefill=None, decode=None, unified={"replicas": 2}, lending={"mode": "never"}
    )
    for each in scene.engines:
        step = replace(each.speed, nodes=0.5).step_seconds(1, 488)
        done = EngineMetrics(running=1, steps=SECONDS / step, gaps=SECONDS / step, gap_seconds=SECONDS)
        each.samples = [Sample(EngineMetrics(running=1), 1), Sample(done, 1)]
    assert scene.report(recent=Lengths(8, 960)).slowdown == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize(("kind", "has_forecast"), [("H100", True), ("of tomorrow", False)])
def test_on_an_accelerator_the_cpus_kernels_are_not_blamed(tmp_path, kind, has_forecast):
    devices = tuple(replace(each, name=f"NVIDIA {kind}") for each in cards("cuda", 0, 0))
    scene = Scene(tmp_path, host=machine(flags=AVX2, devices=devices), platform="cuda")
    report = scene.report(1, {"vendor_id": "GenuineIntel", "cpu family": "6", "model": "143"})
    assert not report.causes and "devices" in report.not_checked
    assert (report.is_healthy, "forecast" not in report.not_checked) == (has_forecast, has_forecast)


def test_only_busy_cores_are_clocked(scene, monkeypatch):
    idle, busy = scene.decode.instance.cpus[0], scene.decode.instance.cpus[-1]
    for cpu, mhz in ((idle, 800), (busy, 3000), (scene.prefill.instance.cpus[0], 800)):
        files = {"scaling_cur_freq": mhz * 1000, "base_frequency": 2_000_000}
        scene.root.write(f"{CPU}/cpu{cpu}/cpufreq", files)
    readings = ({**scene.before.cpus, busy: CpuTime(seconds, 0)} for seconds in (0, 1))
    monkeypatch.setattr(slow, "read_cpu_times", lambda _: next(readings))
    monkeypatch.setattr(slow, "_ROOT", scene.root.path)
    asyncio.run(slow._sample_clocks(scene.engines, 0.001))
    assert [[clock.current for clock in each.clocks] for each in scene.engines] == [[], [3000]]
    report = scene.report(1)
    assert report.is_healthy and "clock" not in report.not_checked


def test_streams_that_are_not_timed_are_no_queue(scene):
    done = EngineMetrics(running=3, steps=20, generated_tokens=60)
    scene.decode.samples = [Sample(EngineMetrics(running=3), 3), Sample(done, 3)]
    assert not scene.report().causes


def test_engines_far_ahead_of_the_forecast_are_not_said_to_be_within_its_error(scene):
    assert scene.report(0.25).is_healthy and "4.0 times as fast as forecast" in scene.text


def test_a_program_that_yields_its_cores_costs_nothing(scene):
    scene.cpus(2)
    scene.process(STRANGER, 8)
    assert scene.report(1).is_healthy


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("pod", {"cpu.stat": "throttled_usec 16000000", "cpu.max": "200000 100000"}),
        (
            "cpu/v1",
            {"cpu.stat": f"throttled_time {16 * 10**9}", "cpu.cfs_quota_us": 200, "cpu.cfs_period_us": 100},
        ),
    ],
)
def test_throttling_under_either_version_of_cgroups(scene, group, files):
    scene.root.write(f"sys/fs/cgroup/{group}", files)
    report = scene.report(3.3)
    assert costs(report) == {"throttling": 3.0} and report.unexplained == pytest.approx(1.1)
    assert f"/sys/fs/cgroup/{group} allows 2 CPUs" in scene.text


def test_the_largest_comes_first_and_the_rest_is_unexplained(scene):
    scene.cpus(1, stolen=0.5)
    for pid in PIDS:
        scene.process(pid, 4, faults=10_000, swapped=2**20)
    report = scene.report(18)
    assert list(costs(report).items()) == [("swapping", 4.0), ("steal", 1.5)]
    assert report.unexplained == pytest.approx(3) and "1 GiB in swap" in scene.text


def test_swapped_pages_that_are_not_read_cost_nothing(scene):
    scene.process(PIDS[1], 4, swapped=2**20)
    assert scene.report(1).is_healthy


def test_remote_pages_slow_the_streams(scene):
    scene.prefill.remote_share = 1
    assert scene.report(1).is_healthy
    scene.decode.remote_share = 1
    assert [(each.id, each.engine) for each in scene.report(1.5).causes] == [("remote-memory", "decode-0")]


@pytest.mark.parametrize(
    ("mhz", "limit", "governor", "fix"),
    [
        (1000, 3900, "powersave", "-g performance"),
        (1000, 1000, "performance", "limit of 1000 MHz"),
        (1000, 3900, "performance", "cooling"),
        (2500, 3900, "powersave", "Nothing is wrong"),
    ],
)
def test_a_low_clock_gets_the_fix_for_its_reason(scene, mhz, limit, governor, fix):
    files = {"scaling_cur_freq": mhz * 1000, "scaling_max_freq": limit * 1000, "scaling_governor": governor}
    scene.root.write(f"{CPU}/cpu0/cpufreq", {**files, "base_frequency": 2_000_000})
    scene.prefill.clocks = scene.decode.clocks = read_clocks(scene.root.path, [0, 1])
    assert costs(scene.report(1)) == ({"clock": 2.0} if mhz < 2000 else {})
    assert fix in scene.text


def test_a_dtype_without_a_kernel_costs_although_the_forecast_is_met(tmp_path):
    scene = Scene(tmp_path, engine={"args": {"dtype": "bfloat16"}})
    assert list(costs(scene.report(1))) == ["slow-format"] and "`dtype: float32`" in scene.text


def test_so_do_quantized_weights_without_one(tmp_path):
    scene = Scene(tmp_path, model=replace(LLAMA_1B, quantized_bytes=10**9, weight_format="channel fp8"))
    assert list(costs(scene.report(1))) == ["slow-format"] and "in channel fp8" in scene.text


@pytest.mark.parametrize(
    ("vendor", "family", "model", "missing"),
    [
        ("GenuineIntel", "6", "143", "amx_tile"),
        ("AuthenticAMD", "25", "17", "avx512f"),
        ("AuthenticAMD", "25", "1", ""),
    ],
)
def test_instructions_that_the_cpus_generation_has_are_missed(scene, vendor, family, model, missing):
    report = scene.report(1, {"vendor_id": vendor, "cpu family": family, "model": model})
    assert list(costs(report)) == ["hidden-instructions"] * bool(missing)
    assert not missing or (missing in scene.text and "-cpu host" in scene.text)


@pytest.mark.parametrize("slower", [1, 3])
def test_real_traffic_is_compared_with_the_forecast_for_its_batch(scene, slower):
    scene.serve(4, slower)
    report = scene.report()
    assert (report.source, report.is_healthy) == ("traffic", slower == 1)
    assert report.slowdown == pytest.approx(slower, rel=0.02) and "prefill-0" in report.not_checked


@pytest.mark.parametrize(("use", "cause"), [(0.9, "small-kv-cache"), (0.2, "bottleneck")])
def test_a_queue_is_for_kv_space_only_if_that_is_short(scene, use, cause):
    scene.serve(2, queued=10, kv_use=use)
    assert [(each.id, each.engine) for each in scene.report().causes] == [(cause, "decode-0")]


def test_a_line_of_prompts_makes_prefill_the_bottleneck(scene):
    seconds = scene.prefill.speed.prompt_seconds(100)
    done = EngineMetrics(
        steps=1, finished=2, computed_tokens=200, finished_prompt_tokens=200, prefill_seconds=4 * seconds
    )
    scene.prefill.samples = [Sample(EngineMetrics(), 2, 6), Sample(done, 2, 6)]
    report = scene.report(better_ratio=["workload: rag"])
    assert [each.summary for each in report.causes] == ["The prefill role is the bottleneck"]
    assert report.slowdown == pytest.approx(1) and "workload: rag" in scene.text


@pytest.mark.parametrize(
    ("requests", "lengths", "is_named"),
    [
        (50, (2000, 20, 0), True),
        (50, (2000, 20, 1000), False),
        (50, (200, 2, 0), False),
        (5, (2000, 20, 0), False),
    ],
)
def test_only_many_long_prompts_without_hits_count_as_misses(scene, requests, lengths, is_named):
    report = scene.report(1, recent_requests=requests, recent=Lengths(*lengths))
    assert list(costs(report)) == ["cache-misses"] * is_named


def test_a_kernel_that_shows_nothing_leaves_its_causes_unchecked(scene, tmp_path):
    scene.root = Sysroot(tmp_path / "empty")
    assert scene.report(1).not_checked.keys() >= {"neighbours", "throttling", "steal", "clock"}


def test_vllms_timers_are_read():
    text = "vllm:inter_token_latency_seconds_sum 3\nvllm:inter_token_latency_seconds_count 2\n"
    metrics = parse_metrics(text + "vllm:request_prefill_time_seconds_sum 1")
    assert (metrics.gap_seconds, metrics.gaps, metrics.prefill_seconds) == (3, 2, 1)
