"""A LoRA adapter with random weights, in PEFT's format. The engine's Python runs this file."""

import json
import subprocess
import sys
from pathlib import Path

RANK = 8


def make_adapter(python, folder, model):
    """For a model with Llama's layers. It changes keys and values, so KV made without it would not do."""
    subprocess.run([python, "-I", __file__, str(folder), model], check=True)
    return str(folder)


def _save(folder, model):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig

    config, modules = AutoConfig.from_pretrained(model), ["k_proj", "v_proj"]
    width = config.num_key_value_heads * config.head_dim
    torch.manual_seed(0)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.{part}.weight": torch.randn(shape) / 8
        for layer in range(config.num_hidden_layers)
        for module in modules
        for part, shape in (("lora_A", (RANK, config.hidden_size)), ("lora_B", (width, RANK)))
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": model}))


if __name__ == "__main__":
    _save(Path(sys.argv[1]), sys.argv[2])
