"""Small hosts, models and engines to plan for."""

import json
from dataclasses import replace

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.host.machine import Core, Device, Filesystem, Host, NumaNode
from pdctl.plan.planner import make_plan
from pdctl.plan.result import Site
from pdctl.topology.schema import Topology
from pdctl.units import GIB

SMOL = Model("smol", None, "LlamaForCausalLM", 134_515_008, "bfloat16", 30, 9, 3, 64, 8192, 576)
GPT2 = Model("gpt2", None, "GPT2LMHeadModel", 81_912_576, "float32", 6, 12, 12, 64, 1024, 768)
LLAMA_1B = Model("llama-1b", None, "LlamaForCausalLM", 1_235_814_400, "bfloat16", 16, 32, 8, 64, 131072, 2048)
MISTRAL = Model("mistral", None, "MistralForCausalLM", 7_248_023_552, "bfloat16", 32, 32, 8, 128, 32768, 4096)
QWEN_8B = Model("qwen", None, "Qwen3ForCausalLM", 8_190_735_360, "bfloat16", 36, 32, 8, 128, 40960, 4096)
LLAMA_8B = replace(
    MISTRAL,
    name="llama-8b",
    parameters=8_030_261_248,
    max_positions=131072,
    vocab_size=128256,
    embedding_parameters=2 * 128256 * 4096,
)
LLAMA_70B = Model("llama-70b", None, "LlamaForCausalLM", 70 * 10**9, "bfloat16", 80, 64, 8, 128, 131072, 8192)
SITE = Site("/connector", user_id=1000)


def engine(build=None, **changes):
    module = "vllm.entrypoints.launchers.api_server.entry"
    return replace(Engine("/venv/bin/python", "0.32.0", build, module, packages={"nixl": "1.5.0"}), **changes)


def machine(sockets=1, nodes=1, cores=8, smt=1, gib=64, efficiency=0, shm=32 * GIB, **changes):
    """`nodes` for each socket; `cores`, `efficiency` and `gib` for each node."""
    per_node = cores + efficiency
    total = sockets * nodes * per_node
    made = [
        Core(
            tuple(i + total * t for t in range(smt if i % per_node < cores else 1)),
            i // (nodes * per_node),
            i // per_node,
            "performance" if i % per_node < cores else "efficiency",
        )
        for i in range(total)
    ]
    numa = [
        NumaNode(n, tuple(sorted(cpu for c in made if c.node == n for cpu in c.cpus)), gib * GIB, gib * GIB)
        for n in range(sockets * nodes)
    ]
    filesystems = (Filesystem("/", "ext4"), Filesystem("/dev/shm", "tmpfs", shm, shm))
    host = Host(
        "x86_64", "test", frozenset({"avx2", "avx512_bf16"}), tuple(made), tuple(numa), (), filesystems
    )
    return replace(host, **changes)


_AMX = frozenset({"avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"})
XEON = machine(sockets=2, nodes=3, cores=43, gib=128, shm=384 * GIB, flags=_AMX)  # like two 6980P


def cards(kind, *nodes, gib=24):
    return tuple(
        Device(kind, i, f"0000:{i:02x}:00.0", n, memory_bytes=gib and gib * GIB) for i, n in enumerate(nodes)
    )


def topology(model=SMOL, **settings):
    return Topology.model_validate({"name": "t", "model": model.name, **settings})


def plan(host, model=SMOL, *, using=None, site=SITE, **settings):
    return make_plan(topology(model, **settings), host, using or engine(), model, site)


def flag(instance, name):
    return instance.argv[instance.argv.index(f"--{name}") + 1] if f"--{name}" in instance.argv else None


def kv_config(instance):
    return json.loads(flag(instance, "kv-transfer-config"))


def model_folder(parent):
    """A tiny local model's config, so that a command needs no network."""
    folder = parent / "tiny model"
    folder.mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 2048}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 512, "vocab_size": 1000}))
    return folder
