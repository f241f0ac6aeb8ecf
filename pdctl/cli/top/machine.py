"""The picture of the cores. A shape says all that its colour does."""

from collections import Counter, defaultdict
from itertools import groupby
from math import ceil

from pdctl.cli.top.cells import Line, length, text
from pdctl.cli.top.cores import CoreUse
from pdctl.cli.top.watcher import Snapshot

# Of the terminal's own palette, so that they suit a light one too.
COLOURS = {"prefill": "magenta", "decode": "cyan", "unified": "green"}
SHAPES = {"prefill": "■", "decode": "●", "unified": "◆"}
_LENT_SHAPES = {"prefill": "▲", "decode": "▼", "unified": "▲"}
_BRIGHT_LOAD = 0.5
_LABELS, _SHORT_LABELS = ("socket ", "node "), ("s", "n")
Cell = tuple[str, str]  # a shape and its style


class Machine:
    def __init__(self, snapshot: Snapshot) -> None:
        self._uses, engines = snapshot.cores, snapshot.status.instances
        self._roles = {each.name: each.role for each in engines}
        self._owners: defaultdict[int, set[str]] = defaultdict(set)  # by CPU, as planned
        for engine in engines:
            for cpu in engine.cpus:
                self._owners[cpu].add(engine.name)
        self.busy = Counter(use.user for use in self._uses if use.user is not None)  # cores, by engine
        self.borrowed = Counter(use.user for use in self._uses if self._is_lent(use))

    def lines(self, width: int, height: int, selected: str | None) -> list[Line]:
        """In the roomiest form that fits. In the end, one cell stands for several cores."""
        sockets = {use.core.socket for use in self._uses}
        nodes = defaultdict(list)
        for use in self._uses:
            socket = str(use.core.socket) if len(sockets) <= height else "*"  # a guest may have one a core
            nodes[socket, use.core.node].append((use.load, self._cell(use, selected)))
        largest = max(map(len, nodes.values()), default=1)
        forms = [(1, " ", _LABELS)] if 2 * largest <= width - 18 else []
        forms += [(1, "", _LABELS), *((size, "", _SHORT_LABELS) for size in range(1, largest + 1))]
        for per_cell, gap, labels in forms:
            rows = _flow(
                {place: _busiest(cells, per_cell) for place, cells in nodes.items()}, gap, labels, width
            )
            if len(rows) <= height:
                break
        return [self._title(width, per_cell), *rows[:height]]

    def _title(self, width: int, per_cell: int) -> Line:
        facts = f"{per_cell} a cell, " if per_cell > 1 else ""
        facts += f"{self.busy.total()} of {len(self._uses)} busy"
        facts += f", {self.borrowed.total()} lent" if self.borrowed else ""
        roles, legend = [role for role in COLOURS if role in self._roles.values()], []
        for role in roles:
            legend += [text(SHAPES[role], COLOURS[role]), text(f" {role}  ", "dim")]
        legend += [text(_LENT_SHAPES[role], COLOURS[role]) for role in roles]
        legend += [text(" lent  ", "dim"), text("×", "yellow"), text(" other", "dim")]
        return [
            text("Cores  ", "bold"),
            text(facts, "", max(width - 8 - length(legend), 12)),
            text(" "),
            *legend,
        ]

    def _owners_of(self, use: CoreUse) -> set[str]:
        return self._owners[use.core.cpus[0]].union(*(self._owners[cpu] for cpu in use.core.cpus[1:]))

    def _is_lent(self, use: CoreUse) -> bool:
        return bool(use.user and (owners := self._owners_of(use)) and use.user not in owners)

    def _cell(self, use: CoreUse, selected: str | None) -> Cell:
        if use.user is None:
            shape, style = "·", "dim"
        elif role := self._roles.get(use.user):
            shape = (_LENT_SHAPES if self._is_lent(use) else SHAPES)[role]
            style = COLOURS[role] + (" dim" if use.load < _BRIGHT_LOAD else "")
        else:
            shape, style = "×", "yellow"
        is_marked = selected and (use.user == selected or selected in self._owners_of(use))
        return shape, style + (" underline" if is_marked else "")


def _busiest(cells: list[tuple[float, Cell]], per_cell: int) -> list[Cell]:
    return [max(cells[at : at + per_cell])[1] for at in range(0, len(cells), per_cell)]


def _flow(
    nodes: dict[tuple[str, int], list[Cell]], gap: str, labels: tuple[str, str], width: int
) -> list[Line]:
    """A socket begins a row. Its nodes share rows where they fit, and a large one takes several."""
    rows: list[Line] = []
    socket_width = len(labels[0]) + max((len(socket) for socket, _ in nodes), default=1)
    node_width = len(labels[1]) + max((len(str(node)) for _, node in nodes), default=1) + 1
    most, last_socket = max((width - socket_width - node_width - 2) // (1 + len(gap)), 1), None
    for (socket, node), cells in nodes.items():
        size = ceil(len(cells) / ceil(len(cells) / most))  # so that its rows are equally long
        for at in range(0, len(cells), size):
            piece = [text("" if at else f"{labels[1]}{node}", "dim", node_width)]
            for (shape, style), run in groupby(cells[at : at + size]):
                piece.append(text((shape + gap) * len(list(run)), style))
            if socket != last_socket or at or length(rows[-1]) + 2 + length(piece) > width:
                rows.append([text("" if socket == last_socket else labels[0] + socket, "dim", socket_width)])
            rows[-1] += [text("  "), *piece]
            last_socket = socket
    return rows
