import json
from html.parser import HTMLParser

import pytest

from pdctl.bench.result import Report, merge_reports, read_report
from pdctl.bench.tables import tables_of, warnings_of
from pdctl.errors import BadInputError
from tests.bench.builders import outcome, run_of

NAME = '</title><script>alert("$x$")</script>'
VLLM = {"completed": 5, "duration": 2, "request_throughput": 2.5, "output_throughput": 9, "p99_ttft_ms": 70}


def report(ttft=0.1, **known):
    return Report(kind="run", runs=[run_of(outcome(0, ttft, [0.01, 0.02]), **known)])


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


def test_repeats_show_their_noise():
    runs = [report(ttft, label="x").runs[0] for ttft in (0.1, 0.12, 0.2)]
    assert ["TTFT median, ms", "120 ±50.0"] in tables_of(Report(kind="compare", runs=runs))[0].rows


def test_warnings_are_merged_only_where_they_say_the_same():
    runs = [run_of(*[outcome(0, 1)] * n, outcome(0, 1, error=f"HTTP 50{n}")) for n in (2, 3)]
    starts = [warning[:30] for warning in warnings_of(Report(kind="compare", runs=runs))]
    assert sorted(starts) == [
        *["in 1 of 2 runs: 1 failed: HTTP"] * 2,
        *(f"in 2 of 2 runs: p{p} rests on t" for p in (90, 99)),
    ]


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


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_page_stands_alone_and_names_stay_text():
    from pdctl.bench.page import render_page

    named = {"label": NAME, "model_id": NAME, "workload": NAME, "environment": {NAME: NAME}}
    outcomes = outcome(0, 0.1, [0, 0.5], group=NAME), outcome(0, 0.1, error=NAME)
    runs = [run_of(*outcomes, targets={"ttft": 200}, request_rate=rate, **named) for rate in (1, 2)]
    runs.append(run_of(outcomes[1], label="all failed"))

    page = Page(render_page(Report(kind="tune", runs=runs, verdict=NAME, topologies={NAME: NAME})))

    assert "script" not in page.tags
    assert page.tags.count("svg") == 3
    assert page.text.count(NAME) >= 8
    assert all(link.startswith("#") for link in page.links)
