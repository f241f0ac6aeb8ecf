from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from tests.plan.builders import SITE, machine, plan


def test_engines_count_up_from_a_given_port_and_the_others_keep_clear_of_it():
    roles = {"prefill": {"replicas": 2}, "decode": {"replicas": 2, "port": 8100, "side_port": 5600}}
    made = plan(machine(cores=16), transfer={"connector": "nixl"}, **roles)
    assert [(each.port, *each.side_ports) for each in made.instances] == [
        *((8102, 5602), (8103, 5603)),
        *((8100, 5600), (8101, 5601)),
    ]


@pytest.mark.parametrize(
    ("port", "fault"),
    [
        (9099, "9100, which is taken by `prefill.port`"),
        (8999, "9000, which is taken by `proxy.port`"),
        (7000, "another program"),
        (7100, "another deployment"),
        (65535, "65536, which does not exist"),
    ],
)
def test_a_given_port_is_never_passed_over(port, fault):
    site = replace(SITE, busy_ports=frozenset({7001}), neighbour_ports=frozenset({7100}))
    roles = {"prefill": {"port": 9100}, "decode": {"replicas": 2, "port": port}}
    with pytest.raises(BadInputError, match=fault):
        plan(machine(cores=16), site=site, proxy={"port": 9000}, **roles)
