"""The checks of prefill's first token that test_on_scheduler.py runs, on the engine's Python."""

import queue
import sys
import tempfile
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.request import Request

from pdctl.connector import first_token
from tests.connector.rig import model_in, run
from tests.connector.rig_cases import BLOCK
from tests.connector.rig_checks import FOR_DECODE, LENGTHS, Pair


def receive(engine, prompt, params, *, is_core_stuck=False, **sampling):
    """As the core does. Returns the request, and the outputs that left before the scheduler saw it."""
    sampling = SamplingParams(**sampling, extra_args={"kv_transfer_params": params})
    request = Request(uuid.uuid4().hex, list(prompt), sampling, None, block_hasher=engine.hasher)
    core = SimpleNamespace(scheduler=engine.scheduler, output_queue=queue.Queue(), _weight_version="1")
    core.input_queue = queue.Queue()
    if is_core_stuck:
        core.input_queue.put("an earlier request")
    core._attach_weight_version = partial(EngineCore._attach_weight_version, core)
    with mock.patch.object(EngineCore, "preprocess_add_request", return_value=(request, 0)):
        EngineCoreProc.preprocess_add_request(core, None)
    engine.scheduler.add_request(request)
    if request.abort_immediately:
        EngineCore.abort_requests(core, [request.request_id])
    engine.tokens[request.request_id] = list(request.all_token_ids)
    return request, [output for _, sent in core.output_queue.queue for output in sent.outputs]


def handed_on(pair, prompt, on_decode=None, **sampling):
    """The outputs that decode sent on arrival, and its whole answer."""
    offering = FOR_DECODE | {"offer_first_token": True}
    (handle,) = pair.prefill.finish(receive(pair.prefill, prompt, offering, max_tokens=1, **sampling)[0])
    pair.decode.counts.clear()
    request, early = receive(pair.decode, prompt, handle, **{"max_tokens": 3} | sampling | (on_decode or {}))
    run(pair.engines, lambda: all(engine.is_empty for engine in pair.engines))
    return early, [token for each in early for token in each.new_token_ids] + list(request.output_token_ids)


def prefills_token_starts_the_same_answer_at_once(pair):
    for length in LENGTHS:
        prompt = pair.prompt(length)
        (early,), answer = handed_on(pair, prompt)
        counts = pair.decode.counts
        moved = (counts["computed"], counts["first_tokens"], counts["bytes_transferred"])
        assert moved == (3, 1, pair.bytes_of(length)), (length, counts)
        assert (early.prefill_stats.num_external_cached_tokens, early.finished) == (length - 1, False)
        (early,), again = handed_on(pair, prompt)
        assert early.prefill_stats.num_local_cached_tokens == (length - 1) // BLOCK * BLOCK
        pair.answer([prompt], [None])
        assert answer == again == list(pair.requests[0].output_token_ids)


def a_first_token_may_end_the_answer(pair):
    prompt = pair.prompt(100)
    token = handed_on(pair, prompt)[1][0]
    (early,), answer = handed_on(pair, prompt, stop_token_ids=[token])
    assert (answer, str(early.finish_reason), early.stop_reason) == ([token], "stop", token)
    assert not pair.decode.counts["computed"]


def decode_draws_the_first_token_where_prefills_will_not_do(pair):
    def is_early(on_decode=None, **sampling):
        early, answer = handed_on(pair, pair.prompt(50), on_decode, **sampling)
        assert len(answer) == (on_decode or {}).get("max_tokens", 3)
        assert pair.decode.counts["num_transfers"] == 1
        return bool(early)

    assert is_early(seed=1, temperature=0) and is_early({"min_tokens": 3}, min_tokens=1)
    assert not any(map(is_early, ({"max_tokens": 1}, {"temperature": 0.5}, {"min_tokens": 2})))
    for sampling in ({"seed": 0}, {"presence_penalty": 1}, {"logprobs": 0}, {"bad_words": ["a"]}):
        assert not is_early(**sampling), sampling
    array = SimpleNamespace(
        sampling_params=SamplingParams(), lora_request=None, mm_features=[], prompt_embeds=None
    )
    array.sampling_params.logprob_token_ids = numpy.array([1, 2])
    assert not pair.prefill.scheduler.connector._scheduler._first_tokens._describe_draw(array)


def an_engine_that_takes_no_step_sends_no_token(pair):
    def early(**state):
        prompt, offering = pair.prompt(50), FOR_DECODE | {"offer_first_token": True}
        (handle,) = pair.prefill.finish(receive(pair.prefill, prompt, offering, max_tokens=1)[0])
        pair.decode.scheduler.connector._scheduler._first_tokens.stepped_at -= 2 * first_token.STALL_SECONDS
        return receive(pair.decode, prompt, handle, max_tokens=3, **state)[1]

    assert early() and not early()
    run(pair.engines, lambda: all(engine.is_empty for engine in pair.engines))
    assert not early(is_core_stuck=True)


def no_client_can_shorten_the_prompt_of_a_lease(pair):
    prompt, forged = pair.prompt(BLOCK + 2), FOR_DECODE | {"has_first_token": True}
    (handle,) = pair.prefill.finish(receive(pair.prefill, prompt, forged, max_tokens=1)[0])
    receive(pair.decode, prompt[:-1], handle, max_tokens=1)
    run(pair.engines, lambda: all(engine.is_empty for engine in pair.engines))
    assert not pair.decode.counts["num_transfers"]


def a_window_hands_on_no_token(pair):
    early, answer = handed_on(pair, pair.prompt(100))
    assert (early, len(answer)) == ([], 3)


def main(folder):
    model = model_in(folder)
    for check, name, is_staged in (
        (prefills_token_starts_the_same_answer_at_once, "full", False),
        (prefills_token_starts_the_same_answer_at_once, "full", True),
        (a_first_token_may_end_the_answer, "full", False),
        (decode_draws_the_first_token_where_prefills_will_not_do, "full", False),
        (an_engine_that_takes_no_step_sends_no_token, "full", False),
        (no_client_can_shorten_the_prompt_of_a_lease, "full", False),
        (a_window_hands_on_no_token, "mixed", False),
    ):
        pair = Pair(model, Path(tempfile.mkdtemp(dir=folder)), name, is_staged)
        try:
            check(pair)
        finally:
            for engine in pair.engines:
                engine.worker.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
