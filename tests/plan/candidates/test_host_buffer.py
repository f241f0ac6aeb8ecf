"""The planned flags, against a model of vLLM's scheduler and of NIXL's copy to the host buffer."""

import math
import random
from dataclasses import dataclass, field, replace

import pytest

from pdctl.engine.flag_values import vllm_number
from tests.export.cluster import resolve
from tests.export.manifests import export
from tests.plan.builders import LLAMA_1B, SITE, cards, flag, kv_config, machine, plan

MODELS = {
    "text": LLAMA_1B,
    "short": replace(LLAMA_1B, max_positions=4096),
    "images": replace(LLAMA_1B, is_multimodal=True),
    "state": replace(LLAMA_1B, has_state_layers=True),
}
NIXL = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
MULTI = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [NIXL]}}
ROUTES = {
    "xpu": ("xpu", {}),
    "cuda-fallback": ("cuda", {"site": replace(SITE, host_buffer=True)}),
    "rocm-asked": ("rocm", {"transfer": {"buffer": "host"}}),
    "raw": ("cuda", {"transfer": {"connector": NIXL}}),
    "raw-push": ("cuda", {"transfer": {"connector": {**NIXL, "kv_connector": "NixlPushConnector"}}}),
    "raw-multi": ("cuda", {"transfer": {"connector": MULTI}}),
}
OWN_FLAGS = [
    {},
    {"max-num-seqs": 64, "max-num-batched-tokens": "3k"},
    {"max-num-batched-tokens": 100},
    {"long-prefill-token-threshold": 1000},
    {"long-prefill": 1000, "max-num-sched": 5000},
    {"enable-chunked-prefill": False, "long-prefill-token-threshold": 1000},
    {"enable-chunked-prefill": True, "max-model-len": 20000},
    {"block-size": 48},
    {"prefix-match-unit": 8},
    {"speculative-config": {"method": "eagle", "num_speculative_tokens": 3}},
]


@dataclass
class Prompt:
    tokens: int
    computed: int  # at first, a hit in the prefix cache
    images: list  # where each starts
    blocks: int = 0
    on_host: dict = field(default_factory=dict)  # by block: the prompt's computed tokens when it was copied


def stale_prompts(argv, model, seed):
    """Runs prompts through prefill. Returns those that reach the host buffer with stale KV."""
    rng = random.Random(seed)

    def number(name, default):
        given = [argv[i + 1] for i, word in enumerate(argv) if len(word) > 9 and f"--{name}".startswith(word)]
        return vllm_number(given[-1]) if given else default

    chunked = "--no-enable-chunked-prefill" not in argv
    context, sequences = number("max-model-len", 0), number("max-num-seqs", 256)
    budget = number("max-num-batched-tokens", 2048 if chunked else context)
    assert chunked or budget >= context, "vLLM would refuse to start"
    assert chunked or not model.has_state_layers or "--no-enable-prefix-caching" in argv, "so it would here"
    budget = min(budget, number("max-num-scheduled-tokens", budget))
    threshold = number("long-prefill-token-threshold", math.inf)
    block = number("block-size", rng.choice([16, 64, 128, 256]))
    unit = math.inf if "--no-enable-prefix-caching" in argv else number("prefix-match-unit", block)
    lookahead = 3 * ("--speculative-config" in argv)

    waiting, running, done = [], [], []
    for _ in range(12):
        tokens = rng.randrange(2, min(context, 20000))
        hit = int(rng.choice([0, rng.randrange(tokens)]) // unit * unit) if unit < math.inf else 0
        waiting.append(Prompt(tokens, hit, rng.sample(range(tokens), 2) * model.is_multimodal))
    while waiting or running:
        if running and rng.random() < 0.05:  # preempted: it gets new blocks, and starts again
            preempted = running.pop()
            waiting.insert(0, Prompt(preempted.tokens, 0, preempted.images))
        left = budget
        for prompt in running + waiting:
            new = min(prompt.tokens - prompt.computed, threshold)
            is_new = not prompt.blocks
            if not left or (is_new and (len(running) >= sequences or (not chunked and new > left))):
                break
            if is_new:
                running.append(waiting.pop(0))
            end = prompt.computed + min(new, left)
            # The encoder's cache is the size of a step, so only other prompts or earlier steps can fill it.
            if len(running) > 1 or prompt.tokens > budget:
                end = min([end, *(start for start in prompt.images if start > prompt.computed)])
            left -= end - prompt.computed
            prompt.computed, allocated = end, math.ceil((end + lookahead) / block)
            prompt.on_host |= dict.fromkeys(range(prompt.blocks, allocated), end)
            prompt.blocks = allocated
        done += [prompt for prompt in running if prompt.computed == prompt.tokens]
        running = [prompt for prompt in running if prompt.computed < prompt.tokens]

    def is_stale(prompt):
        if model.has_state_layers:
            return prompt.on_host[0] < prompt.tokens
        return any(seen < min((i + 1) * block, prompt.tokens) for i, seen in prompt.on_host.items())

    return [prompt for prompt in done if is_stale(prompt)]


def gpus(kind):
    return machine(gib=512, devices=cards(kind, 0, 0, gib=48))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_no_flags_make_a_host_buffer_send_stale_kv(route, model):
    kind, settings = ROUTES[route]
    for seed, args in enumerate(OWN_FLAGS):
        if args.get("max-model-len", 0) <= model.max_positions:
            prefill = plan(gpus(kind), model, engine={"args": args}, **settings).instances[0]
            assert not stale_prompts(prefill.argv, model, seed), args


@pytest.mark.parametrize("config", ["xpu-pair", "cuda-pair", "rocm-pair"])
def test_nor_does_a_pods(config):
    exported = export(config, "pod", max_positions=32768)
    assert exported.kv_config("prefill-0")["kv_buffer_device"] == "cpu"
    assert not stale_prompts(resolve(exported.containers["prefill-0"])[0], LLAMA_1B, 0)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_the_flags_of_a_device_buffer_would_be_unsafe_with_a_host_buffer(model):
    prefill = plan(gpus("cuda"), model).instances[0]
    assert kv_config(prefill)["kv_buffer_device"] == "cuda" and not flag(prefill, "max-num-seqs")
    assert stale_prompts(prefill.argv, model, 0)


def test_a_flag_that_is_overridden_gets_a_warning():
    made = plan(gpus("xpu"), LLAMA_1B, prefill={"args": {"max-num-seqs": 8, "max-num-batched-tokens": "4K"}})
    (warning,) = made.warnings
    assert "`max-num-seqs` is set to 1" in warning and "stale KV" in warning
    assert (made.instances[0].step_tokens, flag(made.instances[1], "max-num-seqs")) == (4096, "256")


def test_a_context_that_fits_one_step_keeps_prefills_batches():
    prefill = plan(gpus("xpu"), LLAMA_1B, engine={"args": {"max-model-len": 8192}}).instances[0]
    assert (flag(prefill, "max-num-seqs"), prefill.step_tokens) == (None, None)


def test_whole_prompts_cap_an_open_context_and_take_memory_for_a_set_one():
    capped = plan(gpus("xpu"), MODELS["images"])
    longer = plan(gpus("xpu"), MODELS["images"], engine={"args": {"max-model-len": 65536}})
    assert (capped.max_model_len, longer.max_model_len) == (8192, 65536)
    assert longer.instances[0].kv_cache_bytes < capped.instances[0].kv_cache_bytes


def test_cpus_have_no_second_buffer_to_guard():
    assert not flag(plan(machine(), transfer={"connector": "nixl"}).instances[0], "max-num-seqs")


@pytest.mark.parametrize(
    ("model", "args"), [(replace(LLAMA_1B, assumed=True), {}), (LLAMA_1B, {"scheduler-cls": "my.Scheduler"})]
)
def test_prompts_stay_whole_where_the_model_or_the_scheduler_is_unknown(model, args):
    prefill = plan(machine(devices=cards("xpu", 0, 0)), model, prefill={"args": args}).instances[0]
    assert "--no-enable-chunked-prefill" in prefill.argv and flag(prefill, "max-num-seqs") == "1"
    assert ("--no-enable-prefix-caching" in prefill.argv) == model.assumed
