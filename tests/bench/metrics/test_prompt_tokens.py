from dataclasses import replace
from types import SimpleNamespace

import pytest

from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.prompt_tokens import read_engines, tokens_since
from pdctl.bench.result import TokenSources
from tests.bench.scripted import MODEL, scripted


@pytest.fixture
def pair():
    with scripted(counts_tokens=True) as prefill, scripted(counts_tokens=True) as decode:
        prefill.tokens.update(local_compute=50)
        yield prefill, decode, BenchServer("", MODEL, deployment=SimpleNamespace(instances=[prefill, decode]))


def test_what_all_engines_counted_since_is_summed(pair):
    prefill, decode, server = pair
    before = read_engines(server)
    prefill.tokens.update(local_compute=100, local_cache_hit=30)
    decode.tokens.update(local_compute=1, external_kv_transfer=129)
    assert tokens_since(before, server) == TokenSources(cached=30, loaded=129, computed=101)


def test_a_restart_gives_no_figure_even_if_another_engine_makes_up_for_it(pair):
    prefill, decode, server = pair
    before = read_engines(server)
    prefill.tokens.clear()
    decode.tokens.update(local_compute=500)
    assert tokens_since(before, server) is None


def test_an_engine_that_cannot_be_asked_gives_no_figure(pair):
    prefill, decode, server = pair
    before = read_engines(server)
    prefill.tokens.update(local_compute=100)
    decode.counts_tokens = False
    assert tokens_since(before, server) is None


def test_a_plain_server_is_asked_itself_with_its_key():
    with scripted(counts_tokens=True, key="k") as script:
        server = BenchServer(script.url, MODEL, headers={"Authorization": "Bearer k"})
        before = read_engines(server)
        assert tokens_since(before, server) is None
        script.tokens.update(local_compute=7)
        assert tokens_since(before, server).computed == 7
        assert not read_engines(replace(server, headers={}))
