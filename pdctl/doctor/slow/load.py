"""Causes in the traffic: requests that wait, and prompts that are computed in full.

By Little's law, a line makes a request take as many times as long as there are requests for each one served.
"""

from statistics import fmean

from pdctl.doctor.slow.cost import Cost, Unseen, Verdict
from pdctl.doctor.slow.window import Engine, Sample, Window
from pdctl.plan.forecast.speed import MAX_BATCH

_IDLE = Unseen("no client was using the deployment; run this again under load")
_FULL = 0.85  # of a cache; the proxy keeps the rest for the answers
_LONG_LINE = 2  # prompts at one engine; a shorter line comes and goes under any load
_ENOUGH_REQUESTS = 20
_FEW_HITS = 0.05
_USUAL_HITS = 0.75  # an assumption, for chats and agents, whose prompts repeat the turns so far


def small_cache(window: Window, engine: Engine) -> Verdict:
    if engine.probes:
        return _IDLE
    full = [each for each in engine.samples if _is_full(engine, each)]
    if not full:
        return None
    running = fmean(each.metrics.running for each in full)
    waiting = fmean(each.metrics.waiting + each.queued / window.replicas(engine) for each in full)
    metrics, context = full[-1].metrics, window.lengths.context
    most = engine.instance.settings.get("max-num-seqs") or MAX_BATCH
    now, then = running / metrics.ranks, min((running + waiting) / metrics.ranks, most)
    # With room for all, each step would be longer.
    gain = then / now * _step(engine, now, context) / _step(engine, then, context)
    return Cost(
        1 + (gain - 1) * len(full) / len(engine.samples),
        f"{engine.name}'s cache of {metrics.kv_capacity:,} tokens was full with {running:.0f} requests, "
        f"while {waiting:.0f} waited and {engine.gained('preemptions'):.0f} were preempted",
        f"Raise `{engine.instance.role}.kv_cache` {then / now:.1f}-fold, and run `pdctl reload`.",
    )


def bottleneck(window: Window, engine: Engine) -> Verdict:
    if engine.probes:
        return _IDLE
    role, ranks = engine.instance.role, engine.instance.data_parallel
    lines = [_line(window, engine, index) / ranks for index in range(len(engine.samples))]
    line = fmean(lines)
    if engine.streams:
        # A batch within the plan's token gap is what the engine is for.
        context, batch, forecast = window.lengths.context, engine.batch, window.forecast
        planned = _step(engine, forecast.full_batch or batch, context)
        slowdown = max(1, line / batch) * max(1, _step(engine, batch, context) / planned)
        evidence = (
            f"{engine.name} had {line * ranks:.0f} requests at a time, and streamed {batch * ranks:.0f}"
        )
        evidence += f"; the plan's full batch is {forecast.full_batch}" if forecast.full_batch else ""
    else:
        slowdown = line if line >= _LONG_LINE else 1
        evidence = f"{line * ranks:.1f} prompts at a time were at {engine.name} or waiting for it"
    if window.better_ratio:
        fix = f"Put this in the topology, and run `pdctl reload`: {' and '.join(window.better_ratio)}"
    elif role == "unified" or engine.instance.borrow_cpus:
        fix = "It can already use all hardware in reach. Add some, or use a smaller or quantized model."
    else:
        fix = f"Give {role} more cores, devices or replicas. A `workload` in the topology sets the ratio."
    if engine.streams and engine.batch + 1 > (engine.instance.settings.get("max-num-seqs") or MAX_BATCH):
        fix = (
            f"Raise {role}'s `max-num-seqs`, which limits its batch. If the token gap is too long then: {fix}"
        )
    return Cost(slowdown, evidence, fix)


def cache_misses(window: Window, engine: Engine) -> Verdict:
    recent, lengths = window.recent, window.lengths
    if not recent or window.recent_requests < _ENOUGH_REQUESTS:
        return Unseen(f"it takes {_ENOUGH_REQUESTS} requests in the last half hour to tell")
    block = engine.samples[-1].metrics.block_tokens or window.plan.block_size
    is_too_short = min(recent.prompt, lengths.prompt) < 2 * block  # only whole blocks are reused
    if is_too_short or recent.cached > _FEW_HITS * recent.prompt or window.plan.is_pooling:
        return None
    fix = (
        "Put what changes, such as a time or an id, at the end of the prompt, and keep each client's "
        "`cache_salt` and API key the same. If prompts return only after many others, raise `kv_cache` or "
        "set `cache.disk`. If they really share nothing, there is nothing to gain."
    )
    if not engine.samples[-1].metrics.caches_prefixes:
        fix = f"{engine.name} has prefix caching off. Set `enable-prefix-caching: true` under engine.args."
    hitting = lengths._replace(cached=int(_USUAL_HITS * lengths.prompt))
    return Cost(
        engine.request_seconds(lengths) / engine.request_seconds(hitting),
        f"a cache held {recent.cached / recent.prompt:.0%} of the last {window.recent_requests:,} prompts, "
        f"of {recent.prompt:,} tokens each. The cost assumes that it could hold {_USUAL_HITS:.0%}",
        fix,
    )


def _is_full(engine: Engine, sample: Sample) -> bool:
    """Whether one more stream like those that it runs would not fit."""
    running, use = sample.metrics.running, sample.metrics.kv_use
    return engine.streams and running > 0 and use * (running + 1) / running > _FULL


def _is_short_of_space(engine: Engine) -> bool:
    """Even then it is not always full, since the proxy keeps space for the requests that are at prefill."""
    return fmean(_is_full(engine, each) for each in engine.samples) > 1 / 4


def _line(window: Window, engine: Engine, index: int) -> float:
    """The requests that it serves or holds up, apart from those that wait for KV space."""
    sample = engine.samples[index]
    if _is_full(engine, sample):
        return sample.metrics.running
    own = sample.metrics.running + sample.metrics.waiting
    # A prefill's gauges change only between its long steps.
    own = own if engine.streams else max(own, sample.sent)
    # The proxy's queue is for KV space if that is short, and else for the first role that has work.
    is_for_space = any(map(_is_short_of_space, window.engines))
    is_for_prefill = any(not each.streams and each.samples[index].sent for each in window.engines)
    is_ours = own and not is_for_space and is_for_prefill != engine.streams
    return own + (sample.queued / window.replicas(engine) if is_ours else 0)


def _step(engine: Engine, batch: float, context: int) -> float:
    return engine.speed.step_seconds(max(1, round(batch)), context)
