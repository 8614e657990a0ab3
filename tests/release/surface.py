"""All that users of the installed ptcap can rely on, as one line for each fact.

It uses nothing but what it describes, so it runs against any release.
"""

import ast
import enum
import importlib
import inspect
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import click

FIXTURES = Path(__file__).parent.parent / "fixtures"
MODULES = ["ptcap", "ptcap.decode", "ptcap.decode.symbols", "ptcap.export", "ptcap.reader"]
# The manual lets these change, but they list their names in `__all__`.
NAMES_ONLY = ["ptcap.capture.host", "ptcap.reader.build"]
OWN_USE = {f"ptcap.decode.ImageFile.{name}" for name in ("elf", "symbols", "function_die")}
PROTOCOLS = ["__bool__", "__call__", "__enter__", "__exit__", "__iter__", "__len__"]
NEEDS = " needs "  # the one kind of fact that may go, and may not come
CRASH = "int *p; __attribute__((noinline)) void f(void) { *p = 0; } int main(void) { f(); }"


def library():
    for module in map(importlib.import_module, MODULES + NAMES_ONLY):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if module.__name__ in MODULES and inspect.isclass(value):
                yield from _class(path, value)
            elif module.__name__ in MODULES and inspect.isfunction(value):
                yield from _signature(path, value)
    yield from _class("ptcap.capture.host.Check", sys.modules["ptcap.capture.host"].Check)
    for name, format in sys.modules["ptcap.export"].FORMATS.items():
        yield f"ptcap.export.FORMATS[{name}] has the suffix {format.suffix}"
        yield from (f"ptcap.export.FORMATS[{name}] takes {option}" for option in format.options)


def _class(path, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} is {member.value}" for member in cls)
        return
    own = [base for base in cls.__mro__ if base.__module__.startswith("ptcap")]
    for base in cls.__mro__[1:-1]:
        yield f"{path} is a {base.__name__}"
    if hasattr(cls, "_fields"):
        yield f"{path} has exactly the fields {', '.join(cls._fields)}"
        yield from (f"{path}(){NEEDS}{f}" for f in cls._fields if f not in cls._field_defaults)
        yield f"{path}()"
    elif makers := [m for m in (cls.__init__, cls.__new__) if inspect.isfunction(m)]:
        yield from _signature(path, makers[0], skipped=1)
    for name in {name for base in own for name in _attributes(base)}:
        if (name[0] != "_" or name in PROTOCOLS) and f"{path}.{name}" not in OWN_USE:
            yield f"{path}.{name}"
            if name[0] != "_" and inspect.isroutine(method := getattr(cls, name, None)):
                is_unbound = inspect.isfunction(inspect.getattr_static(cls, name))
                if callable(method):
                    yield from _signature(f"{path}.{name}", method, skipped=is_unbound)


def _attributes(cls):
    yield from vars(cls)
    yield from inspect.get_annotations(cls)
    if "__init__" in vars(cls) and not hasattr(cls, "__dataclass_fields__"):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] * (ast.unparse(node.value) == "self")


def _signature(path, function, skipped=0):
    yield f"{path}()"
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    for index, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"{path}() takes any arguments"
        elif parameter.kind == parameter.VAR_KEYWORD:
            typed = re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation))
            keywords = function.__globals__[typed[1]].__annotations__ if typed else ["any keyword"]
            yield from (f"{path}() takes {keyword}" for keyword in keywords)
        else:
            if parameter.kind != parameter.POSITIONAL_ONLY:
                yield f"{path}() takes {parameter.name}"
            if parameter.kind != parameter.KEYWORD_ONLY:
                yield f"{path}() takes {parameter.name} as argument {index + 1}"
            if parameter.default is parameter.empty:
                yield f"{path}(){NEEDS}{parameter.name}"


def command_line():
    group = importlib.import_module("ptcap.cli").cli
    context = click.Context(group)
    commands = {f"ptcap {n}": group.get_command(context, n) for n in group.list_commands(context)}
    for path, command in {"ptcap": group, **commands}.items():
        yield f"$ {path}"
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        for parameter in command.params:
            if parameter in arguments:
                many = "..." * (parameter.nargs < 0)
                words = [f"ARGUMENT{arguments.index(parameter) + 1}{many}"]
            else:
                value = "" if parameter.is_flag or parameter.count else " VALUE"
                words = [flag + value for flag in parameter.opts + parameter.secondary_opts]
            for word in words:
                yield f"$ {path} {word}"
                choices = getattr(parameter.type, "choices", ())
                yield from (f"$ {path} {word} may be {choice}" for choice in choices)
                yield from [f"$ {path}{NEEDS}{word}"] * parameter.required
                yield from [f"$ {path} {word} repeats"] * parameter.multiple


def json_keys(scratch):
    """From real output: of a crash, of a process that waits, and of a lossy hardware recording."""

    def output(command, *arguments):
        argv = [sys.executable, "-m", "ptcap", *command.split(), "--json", *arguments]
        done = subprocess.run(argv, cwd=scratch, capture_output=True, text=True, check=False)
        text = done.stderr if command == "run" else done.stdout
        assert text.strip(), f"{command}: {done.stderr}"
        return _keys(f"$ ptcap {command} --json: ", json.loads(text))

    subprocess.run(["gcc", "-g", "-xc", "-o", scratch / "app", "-"], input=CRASH.encode())
    yield from output("run", "--backend=software", "-o", "crash", "--", "./app")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as waiting:
        yield from output("attach", "--backend=software", "--duration=50ms", str(waiting.pid))
    yield from output("extract", FIXTURES / "lossy.data", "-o", "lossy")
    yield from output("doctor")
    yield from output("export", "folded", "crash")
    yield from output("packets --count", FIXTURES / "session-1")
    for session in ("crash", "lossy"):
        for command in ("info", "maps", "verify", "report --tree", "history"):
            yield from output(command, session)
        for name in ("session.json", "maps.json", "tasks.json"):
            yield from _keys(f"{name}: ", json.loads((scratch / session / name).read_text()))
    yield from output("packets", "lossy", "-n", "5000")
    for path in (scratch / "crash").iterdir():
        yield f"a session holds {path.name}"


def _keys(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{prefix}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            # These hold what this machine or this trace happens to have.
            yield from () if key in ("pt", "gap_counts") else _keys(f"{prefix}.{key}", item)


def facts(scratch):
    return {*library(), *command_line(), *json_keys(scratch)}


def broken(released, current):
    """The promises of a release that the `current` facts do not keep."""
    gone = {fact for fact in released - current if NEEDS not in fact}
    demands = {fact for fact in current - released if NEEDS in fact}
    new = {fact for fact in demands if fact.partition(NEEDS)[0] in released}
    return sorted(f"gone: {fact}" for fact in gone) + sorted(f"new: {fact}" for fact in new)
