from types import SimpleNamespace

import pytest

from pdctl.proxy.upstreams import backlog
from tests.proxy.request.test_prompt import prompt
from tests.proxy.routing.test_fair import share, ticket


class Prefill:
    """A backlog on a fake clock, measured at 1,000 tokens a second."""

    def __init__(self, clock):
        self.clock, self.backlog, self.share = clock, backlog.Backlog(), share()
        self.is_shared = False
        self.complete(self.offer(1000), 1)

    def offer(self, tokens, *, is_observed=True):
        job = backlog.PromptJob(
            prompt(prompt="a"), tokens, ticket(self.share, self.clock.now, self.is_shared)
        )
        if self.backlog.must_hold(job, self.clock.now):
            self.backlog.hold(job)
        else:
            self.backlog.start(job, self.clock.now)
            if not is_observed:
                self.backlog.lose_sight_of(job, self.clock.now)
        return job

    def complete(self, job, seconds):
        self.clock.now += seconds
        self.backlog.finish(job, is_timed=True)

    def held(self):
        return [job.tokens for job in self.backlog.held]


@pytest.fixture
def prefill(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(backlog, "monotonic", lambda: clock.now)
    return Prefill(clock)


async def test_long_prompts_wait_shortest_first_and_short_ones_pass(prefill):
    first = prefill.offer(3000)
    for tokens in (5000, 2000, 200, 4000):
        prefill.offer(tokens)
    assert prefill.held() == [5000, 2000, 4000]
    prefill.complete(first, 3)
    assert prefill.held() == [5000, 4000]


async def test_a_prompt_of_half_the_length_passes_too(prefill):
    for tokens in (8000, 4000, 3000, 1500):
        prefill.offer(tokens)
    assert prefill.held() == [3000]


async def test_the_next_prompt_is_sent_before_the_engine_runs_dry(prefill):
    prefill.offer(3000)
    second = prefill.offer(3000)
    prefill.backlog.sweep(prefill.clock.now + 2.4)
    assert not second.ticket.turn.done()
    prefill.backlog.sweep(prefill.clock.now + 2.6)
    assert second.ticket.turn.result()


async def test_a_fast_engine_gets_enough_to_fill_its_batches(prefill):
    prefill.backlog.forget_speed()
    prefill.complete(prefill.offer(100_000), 1)
    for _ in range(5):
        prefill.offer(20_000)
    assert prefill.backlog.tokens == 60_000


@pytest.mark.parametrize(("tokens", "seconds"), [(3000, 25), (100_000, 125)])
async def test_a_long_prompt_is_not_starved_by_a_stream_of_shorter_ones(prefill, tokens, seconds):
    running, long = prefill.offer(1000), prefill.offer(tokens)
    for _ in range(seconds):
        prefill.offer(100)  # never completed, so that the engine is always busy
        following = prefill.offer(1000)
        prefill.complete(running, 1)
        running = following
        if long.ticket.turn.done():
            break
    assert long.ticket.turn.done()
    assert long.ticket.turn.result()
    assert prefill.clock.now > 110


async def test_speed_is_not_taken_from_overtakers_tiny_prompts_or_failures(prefill):
    prefill.complete(prefill.offer(10), 5)
    failed = prefill.offer(1000)
    prefill.clock.now += 50
    prefill.backlog.finish(failed)
    long = prefill.offer(3000)
    prefill.complete(prefill.offer(300), 2)
    assert prefill.backlog.token_seconds == pytest.approx(0.001)
    prefill.complete(long, 1.3)
    assert prefill.backlog.token_seconds == pytest.approx(0.001)


async def test_an_unstreamed_prompt_leaves_the_backlog_by_the_estimate(prefill):
    now = prefill.clock.now
    prefill.offer(2000, is_observed=False)
    prefill.backlog.sweep(now + 1.9)
    assert prefill.backlog.tokens == 2000
    prefill.backlog.sweep(now + 2.1)
    assert prefill.backlog.tokens == 0


async def test_speed_is_not_taken_from_the_time_of_an_unstreamed_answer(prefill):
    prefill.backlog.forget_speed()
    answering = prefill.offer(10, is_observed=False)
    prefill.clock.now += 60
    prefill.complete(prefill.offer(300), 0.3)
    prefill.backlog.finish(answering)
    prefill.complete(prefill.offer(300), 0.3)
    assert prefill.backlog.token_seconds == pytest.approx(0.001)


@pytest.mark.parametrize(("seconds_alone", "first", "most"), [(5, 1000, 1200), (15, 1400, 2200)])
async def test_a_flood_gets_more_when_alone_and_no_more_of_an_engine_that_stalls(
    prefill, seconds_alone, first, most
):
    prefill.is_shared, prefill.share = True, share(prefill.share.clock)
    prefill.complete(prefill.offer(10), seconds_alone)
    for _ in range(100):
        prefill.offer(200)
    assert prefill.backlog.tokens == first
    prefill.backlog.sweep(prefill.clock.now + 4)
    assert prefill.backlog.tokens == most


async def test_among_several_clients_a_few_short_prompts_still_pass_their_own_long_one(prefill):
    prefill.is_shared = True
    for tokens in (8000, 8000, 300, 300, 300):
        prefill.offer(tokens)
    assert prefill.held() == [8000, 300]


async def test_metrics_show_when_unstreamed_prompts_have_begun(prefill):
    prefill.is_shared = True
    prefill.backlog.forget_speed()
    prefill.backlog.note_waiting(0)
    for _ in range(3):
        prefill.offer(1000, is_observed=False)
    prefill.clock.now += 4
    prefill.backlog.note_waiting(1)
    assert len(prefill.held()) == 2
    prefill.backlog.note_waiting(0)
    assert len(prefill.held()) == 1


async def test_nobody_waits_for_an_unstreamed_prompt_whose_end_will_not_show(prefill):
    prefill.is_shared = True
    for _ in range(20):
        prefill.offer(1000, is_observed=False)
    assert not prefill.held()


async def test_a_long_prompt_does_not_join_the_step_of_another_clients_short_one(prefill):
    prefill.is_shared = True
    first, _ = prefill.offer(3000), prefill.offer(3000)
    prefill.share = share(prefill.share.clock)
    short = prefill.offer(100)
    prefill.complete(first, 3)
    assert prefill.held() == [3000]
    prefill.complete(short, 0.1)
    assert not prefill.held()
