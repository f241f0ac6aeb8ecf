import json
import os
from dataclasses import asdict

import pytest

from pdctl.cli import deployment_view
from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.runtime.inputs import Inputs
from pdctl.runtime.status import Status, TransferStatus
from pdctl.runtime.supervisor.traffic import Traffic
from tests.deployment import wait_for
from tests.plan.builders import LLAMA_8B, SITE, XEON, engine, machine, topology


def counters(requests, prompt=4000, answer=80, cached=0):
    """Of a prefill and a decode that have split so many requests."""
    source = 'vllm:prompt_tokens_by_source_total{source="%s"} %d\n'
    prefill = source % ("local_compute", requests * (prompt - cached)) + source % (
        "local_cache_hit",
        requests * cached,
    )
    decode = source % ("external_kv_transfer", requests * prompt) + (
        f"vllm:request_prompt_tokens_count {requests}\n"
        f"vllm:request_prompt_tokens_sum {requests * prompt}\n"
        f"vllm:request_generation_tokens_sum {requests * answer}\n"
    )
    prefill += f"vllm:request_prompt_tokens_count {requests}\nvllm:request_generation_tokens_sum {requests}\n"
    return {1: ("prefill", parse_metrics(prefill)), 2: ("decode", parse_metrics(decode))}


def after(readings, in_flight=1):
    traffic = Traffic()
    traffic.observe(0, counters(0), 0)
    traffic.observe(1, readings, in_flight)
    return traffic


def status_of(traffic, host=XEON, **settings):
    inputs = Inputs(topology(LLAMA_8B, **settings), host, engine(), LLAMA_8B, SITE)
    return traffic.status(inputs.plan(), inputs)


def test_it_gives_the_rounded_means_of_enough_requests():
    seen = status_of(after(counters(150, 1234, 87, cached=1000)))
    assert (seen.requests, seen.prompt_tokens, seen.cached_tokens, seen.answer_tokens) == (150, 1200, 970, 87)
    assert status_of(after(counters(99))) is None


def test_canaries_and_old_requests_do_not_count():
    assert status_of(after(counters(150), in_flight=0)) is None
    traffic = after(counters(150))
    traffic.observe(1802, counters(150), 1)
    assert status_of(traffic) is None


def test_nor_do_pdctls_own_requests_just_after_a_clients():
    traffic = after(counters(150))
    with traffic.paused():
        traffic.observe(2, counters(160), 0)
    traffic.observe(3, counters(161), 1)
    assert traffic.requests == 151


def test_a_restarted_engine_loses_nothing():
    traffic = after(counters(150))
    traffic.observe(2, {3: ("decode", EngineMetrics())}, 1)
    traffic.observe(3, {3: counters(50)[2]}, 1)
    assert status_of(traffic).requests == 200


def test_roles_that_lend_each_other_cores_get_no_advice():
    host, threads = machine(cores=32, gib=128), {"env": {"LD_PRELOAD": "/lib/libiomp5.so"}}
    traffic = after(counters(150))
    assert status_of(traffic, host, engine=threads, lending={"mode": "never"}).better_ratio
    assert status_of(traffic, host, engine=threads).better_ratio is None
    assert status_of(traffic, host, unified={}).better_ratio is None


def test_status_shows_the_lines(capsys):
    status = Status("t", "ready", "", "m", TransferStatus("tmpfs"), traffic=status_of(after(counters(150))))
    deployment_view.show_summary(Status.from_json(json.loads(json.dumps(asdict(status)))))
    shown = capsys.readouterr().out
    assert "Traffic: 150 recent requests, with prompts of 4,000 tokens and answers of 80" in shown
    assert (
        "as many: 5 prefills" in shown and "\n  workload: {prompt_tokens: 4000, answer_tokens: 80}\n" in shown
    )


@pytest.mark.slow
def test_a_deployment_counts_its_traffic_and_reloads_a_workload_without_a_restart(deploy):
    cpus = os.sched_getaffinity(0)
    made = deploy({"prefill": {"cpus": min(cpus)}, "decode": {"cpus": max(cpus)}}).up()

    def traffic():
        made.text([1] * 40, 3)
        return made.status()["traffic"]

    seen = wait_for(traffic)
    assert (seen["prompt_tokens"], seen["answer_tokens"]) == pytest.approx((40, 3), rel=0.2)
    pids = [each["pid"] for each in made.status()["instances"]]
    made.change({"workload": "rag"})
    reloaded = made.pdctl("reload", made.name)
    assert "workload.preset: unset -> rag" in reloaded.stdout + reloaded.stderr
    assert [each["pid"] for each in made.status()["instances"]] == pids
