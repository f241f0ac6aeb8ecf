import pytest

from pdctl.proxy.request.routes import CHAT
from pdctl.proxy.upstreams.cache import PrefixCache
from tests.proxy.request.test_prompt import prompt


def ids(start, count):
    return list(range(start, start + count))


def cache_of(block=16, capacity=100_000, is_enabled=True):
    cache = PrefixCache()
    cache.resize(block, capacity, is_enabled=is_enabled)
    return cache


@pytest.mark.parametrize(("block", "uncached"), [(16, 24), (128, 136)])
def test_a_follow_up_lacks_its_new_tokens_and_the_last_partial_block(block, uncached):
    cache = cache_of(block)
    cache.add(prompt(prompt=ids(0, 1000)), (1000, 150))
    assert cache.look_up(prompt(prompt=ids(0, 1160))) == (uncached, True)


def test_an_edited_history_is_held_up_to_the_edit():
    cache = cache_of()
    cache.add(prompt(prompt=ids(0, 1000)), (1000, 150))
    assert cache.look_up(prompt(prompt=ids(0, 650) + ids(5000, 510))) == (1160 - 640, False)


@pytest.mark.parametrize(("echoed", "is_held"), [(400, True), (40, False), (2000, False)])
def test_a_chats_answer_counts_only_if_it_comes_back_at_its_size(echoed, is_held):
    cache, asked = cache_of(), [{"role": "user", "content": "abc " * 1000}]
    cache.add(prompt(CHAT, messages=asked), (1008, 400))
    more = [{"role": "assistant", "content": "def " * echoed}, {"role": "tool", "content": "ghi " * 500}]
    uncached, _ = cache.look_up(prompt(CHAT, messages=asked + more))
    assert uncached == pytest.approx(500 if is_held else 500 + echoed, abs=30)


def test_conversations_that_differ_only_after_a_system_prompt_are_told_apart():
    cache = cache_of()
    for user in range(10):
        cache.add(prompt(prompt=ids(0, 640) + [9000 + user] * 10), (650, 100))
    assert cache.look_up(prompt(prompt=ids(0, 640) + [9003] * 120)) == (24, True)
    assert cache.look_up(prompt(prompt=ids(0, 640) + [9999] * 120)) == (120, False)


def test_belief_is_bounded_by_capacity_and_keeps_what_is_used():
    cache = cache_of(capacity=4096)
    prompts = [prompt(prompt=ids(1000 * number, 641)) for number in range(20)]
    for each in prompts:
        cache.add(each)
        cache.add(prompts[0])
    held = [641 - cache.look_up(each)[0] for each in prompts]
    assert (held[0], held[1], held[-1]) == (640, 0, 640)
    assert 3000 < sum(held) <= 4096


def test_long_answers_take_room_too():
    cache, old = cache_of(capacity=4096), prompt(prompt=ids(0, 641))
    cache.add(old)
    cache.add(prompt(prompt=ids(1000, 100)), (100, 4000))
    assert cache.look_up(old)[0] == 641


def test_a_streamed_conversation_takes_its_room_only_once():
    cache, old = cache_of(capacity=8192), prompt(prompt=ids(50_000, 641))
    cache.add(old)
    for length in range(100, 6000, 1010):
        turn = prompt(prompt=ids(0, length))
        cache.add(turn)  # at its first token
        cache.add(turn, (length, 1000))
    assert cache.look_up(old)[0] == 1


def test_an_engine_without_prefix_caching_holds_nothing():
    cache = cache_of(is_enabled=False)
    cache.add(prompt(prompt=ids(0, 1000)), (1000, 150))
    assert cache.look_up(prompt(prompt=ids(0, 1160))) == (1160, False)


def test_a_prompt_that_is_sent_again_and_again_displaces_no_other_conversation():
    cache = cache_of()
    for user in (1, *[2] * 100):
        cache.add(prompt(prompt=ids(0, 640) + [9000 + user] * 10), (650, 100))
    assert cache.look_up(prompt(prompt=ids(0, 640) + [9001] * 120)) == (24, True)
