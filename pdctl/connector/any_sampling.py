"""For the API server of an engine whose worker has speculation.py, and so serves min_p and logit_bias."""

from typing import Any

from vllm.sampling_params import SamplingParams


class AllowAnySampling:
    """It lifts vLLM's refusal of them. `middleware` is the flag that runs code in that process."""

    def __init__(self, app: Any) -> None:
        self._app = app
        SamplingParams._validate_spec_decode = lambda *_: None

    async def __call__(self, *call: Any) -> None:
        await self._app(*call)
