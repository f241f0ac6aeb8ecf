"""Write a topology as short YAML that loads back equal."""

import re
from typing import Any

import yaml

from pdctl.topology.schema import Topology
from pdctl.topology.section import Section
from pdctl.units import GIB, KIB, MIB, format_cpu_list


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML knows when YAML 1.1 needs quotes. The loader also reads `1e5` and `yEs` as values.
        if re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?|true|false|yes|no|on|off", text, re.IGNORECASE):
            return self.represent_scalar("tag:yaml.org,2002:str", text, style="'")
        return self.represent_str(text)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_topology(topology: Topology) -> str:
    data = {"version": topology.version, **_changed(topology)}
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=10_000)


def _changed(section: Section) -> dict[str, Any]:
    data = section.model_dump(mode="json", exclude_defaults=True)
    for key in data:
        value = getattr(section, key)
        if isinstance(value, Section):
            data[key] = _changed(value)
        elif isinstance(value, int) and _is_size(section, key):
            data[key] = exact_size(value)
        elif key == "cpus" and isinstance(value, tuple):
            data[key] = format_cpu_list(value)
    return data


def _is_size(section: Section, key: str) -> bool:
    schema = section.model_json_schema()["properties"][key]
    return any(option.get("title") == "size" for option in (schema, *schema.get("anyOf", ())))


def exact_size(size: int) -> str:
    units = ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B"))
    return next(f"{size // unit}{name}" for unit, name in units if size % unit == 0)
