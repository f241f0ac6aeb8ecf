def test_a_scripts_settings_load_as_the_keys_that_mean_the_same(load):
    script = """
model: m
engine: {args: {-tp: 2}, env: {UCX_TLS: "cuda_ipc,tcp"}}
prefill: {env: {CUDA_VISIBLE_DEVICES: "0,1"}, args: {--kv-cache-memory-bytes: 1G}}
decode: {devices: 2-3, env: {CUDA_VISIBLE_DEVICES: "2,3"}}
transfer: {connector: '{"kv_connector": "NixlConnector", "a": 1}'}
"""
    keys = """
model: m
prefill: {devices: 0-1, tensor_parallel: 2, kv_cache: 1GiB}
decode: {devices: 2-3, tensor_parallel: 2}
transfer: {ucx_tls: "cuda_ipc,tcp", connector: {kv_connector: NixlConnector, a: 1}}
"""
    assert load(script).model_dump() == load(keys).model_dump()


def test_one_that_contradicts_its_key_or_has_none_is_kept_for_the_planner(load):
    loaded = load(
        "model: m\ndecode: {socket: 1, tensor_parallel: 1, args: {tp: 2}, env: {ZE_AFFINITY_MASK: 0}}"
    )
    assert (loaded.decode.tensor_parallel, loaded.decode.args) == (1, {"tensor-parallel-size": 2})
    assert (loaded.decode.devices, loaded.decode.env) == (None, {"ZE_AFFINITY_MASK": "0"})
