"""Counters that go on from one proxy of a deployment to the next.

Each proxy keeps its own in a file, and shows the sum of all the files. It writes before it shows, so no
proxy ever shows less than another has, even while both serve or after one has crashed.
"""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import orjson
from prometheus_client.core import Metric, Sample

Series = tuple[str, tuple[tuple[str, str], ...]]  # a sample's name and labels
Row = tuple[str, str, dict[str, str], float]  # its family's name, then its own name, labels and value


class SharedCounts:
    def __init__(self, control_path: str) -> None:
        self._file = Path(f"{control_path}.counts")
        self._others: dict[Path, list[Row]] = {}  # kept, since a cleaner of temporary files may take them

    def save(self, families: list[Metric]) -> None:
        rows = [
            (family.name, sample.name, sample.labels, sample.value)
            for family in families
            if family.type in ("counter", "histogram")
            for sample in family.samples
        ]
        with suppress(OSError):  # a full disk must not stop the serving
            (draft := self._file.with_suffix(".draft")).write_bytes(orjson.dumps(rows))
            draft.replace(self._file)

    def add_others(self, families: list[Metric]) -> None:
        for file in set(self._file.parent.glob("*.counts")) - {self._file}:
            with suppress(OSError, ValueError):
                self._others[file] = orjson.loads(file.read_bytes())
        sums: dict[str, dict[Series, float]] = defaultdict(lambda: defaultdict(float))
        for _, rows in sorted(self._others.items()):
            for family_name, name, labels, value in rows:
                sums[family_name][name, tuple(labels.items())] += value
        for family in families:
            if total := sums.get(family.name):
                for sample in family.samples:
                    total[sample.name, tuple(sample.labels.items())] += sample.value
                family.samples = [
                    Sample(name, dict(labels), value) for (name, labels), value in total.items()
                ]
