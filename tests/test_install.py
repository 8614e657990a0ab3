"""ptcap as users install it, run from outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import ptcap
from tests.judges import afl, assert_same_flow, libipt, perf
from tests.support import ROOT, tool

PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.S)
APP = """#include <stdio.h>
int main(int argc, char **argv)
{
    return printf("%d\\n", argc > 1 ? getc(fopen(argv[1], "r")) : 0) < 0;
}
"""


def sources():
    return {
        path.relative_to(folder.parent if folder.name != "src" else folder).as_posix()
        for folder in (ROOT / "capture", ROOT / "reader", ROOT / "src")
        for path in folder.rglob("*")
        if path.suffix in (".py", ".pyi", ".typed", ".html", ".css", ".js")
    }


def build_wheel(tmp_path):
    """By way of the source distribution, as `python -m build` does it."""
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "ptcap-*")
    copy = shutil.copytree(ROOT, tmp_path / "checkout", symlinks=True, ignore=unwanted)
    shutil.rmtree(copy / "build", ignore_errors=True)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", copy], check=True)
    return next(copy.glob("dist/*.whl"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_ptcap_runs_every_command_of_the_readme(route, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    site = next(home.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    package = build_wheel(tmp_path) if route == "wheel" else tool("git") and f"git+{ROOT.as_uri()}"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *offline, package], cwd=tmp_path, check=True)

    installed = {path.relative_to(site).as_posix() for path in site.rglob("*")}
    assert {
        name if name.startswith("ptcap/") else f"ptcap/{name}" for name in sources()
    } <= installed
    follow_the_readme(home / "bin", tmp_path / "work")


def follow_the_readme(programs, folder):
    readme, ptcap_command = (ROOT / "README.md").read_text(), programs / "ptcap"
    (folder / "in").mkdir(parents=True)
    (folder / "in" / "seed").write_text("seed")
    (folder / "app.c").write_text(APP)
    subprocess.run([tool("gcc"), "-g", "app.c", "-o", "app"], cwd=folder, check=True)
    for name in ("old", "new", "good", "bad"):
        argv = ["./app", "in/seed"] if name == "bad" else ["./app"]
        subprocess.run([ptcap_command, "run", "-o", name, "--", *argv], cwd=folder, check=True)
    variables = {**os.environ, **afl.ANY_MACHINE, "AFL_BENCH_JUST_ONE": "1", "AFL_FAST_CAL": "1"}
    variables["PATH"] = f"{programs}:{os.environ['PATH']}"
    commands = re.findall(r"`((?:ptcap|afl-fuzz) [^`]+ [^`]+)`", readme)
    commands += re.findall(r"^scripts/(ptcap [^#]+)#", readme, re.M)
    commands += [f"python -c {shlex.quote(re.findall(PYTHON_BLOCK, readme)[0])}"]
    assert len(commands) >= 13 and tool("gdb") and tool("afl-fuzz")
    for command in commands:
        place = {"cwd": folder, "env": variables, "stdin": subprocess.DEVNULL}
        subprocess.run(command, shell=True, check=True, **place)
    assert_same_flow(
        libipt.instructions(ptcap.load(folder / "out")),
        perf.instructions(folder / "out" / "perf.data"),
    )
