"""Tiny models with random weights, which start like real ones. The engine's Python runs this file."""

import json
import subprocess
import sys
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER = "Yes"  # all that the kind `one-word` ever says
WINDOW = 300  # ends inside a block

_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,  # with the usual 0.02, the answer would hardly depend on the KV
}
_SLIDING, _FULL, _STATE = "sliding_attention", "full_attention", "linear_attention"
# Each kind's type in Transformers, and what its config adds.
KINDS = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "int8": ("llama", {"num_hidden_layers": 2}),
    "one-word": (
        "llama",
        {"num_hidden_layers": 2, "max_position_embeddings": 32768, "tie_word_embeddings": False},
    ),
    "experts": (
        "qwen3_moe",
        {
            "num_hidden_layers": 2,
            "head_dim": 64,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
        },
    ),
    "window": ("mistral", {"sliding_window": WINDOW}),
    "gemma3": (
        "gemma3_text",
        {
            "sliding_window": WINDOW,
            "layer_types": [_SLIDING, _SLIDING, _SLIDING, _FULL],
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {
            "sliding_window": 128,
            "layer_types": [_SLIDING, _FULL] * 2,
            "head_dim": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "tie_word_embeddings": False,
        },
    ),
    "latent": (
        "deepseek_v2",
        {
            "num_hidden_layers": 2,
            "first_k_dense_replace": 2,
            # vLLM's CPU kernel takes these two sizes only.
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "q_lora_rank": None,
            "num_experts_per_tok": 2,
            "tie_word_embeddings": False,
            "initializer_range": 0.08,
        },
    ),
    "mamba2": (
        "granitemoehybrid",
        {
            "layer_types": [_STATE, _FULL, _STATE, _STATE],
            "mamba_n_heads": 4,
            "mamba_d_state": 256,  # makes a block of attention longer than the usual one
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "attention_multiplier": 0.125,
        },
    ),
    "delta-net": (
        "qwen3_next",
        {
            "layer_types": [_STATE, _STATE, _STATE, _FULL],
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "mlp_only_layers": [0, 1, 2],  # vLLM wants one layer with experts
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "shared_expert_intermediate_size": 128,
            "tie_word_embeddings": False,
        },
    ),
    "short-conv": (
        "lfm2",
        {
            "layer_types": ["conv", _FULL, "conv", _FULL],
            "conv_dim": 128,
            "block_dim": 128,
            "block_auto_adjust_ff_dim": False,
        },
    ),
}


def make_tiny_model(python, folder, kind="llama"):
    _in_engine(python, "_save", str(folder), kind)
    return str(folder)


def reference_answer(python, folder, prompt, tokens):
    """The greedy answer by Transformers alone."""
    return _in_engine(python, "_generate", folder, prompt, tokens)


def _in_engine(python, *call):
    return json.loads(subprocess.check_output([python, "-I", __file__, json.dumps(call)]).splitlines()[-1])


def _save(folder, kind):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    model_type, own = KINDS[kind]
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **{**_COMMON, **own})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    if kind == "one-word":
        _answer_with_one_word(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if kind == "int8":
        _quantize(Path(folder))


def _answer_with_one_word(model, tokenizer):
    """Agents take a cut answer for an error. Two large features drown the others out."""
    (word,) = tokenizer.encode(ANSWER)
    inputs, outputs = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    inputs[:, 0], outputs[:, :2] = 300, 0
    inputs[word, 0], inputs[word, 1] = 0, 300
    outputs[word, 0] = outputs[tokenizer.eos_token_id, 1] = 4


def _quantize(folder):
    """W8A8, as llm-compressor writes it: a scale for each row of weights, and for each token."""
    import torch
    from safetensors.torch import load_file, save_file

    (file,) = folder.glob("*.safetensors")
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[f"{name}_scale"] = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file(tensors, file)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**int8, "strategy": "channel"},
        "input_activations": {**int8, "strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))


def _generate(folder, prompt, tokens):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, ids, logprobs = AutoModelForCausalLM.from_pretrained(folder), list(prompt), []
    with torch.inference_mode():
        for _ in range(tokens):
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            ids.append(int(best.indices))
            logprobs.append(float(best.values))
    return {"text": AutoTokenizer.from_pretrained(folder).decode(ids[len(prompt) :]), "logprobs": logprobs}


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
