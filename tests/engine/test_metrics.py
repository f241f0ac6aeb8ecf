import pytest

from pdctl.engine.metrics import EngineMetrics, parse_metrics


def test_engines_are_summed_and_longer_names_are_not_mistaken():
    text = """\
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0"} 1.0
vllm:num_requests_waiting{engine="1"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
"""
    ranks = (EngineMetrics(waiting=1), EngineMetrics(waiting=2))
    assert parse_metrics(text) == EngineMetrics(waiting=3, ranks=2, by_rank=ranks)


def test_a_read_that_nixl_declines_is_a_failed_load():
    text = "vllm:nixl_num_failed_transfers_total 1.0\nvllm:nixl_num_declined_expired_reads_total 2.0\n"
    assert parse_metrics(text).failed_loads == 3


def per_rank(name, *values, labels=""):
    return "".join(f'vllm:{name}{{engine="{rank}"{labels}}} {value}\n' for rank, value in enumerate(values))


def test_cache_use_is_a_share_of_all_ranks_caches():
    assert parse_metrics(per_rank("kv_cache_usage_perc", 1.0, 0.5)).kv_use == 0.75


@pytest.mark.parametrize(("tokens", "capacity"), [("None", 1280), ("1000", 1000)])
def test_vllm_gives_one_ranks_tokens_but_all_ranks_blocks(tokens, capacity):
    labels = f',block_size="128",kv_cache_size_tokens="{tokens}",num_gpu_blocks="20"'
    text = per_rank("cache_config_info", 1, 1, labels=labels)
    assert (parse_metrics(text).kv_capacity, parse_metrics(text).block_tokens) == (2 * capacity, 128)
    assert parse_metrics(text).by_rank[1].kv_capacity == capacity


def test_what_cannot_be_used_is_skipped():
    text = """\
vllm:kv_cache_usage_perc NaN
vllm:num_requests_running many
vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0
vllm:prompt_tokens_by_source_total{model_name="a } b",source="local_compute"} 2.0
vllm:prompt_tokens_by_source_total{source="elsewhere"} 3.0
"""
    assert parse_metrics(text) == EngineMetrics(computed_tokens=2)
    assert parse_metrics("<html>no such page</html>") == EngineMetrics()


@pytest.mark.parametrize(
    ("steps", "running", "is_progress"),
    [((1, 1), (1, 1), True), ((1, 0), (1, 0), True), ((1, 0), (1, 1), False), ((0, 0), (0, 0), False)],
)
def test_progress_needs_every_rank_that_has_work(steps, running, is_progress):
    earlier = parse_metrics(per_rank("iteration_tokens_total_count", 0, 0))
    text = per_rank("iteration_tokens_total_count", *steps) + per_rank("num_requests_running", *running)
    assert parse_metrics(text).has_progressed_since(earlier) == is_progress
