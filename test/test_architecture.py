"""The shape of the package: imports run one way, torch's private names stay in one room, and names are unambiguous."""

import ast
from collections import defaultdict
from functools import cache
from pathlib import Path

from torch.nn import Module

PACKAGE = Path(__file__).parents[1] / "curvext"

# A room imports only from those before it. Rooms that are not named here come last, and may use each other.
ROOMS = ["base", "forms", "graph", "samples", "plan", "curvature", "run", "hooks", "drivers", "extensions"]
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_getframe"}  # Python's own.


@cache
def all_nodes():
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in sorted(PACKAGE.rglob("*.py"))}
    return [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]


def room_of(path):
    return path.parts[path.parts[0] == "_engine"].removesuffix(".py")


def every(kind):
    return [(path, node) for path, node in all_nodes() if isinstance(node, kind)]


def imports():
    """Yield each file with the full name of something that it imports, and the statement."""
    for path, node in every(ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((path, prefix + alias.name, node) for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_foreach_")


def test_imports_run_one_way():
    for_types = {
        node for _, block in every(ast.If) if ast.unparse(block.test) == "TYPE_CHECKING" for node in block.body
    }
    level = defaultdict(lambda: len(ROOMS), {room: place for place, room in enumerate(ROOMS)})
    upward = [
        f"{path}: {name}"
        for path, name, node in imports()
        if name.startswith("curvext.")
        and node not in for_types
        and level[room_of(Path(*name.split(".")[1:]))] > level[room_of(path)]
    ]
    assert upward == []
    assert set(ROOMS) <= {room_of(path) for path, _ in every(ast.Module)}
    assert not any(node.level for _, node in every(ast.ImportFrom)), "A relative import would escape this test."


def test_private_names_of_torch_are_in_one_room():
    """A private attribute is taken for torch's unless code outside that room defines it."""
    own = NOT_TORCHS | {node.name for path, node in every(ast.FunctionDef) if "torch" not in path.parts}
    for path, node in every(ast.Attribute | ast.Name):
        if isinstance(node.ctx, ast.Store) and "torch" not in path.parts:
            own.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    unknown = [(p, node) for p, node in every(ast.Attribute) if is_private(node.attr) and node.attr not in own]
    # What `self` inherits is torch's only in a module.
    found = [(p, node.attr) for p, node in unknown if ast.unparse(node.value) != "self" or hasattr(Module(), node.attr)]
    found += [
        (p, name) for p, name, _ in imports() if name.startswith("torch.") and any(map(is_private, name.split(".")))
    ]
    assert [f"{path}: {name}" for path, name in found if "torch" not in path.parts] == []
