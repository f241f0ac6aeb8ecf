"""A Candidate in; Placed out."""

from pdctl.plan.candidates.result import Candidate
from pdctl.plan.candidates.role_cores import RoleCores
from pdctl.plan.placement.devices import place_on_devices
from pdctl.plan.placement.ranks import place_on_cores
from pdctl.plan.placement.result import Placed


def place(candidate: Candidate) -> Placed:
    shares, host, notes = candidate.shares, candidate.inputs.host, candidate.notes.copy()
    if shares is None or host is None:
        return Placed(candidate, (), (), notes)
    if isinstance(shares, RoleCores):
        by_role = (
            place_on_cores(candidate, host, role, cores, notes) for role, cores in shares.roles.items()
        )
        return Placed(candidate, tuple(each for own in by_role for each in own), shares.proxy, notes)
    placements, proxy = place_on_devices(candidate.inputs, host, shares, candidate.shapes, notes)
    return Placed(candidate, tuple(placements), proxy, notes)
