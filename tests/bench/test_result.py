import json
from pathlib import Path

import pytest

from pdctl.bench.report.tables import tables_of
from pdctl.bench.result import Report, merge_reports, read_report
from pdctl.errors import BadInputError
from tests.bench.builders import outcome, run_of

VLLM = {"completed": 5, "duration": 2, "request_throughput": 2.5, "output_throughput": 9, "p99_ttft_ms": 70}


def report():
    return Report(kind="run", runs=[run_of(outcome(0, 0.1, [0.01, 0.02]))])


@pytest.fixture
def save(tmp_path):
    def save(name, document):
        (tmp_path / name).write_text(document if isinstance(document, str) else json.dumps(document))
        return tmp_path / name

    return save


def test_a_saved_report_loads_back_equal(save):
    for made in (report(), Report(kind="sweep", runs=report().runs, max_rate=2)):
        assert read_report(save("a.json", made.to_json(detailed=True))) == made
    assert "itls" not in report().to_json()


def test_our_results_and_vllms_stand_side_by_side(save):
    paths = [save("a.json", report().to_json()), save("b.json", {**VLLM, "label": "a"})]
    (table,) = tables_of(merge_reports(paths))
    assert table.header == ["", "a", "a (2)"]
    assert ["TTFT p99, ms", "100", "70.0"] in table.rows
    assert ["TTFT max, ms", "100", "-"] in table.rows


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("{\n\n oops", "line 3"),
        ([], "does not hold"),
        ({"kind": "kv"}, "does not hold"),
        ({"format": "pdctl-bench", "version": 2}, "format version 2"),
        ({"model": "x"}, "completed"),
        ({**VLLM, "p99_ttft_ms": "slow"}, "p99_ttft_ms"),
        ({**VLLM, "duration": float("nan")}, "duration"),
        ({**VLLM, "request_rate": "n/a"}, "result: request_rate: "),
        ({"format": "pdctl-bench", "version": "1"}, "completed"),
        ({"kind": "run", "runs": []}, "no run"),
    ],
)
def test_other_files_are_refused(save, document, message):
    with pytest.raises(BadInputError, match=message):
        read_report(save("a.json", document))


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_a_result_of_the_first_release_opens_whole(kind):
    path = Path(__file__).parent / "released" / f"{kind}.json"
    opened = read_report(path)
    saved = json.loads(json.dumps(opened.to_json(detailed=True)))
    assert all(run.pop("prompt_tokens") is None for run in saved.get("runs", [saved]))
    assert saved == json.loads(path.read_text())
    assert opened.kind == kind and tables_of(opened)
