"""ptcap as users install it, run from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import ptcap
from tests.capture.software.helpers import behaviour
from tests.judges import assert_same_flow, libipt, perf
from tests.support import ROOT, tool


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


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_installed_ptcap_records_a_program(route, tmp_path):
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
    argv = [home / "bin" / "ptcap", "run", "--backend=software", "-o", "out", "--"]
    subprocess.run([*argv, behaviour("flow.c"), "recursion"], cwd=tmp_path, check=True)
    subprocess.run([argv[0], "report", "out", "--html", "out.html"], cwd=tmp_path, check=True)
    assert argv[0].read_bytes().startswith(b"\x7fELF")  # and has the name that AFL++ looks for
    assert b"__AFL_SHM_ID\0" in argv[0].read_bytes()
    fuzzed = [argv[0], "afl", "--backend=software", "--", behaviour("flow.c")]
    subprocess.run(fuzzed, cwd=tmp_path, check=True)
    assert_same_flow(
        libipt.instructions(ptcap.load(tmp_path / "out")),
        perf.instructions(tmp_path / "out" / "perf.data"),
    )
