from html.parser import HTMLParser

import pytest

from pdctl.bench.result import Report
from tests.bench.builders import outcome, run_of

NAME = '</title><script>alert("$x$")</script>'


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
    from pdctl.bench.report.page import render_page

    named = {"label": NAME, "model_id": NAME, "workload": NAME, "environment": {NAME: NAME}}
    outcomes = outcome(0, 0.1, [0, 0.5], group=NAME), outcome(0, 0.1, error=NAME)
    runs = [run_of(*outcomes, targets={"ttft": 200}, request_rate=rate, **named) for rate in (1, 2)]
    runs.append(run_of(outcomes[1], label="all failed"))

    page = Page(render_page(Report(kind="tune", runs=runs, verdict=NAME, topologies={NAME: NAME})))

    assert "script" not in page.tags
    assert page.tags.count("svg") == 3
    assert page.text.count(NAME) >= 8
    assert all(link.startswith("#") for link in page.links)
