"""--core, as the real gdb reads it, and crashes on the virtual PMU."""

import os
import re
import signal
import subprocess

import pytest

import ptcap
from ptcap.capture.crash import core_file
from ptcap.elf.headers import SEGMENT
from ptcap.reader.session.verify import find_damage
from tests.capture.hardware.rig import CPU, both_backends, kinds
from tests.capture.software.helpers import behaviour, record
from tests.support import ptcap_command, tool, wait_until

EXPECTED = {
    "$_siginfo._sifields._sigfault.si_addr": "(void *) 0x1238",
    "$ymm9.v4_int64": "{11, 22, 33, 44}",
    "$_inferior_thread_count": "3",
    "$gs_base": "0",
    "own_number": "99",
    "counter": "8",
    "*kept@11": '"on the heap"',
    "untouched[4L << 30] + 0": "5",
    "untouched[7] + 0": "0",
    "large[11 << 20] + 0": "9",
}


def deaths(*flags):
    return behaviour("deaths.c", *flags)


def gdb(core, *commands):
    asked = [word for command in commands for word in ("-ex", command)]
    command = [tool("gdb"), "-nx", "-batch", "-iex", "set debug-file-directory", deaths(), core]
    return subprocess.run(
        [*command, *asked], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    ).stdout


def values_in(core, expressions):
    said = gdb(core, *(f"print {expression}" for expression in expressions))
    assert not re.search("warning: (?!Source file)", said), said
    found = re.findall(r"(?m)^(?:\$\d+ = (.*)|Cannot access memory.*)", said)
    return dict(zip(expressions, found, strict=True))


def segments(core):
    listed = subprocess.check_output([tool("readelf"), "-lW", core], text=True)
    return [line.split() for line in listed.splitlines() if line.lstrip().startswith("LOAD")]


@pytest.fixture(scope="module")
def threads():
    return record([deaths(), "in_a_thread"], core=True)


def test_gdb_reads_memory_and_every_threads_registers(threads):
    assert values_in(threads.crash.core, [*EXPECTED, "*secret"]) == EXPECTED | {"*secret": ""}
    said = gdb(threads.crash.core, "thread apply all print own_number", "info auxv", "bt 1")
    assert sorted(re.findall(r"\$\d+ = (\d+)", said)) == ["1", "2", "99"]
    assert f"#0  {threads.crash.registers['rip']:#018x} in store_with_vectors" in said
    assert re.search(r"AT_EXECFN .*deaths", said)
    assert "in_a_thread'.\nProgram terminated with signal SIGSEGV" in said


def test_a_core_is_small_private_and_checked(threads):
    status = threads.crash.core.stat()
    assert (status.st_size < 14 << 20, status.st_mode & 0o777) == (True, 0o600)
    assert not threads.problems + find_damage(threads)
    assert threads.crash.to_json()["core"] in threads.checksums.names
    assert "with any secrets" in ptcap_command("info", threads.path).stdout


def test_threads_that_fault_together_are_all_there():
    session = record([deaths(), "all_at_once"], core=True, cpu="all")
    index = [thread.tid for thread in session.threads[1:]].index(session.crash.tid)
    assert (session.crash.address, session.problems) == (0x1238 + 4 * index, [])
    notes = subprocess.check_output([tool("readelf"), "-n", session.crash.core], text=True)
    assert notes.count("NT_PRSTATUS") == 9


def test_nothing_of_ptcaps_is_in_the_core_of_any_process():
    session = record([deaths(), "after_its_children"], core=True)
    assert len(session.crashes) == 3
    for crash in session.crashes:
        assert not [row for row in segments(crash.core) if int(row[2], 16) >> 40 == 0x7E]
    files = re.findall(r"(?m)0x\w+ +0x\w+ +0x\w+ +0x\w+ +(/.*)", gdb(crash.core, "info proc map"))
    assert {*map(os.path.basename, files)} == {"deaths", "libc.so.6", "ld-linux-x86-64.so.2"}


def test_what_does_not_fit_is_unknown_and_not_zero():
    session = record([deaths(), "in_a_thread"], core=True, max_size="2M")
    assert [problem.kind for problem in session.problems] == ["core-cut"]
    assert session.crash.core.stat().st_size + sum(s.size for s in session.streams) <= 2 << 20
    assert values_in(session.crash.core, EXPECTED) == EXPECTED | {"large[11 << 20] + 0": ""}


def test_a_core_with_no_room_costs_only_the_core():
    session = record([deaths("-static"), "store"], core=True, max_size="16K")
    assert [problem.kind for problem in session.problems] == ["missing-core"]
    assert (session.crash.address, session.crash.core) == (0x1238, None)


def test_more_segments_than_an_elf_header_can_count(tmp_path):
    segment = SEGMENT.pack(1, 6, 0, 4096, 0, 0, 4096, 4096)
    (tmp_path / "core").write_bytes(core_file._header(128, 70_000) + segment * 70_000)
    said = subprocess.check_output([tool("readelf"), "-h", tmp_path / "core"], text=True)
    assert "65535 (70000)" in said


@both_backends
def test_on_hardware_a_core_brings_a_tracer(rig):
    session = rig.record("--core", target=[deaths(), "in_a_thread"], status=139)
    assert (session.crash.address, session.crash.tid) == (0x1238, session.threads[-1].tid)
    assert "memory at 0x1238" in rig.last.stderr
    assert values_in(session.crash.core, EXPECTED) == EXPECTED


def test_on_hardware_only_the_signal_is_known_by_default(rig):
    crash = rig.record(target=[deaths(), "store"], status=139).crash
    assert (crash.signal, crash.address, crash.registers) == ("SIGSEGV", None, None)
    assert "--watch-crashes" in rig.last.stderr


def test_on_hardware_a_recorder_watches_every_process(rig):
    rig.python(f"""
        with ptcap.Recorder(cpu=CPU, watch_crashes=True) as recorder:
            for case, addresses in ("after_its_children", [16, 0x1238, None]), ("survived", []):
                session = recorder.run([{str(deaths())!r}, case], stdout=-3)
                assert [crash.address for crash in session.crashes] == addresses
                assert not any(crash.core for crash in session.crashes)
    """)


@both_backends
def test_on_hardware_after_an_attach(rig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([deaths(), "when_told"], **pipes) as process:
        process.stdout.readline()
        with rig.start("--cpu", CPU, "--core", process.pid, verb="attach") as attach:
            wait_until(rig.ready.exists)
            process.stdin.write(b"\n")
            assert b"SIGSEGV at 0x1238" in attach.communicate()[1]
    assert process.returncode == -signal.SIGSEGV
    assert ptcap.load(rig.output).crash.core.is_file()


def test_on_hardware_in_a_region(rig):
    rig.python("""
        import ctypes, os, time
        if not os.fork():
            with ptcap.trace(cpu=CPU, output=OUT, watch_crashes=True):
                time.sleep(0.05)
                ctypes.c_int.from_address(0x1238).value
        assert os.wait()[1] & 0x7F == 11
    """)
    wait_until(lambda: rig.output.exists() and not rig.processes())
    assert ptcap.load(rig.output).crash.address == 0x1238


def test_on_hardware_leak_checks_still_work(rig):
    leaky = ["sh", "-c", f"{deaths('-fsanitize=leak')} survived; exit $?"]
    assert kinds(rig.record("--core", target=leaky, status=3)) == {"unwatched"}
    assert "LeakSanitizer has encountered" not in rig.last.stderr
