"""Crashes as the software backend records them. The programs say where they will fault."""

import json
import signal
import subprocess
import sys

import pytest

import ptcap
from ptcap.answers.crash import crash_site
from ptcap.reader.session import layout
from tests import supervisors
from tests.capture.software.helpers import behaviour, running
from tests.support import PTCAP, ptcap_command, wait_until

UNMAPPED = "the address is not mapped"


def deaths(*flags):
    return behaviour("deaths.c", *flags)


@pytest.fixture(scope="module")
def record():
    with ptcap.Recorder(backend="software") as recorder:
        yield lambda case: recorder.run([deaths("-static"), case], stdout=subprocess.PIPE)


def shown(session):
    return [int(word, 16) for word in session.stdout.split() if word != b"ok"]


def names(thread):
    return [frame.function.name for frame in thread.stack]


@pytest.mark.parametrize(
    ("case", "name", "code", "cause"),
    [
        ("store", "SIGSEGV", 1, UNMAPPED),
        ("null_load", "SIGSEGV", 1, "a null pointer"),
        ("read_only", "SIGSEGV", 2, "a write to read-only memory"),
        ("wild_call", "SIGSEGV", 1, "a jump to an address that is not mapped"),
        ("call_to_data", "SIGSEGV", 2, "a jump to memory that is not executable"),
        ("not_canonical", "SIGSEGV", 128, "a general-protection fault"),
        ("past_a_file", "SIGBUS", 2, "past the end of a mapped file"),
        ("division", "SIGFPE", 1, "division by zero"),
        ("abort", "SIGABRT", -6, "the program aborted"),
        ("forbidden_call", "SIGSYS", None, "system call 110 is forbidden"),
        ("faulted_again", "SIGSEGV", 1, UNMAPPED),
        ("survived_then_aborted", "SIGABRT", -6, "the program aborted"),
    ],
)
def test_a_crash_has_its_signal_its_cause_and_its_address(record, case, name, code, cause):
    session = record(case)
    (crash,) = session.crashes
    assert (crash.signal, crash.code, [crash.address]) == (name, code, shown(session) or [None])
    assert cause in crash.cause
    assert (crash.pid, crash.tid, crash.core) == (session.target.pid, session.target.pid, None)
    assert (crash.returncode, crash.is_handled) == (-signal.Signals[name], False)
    assert ptcap.load(session.path).to_json()["crash"] == crash.to_json()


@pytest.mark.parametrize("case", ["wild_call", "aborted_in_handler"])
def test_both_engines_give_the_programs_own_registers(case):
    def registers(engine):
        with supervisors.run([deaths("-static"), case], engine=engine, repeatable=True) as session:
            return session.crash.registers

    translated, stepped = registers("translate"), registers("step")
    for each in translated, stepped:  # a system call leaves the flags there, with any trap flag
        each["r11"] &= ~0x100
    assert translated == stepped
    assert (translated["gs_base"], translated["eflags"] & 0x100) == (0, 0)


@pytest.mark.parametrize(
    ("case", "returncode"),
    [
        ("raised_at_once", -signal.SIGSEGV),
        ("raised_on_return", -signal.SIGSEGV),
        ("aborted_in_handler", -signal.SIGABRT),
        ("probed_in_handler", -signal.SIGABRT),
        ("exited_in_handler", signal.SIGSEGV),
    ],
)
def test_a_handler_that_ends_the_process_does_not_hide_the_fault(record, case, returncode):
    session = record(case)
    crash = session.crash
    assert (crash.signal, crash.address, crash.is_handled) == ("SIGSEGV", 0x1238, True)
    assert crash.returncode == session.returncode == returncode
    site = crash_site(session, crash, count=1, tail=64 << 10)
    assert names(site.thread)[:3] == ["store", case, "main"]
    assert site.thread.steps[-1].target.function.name == "store"
    assert site.operands[1:] == ({"rdi": 0x1230, "rsi": 42}, [0x1238])


@pytest.mark.parametrize(
    ("case", "is_handled"),
    [("overflow", False), ("overflow_reported", True), ("overflow_with_no_stack", False)],
)
def test_a_stack_overflow_is_called_one(record, case, is_handled):
    crash = record(case).crash
    assert (crash.cause, crash.is_handled) == ("the stack overflowed", is_handled)
    assert abs(crash.address - crash.registers["rsp"]) < 4096


def test_a_fault_that_is_survived_is_no_crash(record):
    session = record("survived")
    assert (session.returncode, session.crash, session.to_json()["crash"]) == (3, None, None)


def test_a_signal_that_was_sent_names_its_sender(record):
    session = record("sent_by_a_child")
    _, child = session.processes
    assert (session.crash.sender, session.crash.address) == (child.pid, None)
    assert session.crash.cause == f"process {child.pid} sent it"
    assert crash_site(session, session.crash, count=1).operands is None


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("in_children", [(1, 0x1238), (3, None)]),
        ("after_its_children", [(0, 16), (1, 0x1238), (3, None)]),
        ("as_its_child_did", [(1, 0x1238), (3, None), (0, None)]),
    ],
)
def test_every_process_that_crashes_is_listed(record, case, expected):
    session = record(case)
    pids = [process.pid for process in session.processes]
    assert [(pids.index(crash.pid), crash.address) for crash in session.crashes] == expected


@pytest.mark.parametrize(
    ("case", "register", "value", "addresses"),
    [
        ("not_canonical", "rdi", 0xDEADBEEFDEADBEEF, [0xDEADBEEFDEADBEF7]),
        ("wild_call", "rax", 0x41414141, None),
        ("division", "rcx", 0, []),
    ],
)
def test_the_registers_that_the_instruction_used(record, case, register, value, addresses):
    session = record(case)
    operands = crash_site(session, session.crash, count=1).operands
    assert operands.registers[register] == value
    assert operands.addresses == (
        [session.crash.registers["rsp"]] if addresses is None else addresses
    )


def test_a_fault_outside_the_trace_still_has_its_instruction():
    with supervisors.run([deaths(), "store"], backend="software", filter="main") as session:
        site = crash_site(session, session.crash, count=1)
    assert (names(site.thread), site.is_at_fault) == (["main"], False)
    assert site.operands.instruction.place.function.name == "store"
    assert site.operands.registers == {"rdi": 0x1230, "rsi": 42}


def test_an_end_after_the_recording_is_not_its_crash():
    with supervisors.run([deaths(), "store"], backend="software", trigger="shown") as session:
        assert (session.returncode, session.crash) == (-signal.SIGSEGV, None)


def test_every_view_names_the_crash_of_a_thread(tmp_path):
    out = tmp_path / "s"
    command = "run", "--backend", "software", "-o", out, deaths("-static"), "in_a_thread"
    texts = [ptcap_command(*command, status=139).stderr]
    session = ptcap.load(out)
    pid, tid = session.target.pid, session.threads[-1].tid
    for view in "info", "report", "history":
        texts.append(ptcap_command(view, out).stdout)
        crash = json.loads(ptcap_command(view, out, "--json").stdout)["crash"]
        assert crash.items() >= session.crash.to_json().items()
    for text in texts:
        assert f"SIGSEGV at 0x1238: {UNMAPPED}" in text
        assert f"in thread {tid} (deaths) of process {pid} (deaths)" in text
    assert list(crash["registers_used"].values()) == crash["addresses_used"] == [0x1238]
    assert "= 0x1238, memory at 0x1238" in texts[-1]


def test_a_process_that_was_attached_to(tmp_path):
    with running([deaths(), "when_told"]) as process:
        process.stdout.readline()
        command = ["attach", "--backend", "software", "--core", "-o", tmp_path / "s"]
        with running([*PTCAP, *command, process.pid], stderr=subprocess.PIPE) as attach:
            attach.stderr.readline()
            process.stdin.write(b"\n")
            assert b"SIGSEGV at 0x1238" in attach.stderr.read()
        assert process.wait() == -signal.SIGSEGV
    assert ptcap.load(tmp_path / "s").crash.core.is_file()


def test_a_region_with_faulthandler(tmp_path):
    code = f"""if True:
        import ctypes, faulthandler, ptcap
        faulthandler.enable()
        with ptcap.trace(backend="software", output={str(tmp_path / "s")!r}):
            ctypes.c_int.from_address(0x1238).value
    """
    done = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, check=False)
    assert (done.returncode, b"Segmentation fault" in done.stderr) == (-signal.SIGSEGV, True)
    wait_until((tmp_path / "s").exists)
    crash = ptcap.load(tmp_path / "s").crash
    assert (crash.signal, crash.address, crash.is_handled) == ("SIGSEGV", 0x1238, True)


@pytest.mark.parametrize(
    ("damage", "fault"),
    [({"registers": {"rip": "x"}}, "registers"), ({"pid": None}, "pid"), ({"cause": 1}, "cause")],
)
def test_a_damaged_crash_is_refused(record, tmp_path, damage, fault):
    path = record("store").save(tmp_path / "s") / layout.MANIFEST
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"crash": manifest["crash"] | damage}))
    with pytest.raises(ptcap.SessionError, match=fault):
        _ = ptcap.load(path.parent).crash


def test_an_older_session_has_what_its_status_says(record, tmp_path):
    path = record("store").save(tmp_path / "s") / layout.MANIFEST
    manifest = json.loads(path.read_text())
    del manifest["crash"], manifest["other_crashes"]
    path.write_text(json.dumps(manifest))
    crash = ptcap.load(path.parent).crash
    assert (crash.signal, crash.tid, crash.address) == ("SIGSEGV", crash.pid, None)
