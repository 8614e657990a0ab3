"""A call tree as a Python programmer sees it: the interpreter is part of the function it runs."""

from __future__ import annotations

import re
from array import array
from typing import TYPE_CHECKING

from ptcap.decode.model import Function, Image

if TYPE_CHECKING:
    from ptcap.reader import Session

EVALUATOR = "_PyEval_EvalFrameDefault"
FIRST_WITH_STUBS = (3, 12)

_INTERPRETER = re.compile(r"/(?:lib)?(python|pypy)(\d)(?:\.(\d+))?[^/]*$")
_ROW = 5  # words of a node: parent, function, calls, own instructions, own ticks


def fold_interpreter(nodes: bytes, names: dict[int, Function]) -> tuple[bytes, dict[int, Function]]:
    """A tally's tree and functions, rewritten. Without Python functions they stay as they are.

    Each frame of the interpreter's own file is counted as its caller. Outside all Python functions,
    as at start-up, they are one function, `[interpreter]`. Other files' functions stay.
    """
    if not any(function.kind == "python" for function in names.values()):
        return nodes, names
    interpreters = {function.image for function in names.values() if function.name == EVALUATOR}
    names, stand_ins = dict(names), _stand_ins(names, interpreters)
    folded = {number for number, function in names.items() if function.image in interpreters}
    for number in {stand_ins[number] for number in folded}:
        names[number] = Function("[interpreter]", names[number].image, 0, 0)

    old, new = memoryview(nodes).cast("Q"), array("Q", nodes[: 8 * _ROW])
    homes, absorbs = [0], [False]  # by old node and by new node
    children: dict[tuple[int, int], int] = {}
    for parent, number, calls, own, ticks in zip(
        *(old[_ROW + n :: _ROW] for n in range(_ROW)), strict=True
    ):
        home = homes[parent]
        if not (number in folded and absorbs[home]):
            key = home, stand_ins.get(number, number)
            if key not in children:
                children[key] = len(absorbs)
                absorbs.append(absorbs[home] or number in stand_ins)
                new.extend((*key, 0, 0, 0))
            home = children[key]
            new[home * _ROW + 2] += calls
        new[home * _ROW + 3] += own
        new[home * _ROW + 4] += ticks
        homes.append(home)
    return new.tobytes(), names


def _stand_ins(names: dict[int, Function], interpreters: set[Image]) -> dict[int, int]:
    """One id for all of an interpreter, and one for a Python function's stubs in all processes."""
    first: dict[object, int] = {}
    stand_ins = {}
    for number, function in sorted(names.items(), key=lambda item: item[1]):
        if function.kind == "python":
            stand_ins[number] = first.setdefault((function.name, function.file), number)
        elif function.image in interpreters:
            stand_ins[number] = first.setdefault(function.image, number)
    return stand_ins


def why_no_python(session: Session) -> tuple[str, str]:
    """The likeliest cause that no Python function was seen, and its fix."""
    found = {
        m.groups("") for mapping in session.mappings if (m := _INTERPRETER.search(mapping.filename))
    }
    versions = {
        (int(major), int(minor)) for name, major, minor in found if name == "python" and minor
    }
    newer = "run it with CPython 3.12 or newer, and record with --python"
    if not found:
        return "no CPython was among the files that ran", newer
    if not any(name == "python" for name, _, _ in found):
        return "PyPy gives its functions no native frames", newer
    if versions and max(versions) < FIRST_WITH_STUBS:
        return "Python {}.{} gives its functions no native frames".format(*max(versions)), newer
    if session.config.filter:
        return "--filter leaves out the stubs through which CPython calls them", "record without it"
    if flag := _isolating_flag(session.target.argv or [] if session.target else []):
        return (
            f"with {flag}, Python ignores the variable that --python sets",
            "add -X perf to its options",
        )
    return (
        "it was recorded without --python, or Python did not get PYTHONPERFSUPPORT=1 from it",
        "record with --python; if the environment is cleared, start Python with -X perf; and check "
        "that it was built with PY_HAVE_PERF_TRAMPOLINE and may write to /tmp",
    )


def _isolating_flag(argv: list[str]) -> str | None:
    """-E or -I among the options that come first."""
    for word in argv[1:]:
        if flags := re.match(r"-[bBdiOPqRsSuvx]*([EI])", word):
            return f"-{flags[1]}"
        if not word.startswith("-") or word in ("-c", "-m"):
            break
    return None
