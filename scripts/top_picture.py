"""Save a frame of `pdctl top` as an SVG picture. Run it while the deployment has traffic."""

import argparse
import io
import re
from pathlib import Path

from rich.console import Console
from rich.segment import SegmentLines
from rich.terminal_theme import TerminalTheme

from pdctl.cli.top.frame import draw
from pdctl.cli.top.machine import Machine
from pdctl.cli.top.watcher import Snapshot, Watcher
from pdctl.runtime import client

COLOURS = ("1b1e26", "f2777a", "8fce8f", "e8c476", "7aa7f0", "d29bf0", "6fcfdc", "d5d9e2")
PALETTE = [tuple(bytes.fromhex(colour)) for colour in COLOURS]


def picture(snapshot: Snapshot, width: int, height: int) -> str:
    console = Console(file=io.StringIO(), width=width, record=True)
    console.print(SegmentLines(draw(snapshot, width, height), new_lines=True))
    svg = console.export_svg(title="pdctl top", theme=TerminalTheme(PALETTE[0], PALETTE[7], PALETTE))
    # Rich links to a font on the web, which a picture in a page may not load.
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    return svg.replace("Fira Code", "Menlo, Consolas, DejaVu Sans Mono")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--name", help="the deployment")
    parser.add_argument("--seconds", type=int, default=20, help="how long to watch")
    parser.add_argument("--size", type=int, nargs=2, default=(118, 24), metavar=("COLUMNS", "ROWS"))
    arguments = parser.parse_args()
    watcher = Watcher(client.find_running(arguments.name))
    frames = [watcher.look_for(2) for _ in range(max(arguments.seconds // 2, 1))]
    # The last one with a lent core, if there is any.
    chosen = max(reversed(frames), key=lambda frame: bool(Machine(frame).borrowed))
    arguments.file.write_text(picture(chosen, *arguments.size), encoding="utf-8")


if __name__ == "__main__":
    main()
