"""What tests of every part need: programs to trace, the command line, and reasons to skip."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
PTCAP = [sys.executable, "-m", "ptcap"]
NOBODY = 65534

COMPILERS = {
    ".c": ["gcc", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"],
    ".cpp": ["g++", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread"],
    ".S": ["gcc", "-nostdlib", "-static"],
    ".rs": ["rustc", "-O", "-g"],
    ".go": ["go", "build"],
}


def missing(reason, switch="PTCAP_REQUIRE_TOOLS"):
    """Skip the test, or fail it where the environment variable `switch` forbids the skip."""
    if os.environ.get(switch):
        pytest.fail(f"{reason}, and {switch} is set")
    pytest.skip(reason)


def tool(name):
    """The path of a program that the test needs."""
    return shutil.which(name) or missing(f"{name} is not installed")


@cache
def new_python():
    """A CPython that can give its functions native frames, which came with 3.12."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    names = [f"python3.{minor}" for minor in range(12, 16)]
    places = [sys.executable, *names, *sorted(pyenv.glob("versions/3.1[2-9]*/bin/python3"))]
    check = "import sys; sys.is_stack_trampoline_active; print(sys.executable, end='')"
    for place in filter(None, map(shutil.which, [*places, ROOT / ".venv/cpython/bin/python3"])):
        if path := subprocess.run([place, "-c", check], capture_output=True, text=True).stdout:
            return path
    return missing("CPython 3.12 or newer is not installed")


def corpus():
    """The folder of public recordings."""
    if not os.environ.get("PTCAP_CORPUS"):
        pytest.skip("PTCAP_CORPUS does not name a folder of public recordings")
    return Path(os.environ["PTCAP_CORPUS"])


@cache
def build(source, *flags):
    """Compile a file, named in full or within tests/programs, where any user can run it."""
    source = PROGRAMS / source
    compiler, *defaults = COMPILERS[source.suffix]
    inputs = [source, *sorted(source.parent.glob("*.h"))]
    recipe = repr((str(source), defaults, flags, [path.read_bytes() for path in inputs]))
    builds = Path(tempfile.gettempdir(), f"ptcap-test-programs-{os.getuid()}")
    program = builds / hashlib.sha256(recipe.encode()).hexdigest()[:16] / source.stem
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        fresh = program.with_name(f"{source.stem}-{os.getpid()}")
        subprocess.run([tool(compiler), *defaults, "-o", fresh, source, *flags], check=True)
        fresh.replace(program)
    return program


def ptcap_command(*arguments, status=0, **options):
    """Run the command line, check its exit status, and return the finished process."""
    options = {"capture_output": True, "text": True, "errors": "surrogateescape", **options}
    done = subprocess.run([*PTCAP, *map(str, arguments)], check=False, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in str(done.stderr), done.stderr
    return done


def output_of(name, *arguments, **options):
    """What a tool prints."""
    return subprocess.check_output([tool(name), *map(str, arguments)], text=True, **options)


def wait_until(condition):
    """For something that gives no notice. The test's own timeout bounds this."""
    while not (result := condition()):
        time.sleep(0.002)
    return result


def is_alive(process):
    import psutil  # so that a Python without ptcap can still use `build`

    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def unprivileged():
    """A command prefix that drops root, keeping only the right to read our own installation."""
    if os.getuid():
        return []
    ids = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [tool("setpriv"), *ids, *read]
