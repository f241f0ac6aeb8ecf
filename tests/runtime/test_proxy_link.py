import socket

import pytest

from pdctl.runtime import ports
from pdctl.runtime.proxy_link import proxy_settings
from pdctl.topology.load import load_topology


@pytest.mark.parametrize(
    ("overrides", "active"),
    [
        ([], 256),
        (["decode.args.max-num-seqs=8"], 8),
        (["engine.args.max-num-seqs=8"], 8),
        (["prefill.args.max-num-seqs=8"], 256),
        (["decode.args.max-num-seqs=512"], 256),
        (["decode.args.max-num-seqs=8", "proxy.max_active=256"], 256),
    ],
)
def test_no_more_requests_are_handed_over_than_decode_runs(overrides, active):
    assert proxy_settings(load_topology(None, "org/model", overrides)).max_active == active


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_all_addresses_include_ipv4_as_they_do_for_the_proxy_alone():
    with ports.listen("::", 0) as listener:
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
