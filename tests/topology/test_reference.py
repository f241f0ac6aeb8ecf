import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from pdctl.topology.load import shipped_configs
from pdctl.topology.reference import generated_files, json_schema

DOCS = Path(__file__).parents[2] / "docs"


def test_the_published_files_are_current():
    for file, content in generated_files(DOCS).items():
        assert file.read_text(encoding="utf-8") == content, "run: python -m pdctl.topology.reference docs"


def test_every_key_is_described():
    schema = json_schema()
    Draft202012Validator.check_schema(schema)
    for section in (schema, *schema["$defs"].values()):
        assert [key for key, field in section["properties"].items() if not field.get("description")] == []


def test_editors_and_pdctl_accept_the_shipped_configs_and_the_manuals_examples(load):
    examples = re.findall(r"```yaml\n(.*?)```", (DOCS / "topology.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    validator = Draft202012Validator(json_schema())
    for text in (*examples, *(config.read_text() for config in shipped_configs())):
        validator.validate(yaml.safe_load(text))
        assert load(text).model == yaml.safe_load(text)["model"]


@pytest.mark.parametrize(
    "text", ["prefil: {}", "platform: gpu", "name: a/b", "decode: {kv_cache: 40}", "decode: {replicas: 0}"]
)
def test_editors_flag_mistakes(text):
    assert not Draft202012Validator(json_schema()).is_valid(yaml.safe_load(f"model: m\n{text}"))
