import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from pdctl.engine.inspection import inspect_engine
from pdctl.plan.inputs.raw_connectors import KV_ROLES
from tests.plan.builders import QWEN_8B, cards, machine, plan
from tests.plan.families import LATENT, MAMBA2

OWN_FLAGS = {
    **{"served-model-name": ["a", "b"], "enforce-eager": False, "enable-prefix-caching": False},
    **{"max-model-len": "4k", "dtype": "half", "override-generation-config": {"temperature": 0.5}},
}


@pytest.mark.engine
def test_vllms_own_parser_takes_every_platforms_arguments(engine_python):
    engine = inspect_engine(engine_python)
    cpu = machine(sockets=2, nodes=2)
    plans = [
        plan(cpu, QWEN_8B),
        plan(cpu, unified={}),
        plan(cpu, LATENT),
        plan(cpu, MAMBA2),
        plan(machine(devices=cards("cuda", 0, 0)), prefill={"args": {"kv-offloading-size": 1}}),
        plan(cpu, transfer={"connector": "nixl"}, engine={"args": OWN_FLAGS}),
        plan(cpu, replace(QWEN_8B, assumed=True)),
        plan(machine(devices=cards("cuda", 0, gib=None)), oversubscribe=True),
        plan(machine(devices=cards("xpu", 0, 0)), transfer={"buffer": "device"}),
        plan(machine(devices=cards("xpu", 0, 0)), replace(QWEN_8B, has_state_layers=True)),
        *(plan(machine(devices=cards(kind, 0, 0)), QWEN_8B) for kind in ("xpu", "cuda", "rocm", "ascend")),
    ]
    instances = [instance for made in plans for instance in made.instances]
    lists = [i.argv[i.argv.index("-m") + 2 :] for i in instances]
    # Two that must fail show that the parser, and its check of the connector's config, really ran.
    wrong = [["--no-such-flag"], ["--kv-transfer-config", '{"kv_connector":"NixlConnector","kv_rank":0}']]
    env = {"VLLM_NO_USAGE_STATS": "1", "LD_LIBRARY_PATH": ":".join(engine.library_dirs)}
    done = subprocess.run(
        [engine_python, Path(__file__).with_name("parse_with_vllm.py")],
        input=json.dumps([*lists, *wrong]),
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = [
        [i.port, i.tensor_parallel, i.kv_cache_bytes or None, KV_ROLES.get(i.role)] for i in instances
    ]
    assert json.loads(done.stdout.splitlines()[-1]) == [*expected, None, None], done.stderr[-2000:]
