import pytest

from pdctl.errors import BadInputError
from tests.plan.builders import machine, plan

HOST = machine()


def test_the_topologys_flags_reach_argv_as_they_are():
    args = {"dtype": "float", "max-model-len": "4K", "served-model-name": ["a b", "c"], "revision": "-x; y"}
    made = plan(HOST, engine={"args": args})
    assert (made.dtype, made.max_model_len, made.served_model) == ("float32", 4096, "a b")
    argv = made.instances[0].argv
    assert argv[argv.index("--served-model-name") + 1 :][:2] == ("a b", "c")
    assert "--revision=-x; y" in argv


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"engine": {"args": {"port": 1}}}, "proxy.port"),
        ({"engine": {"args": {"kv-cache-memory": "2G"}}}, "kv_cache"),
        ({"decode": {"args": {"kv-transfer-config.kv_role": "x"}}}, "transfer.connector"),
        ({"decode": {"args": {"tensor-parallel-size": 2}}}, "tensor_parallel"),
        ({"decode": {"args": {"dtype": "float32"}}}, "engine.args"),
        ({"engine": {"args": {"dtype": "int3"}}}, "bfloat16"),
        ({"engine": {"args": {"max-model-len": "long"}}}, "4096"),
        ({"engine": {"env": {"VLLM_CPU_KVCACHE_SPACE": "40"}}}, "kv_cache"),
        ({"transfer": {"connector": "mooncake"}}, "auto"),
    ],
)
def test_settings_that_would_defeat_the_plan_are_refused(settings, fix):
    with pytest.raises(BadInputError) as error:
        plan(HOST, **settings)
    assert fix in error.value.fix
