"""What a run has measured. Its file is written after every figure, so a run that is cut keeps them."""

import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from benchmarks.split.turns import Disturbance

FILE = "figures.json"
LENDING, NEVER, PACED = "lending", "never", "paced"
ONE, SMALL, REPLICAS = "one", "small", "replicas"
SPLIT, UNSPLIT = "split", "unsplit"
SIDES = {UNSPLIT: (SMALL, REPLICAS), SPLIT: (LENDING, PACED)}  # in the search for the highest rate


class Step(BaseModel):
    """One rate that was tried."""

    setup: str
    rate: float
    attainment: float
    passed: bool
    slowest_first_token: float | None  # both in ms
    longest_gap: float | None


class BestRate(BaseModel):
    setup: str
    passed: float | None  # its highest rate on target
    failed: float | None  # the lowest rate that its whole side missed


class Results(BaseModel):
    version: Literal[1] = 1
    conditions: str
    step_tokens: int = 64
    figures: dict[str, list[float]] = {}  # in seconds, bytes a second or shares; a value for each round
    disturbances: dict[str, list[Disturbance]] = {}  # by set-up
    targets: dict[str, float] = {}  # of the steps, in ms
    steps: list[Step] = []
    rates: dict[str, BestRate] = {}  # by side
    faults: list[str] = []

    def title(self, setup: str) -> str:
        return {
            LENDING: "split",
            NEVER: "split, no lending",
            PACED: "split with `token_gap`",
            ONE: "one engine",
            SMALL: f"one engine, {self.step_tokens}-token steps",
            REPLICAS: f"two replicas, {self.step_tokens // 2}-token steps",
        }[setup]


class Journal:
    def __init__(self, folder: Path, results: Results) -> None:
        self.folder, self.results = folder, results

    def record(self, name: str, *values: float) -> None:
        self.results.figures.setdefault(name, []).extend(values)
        self.note(f"{name}: {', '.join(f'{value:.4g}' for value in values)}")

    def fault(self, text: str) -> None:
        if text not in self.results.faults:
            self.results.faults.append(text)
            self.note(f"warning: {text}")

    def note(self, text: str) -> None:
        """Says what was just added to the results, and saves them."""
        draft = self.folder / f"{FILE}.new"
        draft.write_text(self.results.model_dump_json(), encoding="utf-8")
        draft.replace(self.folder / FILE)
        print(text, file=sys.stderr)
