"""A random EAGLE head for a model of tiny.py's. The engine's Python runs this file."""

import subprocess
import sys


def make_tiny_eagle(python, folder, target):
    subprocess.run([python, "-I", __file__, folder, target], check=True)
    return str(folder)


def _save(folder, target):
    """One layer like the target's, behind a projection of a token and a hidden state."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(target, num_hidden_layers=1)
    torch.manual_seed(1)
    weights = AutoModel.from_config(config).state_dict()
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    config.save_pretrained(folder)
    save_file(weights, f"{folder}/model.safetensors")


if __name__ == "__main__":
    _save(*sys.argv[1:])
