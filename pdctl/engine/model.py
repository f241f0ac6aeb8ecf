"""A model's shape, from which its memory needs follow."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    name: str  # as the user wrote it
    path: str | None  # the local folder, once the weights are there
    architecture: str
    parameters: int
    dtype: str  # the checkpoint's
    layers: int
    attention_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    hidden_size: int = 0
    vocab_size: int = 0
    quantized_bytes: int | None = None  # the weights' size, where dtype does not decide it
    latent_size: int | None = None  # of multi-head latent attention, which replaces K and V
    sliding_window: int | None = None
    has_state_layers: bool = False  # Mamba or linear attention
    is_encoder_decoder: bool = False
    assumed: bool = False  # the config could not be read: the figures are a guess
    has_own_code: bool = False  # the repository brings its own implementation
    is_multimodal: bool = False  # it has an encoder for images, audio or video

    def weight_bytes(self, dtype_bytes: int) -> int:
        return self.quantized_bytes or self.parameters * dtype_bytes

    def kv_bytes_per_token(self, dtype_bytes: int, tensor_parallel: int = 1) -> int:
        """On one rank."""
        heads = max(1, self.kv_heads // tensor_parallel)
        return self.layers * dtype_bytes * (self.latent_size or 2 * heads * self.head_size)
