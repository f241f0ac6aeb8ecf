"""Speculative decoding in vLLM's V1 model runner for CPUs, with the sampling of an engine that has none.

vLLM's rejection sampler knows no min_p, logit_bias or logprob_token_ids, and draws other numbers from a seed.
Without Triton it also divides by temperatures that were never written, for greedy requests beside sampled
ones too. Its n-gram search compiles in the first request, and starts numba's threads among the worker's.
"""

import copy
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from vllm.v1.outputs import LogprobsTensors, SamplerOutput
from vllm.v1.sample.logits_processor import BUILTIN_LOGITS_PROCESSORS, build_logitsprocs
from vllm.v1.worker import cpu_worker, gpu_model_runner
from vllm.v1.worker.cpu_model_runner import CPUModelRunner

from .ngrams import NgramDrafter

_NO_TOKEN = -1


class SpeculatingRunner(CPUModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._uses_ngrams = self.speculative_config.method == "ngram"
        self._drafters: dict[str, NgramDrafter] = {}

    def _sample(self, logits: Any, step: Any) -> SamplerOutput:
        """Sample one position after another, and go on for each request that drew its drafted token.

        So every token is the plain sampler's own choice, and a draft only decides how many a step yields.
        """
        metadata, drafts = self.input_batch.sampling_metadata, self._drafts_to_check(step)
        last_rows = step.bonus_logits_indices
        first_rows = last_rows - last_rows.new_tensor(step.num_draft_tokens)
        going = set(range(len(drafts)))
        outputs: list[SamplerOutput] = []
        tokens = torch.full((len(drafts), 1 + max(step.num_draft_tokens)), _NO_TOKEN, dtype=torch.int32)
        while going:
            at = len(outputs)
            here = replace(
                metadata,
                spec_token_ids=[draft[:at] for draft in drafts],  # for penalties and bad words
                generators={
                    row: own if row in going else torch.Generator()
                    for row, own in metadata.generators.items()
                },
            )
            rows = torch.minimum(first_rows + at, last_rows)
            outputs.append(self.sampler(logits[rows], here, predict_bonus_token=True))
            drawn = outputs[-1].sampled_token_ids[:, 0].tolist()
            tokens[:, at] = torch.tensor(
                [token if row in going else _NO_TOKEN for row, token in enumerate(drawn)]
            )
            going = {row for row in going if drafts[row][at : at + 1] == [drawn[row]]}
        return SamplerOutput(tokens, _logprobs(outputs, tokens.shape[1]))

    def _drafts_to_check(self, step: Any) -> list[list[int]]:
        """By row. They end where a logits processor's state, which is the step's, would be out of date."""
        batch, flat = self.input_batch, iter(step.draft_token_ids.tolist())
        drafts = [[*islice(flat, count)] for count in step.num_draft_tokens]
        for name, draft in zip(batch.req_ids, drafts, strict=True):
            request = self.requests[name]
            if (owed := request.sampling_params.min_tokens - len(request.output_token_ids)) > 0:
                del draft[owed - 1 :]
        return drafts if self._can_check_drafts() else [[] for _ in drafts]

    def _can_check_drafts(self) -> bool:
        """A thinking budget, like a custom processor, counts on one call for each token."""
        metadata = self.input_batch.sampling_metadata
        budgets = metadata.thinking_budget_state_holder
        has_custom = len([*metadata.logitsprocs.all]) > len(BUILTIN_LOGITS_PROCESSORS)
        return not (has_custom or (budgets and budgets.has_tracked_requests()))

    def _input_fits_in_drafter(self, attention: Any) -> bool:
        """Else one request near the context's end gives all of them drafts of zeros."""
        return self._uses_ngrams or bool(super()._input_fits_in_drafter(attention))

    def propose_draft_token_ids(self, scheduler_output: Any, sampled: Any, *args: Any) -> Any:
        if not self._uses_ngrams:
            return super().propose_draft_token_ids(scheduler_output, sampled, *args)
        batch, ours = self.input_batch, self.speculative_config
        self._drafters = {
            name: self._drafters.get(name) or NgramDrafter(ours.prompt_lookup_min, ours.prompt_lookup_max)
            for name in batch.req_ids
        }
        drafts, most = [], scheduler_output.num_spec_tokens_to_schedule if self._can_check_drafts() else 0
        for row, (drafter, new) in enumerate(zip(self._drafters.values(), sampled, strict=True)):
            length = int(batch.num_tokens_no_spec[row])
            limit = min(most, self.max_model_len - length)
            history = batch.token_ids_cpu[row, :length].tobytes() if new and limit > 0 else b""
            draft = drafter.draft(history, new, limit)
            # The placeholder of an image may be no token at all.
            drafts.append(draft if all(0 <= token < batch.vocab_size for token in draft) else [])
        return drafts


def _logprobs(outputs: list[SamplerOutput], width: int) -> LogprobsTensors | None:
    """A row for each request and position. vLLM drops those of the positions that have no token."""
    if outputs[0].logprobs_tensors is None:
        return None
    by_position = [each.logprobs_tensors[:3] for each in outputs]
    by_position += by_position[-1:] * (width - len(outputs))
    return LogprobsTensors(*(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*by_position, strict=True)))


def _build_all_processors(config: Any, *args: Any, **kwargs: Any) -> Any:
    plain = copy.copy(config)
    plain.speculative_config = None
    return build_logitsprocs(plain, *args, **kwargs)


class Speculation:
    """For `worker-extension-cls`: vLLM imports it before it makes a worker, of whatever class."""


cpu_worker.CPUModelRunner = SpeculatingRunner
gpu_model_runner.build_logitsprocs = _build_all_processors
