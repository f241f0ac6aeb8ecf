"""What a finished plan's engines will do together: its Forecast, and advice on its weights."""

from dataclasses import replace

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.plan.forecast.estimate import card_of
from pdctl.plan.forecast.formats import faster_format, missing_kernel
from pdctl.plan.forecast.speed import EngineSpeed, engine_speed, weight_format
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.memory.result import Sized
from pdctl.plan.notes import count
from pdctl.plan.platforms.cpu import instruction_set
from pdctl.plan.ratio import answers_a_second, full_batches, gap_target, prompts_a_second
from pdctl.plan.result import Forecast, Instance, Plan
from pdctl.topology.workload import PRESETS, Lengths

READING_GAP = 0.2  # a person reads about five tokens a second


def with_forecast(plan: Plan, sized: Sized) -> Plan:
    inputs = sized.candidate.inputs
    workload = inputs.topology.workload
    lengths = workload.lengths if workload else PRESETS["chat"].mean
    if workload and (tokens := lengths.prompt + lengths.answer) > plan.max_model_len:
        text = f"the workload's requests have {tokens:,} tokens, but max-model-len is {plan.max_model_len:,}"
        plan = replace(plan, warnings=(*plan.warnings, text))
    if inputs.engine.build == plan.platform == "cpu" and not (inputs.engine.speeds or inputs.user.dtype):
        text = (
            f"once the CPUs are measured, `up` may choose another dtype; `dtype: {plan.dtype}` prevents that"
        )
        plan = replace(plan, unpinned=(*plan.unpinned, text))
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
    reader = next((each for each in plan.instances if each.role != "decode"), None)
    writer = next((each for each in plan.instances if each.role != "prefill"), None)
    if reader:
        rate = lone_speed(inputs, plan, reader).prompt_rate(lengths.prompt)
        forecast = replace(forecast, prompt_tokens_per_second=_rounded(rate))
    if not writer or plan.is_pooling:
        return forecast
    target = gap_target(sized, lengths, writer.role)
    batch, gap = min(full_batches(sized, writer.role, lengths, target))
    forecast = replace(
        forecast,
        token_gap_seconds=_rounded(lone_speed(inputs, plan, writer).step_seconds(1, lengths.context)),
        full_batch=batch,
        full_batch_token_gap_seconds=_rounded(gap),
    )
    if not reader:
        return forecast
    prompts = prompts_a_second(sized, reader.role, lengths)
    answers = answers_a_second(sized, writer.role, lengths, target)
    # A unified engine takes turns at the two.
    requests = 1 / (1 / prompts + 1 / answers) if reader is writer else min(prompts, answers)
    # Little's law, for people who ask again as soon as they have read an answer.
    users = requests * (lengths.uncached / rate + lengths.answer * max(gap, READING_GAP))
    return replace(forecast, requests_per_second=_rounded(requests), users=max(1, int(_rounded(users, 2))))


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")
