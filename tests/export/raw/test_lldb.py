"""lldb loads the bundle, and shows the instructions that ran."""

import json
import re
from array import array

import pytest

import ptcap
from ptcap.export import export
from tests.export.raw import sessions
from tests.judges import libipt
from tests.reader.builder import PID, TRUNCATED, Builder, psb_block, string
from tests.support import build, tool

# For each thread of each process: its id, and the address of each instruction or the error.
DUMP = """
import json, lldb
flows = {}
for target in lldb.debugger:
    for thread in target.process:
        cursor = target.GetTrace().CreateNewCursor(lldb.SBError(), thread)
        cursor.SetForwards(True)
        cursor.Seek(0, lldb.eTraceCursorSeekTypeBeginning)
        flow = flows[thread.id] = []
        while cursor.HasValue():
            if cursor.IsError():
                flow.append(cursor.GetError())
            elif cursor.IsInstruction():
                flow.append(cursor.GetLoadAddress())
            cursor.Next()
json.dump(flows, open("flows.json", "w"))
"""


def run_lldb(exported, more=""):
    return sessions.shell(exported.command.replace("&& lldb ", f"&& {tool('lldb-22')} -b ") + more)


def decoded(exported):
    (exported.path / "dump.py").write_text(DUMP)
    run_lldb(exported, " -o 'script exec(open(\"dump.py\").read())'")
    flows = json.loads((exported.path / "flows.json").read_text())
    assert not [item for flow in flows.values() for item in flow if isinstance(item, str)][:5]
    return {int(tid): array("Q", flow) for tid, flow in flows.items()}


@pytest.mark.parametrize(("arguments", "preset"), [(["family"], None), ([], "coverage")])
def test_a_software_session(arguments, preset, tmp_path):
    session, flows = sessions.recorded(*arguments, preset=preset)
    exported = export("lldb", session, tmp_path / "it's out")
    assert decoded(exported) == flows
    assert not [note for note in exported.notes if "different code" in note]


@pytest.mark.parametrize("preset", [None, "coverage"])
def test_system_calls_at_every_distance_from_a_psb(preset, tmp_path):
    source = tmp_path / "calls.S"
    source.write_text(
        ".globl _start; _start: mov $20000, %ebx; 1: mov $24, %eax; syscall; dec %ebx; jnz 1b;"
        "xor %edi, %edi; mov $231, %eax; syscall\n"
    )
    session = ptcap.run([build(source)], backend="software", preset=preset)
    assert decoded(export("lldb", session, tmp_path / "out")) == libipt.instructions(session)


@pytest.mark.parametrize("cpu_wide", [False, True])
def test_a_per_cpu_session_without_its_strangers(cpu_wide, tmp_path):
    session, flows = sessions.per_cpu(cpu_wide)
    exported = export("lldb", session, tmp_path / "out")
    assert not sessions.names_the_stranger(exported)
    assert decoded(exported) == flows


def test_the_printed_command_shows_symbols(tmp_path):
    text = run_lldb(export("lldb", sessions.recorded(preset="coverage")[0], tmp_path / "out"))
    assert re.search(r"libc\.so\.6`\w*exit", text)


def test_code_that_was_patched_in_place(tmp_path):
    session, flows = sessions.recorded("patch")
    assert decoded(export("lldb", session, tmp_path / "out")) == flows


def test_code_that_changed_is_pointed_out(tmp_path):
    exported = export("lldb", sessions.recorded("rewrite")[0], tmp_path / "out")
    assert "different code at one address" in exported.notes[0]


def test_a_break_in_the_trace_is_marked(tmp_path):
    builder = Builder().comm(b"x").trace(psb_block(1), flags=TRUNCATED).trace(psb_block(2))
    exported = export("lldb", ptcap.extract(builder.file()), tmp_path / "out")
    trace = (exported.path / "cpu0.pt").read_bytes()
    assert trace == psb_block(1) + bytes(16) + b"\x02\xf3" + psb_block(2)


def test_threads_that_cannot_be_told_apart_name_the_option(tmp_path):
    builder = Builder(config=0).comm(b"x").fork(PID, PID, tid=7, time=1).trace(psb_block(1))
    with pytest.raises(ptcap.SessionError, match="per_thread=True"):
        export("lldb", ptcap.extract(builder.file()), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_cpu_that_lldb_would_refuse_is_replaced(tmp_path):
    builder = Builder().comm(b"x").trace(psb_block(1, 28))
    builder.features[9] = string(b"GenuineIntel,19,1,0")
    exported = export("lldb", ptcap.extract(builder.file()), tmp_path / "out")
    assert "family 19" in exported.notes[0]
    assert decoded(exported) == {PID: array("Q")}
