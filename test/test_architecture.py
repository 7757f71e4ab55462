"""The shape of the package: imports run one way, torch's private names stay in one room, and names are unambiguous."""

import ast
import re
from collections import Counter, defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from types import ModuleType

from torch.nn import Module

import curvext

PACKAGE = Path(__file__).parents[1] / "curvext"

# Each imports only from those before it.
ROOMS = ["base", "forms", "graph", "samples", "plan", "curvature", "run", "hooks", "drivers"]
TOOLS = ["_engine", "extensions", "kronecker", "checks", "privacy", "operators", "influence", "optim", "spectrum"]
TOOLS += ["monitor", "hessianfree", "custom_module", "utils", "integrations", "__init__"]
NOT_TORCHS = {"_replace", "_asdict", "_fields", "_getframe"}  # Python's own.


@cache
def all_nodes():
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in sorted(PACKAGE.rglob("*.py"))}
    return [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]


def every(kind):
    return [(path, node) for path, node in all_nodes() if isinstance(node, kind)]


def imports():
    """Yield each file with the full name of something that it imports, and the statement."""
    for path, node in every(ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((path, prefix + alias.name, node) for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith("_foreach_")


def folder(parts, depth):
    return parts[depth].removesuffix(".py") if len(parts) > depth else "__init__"


def own_imports():
    """Yield each file with the parts of a name of ours that it imports, for types alone too."""
    return ((path, name.split(".")[1:]) for path, name, _ in imports() if name.startswith("curvext."))


def test_the_top_level_is_the_api_and_one_private_folder():
    assert {folder(path.parts, 0) for path, _ in every(ast.Module)} == set(TOOLS)
    assert {folder(path.parts, 1) for path, _ in every(ast.Module) if path.parts[0] == "_engine"} == {
        *ROOMS,
        "__init__",
    }
    for name in set(TOOLS) - {"_engine", "integrations", "__init__"}:
        assert name in curvext.__all__ and isinstance(getattr(curvext, name), ModuleType)


def test_imports_run_one_way():
    def level(parts):
        room = folder(parts, 1) if parts[0] == "_engine" else ""
        return TOOLS.index(folder(parts, 0)), ROOMS.index(room) if room in ROOMS else len(ROOMS)

    assert [f"{path}: {parts}" for path, parts in own_imports() if level(parts) > level(path.parts)] == []
    assert not any(node.level for _, node in every(ast.ImportFrom)), "A relative import would escape this test."


def test_no_files_import_each_other_in_a_circle():
    files = {path.with_suffix("").parts for path, _ in every(ast.Module)}
    needs = defaultdict(set)
    for path, parts in own_imports():
        candidates = (tuple(parts), (*parts, "__init__"), tuple(parts[:-1]), (*parts[:-1], "__init__"))
        needs[path.with_suffix("").parts].add(next(each for each in candidates if each in files))
    assert set(TopologicalSorter(needs).static_order()) <= files


def test_tools_use_the_engine_through_its_one_list():
    outside = [(path, parts) for path, parts in own_imports() if path.parts[0] != "_engine"]
    assert {".".join(parts[1:]) for _, parts in outside if parts[0] == "_engine"} == set(curvext._engine.__all__)
    assert [f"{path}: {parts}" for path, parts in outside if is_private(parts[-1]) and parts[0] != path.parts[0]] == []


def test_no_two_classes_have_one_name():
    counts = Counter(node.name.lstrip("_") for _, node in every(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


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


def test_private_facts_of_torch_are_in_no_string_outside_that_room():
    fact = re.compile(
        r"\w+Backward\d*|AccumulateGrad|_orig_mod\.?|_checkpoint_wrapped\w*\.?|found_inf|_step_supports\w*"
    )
    strings = [(path, node.value) for path, node in every(ast.Constant) if isinstance(node.value, str)]
    assert [f"{path}: {text}" for path, text in strings if fact.fullmatch(text) and "torch" not in path.parts] == []
