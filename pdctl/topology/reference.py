"""The JSON Schema and the manual's key tables, both made from the schema.

To bring docs/ up to date: python -m pdctl.topology.reference docs
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdctl.topology.dump import exact_size
from pdctl.topology.schema import NAME_PATTERN, VERSION, Topology

MARKER = "<!-- The rest is generated: python -m pdctl.topology.reference docs -->"

Schema = dict[str, Any]

_TYPE_NAMES = {
    "string": "text",
    "integer": "whole number",
    "number": "number",
    "boolean": "`true`, `false`",
    "object": "mapping",
    "array": "list",
}


def json_schema() -> Schema:
    """For editors. It knows each key by its canonical spelling only."""
    schema = Topology.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for field in section.get("properties", {}).values():
            if _own_type(field) == "size" and field.get("default"):
                field["default"] = exact_size(field["default"])
            if "$ref" in field:
                field.pop("default", None)
    schema["properties"]["name"]["pattern"] = f"^{NAME_PATTERN}$"
    presets = schema["$defs"]["WorkloadSpec"]["properties"]["preset"]
    schema["properties"]["workload"]["anyOf"][:0] = _options(presets)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": f"pdctl topology, version {VERSION}",
        "required": ["model"],
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
    }


def key_tables() -> str:
    schema = json_schema()
    return "\n".join(_tables(schema, [""], schema["$defs"]))


def _tables(section: Schema, names: list[str], definitions: Schema) -> Iterator[str]:
    yield f"\n### {', '.join(f'`{name}`' for name in names) if names[0] else 'Top level'}\n"
    yield "| key | value | default | meaning |\n|---|---|---|---|"
    inner: dict[str, list[str]] = {}
    for key, field in section["properties"].items():
        for option in _options(field):
            if "$ref" in option:
                inner.setdefault(option["$ref"].rpartition("/")[2], []).append(
                    f"{names[0]}.{key}".lstrip(".")
                )
        meaning = " ".join(field.get("description", "").split()).replace("|", r"\|")
        yield f"| `{key}` | {_value(field)} | {_default(field)} | {meaning} |"
    for definition, paths in inner.items():
        yield from _tables(definitions[definition], paths, definitions)


def _options(field: Schema) -> list[Schema]:
    return [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]


def _own_type(field: Schema) -> str | None:
    titles = (option.get("title") for option in (field, *_options(field)))
    return next((title for title in titles if title in ("size", "time", "ids")), None)


def _value(field: Schema) -> str:
    return _own_type(field) or " or ".join(dict.fromkeys(map(_describe, _options(field))))


def _describe(option: Schema) -> str:
    if "$ref" in option:
        return "section"
    if "const" in option or "enum" in option:
        return ", ".join(f"`{choice}`" for choice in option.get("enum") or [option["const"]])
    if "minimum" in option and "maximum" in option:
        return f"{option['minimum']:,} to {option['maximum']:,}"
    return _TYPE_NAMES.get(option.get("type", ""), "any")


def _default(field: Schema) -> str:
    default = field.get("default")
    if default in (None, {}, []):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def generated_files(docs: Path) -> dict[Path, str]:
    """What the two files in `docs` should hold."""
    prose = (docs / "topology.md").read_text(encoding="utf-8").partition(MARKER)[0]
    return {
        docs / "topology.md": f"{prose}{MARKER}\n{key_tables()}\n",
        docs / "topology.schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    for file, content in generated_files(Path(sys.argv[1])).items():
        file.write_text(content, encoding="utf-8")
