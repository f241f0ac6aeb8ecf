import csv
import json
import time

import pytest

from pdctl.proxy.usage import store
from tests.cli.in_process import run

JANUARY_5 = 1_767_571_200
NAMES = ["=1+1", "@a", "007", 'a,"b"\x1b[31m', "名前", ""]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("PDCTL_HOME", str(tmp_path))
    file, now = tmp_path / "state/deployments/team" / store.FILE_NAME, int(time.time())
    store.add(file, {(JANUARY_5, "ana", "old"): (2, 1, 1000, 400, 50)}, JANUARY_5)
    today = now // store.DAY * store.DAY
    store.add(file, {(today, "ana", "new"): (1, 0, 10, 0, 5), (today, "ci", "new"): (3, 0, 30, 8, 9)}, now)
    return file


def test_json_sums_by_key_model_and_day_after_the_deployment_has_gone(file):
    document = json.loads(run("usage", "team", "--json").stdout)
    assert document["clients"] == [
        {"name": name, **dict(zip(store.COUNTS, counts, strict=True))}
        for name, counts in (("ana", (3, 1, 1010, 400, 55)), ("ci", (3, 0, 30, 8, 9)))
    ]
    assert [(each["name"], each["requests"]) for each in document["models"]] == [("old", 2), ("new", 4)]
    assert (document["days"][0]["day"], document["total"]["requests"]) == ("2026-01-05", 6)


@pytest.mark.parametrize(
    ("since", "requests"),
    [
        ("1h", 4),
        ("2026-01-05", 6),
        ("2026-01-06T00:00Z", 4),
        ("2026-01-06 00:30+01:00", 6),
        ("9999-01-01", 0),
    ],
)
def test_since_takes_an_age_or_a_time(file, since, requests):
    document = json.loads(run("usage", "--file", file, "--since", since, "--json").stdout)
    assert document["total"]["requests"] == requests


def test_the_tables_share_their_columns(file):
    assert run("usage", "team").stdout.splitlines()[:6] == [
        "key         requests  errors  prompt  cached  completion",
        "ana                3       1   1,010     400          55",
        "ci                 3       0      30       8           9",
        "",
        "model       requests  errors  prompt  cached  completion",
        "old                2       1   1,000     400          50",
    ]


def test_names_stay_text(tmp_path):
    file = tmp_path / "usage.sqlite"
    store.add(file, {(JANUARY_5, name, "-m"): (1, 0, 0, 0, 0) for name in NAMES}, JANUARY_5)
    rows = list(csv.DictReader(run("usage", "--file", file, "--csv").stdout.splitlines()))
    assert {row["client"] for row in rows} == {"'=1+1", "'@a", "'007", 'a,"b"', "名前", ""}
    assert {(row["day"], row["model"], row["requests"]) for row in rows} == {("2026-01-05", "'-m", "1")}
    shown = run("usage", "--file", file).stdout
    assert "\x1b" not in shown and "(no key)" in shown


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["team", "--since", "lately"], "--since can't be"),
        (["team", "--json", "--csv"], "don't go together"),
        (["--file", "missing.sqlite"], "there is no file"),
        (["other"], "no deployment named other"),
    ],
)
def test_bad_input_is_refused_with_a_fix(file, words, error):
    result = run("usage", *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert error in result.stderr and "fix: " in result.stderr
