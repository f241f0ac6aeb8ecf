from pdctl.proxy.upstreams.usage import Usage


def test_a_hold_is_released_once():
    usage = Usage()
    request, lease, _ = usage.hold("request", 100), usage.hold("lease"), usage.hold("request", 10)
    assert (usage.requests, usage.leases, usage.holds, usage.kv_tokens) == (2, 1, 3, 110)
    for hold in (request, lease) * 2:
        hold.release()
    assert (usage.requests, usage.leases, usage.kv_tokens, usage.finished) == (1, 0, 10, 1)
