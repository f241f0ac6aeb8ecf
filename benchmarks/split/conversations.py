"""python -m benchmarks.split.conversations --python ENGINE: how turns fare beside a long prompt.

Parts, for --only:
  behind  a follow-up on 1,150 tokens and a new prompt of 200, each sent 10%, 40% and 70% of the way through
          a prompt of 3,000 while a stream runs, against their times on the idle deployment
  chat    the prompt tokens that all engines compute over six turns, against one engine on prefill's cores
  lone    the first token of 3,000 with nothing else running, against the same engine
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median

from benchmarks.split import probes, turns
from benchmarks.split.report import spread
from benchmarks.split.setups import Rig
from benchmarks.split.turns import Sizes
from pdctl.bench.experiments.run import describe_machine
from pdctl.bench.loadgen.server import BenchServer

PARTS = ("lone", "chat", "behind")
LONE_PROMPTS = 2
IDLE_REPEATS = 3
MOMENTS = (0.1, 0.4, 0.7)  # as shares of the long prompt's time alone
FOLLOW_UP, NEW_PROMPT = "follow-up", "new prompt"


class Conversations:
    def __init__(self, sizes: Sizes = turns.FULL_SIZE, parts: Collection[str] = PARTS) -> None:
        self.sizes, self.parts = sizes, parts
        self.figures: dict[str, list[float]] = defaultdict(list)
        self._chat = [turns.words(count) for count in sizes.chat]  # the same for both set-ups

    def record(self, name: str, value: float) -> None:
        self.figures[name].append(value)
        print(f"{name}: {value:.4g}", file=sys.stderr)

    def alone(self, name: str, server: BenchServer) -> None:
        probes.warm_up(server)
        if "lone" in self.parts or ("behind" in self.parts and name == "split"):
            for _ in range(LONE_PROMPTS):
                self.record(f"lone {name}", turns.first_token(server, [turns.words(self.sizes.long_prompt)]))
        if "chat" in self.parts and (tokens := turns.chat_tokens(server, self._chat, self.sizes.answer)):
            print(f"chat on {name}: {tokens}", file=sys.stderr)
            self.record(f"computed {name}", tokens.computed)

    def behind(self, server: BenchServer) -> None:
        sizes = self.sizes
        history = turns.converse(server, [turns.words(sizes.conversation - sizes.answer)], sizes.answer)
        # Every follow-up goes on from the same history, so that each has as many uncached tokens.
        transcripts = {
            FOLLOW_UP: lambda: [*history, turns.words(turns.FEW_WORDS)],
            NEW_PROMPT: lambda: [turns.words(sizes.new_prompt)],
        }
        for kind, transcript in transcripts.items():
            for _ in range(IDLE_REPEATS):
                self.record(f"idle {kind}", turns.first_token(server, transcript()))
        lone = median(self.figures["lone split"])
        for moment in MOMENTS:
            for kind, transcript in transcripts.items():
                found = turns.behind_long_prompt(server, transcript(), sizes, moment * lone)
                if not found:
                    print(f"{kind} at {moment:.0%}: left out, as the long prompt had ended", file=sys.stderr)
                    continue
                self.record(f"behind {kind}", found.first_token)
                self.record(f"longest gap {kind}", found.longest_gap)
                self.record(f"median gap {kind}", found.median_gap)

    def measure(self, rig: Rig, overrides: Sequence[str] = ()) -> None:
        settings = ["proxy.routing=auto", *overrides]
        prefill = rig.plan(*settings).instances[0]
        print(f"{prefill.name}: {' '.join(prefill.argv)}", file=sys.stderr)
        with rig.pdctl(*settings) as started:
            self.alone("split", started.server)
            if "behind" in self.parts:
                self.behind(started.server)
        if {"lone", "chat"} & set(self.parts):
            with rig.bare(prefill.cpus, "engine.args.enable-prefix-caching=true") as started:
                self.alone("one engine", started.server)

    def table(self) -> str:
        sizes, one_engine = self.sizes, "one engine on prefill's cores"
        long = f"a prompt of {sizes.long_prompt:,}"
        kinds = {
            FOLLOW_UP: f"a follow-up on {sizes.conversation:,} tokens",
            NEW_PROMPT: f"a new prompt of {sizes.new_prompt:,}",
        }
        rows = []
        for kind, name in kinds.items():
            rows += [
                (f"{name}, behind {long}", f"behind {kind}", "the idle deployment", f"idle {kind}", "s"),
                (
                    "a stream's longest gap then",
                    f"longest gap {kind}",
                    "its median",
                    f"median gap {kind}",
                    "ms",
                ),
            ]
        rows += [
            (
                "prompt tokens computed in a chat",
                "computed split",
                one_engine,
                "computed one engine",
                "tokens",
            ),
            (f"{long}, alone", "lone split", one_engine, "lone one engine", "s"),
        ]
        header = ("measure", "pdctl", "beside", "its figure", "samples", "median", "worst")
        lines = [header, ("---",) * len(header), *(self._cells(*row) for row in rows)]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def _cells(self, measure: str, key: str, beside: str, other: str, unit: str) -> tuple[str, ...]:
        ours, theirs = self.figures[key], self.figures[other]
        if not ours or not theirs:
            return measure, "not measured", beside, "", "0", "", ""
        # A longest gap has the median of its own stream, since the host's speed drifts between streams.
        bases = theirs if other.startswith("median gap") else [median(theirs)] * len(ours)
        each = [value / base for value, base in zip(ours, bases, strict=True)]
        ratios = f"{median(each):.2f}×", f"{max(each):.2f}×"
        return measure, spread(ours, unit), beside, spread(theirs, unit), str(len(ours)), *ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for the split only")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the prompts' lengths")
    arguments = parser.parse_args()
    rig = Rig(str(arguments.python.absolute()), arguments.model or None)
    section = Conversations(turns.FULL_SIZE.scaled(arguments.scale), arguments.only)
    try:
        section.measure(rig, arguments.set)
    finally:  # a late failure should not cost the figures before it
        print("; ".join([describe_machine(), *arguments.set]), section.table(), sep="\n\n")


if __name__ == "__main__":
    main()
