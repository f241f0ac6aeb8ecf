import graphlib
import re
import subprocess
from pathlib import Path

import pytest
import re2

from pdctl.doctor import checks
from pdctl.doctor.api import diagnose_log
from pdctl.doctor.catalog import all_rules
from pdctl.doctor.facts import Facts
from pdctl.doctor.manual import explain, rules_page
from pdctl.doctor.wording import common_values, fill
from tests.doctor.samples import CASES, SERVED, ids
from tests.doctor.test_checks import LIVE_CASES

RULES = {rule.id: rule for rule in all_rules()}


@pytest.mark.parametrize(("rule_id", "text"), CASES, ids=[rule_id for rule_id, _ in CASES])
def test_a_case_gets_its_rule_first(rule_id, text):
    first = diagnose_log(text)[0]
    assert first.id == rule_id
    assert first.evidence
    placeholders = re.findall(r"\{([a-z_]+)\}", RULES[rule_id].summary + RULES[rule_id].cause)
    assert not [name for name in placeholders if name.upper() in (first.summary + first.cause).split()]


def test_every_rule_has_a_case():
    assert {rule_id for rule_id, _ in [*CASES, *LIVE_CASES]} == set(RULES) - {"peer-stopped"}  # test_sides


def test_ids_are_unique_and_every_check_has_its_rule():
    assert len(RULES) == len(all_rules())
    source = "".join(path.read_text() for path in Path(checks.__file__).parent.glob("*.py"))
    named = set(re.findall(r'seen\(\s*"([\w-]+)"', source))
    assert named and named <= set(RULES)


def test_causes_and_effects_are_known_rules_and_form_no_cycle():
    order = graphlib.TopologicalSorter({rule.id: rule.explains for rule in all_rules()}).static_order()
    assert set(order) == set(RULES)


def test_every_command_is_valid_shell():
    values = common_values(Facts())
    script = "\n".join(fill(command, values) for rule in all_rules() for command in rule.commands)
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0


def test_each_alternative_of_a_pattern_gives_its_value():
    assert diagnose_log("ValueError: Connector 'Acme' is not registered.")[0].summary.endswith("named Acme")
    for pattern in (each for rule in all_rules() for each in (*rule.match, *rule.mentions, *rule.needs)):
        assert re2.compile(pattern).groups == pattern.count("(?P<"), pattern


def test_no_rule_fires_on_a_plain_start():
    assert ids(diagnose_log(SERVED)) == []


def test_every_explanation_names_its_source():
    assert all("Source: " in explain(rule) for rule in all_rules())


def test_the_rules_page_is_current():
    page = Path(__file__).parents[2] / "docs/doctor-rules.md"
    assert page.read_text(encoding="utf-8") == rules_page() + "\n", (
        "run: python -m pdctl.doctor.manual > docs/doctor-rules.md"
    )
