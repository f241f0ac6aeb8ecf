"""vLLM's source, read but never imported."""

import ast
import re

CONNECTORS = "distributed/kv_transfer/kv_connector"


class Source:
    def __init__(self, folder):
        self.folder = folder
        self.version = re.search(r"__version__ = version = .([^+'\"]+)", self.text("_version.py"))[1]
        self._trees = {}

    def text(self, *patterns):
        return "\n".join(file.read_text() for pattern in patterns for file in self.folder.glob(pattern))

    def tree(self, file):
        if file not in self._trees:
            self._trees[file] = ast.parse(self.text(file))
        return self._trees[file]

    def find_class(self, file, name):
        """`name` is a pattern."""
        (found,) = (node for node in classes(self.tree(file)) if re.fullmatch(name, node.name))
        return found

    def exports(self, module):
        path = module.partition(".")[2].replace(".", "/")
        tree = self.tree(f"{path}/__init__.py" if (self.folder / path).is_dir() else f"{path}.py")
        names = defined(tree.body) | {file.stem for file in self.folder.glob(f"{path}/*.py")}
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*" and node.level == 1:
                names |= self.exports(f"{module}.{node.module}")
        return names


def classes(tree):
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def methods(cls):
    return {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def last_name(node):
    """`c` for both `c` and `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", None)


def defined(statements):
    names = set()
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.AnnAssign():
                names.add(last_name(node.target))
            case ast.Assign():
                names.update(map(last_name, node.targets))
            case ast.If():
                names |= defined(node.body + node.orelse)
    return names


def members(cls):
    """Its methods and fields, and what they set on `self`."""
    own = [node for node in attributes(cls) if last_name(node.value) == "self"]
    return defined(cls.body) | {node.attr for node in own if isinstance(node.ctx, ast.Store)}
