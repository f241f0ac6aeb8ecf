import signal

import pytest

from tests.real.pairs import AT_ONCE, LENGTHS, assert_split_answers_equal

pytestmark = pytest.mark.engine


def test_nixl_answers_equal_a_lone_engines_and_ctrl_c_leaves_nothing(lone_answers, stage):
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
        assert_split_answers_equal(pair, lone_answers, AT_ONCE, at_once=True, cache_salt="shared")
        assert_split_answers_equal(pair, lone_answers, LENGTHS, at_once=False, cache_salt="shared")
        pair.assert_pinned()
    finally:
        up.send_signal(signal.SIGINT)
        up.wait(120)
    assert up.returncode == 0, pair.output.read_text()
    assert pair.leftovers() == []
