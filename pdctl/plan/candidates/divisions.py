"""The ways to divide a host between the roles unevenly, of which a workload picks one."""

from dataclasses import replace
from itertools import chain, groupby

from pdctl.plan.candidates.cores import Cores, domains, ordered
from pdctl.plan.candidates.result import Candidate
from pdctl.plan.candidates.role_cores import RoleCores
from pdctl.plan.inputs.result import Inputs

_ENOUGH_NODES = 4  # with as many, whole nodes give ratios fine enough, and none holds the weights twice
_EIGHTHS = (4, 5, 3, 6, 2, 7, 1)  # of a node, for prefill; coarse, so that a little noise changes nothing


def divisions(usual: Candidate) -> list[Inputs]:
    """Its inputs, once for each other division. The plainer come first."""
    inputs, shares = usual.inputs, usual.shares
    if isinstance(shares, RoleCores):
        return [replace(inputs, prefill_cores=part) for part in _of_cores(shares.open)]
    if shares is None or any(spec.devices for spec in inputs.roles.values()):
        return []
    return [replace(inputs, prefill_devices=n) for n in _counts(len({*shares["prefill"], *shares["decode"]}))]


def _counts(total: int) -> list[int]:
    return sorted(range(1, total), key=lambda taken: abs(2 * taken - total))


def _of_cores(cores: Cores) -> list[Cores]:
    """Prefill's part of ordered cores in each. Whole nodes come first, and the more even before the less."""
    runs = domains(cores)
    if len({core.kind for core in cores}) > 1:
        # A team waits for its slowest core, so the roles can only change places.
        return [tuple(core for core in cores if core.kind == "efficiency")]
    # Nodes taken from each socket in turn load the sockets alike, as in Intel's MLPerf entry.
    # Taken in a row, they leave more neighbours for tensor parallelism.
    sockets = [list(own) for _, own in groupby(runs, lambda run: run[0].socket)]
    turns = {run: place / len(own) for own in sockets for place, run in enumerate(own)}
    counts = _counts(len(runs))
    parts = [
        ordered(chain(*order[:n])) for order in (sorted(runs, key=turns.__getitem__), runs) for n in counts
    ]
    if len(runs) < _ENOUGH_NODES:
        parts += (tuple(core for run in runs for core in run[: round(len(run) * n / 8)]) for n in _EIGHTHS)
    return [part for part in dict.fromkeys(parts) if 0 < len(part) < len(cores)]
