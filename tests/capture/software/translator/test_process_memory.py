"""A process gets the home of one that has ended, with nothing left of that one's use."""

import signal
import subprocess
import sys

import pytest

from ptcap.capture.software.translator.mapping import path_for
from ptcap.capture.software.translator.shared_memory import our_own
from tests.capture.software.helpers import (
    behaviour,
    flows,
    passes,
    patch_supervisor,
    record,
    record_as_native,
    running,
)

HOMES = "grep -m1 '^7e8080001000-' /proc/self/maps | awk '{ print $5 }'; " * 6
MAPS_IT = """
import mmap, os, sys
descriptor = os.open(sys.argv[1], os.O_RDWR)
memory = mmap.mmap(descriptor, 0)
os.closerange(3, 100)
print(flush=True)
sys.stdin.read()
"""
KEEPS_ITS_SIGNAL = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGSTKFLT})
os.kill(os.getpid(), signal.SIGSTKFLT) if sys.argv[1] == "process" else signal.raise_signal(16)
os.execv("/bin/grep", ["grep", "Pnd", "/proc/self/status"])
"""
SEARCHES_OUR_MEMORY = """
import ctypes, mmap, sys
if sys.argv[1] == "leave":
    page = mmap.mmap(-1, 4096, prot=7)
    page.write(b"\\x48\\xb8" + b"terceSym"[::-1] + b"\\xc3")  # movabs rax, ...; ret
    function = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))
    for _ in range(1000):
        function()
for line in open("/proc/self/maps"):
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    if start in (0x7E8070000000, 0x7E8080001000):
        print(int(b"terceSym"[::-1] in ctypes.string_at(start, end - start)), end="")
print()
"""


def test_later_processes_get_the_same_few_files():
    inodes = record(["sh", "-c", HOMES]).stdout.split()
    assert len(inodes) == 6
    assert len(set(inodes)) < 6


def test_a_file_is_not_ours_alone_while_anyone_has_it_mapped():
    shared = our_own(range(4096))
    assert shared.is_ours_alone()
    path = path_for("self", shared.descriptor).rstrip(b"\0").decode()
    with running([sys.executable, "-c", MAPS_IT, path]) as process:
        process.stdout.readline()
        assert not shared.is_ours_alone()
    assert shared.is_ours_alone()
    shared.close()


def test_no_translation_of_the_last_process_is_left():
    program = behaviour("changing_code.c", "-static", "-Wl,--no-warnings")
    cases = ["mprotect_cycles", "rewritten_in_place"]
    script = "".join(f'setarch -R "$0" {case}; ' for case in cases * 3) + ":"
    _, *children = flows(record_as_native(["sh", "-c", script, program]))
    assert len(children) == 6


def test_nothing_of_the_last_process_can_be_read(monkeypatch):
    patch_supervisor(  # so that each area is free in time, and the home is used again
        monkeypatch,
        "from ptcap.capture.software.translator import recovery; recovery._WORTH_LENDING = 1 << 30",
    )
    script = '"$0" -c "$1" leave; "$0" -c "$1" look; "$0" -c "$1" look; :'
    first, *later = record(["sh", "-c", script, sys.executable, SEARCHES_OUR_MEMORY]).stdout.split()
    assert first.startswith(b"1")
    assert later == [b"00", b"00"]


def test_a_process_that_cannot_open_our_files_makes_its_own(monkeypatch):
    patch_supervisor(
        monkeypatch,
        "from ptcap.capture.software.translator import mapping; "
        "mapping.path_for = lambda *_: b'/nonexistent' + bytes(1)",
    )
    passes([behaviour("tasks.c"), "cancellation"])
    maps = record(["cat", "/proc/self/maps"]).stdout.decode().splitlines()
    ours = [line for line in maps if line.startswith(("7e807", "7e808"))]
    assert len(ours) == 3
    assert all("/memfd: " in line for line in ours)


@pytest.mark.parametrize("sent_to", ["process", "thread"])
def test_mapping_leaves_a_pending_signal_alone(sent_to):
    """Even the one by which the mapping says that it is done."""
    argv = [sys.executable, "-c", KEEPS_ITS_SIGNAL, sent_to]
    assert b"%016x" % (1 << signal.SIGSTKFLT - 1) in subprocess.check_output(argv)
    record_as_native(argv)
