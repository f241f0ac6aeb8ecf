"""What a finished plan's engines will do together: its Forecast, and advice on its weights."""

from collections import Counter
from dataclasses import replace

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.plan.forecast.estimate import card_of
from pdctl.plan.forecast.formats import faster_format, missing_kernel
from pdctl.plan.forecast.speed import MAX_BATCH, EngineSpeed, engine_speed, weight_format
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.result import Sized
from pdctl.plan.notes import count
from pdctl.plan.platforms.cpu import instruction_set
from pdctl.plan.result import Forecast, Instance, Plan
from pdctl.topology.workload import PRESETS, Lengths

TOKEN_GAP = 0.1  # seconds; a full batch keeps to it, as in MLPerf's server scenario
READING_GAP = 0.2  # a person reads about five tokens a second
_USABLE = 0.9  # of the most that the engines could do; beyond it, queues grow long


def with_forecast(plan: Plan, sized: Sized) -> Plan:
    inputs = sized.candidate.inputs
    workload = inputs.topology.workload
    lengths = workload.lengths if workload else PRESETS["chat"].mean
    prompt = max(1, min(lengths.prompt, plan.max_model_len - 1))
    lengths = Lengths(prompt, lengths.answer, lengths.cached * prompt // lengths.prompt)
    weight_bytes = inputs.model.weight_bytes(DTYPE_BYTES[plan.dtype])
    obstacle = _obstacle(inputs, plan)
    forecast = Forecast(weight_bytes, obstacle or _basis(inputs), lengths.prompt, lengths.answer)
    if not obstacle:
        forecast = _with_speeds(forecast, plan, sized, lengths)
    if inputs.on_cpu and not inputs.model.assumed:
        advice, is_poor = faster_format(inputs, lone_speed(inputs, plan, plan.instances[-1]))
        forecast = replace(forecast, advice=advice)
        if advice and is_poor:
            plan = replace(plan, warnings=(*plan.warnings, advice))
    return replace(plan, forecast=forecast)


def lone_speed(inputs: Inputs, plan: Plan, engine: Instance) -> EngineSpeed:
    """While all other engines are idle, and lend it their cores. Of one data-parallel rank."""
    ranks = engine.tensor_parallel
    if not inputs.on_cpu:
        return engine_speed(inputs, plan.dtype, ranks, ranks, ranks)
    assert inputs.host
    computing = {cpu for each in plan.instances for cpus in each.rank_cpus for cpu in cpus}
    own = {cpu for cpus in engine.rank_cpus[:ranks] for cpu in cpus}
    cpus = own | computing.intersection(engine.borrow_cpus)
    cores = [core for core in inputs.host.cores if cpus.intersection(core.cpus)]
    # Borrowed cores bring no bandwidth, since the weights stay on the engine's own nodes.
    return engine_speed(inputs, plan.dtype, len(cores), len(set(engine.rank_nodes[:ranks])), ranks)


def _busy_speed(inputs: Inputs, plan: Plan, engine: Instance) -> EngineSpeed:
    """While all engines work, and those on one node share its bandwidth."""
    speed = lone_speed(inputs, plan, replace(engine, borrow_cpus=()))
    if not inputs.on_cpu:
        return speed
    teams = [team for each in plan.instances for team in zip(each.rank_cpus, each.rank_nodes, strict=False)]
    users = Counter(cpu for cpus, _ in teams for cpu in cpus)
    threads = Counter(node for cpus, node in teams for _ in cpus)
    own = [*zip(engine.rank_cpus, engine.rank_nodes, strict=False)][: engine.tensor_parallel]
    cores = sum(1 / users[cpu] for cpus, _ in own for cpu in cpus)
    return speed.on(cores, sum(len(cpus) / threads[node] for cpus, node in own))


def _obstacle(inputs: Inputs, plan: Plan) -> str | None:
    weights = weight_format(inputs)
    if inputs.model.assumed:
        return "the model's sizes are not known"
    if inputs.on_cpu:
        return missing_kernel(inputs, weights) if weights else None
    assert inputs.host
    is_known = card_of(inputs.host, plan.platform)
    return None if is_known else f"pdctl has no figures for this {inputs.platform.device_name}"


def _basis(inputs: Inputs) -> str:
    assert inputs.host
    if not inputs.on_cpu:
        return f"estimated from the data sheet of the {card_of(inputs.host, inputs.platform.name)}"
    if speeds := inputs.engine.speeds:
        return f"from vLLM's kernels, measured on {count(speeds.cores, 'core')} of this machine"
    name = instruction_set(inputs.host) or inputs.arch
    return f"estimated from the instruction set, {name}, since {inputs.engine.why_no_speeds}"


def _with_speeds(forecast: Forecast, plan: Plan, sized: Sized, lengths: Lengths) -> Forecast:
    inputs = sized.candidate.inputs
    forecast = replace(forecast, is_measured=inputs.on_cpu and inputs.engine.speeds is not None)
    context = lengths.prompt + lengths.answer // 2
    readers = [each for each in plan.instances if each.role != "decode"]
    writers = [each for each in plan.instances if each.role != "prefill" and not plan.is_pooling]
    if readers:
        rate = lone_speed(inputs, plan, readers[0]).prompt_rate(lengths.prompt)
        forecast = replace(forecast, prompt_tokens_per_second=_rounded(rate))
    if not writers:
        return forecast
    answers, batches = 0.0, []
    for engine in writers:
        speed = _busy_speed(inputs, plan, engine)
        batch = speed.batch_within(TOKEN_GAP, context, _most_streams(sized, engine, lengths))
        batches.append((speed.step_seconds(batch, context), batch))
        answers += engine.data_parallel * batch / batches[-1][0] / lengths.answer
    gap, batch = max(batches)
    forecast = replace(
        forecast,
        token_gap_seconds=_rounded(lone_speed(inputs, plan, writers[0]).step_seconds(1, context)),
        full_batch=batch,
        full_batch_token_gap_seconds=_rounded(gap),
    )
    if not readers:
        return forecast
    seconds = [
        _busy_speed(inputs, plan, each).prompt_seconds(lengths.uncached, lengths.cached) for each in readers
    ]
    prompts = sum(each.data_parallel / own for each, own in zip(readers, seconds, strict=True))
    # A unified engine takes turns at the two.
    rate = _USABLE * (1 / (1 / prompts + 1 / answers) if readers == writers else min(prompts, answers))
    # Little's law, for people who ask again as soon as they have read an answer.
    users = rate * (max(seconds) + lengths.answer * max(gap, READING_GAP))
    return replace(forecast, requests_per_second=_rounded(rate), users=max(1, int(_rounded(users, 2))))


def _most_streams(sized: Sized, engine: Instance, lengths: Lengths) -> int:
    most = int(engine.settings.get("max-num-seqs") or MAX_BATCH)
    cache = sized.footprints[engine.role].cache
    if engine.kv_cache_bytes and cache.block_bytes:
        blocks = cache.blocks_for(lengths.prompt + lengths.answer, at_rest=True)
        most = min(most, engine.kv_cache_bytes // cache.block_bytes // blocks)
    return max(1, most)


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
