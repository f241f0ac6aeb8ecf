import json

import pytest


@pytest.mark.slow
def test_an_idle_deployment_is_timed_with_requests_that_are_nobodys(deploy):
    made = deploy().up()
    result = made.pdctl("doctor", "--slow", "--json", "--name", made.name)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["source"] == "probes"
    assert report["work"]["prefill-0"]["prompt_tokens"] and report["work"]["decode-0"]["answer_tokens"]
    assert json.loads(made.pdctl("usage", "--json").stdout)["clients"] == []


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--slow"], 1, "no deployment is running"),
        (["--slow", "--fix"], 2, "only --name"),
        (["--name=a"], 2, "Add --slow"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_meant_is_refused(pdctl, arguments, status, words):
    result = pdctl("doctor", *arguments)
    assert result.returncode == status and words in result.stderr
