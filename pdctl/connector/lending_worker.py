"""The worker class that vLLM loads for an engine that lends and borrows cores."""

from typing import Any

import torch
from vllm.model_executor.layers import utils as layers
from vllm.v1.worker.cpu_worker import CPUWorker

from .borrower import Borrower


class LendingWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._matmuls = _Matmuls()
        self._borrower: Borrower | None = None
        self._is_warmed_up = False

    def compile_or_warm_up_model(self) -> Any:
        """vLLM's V2 runner warms up with steps of its own. An engine that still starts must not lend."""
        times = super().compile_or_warm_up_model()
        self._is_warmed_up = True
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if not self._is_warmed_up:
            return super().execute_model(scheduler_output)
        # Here, since attention aborts unless the step's metadata was built for the same number of threads.
        self._borrower = self._borrower or Borrower(self._matmuls.forget_kernels)
        counts, drafts = scheduler_output.num_scheduled_tokens, scheduler_output.scheduled_spec_decode_tokens
        loads = getattr(scheduler_output.kv_connector_metadata, "loads", None)  # the tmpfs connector's
        starts_work = scheduler_output.scheduled_new_reqs or loads
        if counts or starts_work:
            only_streams = all(count == 1 + len(drafts.get(name, ())) for name, count in counts.items())
            self._borrower.begin_step(may_wait=only_streams and not starts_work)
        else:
            self._borrower.skip_step()
        return super().execute_model(scheduler_output)


class _Matmuls:
    """A kernel of oneDNN's never uses more threads than there were when it was made.

    oneDNN's own cache allows for that, but vLLM keeps kernels in front of it, by their shapes alone. So that
    cache is cut to one entry for each shape of weights, which an empty product can replace.
    """

    def __init__(self) -> None:
        self._handlers: dict[tuple[Any, ...], tuple[Any, torch.dtype]] = {}
        ops = getattr(layers, "cpu_ops", None) or layers.ops  # renamed in vLLM 0.34
        create = ops.create_onednn_mm

        def create_with_one_kernel(weight: torch.Tensor, *_: Any) -> Any:
            handler = create(weight, 1)
            self._handlers.setdefault((*weight.shape, weight.dtype), (handler, weight.dtype))
            return handler

        ops.create_onednn_mm = create_with_one_kernel

    def forget_kernels(self) -> None:
        for handler, dtype in self._handlers.values():
            rows, product = (torch.empty(0, size, dtype=dtype) for size in (handler.k, handler.n))
            torch.ops._C.onednn_mm(product, rows, None, handler.handler_tensor)
