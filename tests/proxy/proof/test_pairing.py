from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.proxy.proof.pairing import DOUBT_SECONDS, PARTNERS, Pairing

INTERVAL = 300


class Engine:
    def __init__(self, role, deployment):
        self.role, self.deployment, self.draining = role, deployment, False


class Cluster:
    """Each canary takes a second."""

    def __init__(self, prefills=0, decodes=0):
        self.pairing, self.now, self.ran = Pairing(INTERVAL), 0, []
        self.works = lambda prefill, decode: True
        self.prefills, self.decodes = self.add("prefill", prefills), self.add("decode", decodes)

    def add(self, role, count, deployment="m"):
        engines = [Engine(role, deployment) for _ in range(count)]
        for engine in engines:
            self.pairing.add(engine)
        return engines

    def run(self, seconds):
        """Returns the canaries of that time."""
        before = len(self.ran)
        for _ in range(seconds):
            pairs = list(self.pairing.take_due(self.now))
            assert len({engine for pair in pairs for engine in pair}) == 2 * len(pairs)
            self.now += 1
            for pair in pairs:
                self.pairing.record(pair, self.now, has_passed=self.works(*pair))
                self.pairing.release(pair)
            self.ran += pairs
        return self.ran[before:]


def test_a_small_cluster_proves_every_pair_once():
    cluster = Cluster(3, PARTNERS)
    assert len(cluster.run(100)) == 3 * PARTNERS
    assert all(prefill.partners == set(cluster.decodes) for prefill in cluster.prefills)


@pytest.mark.parametrize(("prefills", "decodes"), [(50, 50), (20, 80), (90, 10)])
def test_a_hundred_engines_cost_a_few_canaries_each_and_share_the_traffic_evenly(prefills, decodes):
    cluster, most = Cluster(prefills, decodes), max(prefills, decodes)
    cluster.run(most // min(prefills, decodes))
    assert all(engine.partners for engine in cluster.pairing.members)
    cluster.run(100)
    assert PARTNERS * most <= len(cluster.ran) <= 1.05 * PARTNERS * most
    for engines in (cluster.prefills, cluster.decodes):
        counts = [len(engine.partners) for engine in engines]
        assert max(counts) <= 1.25 * min(counts)
    later = cluster.run(INTERVAL)
    assert len(later) <= 100 and len({engine for pair in later for engine in pair}) == 100


def test_a_restart_costs_only_that_engines_pairs():
    cluster = Cluster(50, 50)
    cluster.run(20)
    decode, before = cluster.decodes[0], cluster.decodes[0].partners
    cluster.pairing.remove(decode)
    assert not before and not any(decode in prefill.partners for prefill in cluster.prefills)
    cluster.pairing.add(decode)
    again = cluster.run(20)
    assert len(again) == PARTNERS and all(decode in pair for pair in again)


def test_prefills_that_join_many_decodes_each_get_a_fair_number():
    cluster = Cluster(8, 64)
    cluster.run(80)
    newcomers = cluster.add("prefill", 8)
    cluster.run(80)
    assert {len(prefill.partners) for prefill in newcomers} == {32}


def test_an_engine_that_breaks_loses_every_partner_and_wins_them_back():
    cluster = Cluster(4, 4)
    cluster.run(10)
    broken = cluster.decodes[0]
    cluster.works = lambda _, decode: decode is not broken
    cluster.run(INTERVAL + 10)
    assert cluster.pairing.has_failed_pair and not broken.partners
    assert all(prefill.partners == set(cluster.decodes[1:]) for prefill in cluster.prefills)
    cluster.works = lambda *_: True
    cluster.run(INTERVAL + 10)
    assert not cluster.pairing.has_failed_pair and broken.partners == set(cluster.prefills)


def test_where_nothing_works_the_retries_die_down():
    cluster = Cluster(20, 20)
    cluster.works = lambda *_: False
    cluster.run(2 * INTERVAL)
    assert 20 <= len(cluster.run(INTERVAL)) <= 40


def test_an_engine_with_no_partner_goes_on_to_other_peers():
    cluster = Cluster(1, 0)
    cluster.add("prefill", 11)
    decodes = cluster.add("decode", 12)
    cluster.works = lambda prefill, _: prefill is not cluster.prefills[0]
    cluster.run(20)
    (last, *_) = set(decodes) - cluster.pairing.members[cluster.prefills[0]].proofs.keys()
    cluster.works = lambda prefill, decode: prefill is not cluster.prefills[0] or decode is last
    cluster.run(5 * INTERVAL)
    assert cluster.prefills[0].partners == {last}


def test_steady_failed_loads_prompt_canaries_at_a_bounded_rate():
    cluster = Cluster(2, 1)
    cluster.run(2)
    for _ in range(2 * int(DOUBT_SECONDS) + 5):
        cluster.pairing.doubt(cluster.decodes[0])
        cluster.run(1)
    assert list(Counter(cluster.ran).values()) == [3, 3]


@given(st.lists(st.tuples(st.sampled_from(["prefill", "decode", "remove", "drain"]), st.integers(0, 99))))
def test_partners_have_passed_together_and_serve_one_model(steps):
    cluster = Cluster()
    for step, number in steps:
        members = list(cluster.pairing.members)
        if step in ("prefill", "decode"):
            cluster.add(step, 1, deployment="ab"[number % 2])[0].is_broken = number % 3 == 0
        elif members and step == "remove":
            cluster.pairing.remove(members[number % len(members)])
        elif members:
            members[number % len(members)].draining ^= True
        cluster.works = lambda *pair: not any(engine.is_broken for engine in pair)
        for prefill, decode in cluster.run(number % 3):
            assert prefill.deployment == decode.deployment and not (prefill.draining or decode.draining)
        for engine in cluster.pairing.members:
            for peer in engine.partners:
                assert engine in peer.partners and peer in cluster.pairing.members and not peer.is_broken
                assert (engine, peer) in cluster.ran or (peer, engine) in cluster.ran
