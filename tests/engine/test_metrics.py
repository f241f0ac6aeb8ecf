from pdctl.engine.metrics import EngineMetrics, parse_metrics


def test_engines_are_summed_and_longer_names_are_not_mistaken():
    text = """\
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0"} 1.0
vllm:num_requests_waiting{engine="1"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 1.0
"""
    assert parse_metrics(text) == EngineMetrics(waiting=3)


def test_a_read_that_nixl_declines_is_a_failed_load():
    text = "vllm:nixl_num_failed_transfers_total 1.0\nvllm:nixl_num_declined_expired_reads_total 2.0\n"
    assert parse_metrics(text).failed_loads == 3
