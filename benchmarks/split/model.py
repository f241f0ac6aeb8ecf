"""python -m benchmarks.split.model: writes the benchmark's model, once, and prints its folder.

It has Qwen3-0.6B's shape, so arithmetic and memory dominate a step, and random weights, so nothing large is
downloaded. The tokenizer and the chat template are SmolLM2's.
"""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

FOLDER = Path.home() / ".cache/pdctl/models/qwen3-0.6b-random"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD, FFN, VOCABULARY = 28, 1024, 16, 8, 128, 3072, 151_936
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "intermediate_size": FFN,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EMBEDDING = "model.embed_tokens.weight"
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
    "self_attn.q_norm": (HEAD,),
    "self_attn.k_norm": (HEAD,),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (FFN, HIDDEN),
    "mlp.up_proj": (FFN, HIDDEN),
    "mlp.down_proj": (HIDDEN, FFN),
}


def _write_tokenizer(folder: Path) -> list[int]:
    """Pads it, so that every id has a text. Returns the ids of whole words."""
    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_bytes())
    settings = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer_config.json")).read_bytes())
    vocabulary = tokenizer["model"]["vocab"]  # in which Ġ is a space
    words = [number for token, number in vocabulary.items() if re.fullmatch("Ġ[a-z]+", token)]
    vocabulary |= {f"Ġpad{number}": number for number in range(len(vocabulary), VOCABULARY)}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "vocab_size": VOCABULARY}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return words


def _write_weights(path: Path, words: list[int]) -> None:
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}
    shapes |= {f"model.layers.{n}.{name}.weight": LAYER[name] for n in range(LAYERS) for name in LAYER}
    index, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        index[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    chance = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            values = np.ones(shape, "<f4") if len(shape) == 1 else 0.02 * chance.standard_normal(shape, "f4")
            if name == EMBEDDING:
                # Only words can win. Each is a chunk of a stream, and one token again in the next turn.
                values *= np.where(np.isin(np.arange(VOCABULARY), words), 1, 0.1)[:, None]
            file.write(values.view("<u2")[..., 1::2].tobytes())  # bfloat16 is float32's upper half


def random_model(folder: Path = FOLDER) -> Path:
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        (draft / "config.json").write_text(json.dumps(CONFIG, indent=2))
        _write_weights(draft / "model.safetensors", _write_tokenizer(draft))
        draft.rename(folder)
    return folder


if __name__ == "__main__":
    print(random_model())
