"""The two engines against each other, a bare single-stepper, libipt and perf."""

import os
import subprocess

import pytest

from tests.capture.software.helpers import (
    behaviour,
    flows,
    patch_supervisor,
    record,
    record_as_native,
)
from tests.capture.software.translator import generator
from tests.judges import assert_same_flow, libipt, perf, single_step
from tests.support import build

CPU = min(os.sched_getaffinity(0))
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(4, 100))]


@pytest.fixture(autouse=True)
def fixed_addresses():
    with single_step.fixed_addresses():
        yield


def assert_engines_agree(argv):
    stepped, translated = (
        flows(record_as_native(argv, engine=engine, cpu=CPU, env={}))
        for engine in ("step", "translate")
    )
    assert_same_flow(dict(enumerate(translated)), dict(enumerate(stepped)))
    return stepped


def generated(tmp_path, seed, **options):
    source = tmp_path / "generated.S"
    source.write_text(generator.program(seed, **options))
    return build(source, "-Wl,--no-warn-rwx-segments")


@pytest.mark.parametrize("engine", ["translate", pytest.param("step", marks=pytest.mark.soak)])
def test_a_dynamic_program_decodes_to_exactly_what_ran(engine):
    argv = [behaviour("flow.c"), "recursion"]
    session = record(argv, engine=engine, cpu=CPU, env={})
    ran = {
        session.target.pid: single_step.instructions(argv, cpu=CPU, env={}, stdout=subprocess.PIPE)
    }
    assert session.engine == engine
    assert_same_flow(libipt.instructions(session), ran)
    assert_same_flow(perf.instructions(session.path / "perf.data"), ran)


def test_odd_instructions():
    assert record([behaviour("oddities.S")]).returncode == 0
    assert_engines_agree([behaviour("oddities.S")])


@pytest.mark.parametrize(
    ("source", "case"),
    [
        *(("flow.c", case) for case in ("recursion", "long_jump", "contexts", "own_gs")),
        *(("signals.c", case) for case in ("nested", "edited_context", "own_breakpoints")),
        ("signals.c", "own_trap_flag"),
        *(("changing_code.c", case) for case in ("mprotect_cycles", "rewritten_in_place")),
        ("changing_code.c", "rewrites_its_next_instruction"),
        ("crashes.c", "smashed_return"),
        ("tasks.c", "vforks"),
    ],
)
def test_the_engines_agree(source, case):
    assert assert_engines_agree([behaviour(source, "-static", "-Wl,--no-warnings"), case])


@pytest.mark.parametrize("branch", ["call", "jmp"])
@pytest.mark.parametrize(
    "trouble",
    [
        "mov $10, %eax; mov $slot, %edi; mov $4096, %esi; xor %edx, %edx; syscall",  # mprotect
        "movq $1, slot",
        "btsq $60, slot",
        "mov $8, %esp",
        "movq $1, slot; mov $slot + 8, %esp",
    ],
    ids=["unreadable", "unmapped-target", "non-canonical-target", "no-stack", "pushed-over"],
)
def test_a_branch_through_a_stub_faults_where_it_would(tmp_path, branch, trouble):
    source = tmp_path / "stub.S"
    source.write_text(
        f".globl _start; _start: {trouble}; {branch} stub; back: ret\n"
        ".balign 4096; stub: endbr64; jmp *slot(%rip)\n"
        ".data; .balign 4096; slot: .quad back\n"
    )
    assert assert_engines_agree([build(source)])
    stepped, translated = (
        record([build(source)], engine=engine).crash for engine in ("step", "translate")
    )
    assert translated.registers == stepped.registers


@pytest.mark.parametrize("seed", SEEDS)
def test_the_engines_agree_on_generated_programs(tmp_path, seed):
    program = generated(tmp_path, seed, writable=seed % 2)
    assert assert_engines_agree([program]) == [
        single_step.instructions([program], cpu=CPU, stdout=subprocess.PIPE)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_thread_can_stop_at_any_instruction_of_the_cache(tmp_path, monkeypatch, seed):
    one_round = len(flows(record([generated(tmp_path, seed, rounds=1)]))[0])
    program = generated(tmp_path, seed, rounds=1 + 2000 // one_round, writable=seed % 2)
    calm = record([program])
    report = tmp_path / "stops"
    install = (
        "from tests.capture.software.translator import interrupter; "
        f"interrupter.install({str(report)!r})"
    )
    patch_supervisor(monkeypatch, install)
    disturbed = record_as_native([program])
    assert flows(disturbed) == flows(calm)
    assert len(set(report.read_text().split())) > 10


def test_a_full_private_unit_is_cleared(monkeypatch):
    argv = [behaviour("tasks.c"), "cancellation"]
    patch_supervisor(
        monkeypatch,
        "from ptcap.capture.software.translator import engine, private_unit; "
        "engine.can_be_shared = lambda _: False; "
        "private_unit.LARGEST_SIZE = private_unit.FIRST_SIZE; "
        "private_unit._HEADROOM = 700_000",
    )
    assert len(flows(record_as_native(argv))) == 2


@pytest.mark.parametrize(("body", "rounds"), [("call 2f", 400_000), ("nop", 1_500_002)])
def test_a_log_that_fills_many_times_loses_nothing(tmp_path, monkeypatch, body, rounds):
    patch_supervisor(
        monkeypatch,
        "from ptcap.capture.software.translator import log_areas; "
        "log_areas._BUSY, log_areas._LARGE_SIZE = 2, 2 << 20",
    )
    once, twice, often = (
        len(flows(record_as_native([loop(tmp_path, body, count)]))[0]) for count in (1, 2, rounds)
    )
    assert often == once + (twice - once) * (rounds - 1)


def loop(folder, body, rounds):
    source = folder / f"loop{rounds}.S"
    source.write_text(
        f".globl _start; _start: mov ${rounds}, %ebx; 1: {body}; dec %ebx; jnz 1b;"
        "xor %edi, %edi; mov $231, %eax; syscall; 2: ret\n"
    )
    return build(source)
