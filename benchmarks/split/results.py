"""What a run has measured. Its file is written after every figure, so a run that is cut keeps them."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from benchmarks.split.turns import Disturbance
from pdctl.bench.progress import BenchProgress
from pdctl.bench.result import Estimate

FILE = "figures.json"
SPLIT, ONE, REPLICAS = "split", "one engine", "replicas"
MATCHED, LARGE = "matched", "large"  # one engine with steps that give the split's gap, and with large ones
PLAIN, DRAFTING = "plain", "drafting"  # the split with real weights, without and with speculation
LARGE_STEP = 256


class Turn(BaseModel):
    """One set-up at one rate."""

    setup: str
    step_tokens: int | None
    is_final: bool  # else it only helped to choose the rival
    rate: float
    requests: int
    attainment: float
    queue_grew: bool
    slowest_first_token: float | None  # both in ms
    longest_gap: float | None


class Results(BaseModel):
    version: Literal[1, 2] = 2
    conditions: str
    facts: dict[str, str] = {}  # by row, the sizes and rules that were chosen for it
    figures: dict[str, list[float]] = {}  # by "figure set-up", a value for each round
    unsteady: dict[str, str] = {}  # by row, how the machine's load changed
    disturbances: dict[str, list[Disturbance]] = {}  # by set-up
    step_tokens: dict[str, int] = {}  # by set-up
    turns: list[Turn] = []
    rates: dict[str, Estimate] = {}  # of the split and its best rival
    rate_ratio: Estimate | None = None
    faults: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Its rates came from bursts, and its gaps from other rivals, so only the other figures are kept."""
        if stored.get("version") != 1:
            return stored
        figures = {
            name.replace(" lending", f" {SPLIT}").replace(" one", f" {ONE}"): values
            for name, values in stored["figures"].items()
        }
        return {"conditions": stored["conditions"], "figures": figures, "faults": stored["faults"]}

    def title(self, setup: str) -> str:
        names = {MATCHED: ONE, LARGE: ONE, PLAIN: "no speculation", DRAFTING: "speculation"}
        tokens = self.step_tokens.get(setup)
        return names.get(setup, setup) + (f", {tokens}-token steps" if tokens else "")


class Journal(BenchProgress):
    def __init__(self, folder: Path, results: Results) -> None:
        self.folder, self.results = folder, results

    def record(self, name: str, *values: float) -> None:
        self.results.figures.setdefault(name, []).extend(values)
        self.note(f"{name}: {', '.join(f'{value:.4g}' for value in values)}")

    def explain(self, row: str, text: str) -> None:
        self.results.facts[row] = text
        self.note(f"{row}: {text}")

    def fault(self, text: str) -> None:
        if text not in self.results.faults:
            self.results.faults.append(text)
            self.note(f"warning: {text}")

    def start(self, text: str, requests: int | None = None) -> None:
        self.note(text)

    def note(self, text: str) -> None:
        """Says what was just added to the results, and saves them."""
        draft = self.folder / f"{FILE}.new"
        draft.write_text(self.results.model_dump_json(), encoding="utf-8")
        draft.replace(self.folder / FILE)
        print(f"{datetime.now():%H:%M:%S} {text}", file=sys.stderr)
