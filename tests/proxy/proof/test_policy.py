from copy import deepcopy
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.errors import PdctlError
from pdctl.proxy.proof.policy import PARTNERS, ProofPolicy
from pdctl.proxy.proof.prover import FIRST_RETRY_SECONDS, RECHECK_SECONDS

INTERVAL = 300


class Engine:
    def __init__(self, cluster, role, group):
        self.cluster, self.role, self.group = cluster, role, group

    @property
    def partners(self):
        return self.cluster.policy.partners(self)


class Cluster:
    """Each canary takes a second."""

    def __init__(self, prefills=0, decodes=0, limit=PARTNERS):
        self.policy = ProofPolicy(RECHECK_SECONDS, limit, INTERVAL, FIRST_RETRY_SECONDS)
        self.now, self.ran, self.engines, self.busy = 0, [], [], set()
        self.works = lambda prefill, decode: True
        self.prefills, self.decodes = self.add("prefill", prefills), self.add("decode", decodes)

    @property
    def has_failed_pair(self):
        return any(map(self.policy.failures, self.engines))

    def add(self, role, count, group="m"):
        engines = [Engine(self, role, group) for _ in range(count)]
        for engine in engines:
            self.policy.add(engine, role, group)
        self.engines += engines
        return engines

    def remove(self, engine):
        self.engines.remove(engine)
        self.policy.remove(engine)

    def run(self, seconds):
        """Returns the canaries of that time."""
        before = len(self.ran)
        for _ in range(seconds):
            pairs = [(each.prefill, each.decode) for each in self.policy.due(self.now, self.busy)]
            assert len({engine for pair in pairs for engine in pair} - self.busy) == 2 * len(pairs)
            self.now += 1
            for pair in pairs:
                self.policy.record(*pair, None if self.works(*pair) else PdctlError("it broke"), self.now)
            self.ran += pairs
        return self.ran[before:]


def test_within_the_limit_every_pair_is_proven_once_and_no_engine_waits_needlessly():
    cluster = Cluster(20, 20, limit=20)
    assert len(set(cluster.run(30))) == 400 and not cluster.run(100)
    assert all(map(cluster.policy.is_tried, cluster.engines))


def test_a_copy_changes_alone():
    policy = ProofPolicy(10)
    for engine, role in enumerate(["prefill", "decode", "decode"]):
        policy.add(engine, role)
    policy.record(0, 1, None, 0)
    before, copied = deepcopy(policy), policy.copy()
    copied.record(0, 2, None, 1)
    copied.recheck(0)
    assert copied.due(2, ()) and copied.partners(0) == {1, 2}
    copied.remove(1)
    assert policy == before


def test_a_small_cluster_proves_every_pair_once():
    cluster = Cluster(3, PARTNERS)
    assert len(cluster.run(100)) == 3 * PARTNERS
    assert all(prefill.partners == set(cluster.decodes) for prefill in cluster.prefills)


@pytest.mark.parametrize(("prefills", "decodes"), [(50, 50), (20, 80), (90, 10)])
def test_a_hundred_engines_cost_a_few_canaries_each_and_share_the_traffic_evenly(prefills, decodes):
    cluster, most = Cluster(prefills, decodes), max(prefills, decodes)
    cluster.run(most // min(prefills, decodes))
    assert all(engine.partners for engine in cluster.engines)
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
    decode = cluster.decodes[0]
    cluster.remove(decode)
    assert not any(decode in prefill.partners for prefill in cluster.prefills)
    cluster.policy.add(decode, "decode", "m")
    assert not decode.partners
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
    assert cluster.has_failed_pair and not broken.partners
    assert all(prefill.partners == set(cluster.decodes[1:]) for prefill in cluster.prefills)
    cluster.works = lambda *_: True
    cluster.run(INTERVAL + 10)
    assert not cluster.has_failed_pair and broken.partners == set(cluster.prefills)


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
    (last, *_) = set(decodes) - cluster.policy.failures(cluster.prefills[0]).keys()
    cluster.works = lambda prefill, decode: prefill is not cluster.prefills[0] or decode is last
    cluster.run(5 * INTERVAL)
    assert cluster.prefills[0].partners == {last}


def test_steady_failed_loads_prompt_canaries_at_a_bounded_rate():
    cluster = Cluster(2, 1)
    cluster.run(2)
    times = {prefill: [] for prefill in cluster.prefills}
    for _ in range(3 * int(RECHECK_SECONDS)):
        cluster.policy.recheck(cluster.decodes[0])
        for prefill, _ in cluster.run(1):
            times[prefill].append(cluster.now)
    for each in times.values():
        assert len(each) == 3 and min(later - earlier for earlier, later in pairwise(each)) >= RECHECK_SECONDS


STEPS = st.tuples(st.sampled_from(["prefill", "decode", "remove", "busy", "recheck"]), st.integers(0, 99))


@given(st.lists(STEPS), st.sampled_from([1, PARTNERS, 1000]))
def test_partners_have_passed_together_and_serve_one_model_and_none_is_forgotten(steps, limit):
    cluster = Cluster(limit=limit)
    cluster.works = lambda *pair: not any(engine.is_broken for engine in pair)
    for step, number in steps:
        if step in ("prefill", "decode"):
            cluster.add(step, 1, group="ab"[number % 2])[0].is_broken = number % 3 == 0
        elif cluster.engines:
            engine = cluster.engines[number % len(cluster.engines)]
            if step == "busy":
                cluster.busy ^= {engine}
            else:
                (cluster.remove if step == "remove" else cluster.policy.recheck)(engine)
        for prefill, decode in cluster.run(number % 3):
            assert (prefill.role, decode.role, prefill.group) == ("prefill", "decode", decode.group)
        for engine in cluster.engines:
            for peer in engine.partners:
                assert engine in peer.partners and peer in cluster.engines and not peer.is_broken
                assert (engine, peer) in cluster.ran or (peer, engine) in cluster.ran
    cluster.busy = set()
    cluster.run(100)
    assert all(map(cluster.policy.is_tried, cluster.engines))
    assert not any(map(cluster.policy.is_rechecking, cluster.engines))
