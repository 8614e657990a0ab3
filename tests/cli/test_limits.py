"""The commands that read a session: short of memory, under sudo, and with workers."""

import os
import subprocess
import sys

import pytest

from ptcap import cli
from ptcap.decode.worker_pool import workers
from ptcap.errors import PtcapError
from tests.decode.programs import counted
from tests.support import NOBODY, ptcap_command

WITH_LITTLE_MEMORY = """
import resource, sys
from ptcap import cli
from ptcap.reader.session import layout
def read_json(path):
    resource.setrlimit(resource.RLIMIT_AS, (1, resource.RLIM_INFINITY))
    hoard = []
    while True:
        {}
layout.read_json = read_json
cli.main()
"""
WAYS = ["hoard.append(bytes(1000))", "__import__('mmap').mmap(-1, 1 << 30)", "import _decimal"]
WAYS.append("raise SystemError('error return without exception set')")


@pytest.mark.parametrize(
    ("command", "way"),
    [
        *((command, WAYS[0]) for command in ("report", "history", "export folded", "verify")),
        *(("report", way) for way in WAYS[1:]),
    ],
)
def test_running_out_of_memory_is_a_message(command, way):
    argv = [sys.executable, "-c", WITH_LITTLE_MEMORY.format(way), *command.split(), counted().path]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "ptcap: memory ran out")


def test_a_system_error_with_memory_to_spare_is_not_taken_for_that():
    assert not cli._is_out_of_memory(SystemError())


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
def test_under_sudo_a_new_page_is_the_callers(tmp_path):
    env = os.environ | {"SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)}
    (tmp_path / "old.html").touch()
    for name, owner in (("new.html", NOBODY), ("old.html", 0)):
        ptcap_command("report", counted().path, "--html", tmp_path / name, env=env)
        assert (tmp_path / name).stat().st_uid == owner


EXPORTING = """
import os, sys, ptcap
os.register_at_fork(before=lambda: print("forked"))
print("main ran")
for jobs in (1, 2):
    ptcap.export.export("folded", sys.argv[1], f"{sys.argv[2]}/{jobs}", jobs=jobs)
"""


def test_an_export_neither_forks_its_caller_nor_runs_it_again(tmp_path):
    (tmp_path / "caller.py").write_text(EXPORTING)
    argv = [sys.executable, tmp_path / "caller.py", counted().path, tmp_path]
    assert subprocess.check_output(argv, text=True) == "main ran\n"
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def test_a_workers_failure_reaches_the_caller_and_no_worker_is_left():
    with workers(counted(), 2) as pool:
        pid = pool.submit(os.getpid).result()
        with pytest.raises(MemoryError):
            pool.submit(bytearray, 1 << 60).result()
        with pytest.raises(PtcapError, match="was killed"):
            pool.submit(os._exit, 1).result()
    assert not os.path.exists(f"/proc/{pid}")


def test_the_subpackages_come_with_the_package_but_only_when_used():
    script = (
        "import sys, ptcap\n"
        "assert not {'ptcap.decode', 'ptcap.reader', 'ptcap.export'} & set(sys.modules)\n"
        "print(ptcap.decode.Gap.__name__, ptcap.reader.Cpu.__name__, ptcap.export.export.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Gap Cpu export\n"
