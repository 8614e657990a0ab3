"""--repeatable."""

import os
import shutil
import sys

import pytest

import ptcap
from ptcap import decode
from tests.capture.hardware.rig import both_backends
from tests.decode.programs import record
from tests.support import build, ptcap_command, tool


def test_the_count_depends_on_neither_the_environment_nor_the_folder(tmp_path):
    counts = set()
    for size in (1, 7, 40):
        folder = tmp_path / ("f" * size)
        folder.mkdir()
        program = shutil.copy(build("answers/checker.c"), folder)
        env = {f"NAME{n}": "x" * size for n in range(size)} | {"HOME": str(folder), "PATH": "/bin"}
        session = record(program, "12ab", env=env, cwd=folder, repeatable=True)
        assert session.stdout.startswith(b"12ab ")
        counts.add(decode.profile(session).instructions)
    assert len(counts) == 1


def test_pythons_hashes_repeat():
    script = "print(hash('a'), id(object()), len({str(n) for n in range(99)}))"
    runs = [record(sys.executable, "-S", "-c", script, repeatable=True) for _ in range(2)]
    assert runs[0].stdout == runs[1].stdout
    # Python reads the clock, and the vDSO starts that afresh if the kernel updates it meanwhile.
    diff = decode.diff_costs(*runs)
    retries = sum(f.instructions.difference for f in diff.functions if f.image.name == "[vdso]")
    assert diff.instructions.difference - retries == 0


def test_the_variables_that_are_passed_on(tmp_path):
    env = os.environ | {"ASKED": "1", "OTHER": "2", "LC_TIME": "C", "PTCAP_KEEP_ENV": "ASKED"}
    done = ptcap_command("run", "--repeatable", "-o", tmp_path / "out", "--", "env", env=env)
    names = {line.partition("=")[0] for line in done.stdout.splitlines()}
    assert names & {"ASKED", "OTHER", "LC_TIME", "PATH"} == {"ASKED", "LC_TIME", "PATH"}
    assert "PTCAP_KEEP_ENV" in done.stderr


def test_only_that_command_loses_its_randomisation():
    show = [tool("cat"), "/proc/self/personality"]
    assert int(record(*show, repeatable=True).stdout, 16) & 0x40000
    assert not int(record(*show).stdout, 16) & 0x40000


@both_backends
def test_on_hardware(rig, monkeypatch):
    """The virtual PMU counts nothing, so this compares the addresses that the program has."""
    monkeypatch.setenv("PTCAP_KEEP_ENV", "VPMU_STATE")  # by which the rig leaves the program
    seen = set()
    for size in (1, 40):
        folder = rig.directory / ("f" * size)
        folder.mkdir()
        monkeypatch.setenv(f"NAME{size}", "x" * size)
        monkeypatch.setenv("HOME", str(folder))
        program = shutil.copy(tool("cat"), folder)
        rig.record("--repeatable", target=[program, "/proc/self/stat", "/proc/self/auxv"])
        status, _, vector = rig.last.stdout.partition("\n")
        seen.add((*status.split()[25:28], *status.split()[44:47], vector))  # addresses
    assert len(seen) == 1


def test_a_running_process_is_refused():
    with pytest.raises(ptcap.UsageError, match="running process"):
        ptcap.trace(repeatable=True)
    assert (
        "running process" in ptcap_command("attach", "--repeatable", os.getpid(), status=2).stderr
    )
