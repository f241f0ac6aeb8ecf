"""speculation.py on vLLM's own batch and samplers, with made-up logits. The engine's Python runs this."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
from vllm.config import CacheConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.rejection_sampler import RejectionSampler
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.gpu_input_batch import CachedRequestState

from pdctl.connector.any_sampling import AllowAnySampling
from pdctl.connector.seeds import keep_seeds_from_unfinished_prompts
from pdctl.connector.speculation import SpeculatingRunner
from tests.connector.rig import model_in

PROMPT, DRAFT = [*range(1, 20), 1, 2, 3, 4], [5, 6, 7, 8]


def start(config, *samplings):
    runner = cpu_worker.CPUModelRunner(config, torch.device("cpu"))
    assert isinstance(runner, SpeculatingRunner)
    for number, fields in enumerate(samplings):
        params = SamplingParams(**{"temperature": 0, **fields})
        params._validate_spec_decode(config.speculative_config)
        generator = torch.Generator().manual_seed(params.seed) if params.seed else None
        request = CachedRequestState(str(number), PROMPT, [], params, generator, ([number],), len(PROMPT), [])
        runner.requests[request.req_id] = request
        runner.input_batch.add_request(request)
    runner.input_batch.refresh_metadata()
    return runner


def drafts_of(runner):
    step, batch = SimpleNamespace(num_spec_tokens_to_schedule=8), runner.input_batch
    return runner.propose_draft_token_ids(step, [PROMPT[-1:]] * batch.num_reqs)


def sample(runner, drafts, margin=50.0):
    """The model likes to count on."""
    inputs = torch.tensor([token for draft in drafts for token in (PROMPT[-1], *draft)])
    runner.input_ids.gpu[: len(inputs)] = inputs
    counts = numpy.array([len(draft) for draft in drafts], dtype=numpy.int32)
    metadata = runner._calc_spec_decode_metadata(counts, (counts + 1).cumsum(dtype=numpy.int32))
    logits = margin * torch.nn.functional.one_hot(inputs + 1, runner.input_batch.vocab_size)
    output = runner._sample(logits, metadata)
    return [[token for token in row if token >= 0] for row in output.sampled_token_ids.tolist()], output


def step(runner):
    """All that follows the model's own work, where every token is as likely as any other."""
    batch = runner.input_batch
    none = numpy.zeros(batch.num_reqs, dtype=numpy.int32)
    metadata = runner._calc_spec_decode_metadata(none, (none + 1).cumsum(dtype=numpy.int32))
    logits = torch.zeros(batch.num_reqs, batch.vocab_size)
    scheduled = SimpleNamespace(
        total_num_scheduled_tokens=batch.num_reqs, num_scheduled_tokens={}, num_spec_tokens_to_schedule=0
    )
    runner.execute_model_state = (scheduled, logits, metadata, object(), logits, *[None] * 5)
    return runner.sample_tokens(None).sampled_token_ids


def check(config):
    pruned, seeded = {"temperature": 1, "min_p": 0.5}, {"temperature": 1, "seed": 1}
    ways = [{}, {"logit_bias": {99: 100}}, pruned, seeded, {"temperature": 0.5, "top_p": 0.9}]
    runner, whole = start(config, *ways), [*DRAFT, 9]
    assert drafts_of(runner) == [DRAFT] * 5
    assert sample(runner, [DRAFT] * 5)[0] == [whole, [99], whole, whole, whole]
    assert sample(runner, [[5, 0, 1], [99, 99], [], [-1] * 4, [5]])[0] == [[5, 6], [99] * 3, [5], [5], [5, 6]]
    assert sample(runner, [DRAFT] * 5, margin=2.0)[0][:3] == [whole, [99], whole]  # by min_p alone

    # A penalty counts the drafts before it, and the minimum's last token ends the step.
    runner = start(config, {}, {"min_tokens": 2, "stop_token_ids": [7]})
    assert sample(runner, [[], DRAFT])[0][1] == [5, 6]
    runner = start(config, {"frequency_penalty": 2, "logit_bias": {4: 2}})
    assert sample(runner, [[4, 4]], margin=1.0)[0] == [[4, 5]]

    # A seed draws the same tokens, with drafts or without, and however long its neighbour's go on.
    def draw(drafts):
        runner, tokens = start(config, seeded, seeded | pruned), []
        while len(tokens) < 6:
            tokens += sample(runner, [drafts(len(tokens)), DRAFT], margin=0.0)[0][0]
        return tokens[:6]

    plain = draw(lambda done: [])
    assert draw(lambda done: plain[done : done + 2]) == plain and len(set(plain)) == 6

    # Nor does a step that ends inside the prompt use it up, or kill the engine.
    keep_seeds_from_unfinished_prompts()
    runner = start(config, seeded, seeded)
    runner.discard_request_mask.np[0] = True
    assert step(runner) == [[], plain[:1]]
    runner.discard_request_mask.np[0] = False
    assert step(runner) == [plain[:1], plain[1:2]]

    runner = start(config, {"logprob_token_ids": [7, 8]}, {"logprobs": 1})
    _, output = sample(runner, [[5, 0], [5]])
    tokens, logprobs = RejectionSampler.parse_output(
        output.sampled_token_ids, 1000, (), output.logprobs_tensors
    )
    assert tokens == [[5, 6], [5, 6]]
    assert logprobs.logprob_token_ids[:2].tolist() == [[5, 7, 8], [6, 7, 8]]

    # A draft is accepted as often as the model draws it at that temperature.
    runner = start(config, *[{"temperature": 0.5}] * 100)
    rows, _ = sample(runner, [[5]] * 100, margin=float(numpy.log(runner.input_batch.vocab_size)) / 2)
    assert 35 < sum(len(row) == 2 for row in rows) < 65


if __name__ == "__main__":
    torch.manual_seed(0)
    parallel_state._PP = SimpleNamespace(is_last_rank=True, ranks=[0])
    AllowAnySampling(None)
    config = VllmConfig(model_config=model_in(Path(sys.argv[1])), cache_config=CacheConfig(block_size=32))
    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=8,
        prompt_lookup_min=4,
        prompt_lookup_max=32,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    with set_current_vllm_config(config), torch.inference_mode():
        check(config)
