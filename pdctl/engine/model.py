"""A model's shape, from which its memory needs follow."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
StateKind = Literal["Mamba", "Mamba2", "gated delta net", "short convolution", "linear attention"]


@dataclass(frozen=True)
class Attention:
    """The attention layers of one kind."""

    layers: int
    kv_heads: int
    head_size: int
    window: int | None = None  # the last tokens that they keep; None for all
    latent_size: int | None = None  # kept in place of K and V, and whole on every rank
    index_bytes: int = 0  # what sparse attention's indexer adds for a token

    def token_bytes(self, dtype_bytes: int, tensor_parallel: int) -> int:
        """In one layer, on one rank."""
        heads = max(1, self.kv_heads // tensor_parallel)
        return dtype_bytes * (self.latent_size or 2 * heads * self.head_size) + self.index_bytes


@dataclass(frozen=True)
class State:
    """The layers that keep a state of fixed size for a request. Sizes are elements in one layer."""

    kind: StateKind
    layers: int
    conv_width: int
    conv_rows: int
    recurrent_size: int
    recurrent_dtype: str | None = None  # where it is not the model's
    groups: int = 0  # Mamba2's, which widen the convolution. Ranks that can't share them out get one each.
    group_width: int = 0


@dataclass(frozen=True)
class Encoder:
    """What turns images, video or audio into tokens."""

    parameters: int
    hidden_size: int
    patches_per_token: int
    largest_item_tokens: int  # 0 where an item is cut to a fixed size


class Reference(NamedTuple):
    """A file, a folder or a name on the hub, which a setting tells vLLM to read beside the model."""

    setting: str
    name: str
    revision: str | None = None


@dataclass(frozen=True)
class Version:
    """Which content a name stands for. Empty if that is not known."""

    commit: str = ""  # on the hub
    local_stamp: str = ""  # of a file or a folder
    snapshot: str | None = None  # a reference's folder in the hub's cache, once it is there
    content: str = ""  # of a model's folder: samples of its config and weights, which its copies share

    @property
    def stamp(self) -> str:
        return self.commit or self.local_stamp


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
    is_encoder_decoder: bool = False  # or it has other cross-attention layers
    assumed: bool = False  # the config could not be read: the figures are a guess
    has_own_code: bool = False  # the repository brings its own implementation
    is_multimodal: bool = False  # it has an encoder for images, audio or video
    attention: tuple[Attention, ...] | None = None  # those that keep KV; None if all layers keep all of it
    state: State | None = None
    encoders: tuple[Encoder, ...] = ()
    has_chunked_attention: bool = False  # `sliding_window` is the chunk
    has_sparse_attention: bool = False
    is_pooling: bool = False  # it gives embeddings or scores, and no text
    embedding_parameters: int = 0
    expert_width: int = 0  # of all the experts that one token passes through in a layer
    expert_share: float = 0  # of the parameters, those of the routed experts
    active_experts: float = 1  # of those, the share that one token passes through
    prediction_layers: int = 0  # for multi-token prediction; they run only as a draft
    drafts: tuple["Model", ...] = ()  # those that the topology names for speculative decoding
    quant_method: str | None = None  # as the checkpoint's config names it
    weight_format: str | None = None  # of quantized weights, such as int8 (W8A8), int4 (W4A16) or fp8
    rope_follows_context: bool = False  # its rotary embeddings depend on max-model-len
    version: Version = Version()
    references: Mapping[Reference, Version] = field(default_factory=dict)  # those of the topology

    @property
    def attention_layers(self) -> tuple[Attention, ...]:
        if self.attention is not None:
            return self.attention
        return (Attention(self.layers, self.kv_heads, self.head_size, latent_size=self.latent_size),)

    def weight_bytes(self, dtype_bytes: int) -> int:
        if self.quantized_bytes:  # embeddings are stored in 16 bits, and take the dtype
            return self.quantized_bytes + self.embedding_parameters * max(0, dtype_bytes - 2)
        return self.parameters * dtype_bytes

    def kv_bytes_per_token(self, dtype_bytes: int, tensor_parallel: int = 1) -> int:
        """On one rank, for a token inside every window."""
        return sum(
            kind.layers * kind.token_bytes(dtype_bytes, tensor_parallel) for kind in self.attention_layers
        )
