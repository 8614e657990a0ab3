"""The source keeps the shape that docs/architecture.md gives it."""

import ast
import re
from functools import cache

import pytest

from tests.support import ROOT

ROOTS = {"ptcap": "src/ptcap", "ptcap.capture": "capture", "ptcap.reader": "reader"}
MOST_MODULES = 16

# A module may import from its own room, and from the layers below it.
LAYERS = [
    ["__main__"],
    ["cli", "pytest_plugin"],
    ["", "recorder", "region", "fork_server"],
    ["capture", "export", "intake", "debugger"],
    ["answers"],
    ["decode"],
    ["reader"],
    ["elf"],
    ["text", "units", "lazy"],
    ["errors"],
]
READER_LAYERS = [
    [""],
    ["build"],
    ["session"],
    ["perfdata"],
    ["files", "model", "page_cache", "problems"],
]
NEVER = {("capture", "answers"), ("capture", "decode")}
DOOR = ("ptcap.decode", "answers")  # the public names of the answers, each imported on first use


@cache
def modules():
    found = {}
    for package, folder in ROOTS.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            name = ".".join([package, *parts]).removesuffix(".__init__")
            found[name] = ast.parse(path.read_text())
    return found


def imports_of(tree):
    """Wherever they stand: at the top, in a function, or only for the type checker."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in modules() or alias.name == "_native" else node.module


def room_of(module, package):
    return module.removeprefix(package).lstrip(".").partition(".")[0]


def against(layers, package, importer, imported):
    depth = {room: number for number, rooms in enumerate(layers) for room in rooms}
    source, target = room_of(importer, package), room_of(imported, package)
    assert source in depth, f"{importer} needs a place among the layers"
    if source == target or not target or (importer, target) == DOOR:
        return False
    is_shared = depth[source] == depth.get(target) and source not in LAYERS[3]
    return (source, target) in NEVER or (depth.get(target, 99) <= depth[source] and not is_shared)


@pytest.mark.parametrize(
    ("package", "layers"), [("ptcap", LAYERS), ("ptcap.reader", READER_LAYERS)]
)
def test_imports_run_one_way(package, layers):
    wrong = {
        f"{importer} imports {imported}"
        for importer, tree in modules().items()
        for imported in imports_of(tree)
        if importer.startswith(package) and imported.startswith(package)
        if against(layers, package, importer, imported)
    }
    assert not wrong, "\n".join(sorted(wrong))


def test_the_lower_layers_take_nothing_but_the_version_from_the_top():
    """`from ptcap import Session` would hide where an import leads."""
    top = {room for rooms in LAYERS[:3] for room in rooms}
    for importer, tree in modules().items():
        for node in ast.walk(tree) if room_of(importer, "ptcap") not in top else ():
            if isinstance(node, ast.ImportFrom) and node.module == "ptcap":
                names = {f"ptcap.{alias.name}" for alias in node.names}
                assert names <= {"ptcap.__version__", *modules()}, importer


def test_each_folder_says_what_it_holds_and_is_small():
    for name, tree in modules().items():
        assert ast.get_docstring(tree), f"{name} does not say what it is for"
        inside = [other for other in modules() if other.rpartition(".")[0] == name]
        folders = {other.rpartition(".")[0] for other in modules()}
        assert len(set(inside) - folders) <= MOST_MODULES, f"{name} has too many modules"
        assert name.rpartition(".")[0] in {"", *modules()}, f"{name} lacks an __init__.py"


def test_a_session_is_asked_and_not_looked_into():
    """It says how good its times are, and which of its files may be opened."""
    habits = r"session\._[a-z]|\.backend (?:[!=]=|in \()|session\.path / "
    found = [
        f"{name}: {match[0]}"
        for name, tree in modules().items()
        if room_of(name, "ptcap") in ("answers", "cli", "debugger", "decode", "export", "intake")
        for match in re.finditer(habits, ast.unparse(tree))
    ]
    assert not found
