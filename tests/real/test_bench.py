import json

import pytest

from tests.bench.vllm_bench import vllm_bench_serve

pytestmark = pytest.mark.engine

FLAGS = ["--random-input-len", 200, "--random-output-len", 8, "--num-prompts", 5, "--request-rate", 1]
FLAGS += ["--goodput", "ttft:600000", "tpot:60000"]
COUNTS = ("completed", "failed", "total_output_tokens", "num_prompts", "request_rate")


def bench(pair, *args):
    result = pair.pdctl("bench", *args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.long
def test_both_tools_run_clean_against_the_proxy_and_agree(tmpfs_pair, engine_python, tmp_path):
    ours = bench(tmpfs_pair, tmpfs_pair.name, *FLAGS)
    theirs = vllm_bench_serve(engine_python, tmpfs_pair.url, tmpfs_pair.model, FLAGS, tmp_path)

    assert [ours[key] for key in COUNTS] == [theirs[key] for key in COUNTS] == [5, 0, 40, 5, 1]
    assert theirs.keys() <= ours.keys()
    assert ours["total_input_tokens"] == 1000
    # vLLM sends text, which does not always come back as the tokens that it was made from.
    assert theirs["total_input_tokens"] == pytest.approx(1000, rel=0.05)
    assert ours["attainment"] == 1

    parts = ours["breakdown"]
    assert parts["split_share"] == 1
    assert parts["transfer_ms"] == 0 < parts["prefill_ms"]  # each answer began with prefill's token
    total = sum(parts[f"{stage}_ms"] for stage in ("queue", "prefill", "transfer", "decode"))
    assert total <= ours["mean_ttft_ms"]  # the proxy's clock starts later and stops sooner


def test_hand_overs_grow_with_the_prompt(tmpfs_pair):
    report = bench(tmpfs_pair, "kv", tmpfs_pair.name, "--tokens", 256, "--tokens", 1024, "--repeats", 1)

    small, large = report["handovers"]
    assert (small["connector"], small["tokens"], large["tokens"]) == ("tmpfs", 256, 1024)
    assert large["bytes"] >= 3 * small["bytes"] > 0
    assert large["bytes_per_second"] > 0 < large["memcpy_bytes_per_second"]
