"""python -m benchmarks.split --python ENGINE: the split beside its rivals, as tables and a picture.

Set-ups, which take turns on the same cores:
  lending, never  the split as pdctl plans it, and with `lending.mode: never`
  paced           the split with `lending.token_gap` at the median gap of `small`; only in `gaps` and `rate`
  one, small      one engine on all the cores, and that engine with steps of --step-tokens
  replicas        two engines with steps of half that size; only in `rate`

Rows:
  prompt, stream  the first token of a lone prompt of 1,500 tokens, and a lone stream's token gap
  chats, burst    the time for eight short chats at once, and for four prompts of 600 tokens
  gaps            two streams' gaps while a prompt of 1,500 arrives, and its first token
  rate            the highest rate at which 90% meet their targets, on chats mixed with prompts of 1,000
  transfer, nixl  the KV transfer's speed beside memcpy, and beside NIXL
  recipe          a long prompt's first token, beside NIXL with `taskset` and vLLM's toy proxy
  idle, start, commands
                  idle CPU, the time to start, and the time of `pdctl --help` and `pdctl status`

The rows after `rate` start their set-ups again in each round, which takes minutes.

In `rate`, the better of `lending` and `paced` meets the better of `small` and `replicas`. The first-token
target is twice the `prompt` figure of `one`, and the gap target is 1.5 times the longest gap of `small`.
For a rate that a set-up can sustain, pass --rows rate --requests 100 --minutes 60.

Each figure is saved at once in results/split-DATE, where tables.md holds the tables.
"""

import argparse
import shutil
import signal
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from time import monotonic

from benchmarks.proxy.contenders import PEERS
from benchmarks.split import lineup, overheads, rate
from benchmarks.split.lineup import Lineup
from benchmarks.split.picture import draw
from benchmarks.split.report import render
from benchmarks.split.results import FILE, LENDING, NEVER, ONE, PACED, REPLICAS, SMALL, Journal, Results
from benchmarks.split.setups import Rig
from pdctl.bench.experiments.run import describe_machine
from pdctl.bench.metrics.slo import parse_targets
from pdctl.engine.inspection import inspect_engine
from pdctl.errors import PdctlError

ROOT = Path(__file__).parents[2]
GOAL_ROWS = (*lineup.ROWS, rate.ROW)
SETUPS = (LENDING, NEVER, PACED, ONE, SMALL, REPLICAS)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--python", type=Path, help="the engine's")
    add("--model")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for every set-up")
    add("--rows", nargs="+", choices=(*GOAL_ROWS, *overheads.ROWS), default=GOAL_ROWS, help="the first six")
    add("--setups", nargs="+", choices=SETUPS, default=SETUPS, help="all")
    add("--rounds", type=int, default=3, help="turns of each set-up in each row (3)")
    add("--minutes", type=float, default=20, help="`rate` searches until the run has lasted so long (20)")
    add("--requests", type=int, default=20, help="in each step of `rate` (20)")
    add("--goodput", nargs="+", default=[], metavar="METRIC:MS", help="for `rate`, over the derived ones")
    add("--step-tokens", type=int, default=64, help="of the engine with small steps (64)")
    add("--out", type=Path, help="a new folder for the results (results/split-DATE)")
    add("--picture", type=Path, default=ROOT / "docs/token-gaps.png", help="gets a copy of the picture")
    add("--redraw", type=Path, metavar="FOLDER", help="measure nothing; write its tables and picture again")
    add("--peers", type=Path, default=PEERS, help="where the toy proxy goes")
    arguments = parser.parse_args(argv)
    if not (arguments.python or arguments.redraw):
        parser.error("give --python, or --redraw")
    if min(arguments.rounds, arguments.requests - 9, arguments.step_tokens - 1) < 1:
        parser.error("the least are --rounds 1, --requests 10 and --step-tokens 2")
    chosen = set(arguments.setups)
    if SMALL not in chosen and (PACED in chosen or chosen == {REPLICAS}):
        parser.error(f"`{PACED}` and `{REPLICAS}` go by the figures of `{SMALL}`: add it to --setups")
    if rate.ROW in arguments.rows and not {ONE, SMALL} <= chosen:
        parser.error(f"`{rate.ROW}` takes its targets from `{ONE}` and `{SMALL}`: add them to --setups")
    if arguments.out and (arguments.out / FILE).exists():
        parser.error(f"{arguments.out} holds an earlier run: name another folder")
    return arguments


def write_report(results: Results, folder: Path) -> Path | None:
    """Returns the picture, if there is one."""
    (folder / "tables.md").write_text(render(results), encoding="utf-8")
    picture = folder / "token-gaps.png"
    return picture if draw(results, picture) else None


def measure(rig: Rig, journal: Journal, arguments: argparse.Namespace) -> None:
    deadline, rows = monotonic() + 60 * arguments.minutes, arguments.rows
    targets = parse_targets(arguments.goodput)
    rounds, has_gaps = arguments.rounds, lineup.GAPS in rows
    loads = [row for row in lineup.PROBES if row in rows]
    standing = Lineup(rig, journal, arguments.setups)
    try:
        # Three splits at once would take too much memory, so the paced one replaces the one that never lends.
        if loads or has_gaps:
            standing.keep_only([LENDING, NEVER, ONE, SMALL])
            standing.measure_background()
            standing.measure_rounds(loads, [LENDING, ONE, SMALL, NEVER], rounds)
            standing.measure_rounds([lineup.GAPS], [NEVER], rounds if has_gaps else 0)
            write_report(journal.results, journal.folder)
        if has_gaps or rate.ROW in rows:
            standing.keep_only([LENDING, ONE, SMALL])
            standing.choose_token_gap()
            standing.keep_only([LENDING, PACED, ONE, SMALL])
            standing.measure_rounds([lineup.GAPS], [LENDING, SMALL, PACED, ONE], rounds if has_gaps else 0)
            write_report(journal.results, journal.folder)
        if rate.ROW in rows:
            rate.measure_rates(standing, arguments.requests, deadline, targets)
    finally:
        standing.keep_only([])
    if set(rows) & set(overheads.ROWS):
        section = overheads.Overheads(rig, journal, rows, arguments.peers)
        for _ in range(arguments.rounds):
            section.round()


def run(arguments: argparse.Namespace) -> Journal:
    """Whatever ends it early is one more fault in the results."""
    rig = Rig(str(arguments.python.absolute()), arguments.model or None, arguments.set)
    plan, version = rig.plan(), inspect_engine(rig.python).version
    conditions = [
        describe_machine(),
        f"vLLM {version}",
        f"{plan.served_model} in {plan.dtype}",
        *arguments.set,
    ]
    folder = (arguments.out or ROOT / f"results/split-{datetime.now():%Y%m%d-%H%M%S}").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder, Results(conditions="; ".join(conditions), step_tokens=arguments.step_tokens))
    journal.note(f"the results go to {folder}")
    try:
        measure(rig, journal, arguments)
    except KeyboardInterrupt:
        journal.fault("the run was interrupted")
    except PdctlError as error:
        journal.fault(f"the run ended early: {error.message}")
    return journal


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    if folder := arguments.redraw:
        results = Results.model_validate_json((folder / FILE).read_bytes())
    else:
        journal = run(arguments)
        folder, results = journal.folder, journal.results
    if picture := write_report(results, folder):
        shutil.copyfile(picture, arguments.picture)
    print(render(results), end="")
    return 1 if results.faults else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.exit(main())
