"""One engine's speed with a model: the time of a prompt, and of a step."""

import math
from dataclasses import dataclass, replace

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.engine.model import Model
from pdctl.engine.speeds import HEAD_SIZE, Speeds
from pdctl.plan.forecast.estimate import card_of, card_speeds, estimate_speeds
from pdctl.plan.inputs.result import Inputs

MAX_BATCH = 256  # vLLM's usual limit
# vLLM's Python, in units of the machine's `call`: for a step, for each of its layers, and for each request.
_STEP_CALLS, _LAYER_CALLS, _REQUEST_CALLS = 250, 31, 10
_ALL_REDUCE_CALLS = 10  # in a layer, with tensor parallelism
_LAYER_ACTIVATIONS = 64  # a token's hidden states that norms, activations and residuals read and write
_SOFTMAX = 40  # a score costs as much as this many elements of a head
# Formats that are not timed, and those that are about as fast.
_ALIKE = {"block fp8": "fp8", "W8A16": "fp8", "fp4": "int4", "static int8": "int8"}


@dataclass(frozen=True)
class EngineSpeed:
    speeds: Speeds
    model: Model
    dtype: str
    weights: str  # the linear layers' format
    kv_bytes: int  # of one element
    cores: float  # of all its ranks
    nodes: float = 1  # that those lie on; 0.5 where another busy engine has half of its node
    ranks: int = 1

    def prompt_seconds(self, tokens: int, cached: int = 0) -> float:
        """For `tokens` new ones in one step, after `cached` earlier ones."""
        pairs = sum(
            kind.layers * (_pairs(cached + tokens, kind.window) - _pairs(cached, kind.window))
            for kind in self.model.attention_layers
        )
        return self._step(tokens, 1) + pairs * self._query_size * self._cost(f"prompt attention {self.dtype}")

    def prompt_rate(self, tokens: int) -> float:
        """Tokens a second, in a prompt of that length."""
        return tokens / self.prompt_seconds(tokens)

    def step_seconds(self, batch: int, context: int) -> float:
        """To give each of `batch` streams a token, when each has `context` tokens so far."""
        arithmetic = self._query_size * self._cost(f"decode attention {self.dtype}")
        attention = 0.0
        for kind in self.model.attention_layers:
            reading = self.ranks * kind.token_bytes(self.kv_bytes, self.ranks) * self._cost("read")
            attention += kind.layers * min(context, kind.window or context) * max(arithmetic, reading)
        return self._step(batch, batch) + batch * attention

    @property
    def _query_size(self) -> float:
        """In elements of such heads as the speeds are for."""
        head = (self.model.head_size + _SOFTMAX) / (HEAD_SIZE + _SOFTMAX) * HEAD_SIZE
        return self.model.attention_heads * head

    def _cost(self, work: str) -> float:
        return self.speeds.seconds(work, self.cores / self.nodes) / self.nodes

    def _linear(self, weights: str, rows: float) -> float:
        return self.speeds.linear_seconds(weights, rows, self.cores / self.nodes) / self.nodes

    def _step(self, tokens: int, requests: int) -> float:
        """All of a step but its attention."""
        model, width = self.model, DTYPE_BYTES[self.dtype]
        experts = model.parameters * model.expert_share
        idle = model.embedding_parameters + sum(encoder.parameters for encoder in model.encoders)
        seconds = max(0, model.parameters - experts - idle) * self._linear(self.weights, tokens)
        if experts:
            # The more tokens, the more of the experts are read, each for its own few rows.
            used = 1 - (1 - model.active_experts) ** tokens
            seconds += experts * used * self._linear(self.weights, tokens * model.active_experts / used)
        # Only a request's last token gets logits, and checkpoints leave that layer unquantized.
        seconds += model.vocab_size * model.hidden_size * self._linear(self.dtype, requests)
        moved = tokens * model.layers * model.hidden_size * _LAYER_ACTIVATIONS * self.ranks
        if state := model.state:  # each token reads it and writes it
            moved += 2 * requests * state.layers * state.recurrent_size
            seconds += (
                tokens * state.layers * state.recurrent_size * self._cost(f"prompt attention {self.dtype}")
            )
        layer_calls = _LAYER_CALLS + _ALL_REDUCE_CALLS * math.log2(self.ranks)
        calls = _STEP_CALLS + model.layers * layer_calls + requests * _REQUEST_CALLS
        return seconds + moved * width * self._cost("read") + calls * self.speeds.seconds("call", 1)


def engine_speed(inputs: Inputs, dtype: str, cores: float, nodes: float = 1, ranks: int = 1) -> EngineSpeed:
    """On a known host. `cores` and `nodes` count those of all its `ranks`; a device is one of each."""
    speeds, weights = speeds_of(inputs), weight_format(inputs) or dtype
    is_narrow = str(inputs.user.common("kv-cache-dtype")).startswith("fp8")
    kv_bytes = 1 if is_narrow else DTYPE_BYTES[dtype]
    weights = _ALIKE.get(weights, weights)
    weights = weights if speeds.has(weights) else dtype
    return EngineSpeed(speeds, inputs.model, dtype, weights, kv_bytes, cores, nodes, ranks)


def speeds_of(inputs: Inputs) -> Speeds:
    assert inputs.host
    if not inputs.on_cpu:
        return card_speeds(card_of(inputs.host, inputs.platform.name))
    if not (timed := inputs.engine.speeds):
        return estimate_speeds(inputs.host)
    # The probe leaves out what it could not call, as may happen in a vLLM that pdctl does not know yet.
    return replace(timed, costs={**estimate_speeds(inputs.host, timed.cores).costs, **timed.costs})


def weight_format(inputs: Inputs) -> str | None:
    """None for weights that take the engine's dtype."""
    model = inputs.model
    if model.quantized_bytes:
        return model.weight_format or "int8"
    return "fp8" if inputs.user.common("quantization") else None


def _pairs(tokens: int, window: int | None) -> float:
    """How many earlier tokens the first `tokens` attend to, in all."""
    full = min(tokens, window or tokens)
    return full * full / 2 + (tokens - full) * full
