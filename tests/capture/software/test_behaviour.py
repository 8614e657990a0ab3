"""Under the translator, a program does exactly what it does untraced."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.capture.software.helpers import behaviour, flows, passes, record, record_as_native
from tests.judges import perf
from tests.support import ptcap_command, tool

TASKS = [
    *("hundreds_of_threads", "thousands_of_short_threads", "forks", "vforks", "spawns"),
    *("exec_from_a_thread", "exit_among_threads", "leader_exits_first", "cancellation"),
    *("end_while_cloning", "killed_during_exec"),
]
SIGNALS = [
    *("nested", "chained", "alternate_stack", "timer_storm", "flood_from_a_thread", "interrupted"),
    *("restarted", "ignored", "edited_context", "own_breakpoints", "ignored_sigtrap"),
    *("own_trap_flag", "translators_signal", "job_control", "pending_sigtrap"),
    *("ignored_among_threads", "ignored_during_a_write"),
]
CONCURRENT = [*(("tasks.c", case) for case in TASKS), *(("signals.c", case) for case in SIGNALS)]
CHANGING_CODE = [
    *("mprotect_cycles", "rewritten_in_place", "changed_and_changed_back", "second_mapping"),
    *("rewrites_its_next_instruction", "replaced_mapping", "patched_text", "written_through_proc"),
    *("differs_after_fork", "written_by_another_thread"),
]


@pytest.mark.parametrize("linking", ["-pie", "-no-pie", "-static", "-static-pie"])
def test_every_kind_of_executable(linking):
    session = passes([behaviour("flow.c", linking), "vdso"])
    vdso = next(mapping for mapping in session.mappings if mapping.filename == "[vdso]")
    assert any(vdso.addr <= address < vdso.end for address in flows(session)[0])
    assert perf.errors(session.path / "perf.data") == []


def test_avx512_encodings():
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    passes([behaviour("flow.c"), "avx512"])


@pytest.mark.parametrize("source", ["exceptions.cpp", "goroutines.go", "panics.rs"])
def test_other_languages(source):
    assert perf.errors(passes([behaviour(source)]).path / "perf.data") == []


@pytest.mark.parametrize(("source", "case"), CONCURRENT)
def test_threads_processes_and_signals(source, case):
    session = record_as_native([behaviour(source), case], cpu="all")
    assert session.stdout.endswith(b"ok\n")
    assert perf.errors(session.path / "perf.data") == []


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("cpu", ["auto", "all"])
@pytest.mark.parametrize(("source", "case"), CONCURRENT)
def test_threads_processes_and_signals_50_times(source, case, cpu):
    for _ in range(50):
        with record([behaviour(source), case], cpu=cpu) as session:
            assert (session.stdout[-3:], session.returncode, session.problems) == (b"ok\n", 0, [])
            assert perf.errors(session.path / "perf.data") == []


@pytest.mark.parametrize("case", ["timer_storm", "interrupted", "restarted", "job_control"])
def test_signals_when_single_stepping(case):
    passes([behaviour("signals.c", "-static", "-DFEW_ROUNDS"), case], engine="step", env={})


def test_the_child_of_a_process_that_is_killed_while_forking_runs_on():
    session = record([behaviour("tasks.c"), "killed_while_forking"], cpu="all")
    assert (session.stdout, session.returncode) == (b"ok\n", 0)
    assert {problem.kind for problem in session.problems} <= {"missed-threads"}


def test_every_thread_has_its_own_stream():
    session = record([behaviour("tasks.c"), "hundreds_of_threads"])
    assert len({stream.tid for stream in session.streams}) == len(session.threads) == 301


@pytest.mark.parametrize("case", CHANGING_CODE)
def test_code_that_changes(case):
    passes([behaviour("changing_code.c"), case])


def test_a_second_mapping_of_a_library():
    program = behaviour("changing_code.c")
    passes([program, "second_mapping_of_a_library", program])


def test_another_library_at_the_same_address():
    plugins = [behaviour("plugin.c", "-shared", "-fPIC", f"-DANSWER={n}") for n in (1, 2)]
    session = passes([behaviour("changing_code.c"), "reloaded_library", *plugins])
    assert perf.errors(session.path / "perf.data") == []


@pytest.mark.parametrize(
    ("case", "number"),
    [
        *((case, signal.SIGSEGV) for case in ("null_store", "jump_to_unmapped", "jump_to_data")),
        *((case, signal.SIGSEGV) for case in ("smashed_return", "stack_overflow")),
        ("illegal", signal.SIGILL),
        ("killed", signal.SIGKILL),
    ],
)
def test_the_trace_ends_at_a_crash(case, number):
    session = record([behaviour("crashes.c"), case])
    assert (session.returncode, session.complete) == (-number, True)
    assert flows(session)[0][-1] == int(session.stdout, 16)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("debugs_its_child", "is taken over by a debugger"),
        ("attaches_to_its_child", "is taken over by a debugger"),
        ("enters_32_bit_mode", "runs 32-bit code"),
    ],
)
def test_what_cannot_be_traced_runs_on_untraced(case, cause):
    session = passes([behaviour("obstacles.c"), case], problems=["unfinished"])
    assert cause in session.problems[0].message
    assert not session.complete


@pytest.mark.parametrize(
    "case", ["harsh_sandbox", "takes_the_caches_addresses", "forks_with_no_descriptor_free"]
)
def test_what_cannot_be_translated_is_stepped(case):
    session = passes(
        [behaviour("obstacles.c", "-static"), case], problems=["single-stepped"], env={}
    )
    assert session.complete


@pytest.mark.parametrize("case", ["mild_sandbox", "sandbox_without_openat"])
def test_a_sandbox_that_allows_the_translator_changes_nothing(case):
    passes([behaviour("obstacles.c"), case])


def test_a_sleep_is_not_resumed_by_a_call_that_the_sandbox_forbids():
    passes([behaviour("obstacles.c"), "sandbox_without_restarts"], problems=["disturbed"])


def test_a_32_bit_program_is_refused_before_it_runs(tmp_path):
    source, program = tmp_path / "old.S", tmp_path / "old"
    source.write_text(".globl _start; _start: mov $1, %eax; int $0x80\n")
    subprocess.run([tool("gcc"), "-m32", "-nostdlib", "-static", "-o", program, source], check=True)
    done = ptcap_command("run", "--backend=software", program, cwd=tmp_path, status=125)
    assert "32-bit program" in done.stderr
    assert sorted(tmp_path.iterdir()) == [program, source]
