"""A tiny Llama with random weights, which starts like a real one. The engine's Python runs this file."""

import json
import subprocess
import sys

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_tiny_model(python, folder):
    _in_engine(python, "_save", str(folder))
    return str(folder)


def reference_answer(python, folder, prompt, tokens):
    """The greedy answer by Transformers alone."""
    return _in_engine(python, "_generate", folder, prompt, tokens)


def _in_engine(python, *call):
    return json.loads(subprocess.check_output([python, "-I", __file__, json.dumps(call)]).splitlines()[-1])


def _save(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        initializer_range=0.2,  # with the usual 0.02, the answer would hardly depend on the KV
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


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
