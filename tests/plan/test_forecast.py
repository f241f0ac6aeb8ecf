from dataclasses import replace

import pytest

from pdctl.engine.model import Attention
from pdctl.engine.model_config import guess_model, model_from_config
from pdctl.plan.forecast.estimate import estimate_speeds
from pdctl.plan.forecast.speed import EngineSpeed
from pdctl.plan.render.documents import as_json
from pdctl.plan.render.text import draw
from tests.plan.builders import SMOL, cards, engine, machine, plan

LLAMA = {
    **{"architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "intermediate_size": 14336},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
    **{"tie_word_embeddings": False, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192},
    "dtype": "bfloat16",
}
AVX2 = machine(cores=16, gib=256, flags=frozenset({"avx2"}))
AMX = machine(cores=43, gib=256, flags=frozenset({"avx2", "avx512f", "avx512_bf16", "amx_tile", "amx_bf16"}))


def compressed(bits, activations=None, **weights):
    group = {"weights": {"num_bits": bits, "type": "int", **weights}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


W8A8, GPTQ = compressed(8, {"num_bits": 8}), {"quant_method": "gptq", "bits": 4}
STATIC = compressed(8, {"num_bits": 8, "dynamic": False})
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def llama(quantization=None, **changes):
    return model_from_config("llama", {**LLAMA, "quantization_config": quantization, **changes})


def speed(model, weights="bfloat16", cores=41, **options):
    return EngineSpeed(estimate_speeds(AMX), model, "bfloat16", weights, 1, cores, **options)


def timed(host, **slower):
    """An engine whose measured kernels are the estimate's, with bfloat16's a multiple of float32's."""
    speeds = estimate_speeds(host)
    for dtype, times in slower.items():
        same = {
            name.replace("float32", dtype): cost for name, cost in speeds.costs.items() if "float32" in name
        }
        speeds.costs.update({name: (one * times, team * times) for name, (one, team) in same.items()})
    return engine("cpu", speeds=speeds)


def test_the_estimate_for_amx_is_near_intels_mlperf_entry():
    node = speed(llama(W8A8), "int8")
    assert node.prompt_rate(800) == pytest.approx(1800, rel=0.25)
    assert node.step_seconds(45, 864) == pytest.approx(0.078, rel=0.25)


def test_experts_cost_what_a_token_uses_until_a_batch_uses_them_all():
    dense, sparse = speed(llama()), speed(llama(num_local_experts=8, num_experts_per_tok=1))
    assert sparse.step_seconds(1, 100) == pytest.approx(dense.step_seconds(1, 100))
    assert sparse.step_seconds(32, 100) > 3 * dense.step_seconds(32, 100)
    assert sparse.prompt_rate(4000) == pytest.approx(dense.prompt_rate(4000), rel=0.1)


def test_a_window_bounds_the_cost_of_a_long_context():
    full, window = speed(llama()), speed(replace(llama(), attention=(Attention(32, 8, 128, window=1024),)))
    assert window.step_seconds(8, 50_000) == full.step_seconds(8, 1024) < full.step_seconds(8, 50_000) / 2
    assert window.prompt_seconds(1024) == full.prompt_seconds(1024)
    assert window.prompt_seconds(100, 9000) == pytest.approx(window.prompt_seconds(100, 2000))


def test_more_nodes_speed_up_a_large_model_but_not_the_python_of_a_small_one():
    gain = {
        model.name: speed(model).step_seconds(1, 100)
        / speed(model, cores=82, nodes=2, ranks=2).step_seconds(1, 100)
        for model in (llama(), SMOL)
    }
    assert gain["smol"] < 1 and 1.4 < gain["llama"] < 2


def test_the_plan_shows_its_forecast_and_says_that_it_is_an_estimate():
    made = plan(AMX, llama(), workload={"preset": "summary"})
    shown = as_json(made)["forecast"]
    assert shown["weight_bytes"] == 2 * llama().parameters
    assert (shown["prompt_tokens"], shown["answer_tokens"], shown["is_measured"]) == (800, 128, False)
    assert shown["prompt_tokens_per_second"] > 0 and shown["users"] > 1
    assert 0 < shown["token_gap_seconds"] < shown["full_batch_token_gap_seconds"]
    assert "estimated from the instruction set, AMX" in " ".join(draw(made, AMX))


def test_a_lone_request_has_its_peers_cores_only_with_lending():
    using = engine(libiomp="/venv/lib/libiomp5.so")
    lent, unlent = (plan(AMX, llama(), using=using, lending={"mode": m}).forecast for m in ("auto", "never"))
    assert lent.prompt_tokens_per_second > 1.8 * unlent.prompt_tokens_per_second
    assert lent.token_gap_seconds < unlent.token_gap_seconds
    assert lent.full_batch_token_gap_seconds == unlent.full_batch_token_gap_seconds


def test_a_full_batch_keeps_to_max_num_seqs():
    assert plan(AMX, decode={"args": {"max-num-seqs": 3}}).forecast.full_batch == 3


@pytest.mark.parametrize(
    ("host", "bfloat16", "chosen"),
    [(AVX2, 0.9, "float32"), (AVX2, 0.5, "bfloat16"), (AMX, 1.1, "bfloat16"), (AMX, 2, "float32")],
)
def test_only_a_clear_measurement_changes_the_dtype(host, bfloat16, chosen):
    made = plan(host, llama(), using=timed(host, bfloat16=bfloat16))
    assert made.dtype == chosen and made.forecast.is_measured


def test_a_measurement_overrules_neither_the_topology_nor_the_memory_nor_float16s_range():
    using = timed(AMX, bfloat16=2, float16=0.1)
    assert plan(AMX, llama(), using=using).dtype == "float32"
    assert plan(AMX, llama(), using=using, engine={"args": {"dtype": "bfloat16"}}).dtype == "bfloat16"
    assert plan(machine(cores=43, gib=56, flags=AMX.flags), llama(), using=using).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        (W8A8, "int8"),
        (STATIC, "static int8"),
        (GPTQ, "int4"),
        (compressed(4), "int4"),
        (compressed(4, {"num_bits": 8}), "W4A8"),
        ({"quant_method": "gptq", "bits": 8}, "W8A16"),
        ({"quant_method": "fp8"}, "fp8"),
        (BLOCK_FP8, "block fp8"),
        (compressed(8, type="float", strategy="channel"), "channel fp8"),
        ({"quant_method": "mxfp4"}, "fp4"),
    ],
)
def test_formats_are_told_apart(quantization, name):
    assert llama(quantization).weight_format == name


def test_a_slow_format_gets_a_warning_with_a_faster_one():
    (warning,) = plan(AVX2, llama(W8A8)).warnings
    assert warning.startswith("int8 weights are slow on this CPU; unquantized weights in float32")
    assert "times as fast: use the checkpoint that this one was made from" in warning
    assert not plan(AMX, llama(W8A8)).warnings


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (llama(GPTQ), "needs AVX-512"),
        (llama(BLOCK_FP8), "needs AMX"),
        (llama(W8A8, num_local_experts=2, num_experts_per_tok=1), "no kernel for int8 experts"),
    ],
)
def test_a_format_without_a_kernel_gets_a_warning_and_no_speeds(model, cause):
    made = plan(AVX2, model)
    assert any(cause in warning for warning in made.warnings)
    assert made.forecast.token_gap_seconds is None
    assert plan(AMX, model).forecast.token_gap_seconds


@pytest.mark.parametrize("host", [AVX2, AMX])
def test_fp8_with_a_scale_for_each_tensor_needs_a_later_vllm(host):
    old, new = (
        plan(host, llama({"quant_method": "fp8"}), using=engine(version=v)) for v in ("0.32.0", "0.34.0")
    )
    assert any("can't load fp8" in warning for warning in old.warnings)
    assert old.forecast.token_gap_seconds is None and new.forecast.token_gap_seconds


def test_a_workload_that_exceeds_the_context_gets_a_warning():
    def warnings(context):
        return plan(
            AMX, llama(), workload={"preset": "rag"}, engine={"args": {"max-model-len": context}}
        ).warnings

    assert "4,080 tokens" in warnings(4000)[0] and not warnings(4080)


def test_a_script_says_so_if_a_later_measurement_could_change_its_dtype():
    def warns(using, **settings):
        return any("`dtype: float32`" in text for text in plan(AVX2, using=using, **settings).unpinned)

    assert warns(engine("cpu")) and not warns(timed(AVX2))
    assert not warns(engine("cpu"), engine={"args": {"dtype": "float32"}})


def test_unquantized_weights_get_advice_but_no_warning():
    made = plan(AMX, llama())
    assert "llm-compressor" in made.forecast.advice and not made.warnings
    assert plan(AVX2, llama()).forecast.advice is None


def test_only_a_known_card_and_a_known_model_get_speeds():
    def on(name):
        devices = tuple(replace(card, name=name) for card in cards("cuda", 0, 0, gib=80))
        return plan(machine(devices=devices), llama()).forecast

    assert (
        on("NVIDIA H100 80GB HBM3").token_gap_seconds < on("NVIDIA A100-SXM4-80GB").token_gap_seconds < 0.02
    )
    assert (on("NVIDIA A1000").users, on("").basis) == (None, "pdctl has no figures for this NVIDIA GPU")
    assert plan(AMX, guess_model("some/model-1B")).forecast.prompt_tokens_per_second is None


def test_static_int8_scales_get_float32_where_nothing_else_is_usable():
    assert (plan(AVX2, llama(STATIC)).dtype, plan(AMX, llama(STATIC)).dtype) == ("float32", "bfloat16")
    (warning,) = plan(AVX2, llama(STATIC), engine={"args": {"dtype": "bfloat16"}}).warnings
    assert "only for `dtype: float32`" in warning
