import socket

import pytest

from pdctl.runtime.system import ports


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_all_addresses_include_ipv4_as_they_do_for_the_proxy_alone():
    with ports.listen("::", 0) as listener:
        assert not listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
