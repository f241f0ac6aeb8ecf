import signal

import pytest

from tests.real.pairs import AT_ONCE, assert_split_answers_equal

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("longest", [1000, pytest.param(2500, marks=pytest.mark.long)])
def test_nixl_answers_equal_a_lone_engines_and_ctrl_c_leaves_nothing(lone_answers, stage, longest):
    lengths = [length for length in AT_ONCE if length <= longest]
    pair = stage.fresh(
        {"transfer": {"connector": "nixl"}, "decode": {"args": {"enable-prefix-caching": False}}}
    )
    up = pair.foreground()
    try:
        pair.wait_until("ready", 600)
        transfer = pair.status()["transfer"]
        assert (transfer["connector"], transfer["verified"]) == ("nixl", True)
        pair.assert_pinned()
        # Prefill has the second round's prompts in its cache. Decode has no cache, and loads them whole.
        for at_once in (True, False):
            assert_split_answers_equal(pair, lone_answers, lengths, at_once=at_once, cache_salt="shared")
        pair.assert_pinned()
    finally:
        up.send_signal(signal.SIGINT)
        up.wait(120)
    assert up.returncode == 0, pair.output.read_text()
    assert pair.leftovers() == []
