"""gdb's commands, on software sessions of the tour."""

import os
import re

from ptcap import decode
from tests.debugger.driving import check, frames, line, tour
from tests.support import build

VALUES = {"core": True, "values": ("leaf", "half", "getenv")}
NO_MEMORY = "Cannot access memory"


def at(comment):
    """The pattern of a stop at that line."""
    return rf"\b{line(comment).partition(':')[2]}\t[^\n]*// {comment}\n"


def test_stepping_both_ways():
    start = check(
        tour("steps", **VALUES),
        ("bt", frames("fault", "steps", "main")),
        ("list", "// the fault"),
        ("disassemble", r"=> 0x\w+ <\+\d+>:\tmov "),
        ("reverse-finish", at("step five")),
        "break steps",
        ("reverse-continue", "Breakpoint 1, steps", at("step one")),
        ("step", at("in leaf")),
        ("step", at("in inlined")),
        ("bt", frames("inlined", "leaf", "steps", "main")),
        ("finish", r"leaf \(.*return value \+ 1"),
        ("reverse-step", r"\Ainlined \("),
        "finish",
        ("finish", at("step one")),
        ("next", at("step two")),
        ("next", at("step three")),  # over 8,361 calls that return to the same places
        ("next", at("step four")),  # and over a line of 600,000 instructions
        ("ptcap position", r"is at (\d{7}), of 0 to"),
        "ptcap call fibonacci 3",
        (f"until {line('second half')}", at("second half")),
        ("bt", frames(*["fibonacci"] * 3, "steps", "main")),
        ("next", r"\t}\n"),
        ("reverse-next 2", "half"),  # of which gdb 13 gives the first to the end of the line
        ("bt", frames(*["fibonacci"] * 3, "steps", "main")),
        ("reverse-finish", at("first half")),
        ("bt", frames(*["fibonacci"] * 2, "steps", "main")),
        ("stepi", r"fibonacci \(n=\.\.\.\)"),
        ("reverse-stepi", at("first half")),
        ("continue", "Program received signal SIGSEGV", at("the fault")),
        ("print local", "= 77"),
        "delete",
        ("reverse-continue", "history", r"_start \("),
    )
    assert re.search(r"crashed with SIGSEGV at 0x8.*\n#0 .* fault \(pointer=0x8\)", start, re.S)


def test_a_value_is_real_or_is_not_shown():
    session = tour("steps", **VALUES)
    registers = session.crash.registers
    check(
        session,
        ("print/x $rsp", f"= {registers['rsp']:#x}\n"),
        ("print/x &local", f"= {registers['rbp'] - 8:#x}\n"),
        ("print counter", "= 2586\n"),
        "up 2",
        ("print arguments[1]", '"steps"'),
        ("print $rdi", "<not saved>"),
        "reverse-stepi",
        ("print $rsp", "<unavailable>"),
        ("print $xmm0.v2_double", "<unavailable>"),
        ("print local", NO_MEMORY),
        ("print counter", NO_MEMORY),  # which is 5 in the file
        ("print greeting", '"read only"'),
        ("set var counter = 1", NO_MEMORY),
        ("watch counter", "a watchpoint cannot work"),
        "delete",
        ("ptcap call half 1", r"Recorded: half\(3.0, 1, 2, 3, 4, 5, 6, 70\) -> 92.5"),
        ("next", at("in half")),
        ("info args", r"value = 3\na = 1\n.*f = 6\nseventh = 70\n"),
        ("print $ptcap_result() - $ptcap_argument(8)", "= 22.5\n"),
        ("finish", r"\A(?!.*Value returned).*half returned 92.5\."),
        "ptcap call leaf 1",
        ("finish", r"Value returned is \$\d+ = 2\n"),
        "ptcap call fibonacci 2",
        ("print $rdi", "<unavailable>"),
        ("print $ptcap_argument(1)", "was not recorded"),
        ("finish", r"\A(?!.*Value returned).*Its value was not recorded"),
        ("print $", r"= <unavailable>\n"),  # no false one is in gdb's history either
        'break *getenv if $_streq($ptcap_argument(1), "PATH")',
        ("continue", r'Recorded: getenv\("PATH"\)'),
        ("print (char *) $rdi", '"PATH"'),
    )


def test_a_call_has_the_number_that_calls_gives_it():
    session = tour("threads", **VALUES)
    chosen = [decode.call_detail(session, "fibonacci", n).call for n in (7, 20001, 20002)]
    assert len({call.tid for call in chosen}) == 3
    check(
        session,
        *(
            step
            for call in chosen
            for step in (
                f"ptcap call fibonacci {call.number}",
                ("ptcap position", f"Thread {call.tid} is at {call.start},"),
            )
        ),
        f"ptcap call --tid {chosen[2].tid} fibonacci 1",
        ("ptcap position", f"is at {chosen[2].start},"),
        ("ptcap call --inline inlined 2", at("in inlined") + "|" + at("in leaf")),
        ("ptcap call fibonacci 40,002", "give one from 1 to 40001"),
        ("ptcap call fibonaci 1", "the nearest are fibonacci"),
        ("ptcap call fibonacci", "Usage: ptcap call"),
        ("ptcap goto 99999999", "has no position"),
    )


def test_threads():
    check(
        tour("threads", **VALUES),
        ("info threads", r"\* 1 .* fault \(.*\n  2 .*, ended\).*\n  3 [^,]*pause"),
        ("thread apply 3 bt", r"worker \(number=0x2\)"),
        "break leaf",
        ("reverse-continue", r"Thread 1 hit .*Recorded: leaf\(3\)"),
        ("reverse-continue", r"Thread 3 hit .*Recorded: leaf\(2\)"),
        ("thread apply 1 bt", r"#\d+ .* threads \(\)"),
        ("reverse-continue", r"Thread 2 hit .*Recorded: leaf\(1\)"),
        ("info threads", r"  3 .*, not begun\)"),
        ("continue", r"Thread 3 hit "),
        "delete",
        "break fibonacci thread 1",
        ("reverse-continue", "Thread 1 hit "),  # past 20,000 calls in another thread
        ("finish", r"threads \(\) at .*\(void \*\)2\);"),
        "thread 2",
        "reverse-stepi",
        "thread 1",
        ("frame", r"threads \(\) at .*\(void \*\)2\);"),
        ("continue", "Thread 1 received signal SIGSEGV"),
    )


def test_a_waiting_thread_has_the_memory_of_the_crash_only_at_its_time():
    known, unknown = ("print counter", r"= \d+"), ("print counter", "Cannot access memory")
    waiting, crashing = "thread 3", "thread 1"
    check(
        tour("threads", **VALUES),
        *(waiting, known, crashing, "reverse-stepi", waiting, unknown),
        *(crashing, "stepi", waiting, known),
        *("tbreak leaf", ("reverse-continue", "Thread 1 hit"), waiting, unknown),
        *(("continue", "SIGSEGV"), waiting, known),
        *("reverse-stepi", unknown, crashing, known),
    )


def test_thread_local_variables_are_those_of_the_core():
    check(
        tour("threads", **VALUES),
        ("print own", "= 7\n"),
        "thread 3",
        ("print own", "= 2\n"),
        "reverse-stepi",
        ("print own", "Cannot find thread-local storage"),
        "stepi",
        ("print own", "= 2\n"),
    )


def test_signal_handlers():
    handler = "<signal handler called>"
    start = check(
        tour("signals", core=True),
        ("bt", rf"giving_up \(.*\n#\d+ +{handler}\n#\d+ .* fault \(pointer=0x10\)"),
        "frame function fault",
        ("print local + $rax", "= 93\n"),
        "tbreak leaf",
        "reverse-continue",
        ("bt", frames("leaf", "handler", handler, "signals", "main")),
        "up",
        ("finish", "signals ()"),
        f"tbreak {line('before the signal')}",
        "reverse-continue",
        ("next 2", at("after the signal")),
        ("reverse-next 2", at("before the signal")),
    )
    assert "SIGSEGV at 0x10" in start and "A handler then ran" in start


def test_a_choice_of_process():
    session = tour("processes", **VALUES)
    parent, child = (process.pid for process in session.processes)
    start = check(
        session,
        ("bt", frames("processes", "main") + "|exit"),
        ("ptcap process", rf"\* +{parent} +1 .*{child} +1 +\[forked\]\n +{child} +2 .* steps"),
        "break leaf",
        ("reverse-continue", r"Recorded: leaf\(5\)"),
        f"ptcap process {child} 1",
        ("reverse-continue", r"Recorded: leaf\(4\)"),
        ("bt", frames("leaf", "processes", "main")),  # the last is from before the fork
        ("continue", "ran another program after this exec"),
        ("ptcap goto crash", r"fault \(pointer=0x8\)"),
        ("reverse-continue", r"Recorded: leaf\(1\)"),
        ("ptcap call leaf 3", r"Recorded: leaf\(5\)"),
        ("ptcap process 1", "no process 1"),
        options=["--pid", parent],
    )
    assert f"At the end of thread {parent}" in start


def test_libraries_that_come_and_go():
    first, other = (
        build("debugger/plugin.c", "-O0", "-shared", "-fPIC", f"-DNAME={name}")
        for name in ("first", "other")
    )
    session = tour("plugins", first, other, first)
    assert len({m.addr for m in session.mappings if m.filename.endswith("/plugin")}) == 1
    visits = [("first", "Breakpoint 1"), ("other", "Breakpoint 2"), ("first", "Breakpoint 1")]
    check(
        session,
        "set breakpoint pending on",
        "break first",
        "break other",
        *(("reverse-continue", rf"{hit}, {name} \(") for name, hit in visits),
        ("reverse-continue", "history"),
        *(("continue", rf"{hit}, {name} \(") for name, hit in visits),
        "delete",
        "ptcap call other 1",
        ("bt", frames("other", "run", "plugins", "main")),
    )


def test_generated_code():
    session = tour("generated")
    os.unlink(f"/tmp/perf-{session.target.pid}.map")
    check(
        session,
        "tbreak compiled_2",
        "reverse-continue",
        ("disassemble", r"compiled_2:\n.*nop\n.*nop\n.*push"),
        ("x/b $pc + 2000", NO_MEMORY),  # the rest of the page may be data
        "break leaf",
        "reverse-continue",
        ("bt", frames("leaf", "compiled_1", "generated", "main")),
        ("reverse-finish", "in compiled_1"),
        ("disassemble", r"compiled_1:\n[^\n]*nop\n[^\n]*push"),
        ("reverse-finish", at("calls generated code")),
    )


def test_next_is_not_lost_to_an_exception_a_longjmp_or_a_fiber():
    check(
        tour("exits"),
        "tbreak exits",
        ("reverse-continue", at("throws")),
        ("next", "left without a return", "catch"),
        ("next", at("catches")),
        f"advance {line('jumps')}",
        ("next", "left without a return", at("lands")),
        f"advance {line('switches')}",
        ("next", at("is back")),
        "ptcap call in_fiber 1",
        ("bt", frames("in_fiber", "[callers not recorded]")),
    )


def test_a_late_trace_has_the_outer_frames_of_the_core():
    check(
        tour("steps", last=8192, core=True),
        ("bt", frames("fault", "steps", "main"), r"main \(arguments=0x"),
        ("reverse-continue", "begins here: a snapshot", at("step three")),
        ("bt", frames("steps", "main")),
    )
