import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment import wait_for
from tests.standin.faults import held_step


@pytest.mark.slow
def test_an_idle_deployment_is_timed_with_requests_that_are_nobodys(deploy):
    made = deploy().up()
    result = made.pdctl("doctor", "--slow", "--json", "--name", made.name)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["source"] == "probes"
    assert report["work"]["prefill-0"]["prompt_tokens"] and report["work"]["decode-0"]["answer_tokens"]
    assert json.loads(made.pdctl("usage", "--json").stdout)["clients"] == []


@pytest.mark.slow
def test_an_engine_that_dies_while_it_is_timed_is_named_then_and_while_it_restarts(deploy, faults):
    made = deploy().up()
    (faults / "decode.slow-start").touch()
    with ThreadPoolExecutor() as pool, held_step(faults, "decode") as has_begun:
        asking = pool.submit(made.pdctl, "doctor", "--slow")
        wait_for(has_begun)
        made.process("decode-0").kill()
    result = asking.result()
    assert result.returncode == 1 and "decode-0" in result.stderr and "try again" in result.stderr
    wait_for(lambda: made.status()["state"] == "degraded")
    report = json.loads(made.pdctl("doctor", "--slow", "--json").stdout)
    assert "not serving" in report["not_checked"]["decode-0"] and not report["is_healthy"]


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
