"""python -m benchmarks.split --python ENGINE: the split beside its rivals, as tables and a picture.

The set-ups take short turns on the same cores. Lengths follow the speed of one engine on all of them.
The split has pdctl's defaults. Its rivals are compiled, which needs g++, unless --set names enforce-eager.

Rows:
  rate            the sustained rate with 90% on target, on chats mixed with long prompts, beside the better
                  of one engine and replicas, each with its best steps
  gaps            a long prompt beside four streams, against one engine whose steps give the same p95 gap,
                  and one with 256-token steps
  prompt, stream  a lone prompt's first token and a lone stream's token gap, beside one engine
  chats, burst    the time for eight chats at once and for four prompts, beside one engine
  follow-up       a stream's longest gap beside a follow-up turn, against its median
  speculation     an answer that copies from its prompt, and prose, against no speculation
  forecast        the speeds that `plan` forecasts, against the measured ones, for both models

Only if named, since they start their set-ups again in each round:
  transfer, nixl  the KV transfer's speed beside memcpy, and beside NIXL
  recipe          a long prompt's first token, beside NIXL with `taskset` and vLLM's toy proxy
  idle, start, commands
                  idle CPU, the times to start and to heal, and those of `pdctl --help` and `pdctl status`

Each figure is saved at once in results/split-DATE, where tables.md holds the tables.
"""

import argparse
import shutil
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from benchmarks.proxy.contenders import PEERS
from benchmarks.split import overheads, rows
from benchmarks.split.picture import draw
from benchmarks.split.rate import Rates
from benchmarks.split.report import render
from benchmarks.split.results import FILE, PLAIN, SPLIT, Journal, Results
from benchmarks.split.session import MIN_ROUNDS, Session, small_rig
from benchmarks.split.setups import NAME, Rig
from pdctl.bench.experiments.run import describe_machine
from pdctl.bench.metrics.neighbours import load_change
from pdctl.bench.metrics.slo import parse_targets
from pdctl.engine.inspection import inspect_engine
from pdctl.errors import PdctlError
from pdctl.runtime.client import running_statuses

ROOT = Path(__file__).parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS = ("rate", "gaps", "prompt", "stream", "chats", "burst", "follow-up", "speculation", "forecast")


class Part(NamedTuple):
    row: str
    minutes: float  # its share of the time, with the starts that usually fall to it
    is_real: bool  # whether it takes the model with real weights
    measure: Callable[[Session], None]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--python", type=Path, help="the engine's")
    add("--model", help="random weights in Qwen3-0.6B's shape")
    add("--real-model", default=REAL_MODEL, help="for `speculation`, and `forecast` too; it must take ChatML")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for the split; its rivals follow it")
    add("--rows", nargs="+", choices=(*ROWS, *overheads.ROWS), default=ROWS, help="the first nine")
    add("--rounds", type=int, default=6, help="the most in each row but `rate` (6)")
    add("--minutes", type=float, help="for the first nine rows (32 for all); `rate` takes any left over")
    add("--goodput", nargs="+", default=[], metavar="METRIC:MS", help="for `rate`, over the derived ones")
    add("--out", type=Path, help="a new folder for the results (results/split-DATE)")
    add("--picture", type=Path, default=ROOT / "docs/token-gaps.png", help="gets a copy of the picture")
    add("--redraw", type=Path, metavar="FOLDER", help="measure nothing; write its tables and picture again")
    add("--peers", type=Path, default=PEERS, help="where the toy proxy goes")
    arguments = parser.parse_args(argv)
    if not (arguments.python or arguments.redraw):
        parser.error("give --python, or --redraw")
    if arguments.rounds < 1:
        parser.error("the least is --rounds 1")
    if arguments.out and (arguments.out / FILE).exists():
        parser.error(f"{arguments.out} holds an earlier run: name another folder")
    try:
        arguments.targets = parse_targets(arguments.goodput)
    except PdctlError as error:
        parser.error(error.message)
    return arguments


def write_report(results: Results, folder: Path) -> Path | None:
    """Returns the picture, if there is one."""
    (folder / "tables.md").write_text(render(results), encoding="utf-8")
    picture = folder / "token-gaps.png"
    return picture if draw(results, picture) else None


def _parts(rates: Rates) -> list[Part]:
    """The replicas run before the split starts, to save memory. The last part gets the time left over."""
    return [
        Part("forecast", 0.1, False, partial(rows.read_forecast, name=SPLIT)),
        Part("forecast", 0.1, True, partial(rows.read_forecast, name=PLAIN)),
        Part("speculation", 4.5, True, rows.speculation),
        Part("forecast", 0.3, True, partial(rows.check_forecast, name=PLAIN)),
        Part("rate", 7, False, lambda _: rates.choose_rival()),
        Part("prompt", 2, False, rows.prompt),
        Part("stream", 0.9, False, rows.stream),
        Part("chats", 1, False, rows.chats),
        Part("burst", 1, False, rows.burst),
        Part("gaps", 4, False, rows.gaps),
        Part("follow-up", 0.9, False, rows.follow_up),
        Part("forecast", 0.4, False, partial(rows.check_forecast, name=SPLIT)),
        Part("rate", 9.5, False, lambda _: rates.race()),
    ]


def _attempt(journal: Journal, row: str, work: Callable[[], None]) -> None:
    """A failure costs one row, and not the run."""
    try:
        work()
    except PdctlError as error:
        journal.fault(f"`{row}` failed: {error.message}")
    except Exception as error:
        traceback.print_exc()
        journal.fault(f"`{row}` failed: {error!r}")
    for status in running_statuses():
        if status.name.startswith(NAME) and any(instance.restarts for instance in status.instances):
            journal.fault(f"an engine of {status.name} restarted during the run")
    write_report(journal.results, journal.folder)


def measure(rig: Rig, journal: Journal, arguments: argparse.Namespace) -> None:
    main, real = Session(rig, journal, arguments.rounds), None
    parts = [part for part in _parts(Rates(main, arguments.targets)) if part.row in arguments.rows]
    usual = sum(part.minutes for part in parts)
    minutes = arguments.minutes or usual
    end = monotonic() + 60 * minutes

    def play(part: Part, share: float) -> None:
        nonlocal real
        session = main
        if part.is_real:
            session = real = real or Session(
                replace(rig, model=arguments.real_model), journal, arguments.rounds
            )
        elif real:
            real.lineup.close()
        # Slow starts make the run longer. They must not turn the last part's rates into bursts.
        own = 60 * minutes * part.minutes / usual
        session.deadline = monotonic() + max(own, share * (end - monotonic()))
        session.lineup.others.clear()
        part.measure(session)
        if change := load_change(session.lineup.others):
            journal.results.unsteady[part.row] = change

    try:
        for index, part in enumerate(parts):
            share = part.minutes / sum(each.minutes for each in parts[index:])
            _attempt(journal, part.row, partial(play, part, share))
    finally:
        with closing(main.lineup):
            if real:
                real.lineup.close()


def run(arguments: argparse.Namespace) -> Journal:
    """Whatever ends it early is one more fault in the results."""
    rig = small_rig(arguments.python, arguments.model, arguments.set)
    plan, version = rig.plan(), inspect_engine(rig.python).version
    model = f"{Path(plan.served_model).name} in {plan.dtype}"
    conditions = "; ".join([describe_machine(), f"vLLM {version}", model, *rig.common])
    folder = (arguments.out or ROOT / f"results/split-{datetime.now():%Y%m%d-%H%M%S}").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    journal = Journal(folder, Results(conditions=conditions))
    journal.note(f"the results go to {folder}")
    if not any(instance.borrow_cpus for instance in plan.instances):
        journal.note("the split lends no cores on this machine: see `pdctl plan`")
        journal.results.conditions += "; no lending"
    try:
        measure(rig, journal, arguments)
        if set(arguments.rows) & set(overheads.ROWS):
            plain = replace(rig, common=arguments.set)
            section = overheads.Overheads(plain, journal, arguments.rows, arguments.peers)
            for _ in range(min(MIN_ROUNDS, arguments.rounds)):
                _attempt(journal, "overheads", section.round)
    except KeyboardInterrupt:
        journal.fault("the run was interrupted")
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
