"""The checks that test_on_scheduler.py reports. One process runs them all, since vLLM is slow to import."""

import itertools
import json
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import TestCase, mock

import prometheus_client
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.request import RequestStatus

from pdctl.connector import worker_side
from tests.connector import rig_disk_checks
from tests.connector.rig import Engine, model_in, run
from tests.connector.rig_cases import BLOCK, CASES, CHUNK, CONTEXT, MODELS, PAGE, STEP, WINDOW

FOR_DECODE = {"do_remote_decode": True}
# Around a block, a chunk, a window, a step, and where a window lets go of its first block.
LENGTHS = [
    2,
    *(edge + by for edge in (BLOCK, CHUNK, WINDOW, STEP, WINDOW + BLOCK) for by in (-1, 0, 1, 2)),
    400,
]
STAGING_BLOCKS = 30


class Pair:
    def __init__(self, model, folder, name, is_staged):
        self.layers, caching = MODELS[name]
        self.folder, self.chance = folder, random.Random(0)
        self.is_staged = is_staged
        settings = {"path": str(folder), "caching": caching, "share_cache": True, "blocks": 60}
        if is_staged:
            settings["staging_bytes"] = STAGING_BLOCKS * PAGE * min(map(self.layers.count, self.layers))
        self.model, self.settings, self.engines = model, settings, []
        self.prefill, self.decode = self.start("kv_producer"), self.start("kv_consumer")

    def start(self, role, model=None, **settings):
        """One more engine in the same folder."""
        size = {"blocks": 300} if role == "kv_producer" else {}
        self.engines.append(Engine(model or self.model, role, self.layers, **self.settings | size | settings))
        return self.engines[-1]

    def restart(self, **settings):
        """Kill all engines, and start a pair with these settings."""
        for engine in self.engines:
            engine.worker.shutdown()
        self.folder = Path(tempfile.mkdtemp(dir=self.folder.parent))
        self.settings, self.engines = self.settings | settings | {"path": str(self.folder)}, []
        self.prefill, self.decode = self.start("kv_producer"), self.start("kv_consumer")

    def prompt(self, length):
        return self.chance.choices(range(1000), k=length)

    def handles(self, *prompts, **fields):
        return self.prefill.finish(*(self.prefill.add(prompt, 1, FOR_DECODE, **fields) for prompt in prompts))

    def answer(self, prompts, handles, tokens=3, **fields):
        """Returns what decode counted meanwhile."""
        self.decode.counts.clear()
        requests = [
            self.decode.add(p, tokens, handle, **fields) for p, handle in zip(prompts, handles, strict=True)
        ]
        run(self.engines, lambda: all(engine.is_empty for engine in self.engines))
        assert [len(request.output_token_ids) for request in requests] == [tokens] * len(prompts)
        self.requests = requests
        return self.decode.counts

    def bytes_of(self, length):
        last = length - 1
        first = {"window": max(0, last - WINDOW + 1), "chunk": last // CHUNK * CHUNK}
        blocks = [
            1 if kind == "state" else -(-last // BLOCK) - first.get(kind, 0) // BLOCK for kind in self.layers
        ]
        # A state is shorter than a page, but shares its page with attention where there is some.
        return sum(blocks) * (400 if set(self.layers) == {"state"} else PAGE)


def prompts_move_whole_and_no_more(pair):
    for length in LENGTHS:
        prompt = pair.prompt(length)
        counts = pair.answer([prompt], pair.handles(prompt))
        moved = (counts["computed"], counts["num_transfers"], counts["bytes_transferred"])
        assert moved == (3, 1, pair.bytes_of(length)), (length, counts)


def a_crowd_moves_in_any_order(pair):
    """It overflows the staging file, and decode first asks for the prompts that are staged last."""
    prompts = [pair.prompt(length) for length in LENGTHS]
    counts = pair.answer(prompts[::-1], pair.handles(*prompts)[::-1], tokens=1)
    assert (counts["computed"], counts["num_transfers"]) == (len(prompts), len(prompts)), counts


def a_repeated_or_longer_prompt_is_right(pair):
    prompt = pair.prompt(300)
    for length in (200, 200, 193, 192, 300, 257):
        counts = pair.answer([prompt[:length]], pair.handles(prompt[:length]))
        assert (counts["computed"], counts["num_failed_transfers"]) == (3, 0), (length, counts)


def a_failed_load_is_computed(pair):
    prompt = pair.prompt(200)
    (handle,) = pair.handles(prompt)
    path = pair.folder / f"{handle['lease']}.lease"
    run([pair.prefill], lambda: path.read_text().count("\n") == 1 + pair.is_staged)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[-1]["blocks"][-1][-1] = 10**6
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    counts = pair.answer([prompt], [handle])
    assert (counts["num_failed_transfers"], counts["num_transfers"]) == (1, 0), counts


def requests_that_are_dropped_or_preempted_strand_nothing(pair):
    prompts = [pair.prompt(pair.chance.randint(2, 200)) for _ in range(24)]
    requests = [
        pair.decode.add(p, 60, handle) for p, handle in zip(prompts, pair.handles(*prompts), strict=True)
    ]
    for request in pair.chance.sample(requests, 8):
        pair.decode.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        for engine in pair.engines:
            engine.step()
    run(pair.engines, lambda: all(engine.is_empty for engine in pair.engines))
    assert any(request.num_preemptions for request in requests) or len(set(pair.layers)) == 1
    assert list(pair.folder.glob("*.lease")) == []


def a_prompt_that_ends_in_an_image_is_not_cut(pair):
    image = SimpleNamespace(identifier="a", mm_position=SimpleNamespace(offset=10, length=10))
    request = pair.prefill.add(pair.prompt(20), 1)
    request.mm_features, request.kv_transfer_params = [image], FOR_DECODE
    pair.prefill.scheduler.connector.on_new_request(request)
    assert request.num_tokens == 20


def the_next_turn_loads_the_answer_from_decode(pair):
    prompt = pair.prompt(100)
    pair.answer([prompt], pair.handles(prompt), tokens=157)
    history = [*pair.requests[0].all_token_ids, *pair.prompt(20)]
    pair.prefill.counts.clear()
    counts = pair.answer([history], pair.handles(history))
    assert pair.prefill.counts["computed"] <= 21 and pair.prefill.counts["shared_bytes"], pair.prefill.counts
    assert counts["computed"] == 3


def shared_blocks_are_right_while_peers_reuse_them(pair):
    stories = [pair.prompt(400) for _ in range(6)]
    for _ in range(600):
        engine = pair.chance.choice(pair.engines)
        if len(engine.scheduler.requests) < 3:
            prompt = pair.chance.choice(stories)[: pair.chance.randint(2, 400)]
            engine.add(prompt + pair.prompt(pair.chance.choice([0, 90])), pair.chance.randint(1, 5))
        engine.step()
    run(pair.engines, lambda: all(engine.is_empty for engine in pair.engines))
    assert pair.decode.counts["shared_bytes"] and pair.prefill.counts["shared_bytes"]


def no_block_with_a_rejected_draft_is_shared(pair):
    """Each answer ends a block, whose last place often holds a rejected draft and not the last token."""
    pair.decode = pair.start("kv_consumer", drafts=4)
    for _ in range(20):
        prompt = pair.prompt(100)
        counts = pair.answer([prompt], pair.handles(prompt), tokens=5 * BLOCK - 100)
        assert counts["accepted"] and counts["rejected"] and counts["num_transfers"] == 1, counts
        history = [*pair.requests[0].all_token_ids, *pair.prompt(20)]
        pair.prefill.counts.clear()
        pair.answer([history], pair.handles(history))
        assert pair.prefill.counts["shared_bytes"], pair.prefill.counts


def speculating_streams_are_right_when_preempted(pair):
    pair.decode = pair.start("kv_consumer", drafts=4)
    prompts = [pair.prompt(100) for _ in range(8)]
    pair.answer(prompts, pair.handles(*prompts), tokens=200)
    assert any(request.num_preemptions for request in pair.requests)


def blocks_for_lookahead_are_neither_leased_nor_loaded(pair):
    pair.prefill, pair.decode = (
        pair.start(role, drafts=4, lookahead=4) for role in ("kv_producer", "kv_consumer")
    )
    for length in LENGTHS:
        prompt = pair.prompt(length)
        counts = pair.answer([prompt], pair.handles(prompt), tokens=9)
        assert (counts["num_transfers"], counts["bytes_transferred"]) == (1, pair.bytes_of(length)), counts


def speculation_with_states_is_refused(pair):
    with TestCase().assertRaisesRegex(NotImplementedError, "can't speculate with states"):
        pair.start("kv_consumer", drafts=4)


def a_prompt_larger_than_the_staging_file_gets_no_handle(pair):
    pair.prefill.scheduler.connector._scheduler.transfers._staging_blocks = 3
    assert pair.handles(pair.prompt(400)) == [None]
    assert pair.prefill.is_empty


def staging_goes_unpinned_where_vllm_cannot_pin(pair):
    modules = (f"vllm.v1.kv_offload.cpu.{name}" for name in ("host_register", "platforms.factory"))
    with mock.patch.dict(sys.modules, dict.fromkeys(modules)):
        pair.prefill, pair.decode = pair.start("kv_producer"), pair.start("kv_consumer")
    prompt = pair.prompt(200)
    assert pair.answer([prompt], pair.handles(prompt))["computed"] == 3


def only_engines_of_one_fingerprint_exchange_kv(pair):
    """A decode that differs takes neither the lease nor the indexed blocks."""
    folder = Path(tempfile.mkdtemp(dir=pair.folder.parent))
    weights = folder / "pytorch_model.bin"
    weights.write_text("first")

    def kernel(name="Cpu", isa="vec"):
        return SimpleNamespace(get_attn_backend=lambda: type(name, (), {}), isa=isa)

    def start(role, **changes):
        settings = {"model": model, "kv_identity": "0a", "kernel": kernel(), **changes}
        # As if each engine were a new process.
        with mock.patch.object(worker_side, "process_start", time.time):
            return pair.start(role, **settings)

    def is_loaded(**changes):
        pair.decode, prompt = start("kv_consumer", **changes), pair.prompt(200)
        (handle,) = pair.handles(prompt)
        run([pair.prefill, pair.decode], pair.decode.add(prompt, 3, handle).is_finished)
        counts = pair.decode.counts
        assert (counts["computed"], counts["num_failed_transfers"]) in ((3, 0), (202, 1)), counts
        return counts["computed"] == 3

    model = model_in(folder)
    pair.prefill = start("kv_producer")
    assert is_loaded(model=model_in(folder, served_model_name="b", max_model_len=CONTEXT - 1, seed=5))
    assert not is_loaded(kv_identity="0b") and not is_loaded(kv_identity=None)
    assert not is_loaded(model=model_in(folder, hf_overrides={"rope_theta": 500000}))
    assert not is_loaded(kernel=kernel(name="Triton")) and not is_loaded(kernel=kernel(isa="amx"))
    with mock.patch.object(worker_side.vllm, "__version__", "9.9"):
        assert not is_loaded()
    weights.write_text("other")
    assert not is_loaded()


def with_adapter(pair):
    """Both roles load it. Returns its file, and what a request names it by."""
    folder = Path(tempfile.mkdtemp(dir=pair.folder.parent))
    weights, adapter = folder / "adapter_model.safetensors", LoRARequest("sql", 1, str(folder))
    weights.write_text("first")
    pair.prefill, pair.decode = (pair.start(role, has_lora=True) for role in ("kv_producer", "kv_consumer"))
    pair.prefill.load_adapter(adapter)
    pair.decode.load_adapter(adapter)
    return weights, adapter


def an_adapter_is_stamped_as_each_engine_loaded_it(pair):
    (weights, adapter), prompt = with_adapter(pair), pair.prompt(200)

    def computed():
        handles = pair.handles(prompt, lora_request=adapter)
        return pair.answer([prompt], handles, lora_request=adapter)["computed"]

    weights.write_text("retrained")
    assert computed() == 3, "neither has read the new file"
    pair.decode.load_adapter(adapter)
    assert computed() == 202, "no lease, no shared block and nothing in its own cache is of the new weights"
    pair.prefill.load_adapter(adapter)
    assert computed() == 3


def kv_of_an_adapter_that_was_replaced_meanwhile_is_not_offered(pair):
    """As when vLLM has evicted it, and reads it again for the request's first step."""
    (weights, adapter), prompt = with_adapter(pair), pair.prompt(200)
    request = pair.prefill.add(prompt, 1, FOR_DECODE, lora_request=adapter)
    weights.write_text("retrained")
    pair.prefill.load_adapter(adapter)
    assert pair.prefill.finish(request) == [None]
    assert pair.answer([prompt], [None], lora_request=adapter)["computed"] == 202


def a_reset_withdraws_the_index(pair):
    prompt = pair.prompt(200)
    pair.prefill.finish(pair.prefill.add(prompt, 1))
    assert pair.prefill.scheduler.reset_prefix_cache(reset_connector=True)
    assert pair.answer([prompt], [None])["computed"] == 202


def cached_states_are_refused_where_v2_keeps_their_addresses(pair):
    pair.start("kv_producer", is_v2=True)
    pair.start("kv_producer", is_v2=True, caching=True, staging_bytes=STAGING_BLOCKS * PAGE)
    pair.start("kv_consumer", is_v2=True, caching=True, share_cache=False)
    try:
        pair.start("kv_producer", is_v2=True, caching=True)
    except NotImplementedError as error:
        assert "enable-prefix-caching: false" in str(error)
    else:
        raise AssertionError("it was not refused")


def any_data_parallel_rank_reads_any_other(pair):
    """Each rank is a scheduler and its workers, all with the same settings."""
    prefills, decodes = [pair.prefill, pair.start("kv_producer")], [pair.decode, pair.start("kv_consumer")]
    for engine in pair.engines:
        engine.config.parallel_config.data_parallel_size = 2
    for pair.prefill, pair.decode in itertools.product(prefills, decodes):
        prompt = pair.prompt(200)
        counts = pair.answer([prompt], pair.handles(prompt))
        assert (counts["computed"], counts["bytes_transferred"]) == (3, pair.bytes_of(200)), counts
    if "state" not in pair.layers and not pair.is_staged:
        pair.decode = decodes[0]  # the last prompt went through the other rank of each role
        assert pair.answer([prompt], [None])["computed"] == 200 % BLOCK + 2


def a_rank_that_steps_with_others_is_never_idle(pair):
    assert pair.decode.scheduler.schedule().kv_connector_metadata.is_idle
    pair.decode.config.parallel_config.data_parallel_size = 2
    assert not pair.decode.scheduler.schedule().kv_connector_metadata.is_idle


def each_data_parallel_rank_has_its_own_counters(pair):
    kinds = (prometheus_client.Gauge, prometheus_client.Counter, prometheus_client.Histogram)
    metrics = pair.decode.worker.build_prom_metrics(
        pair.decode.config, {kind: kind for kind in kinds}, ["engine"], {0: ["0"], 1: ["1"]}
    )
    metrics.observe({"num_transfers": 1}, 1)
    value = prometheus_client.REGISTRY.get_sample_value
    assert [value("vllm:tmpfs_num_transfers_total", {"engine": rank}) for rank in "01"] == [0, 1]


def streaming(pair):
    """A decode with one stream, and a step that has room for 20 tokens of a prompt beside it."""
    pair.decode.scheduler._pacer = mock.Mock(prompt_tokens=lambda after_pause: 20, pause_left=lambda: 0.001)
    stream = pair.decode.add(pair.prompt(5), 200)
    pair.decode.step()
    return stream


def a_prompt_beside_streams_takes_small_steps(pair):
    decode, stream = pair.decode, streaming(pair)
    prompts = [decode.add(pair.prompt(length), 9) for length in (50, 25)]
    computed = []
    for _ in range(4):
        decode.step()
        computed.append([prompt.num_computed_tokens for prompt in prompts])
    assert computed == [[20, 0], [40, 0], [50, 10], [51, 25]]
    assert stream.num_output_tokens == 5
    decode.finish(stream, *prompts)
    alone = decode.add(pair.prompt(90), 1)
    decode.step()
    assert alone.is_finished()


def a_prompt_is_not_cut_below_a_block_of_cached_states(pair):
    stream = streaming(pair)
    pair.decode.finish(pair.decode.add(pair.prompt(200), 1))
    assert not stream.is_finished()


def a_load_starts_in_one_step_without_the_streams(pair):
    decode, stream, prompt = pair.decode, streaming(pair), pair.prompt(100)
    loaded = decode.add(prompt, 1, *pair.handles(prompt))
    for tokens in (1, 2):
        decode.step()
        assert stream.num_output_tokens == tokens
    decode.finish(stream, loaded)
    assert decode.counts["num_transfers"] == 1


def streams_pause_until_a_request_comes(pair):
    streaming(pair)
    core = mock.MagicMock(scheduler=pair.decode.scheduler)
    core.step_fn.return_value = {}, True
    assert [EngineCoreProc._process_engine_step(core) for _ in range(2)] == [False, False]
    core.model_executor.collective_rpc.assert_called_once_with("lend_cores")
    pair.decode.add(pair.prompt(5), 1)
    assert EngineCoreProc._process_engine_step(core)


def main(folder):
    model, results = model_in(folder), {}
    for check, name, is_staged in CASES:
        pair = None
        try:
            pair = Pair(model, Path(tempfile.mkdtemp(dir=folder)), name, is_staged)
            (globals().get(check) or getattr(rig_disk_checks, check))(pair)
            results[f"{check} {name} {is_staged}"] = "passed"
        except Exception:
            results[f"{check} {name} {is_staged}"] = traceback.format_exc()
        for engine in pair.engines if pair else ():
            engine.worker.shutdown()
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
