"""vLLM imports all of itself again to look at a new model's class, only so as not to open a GPU."""

from vllm.model_executor.models import registry


def run_in_place() -> None:
    registry._run_in_subprocess = lambda inspect: inspect()
