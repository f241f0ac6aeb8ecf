"""python -m benchmarks.disk_cache --python ENGINE: what KV on disk saves, and what writing it costs.

writing  new prompts beside running streams, in turns on a deployment with a disk cache and one without
reading  long prompts that were computed before `down`, sent again after `up`, with the cache's files
         dropped from the page cache
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path
from statistics import fmean

from benchmarks.split import probes, turns
from benchmarks.split.report import spread
from benchmarks.split.session import small_rig
from benchmarks.split.setups import Rig
from pdctl.bench.experiments.lineup import PAUSE_SECONDS, Lineup, Setup, in_turn
from pdctl.bench.experiments.run import describe_machine
from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.client import StreamClient
from pdctl.bench.loadgen.request import BenchRequest, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer, BodyMaker
from pdctl.bench.metrics.paired import paired_ratio
from pdctl.bench.progress import QUIET
from pdctl.bench.report.figures import interval
from pdctl.engine.metrics import parse_metrics
from pdctl.errors import PdctlError
from pdctl.paths import cache_dir

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISK, PLAIN = "disk cache", "no disk cache"
LONG_PROMPT, NEW_PROMPT, STREAMS = 3000, 768, 2


class DiskCache:
    def __init__(self, rig: Rig, folder: Path) -> None:
        self.figures: dict[str, list[float]] = defaultdict(list)
        self._folder = folder
        self._disk = Setup(DISK, rig.topology("cache.disk=8GiB", f"cache.path={folder}"))
        self._plain = Setup(PLAIN, rig.topology())
        self._lineup = Lineup(Testbed(self._plain.topology), QUIET, probes.warm_up)

    def measure(self, prompts: int, rounds: int) -> None:
        with closing(self._lineup) as lineup:
            with lineup.turn(self._disk) as server:
                bodies = [BodyMaker(server).body(BenchRequest(LONG_PROMPT, 2)) for _ in range(prompts)]
                for body in bodies:
                    self._record("computed", first_token(server, body))
            for number in range(rounds):
                for setup in in_turn((self._plain, self._disk), number):
                    self._disturb(setup)
            lineup.close()
            with lineup.turn(self._disk) as server:
                for body in bodies:
                    self._read(server, body)

    def _disturb(self, setup: Setup) -> None:
        with self._lineup.turn(setup) as server:
            time.sleep(PAUSE_SECONDS)  # so that a set-up with two turns in a row starts as the other does
            before = bytes_in(self._folder)
            found = turns.disturb_streams(server, NEW_PROMPT, STREAMS, turns.FULL_SIZE.stream)
            if setup is self._disk:
                self._record("written", bytes_in(self._folder) - before)
        self._record(f"first token {setup.label}", found.first_token)
        # The mean, since a median would hide the few gaps that a write falls in.
        self._record(f"gap {setup.label}", fmean(end - start for start, end in found.gaps if end > 0))

    def _read(self, server: BenchServer, body: bytes) -> None:
        drop_pages(self._folder)
        before = tokens_from_disk(server)
        self._record("read", first_token(server, body))
        time.sleep(PAUSE_SECONDS)  # an engine publishes its counts a moment after its tokens
        self._record("tokens read", tokens_from_disk(server) - before)

    def _record(self, name: str, value: float) -> None:
        self.figures[name].append(value)
        print(f"{time.strftime('%H:%M:%S')} {name}: {value:.4g}", file=sys.stderr)

    def table(self) -> str:
        restarted = f"first token of {LONG_PROMPT:,} after `down` and `up`"
        rows = [
            (restarted, "read", "computing it", "computed", "s"),
            (
                "first token while blocks are written",
                f"first token {DISK}",
                PLAIN,
                f"first token {PLAIN}",
                "s",
            ),
            ("token gap then", f"gap {DISK}", PLAIN, f"gap {PLAIN}", "ms"),
        ]
        lines = [("measure", "with a disk cache", "beside", "its figure", "ratio", "rounds"), ("---",) * 6]
        for measure, key, beside, other, unit in rows:
            ours, theirs = self.figures[key], self.figures[other]
            if ratio := paired_ratio(ours, theirs):
                figures = spread(ours, unit), beside, spread(theirs, unit)
                lines.append((measure, *figures, interval(ratio, "×"), str(ratio.rounds)))
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def faults(self) -> list[str]:
        """What would make a row measure something else than it says."""
        checks = {
            "no blocks were written in some turns": not all(self.figures["written"]),
            "some prompts were not read": any(n < 0.9 * LONG_PROMPT for n in self.figures["tokens read"]),
        }
        return [text for text, applies in checks.items() if applies]


def first_token(server: BenchServer, body: bytes) -> float:
    """The generator would make a new prompt each time."""
    outcome = RequestOutcome(BenchRequest(LONG_PROMPT, 2))

    async def send() -> None:
        client = StreamClient(server, turns.PATIENCE_SECONDS)
        await client.send(body, outcome)
        client.pool.abort("the measurement is over")

    asyncio.run(send())
    if outcome.error:
        raise PdctlError(f"a request failed: {outcome.error}")
    return outcome.ttft


def tokens_from_disk(server: BenchServer) -> float:
    assert server.deployment
    with server.http_client(60) as http:
        pages = [http.get(f"{each.url}/metrics").text for each in server.deployment.instances]
    return sum(parse_metrics(page).disk_hit_tokens for page in pages)


def bytes_in(folder: Path) -> int:
    """An idle engine's counters lag behind its writes. No block is evicted in a run, so none goes missing."""
    return sum(path.stat().st_size for path in folder.glob("*/blocks/*/*"))


def drop_pages(folder: Path) -> None:
    """It needs no root, and leaves the model's pages alone. The kernel drops only pages that are clean."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, type=Path, help="the engine's")
    parser.add_argument("--model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both set-ups")
    parser.add_argument("--folder", type=Path, default=cache_dir(), help="on the disk to measure")
    parser.add_argument("--prompts", type=int, default=3, help="to read")
    parser.add_argument("--rounds", type=int, default=6, help="of writing")
    arguments = parser.parse_args()
    rig = small_rig(arguments.python, arguments.model or MODEL, arguments.set)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        section = DiskCache(rig, Path(folder))
        try:
            section.measure(arguments.prompts, arguments.rounds)
        finally:  # a late failure should not cost the figures before it
            print("; ".join([describe_machine(), *arguments.set]), section.table(), sep="\n\n")
    sys.exit("; ".join(section.faults()) or None)


if __name__ == "__main__":
    main()
