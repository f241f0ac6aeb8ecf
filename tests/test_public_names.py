"""What the released entry points took, they still take."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

MODULES = (
    *("topology.load", "host.detect", "plan.planner", "doctor.api", "export.api", "runtime.launch"),
    *("runtime.client", "engine.connector_copy", "topology.schema", "host.machine", "engine.environment"),
    *("engine.model", "plan.result", "doctor.finding", "runtime.status", "errors"),
)
PRIVATE = ("_", "ConflictError")  # pydantic wrapped the second, so no caller ever saw it


@pytest.mark.parametrize("name", MODULES)
def test_each_released_name_is_there_with_its_parameters(released, name):
    module = importlib.import_module(f"pdctl.{name}")
    source = Path(released, "pdctl", *name.split(".")).with_suffix(".py").read_text()
    public = [
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith(PRIVATE)
    ]
    assert public
    for node in public:
        now = getattr(module, node.name)
        if isinstance(node, ast.FunctionDef):
            names = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
        else:
            names = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            if not hasattr(now, "__dataclass_fields__"):
                assert set(names) <= set(getattr(now, "model_fields", names))
                continue
        parameters = list(inspect.signature(now).parameters.values())
        assert [each.name for each in parameters[: len(names)]] == names, node.name
        added = [each for each in parameters[len(names) :] if each.kind is not each.VAR_KEYWORD]
        assert all(each.default is not each.empty for each in added), node.name
