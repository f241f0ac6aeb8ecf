"""The worker class that vLLM loads for an engine that lends and borrows cores."""

from collections.abc import Callable
from functools import partial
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
        loads = getattr(scheduler_output.kv_connector_metadata, "loads", None)  # the tmpfs connector's
        if scheduler_output.num_scheduled_tokens or loads:
            self._borrower.begin_step()
        else:
            self._borrower.skip_step()
        return super().execute_model(scheduler_output)

    def lend_cores(self) -> None:
        """Until the next step. Decode's scheduler calls it as its streams pause."""
        if self._borrower:
            self._borrower.lend()


class _Matmuls:
    """A kernel of oneDNN's never uses more threads than there were when it was made.

    oneDNN's own cache allows for that, but vLLM keeps kernels in front of it, by their shapes alone. So that
    cache is cut to one entry for each shape of weights, which an empty product can replace.
    """

    def __init__(self) -> None:
        self._empty_products: dict[tuple[Any, ...], tuple[Any, Callable[[], object]]] = {}
        ops = getattr(layers, "cpu_ops", None) or layers.ops  # renamed in vLLM 0.34
        create, create_int8 = ops.create_onednn_mm, ops.create_onednn_scaled_mm

        def create_with_one_kernel(weight: torch.Tensor, *_: Any) -> Any:
            handler = create(weight, 1)
            rows, product = _no_rows(handler, weight.dtype, weight.dtype)
            empty = partial(torch.ops._C.onednn_mm, product, rows, None, handler.handler_tensor)
            self._keep(handler, empty, weight.dtype)
            return handler

        def create_int8_with_one_kernel(
            weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, dynamic: bool, azp: bool, *_: Any
        ) -> Any:
            handler = create_int8(weight, scales, dtype, dynamic, azp, 1)
            rows, product = _no_rows(handler, weight.dtype, dtype)
            scale, zero_point = torch.ones(1, dtype=torch.float32), torch.zeros(1, dtype=torch.int32)
            inputs = rows, scale, None if dynamic else zero_point, None, None
            empty = partial(torch.ops._C.onednn_scaled_mm, product, *inputs, handler.handler_tensor)
            self._keep(handler, empty, scales.numel(), dtype, dynamic, azp)
            return handler

        ops.create_onednn_mm = create_with_one_kernel
        ops.create_onednn_scaled_mm = create_int8_with_one_kernel

    def forget_kernels(self) -> None:
        for _, empty_product in self._empty_products.values():
            empty_product()

    def _keep(self, handler: Any, empty_product: Callable[[], object], *kind: object) -> None:
        """Handlers of one shape and kind share a cache. A handler that is dropped frees its kernel."""
        self._empty_products.setdefault((handler.k, handler.n, *kind), (handler, empty_product))


def _no_rows(handler: Any, dtype: torch.dtype, product_dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch.empty(0, handler.k, dtype=dtype), torch.empty(0, handler.n, dtype=product_dtype)
