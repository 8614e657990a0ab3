"""Real programs, recorded by the software backend."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import ptcap
from ptcap import decode
from ptcap.decode import code_regions, x86
from tests.decode.programs import counted, program, record
from tests.decode.views import assert_views_agree, calls_by_name, stacks_at, tree_of
from tests.judges import assert_same_flow, libipt, perf
from tests.support import build, tool

soak = lambda *values: pytest.param(*values, marks=pytest.mark.soak)  # noqa: E731


def assert_as_libipt(session):
    ours = decode.addresses(session)
    assert_same_flow(ours, libipt.instructions(session))
    profile = decode.profile(session)
    assert not [str(gap) for gap in profile.gaps if gap.is_error]
    assert {t.tid: t.instructions for t in profile.threads} == {t: len(f) for t, f in ours.items()}
    return ours


@pytest.mark.parametrize(
    ("source", "case"),
    [
        *(("flow.c", case) for case in ("recursion", "long_jump", "contexts", "vdso")),
        *(("signals.c", case) for case in ("nested", "edited_context", "restarted")),
        *(("tasks.c", case) for case in ("forks", "vforks", "exec_from_a_thread")),
        ("oddities.S", ""),
        soak("exceptions.cpp", ""),
        soak("panics.rs", ""),
        soak("goroutines.go", ""),
        *(soak("signals.c", case) for case in ("timer_storm", "own_breakpoints", "job_control")),
        *(soak("tasks.c", case) for case in ("hundreds_of_threads", "spawns", "cancellation")),
    ],
)
def test_the_flow_is_libipts_and_perfs(source, case):
    session = record(build(f"behaviour/{source}"), case)
    assert_same_flow(assert_as_libipt(session), perf.instructions(session.path / "perf.data"))


@pytest.mark.parametrize(
    "case",
    [
        *("mprotect_cycles", "rewritten_in_place", "rewrites_its_next_instruction"),
        *("patched_text", "differs_after_fork", "written_by_another_thread"),
    ],
)
def test_code_that_changes(cut_every, case):
    cut_every(4096)
    assert_as_libipt(record(build("behaviour/changing_code.c"), case))


@pytest.mark.soak
@pytest.mark.parametrize(
    "argv",
    [
        ["sh", "-c", "ls -l /usr/lib | sort | gzip | wc -c"],
        [sys.executable, "-c", "pass"],
        ["node", "-e", "let s = 0; for (let i = 0; i < 1e5; i++) s += Math.sqrt(i)"],
    ],
)
def test_whole_programs(argv):
    assert_as_libipt(record(tool(argv[0]), *argv[1:]))


def test_call_counts_are_the_programs_own():
    counters = json.loads(counted().stdout)
    calls = calls_by_name(assert_views_agree(counted()))
    assert {name: calls[name] for name in counters} == counters
    assert calls["qsort@plt"] == calls["qsort"] == 3


def test_recursion_is_counted_once_in_inclusive_figures():
    profile = decode.profile(counted())
    (fibonacci,) = (entry for entry in profile.functions if entry.function.name == "fibonacci")
    below = sum(own for path, (_, own) in tree_of(profile).items() if "fibonacci" in path)
    assert fibonacci.instructions < fibonacci.inclusive_instructions == below
    assert fibonacci.time is None


def test_one_thread_alone():
    threads = decode.profile(counted()).threads
    worker = decode.profile(counted(), tid=threads[-1].tid)
    assert worker.threads == threads[-1:]
    assert calls_by_name(worker)["by_pointer"] == 60
    flow = [
        instruction.address for instruction in decode.instructions(counted(), tid=threads[-1].tid)
    ]
    assert flow == decode.addresses(counted())[threads[-1].tid].tolist()
    with pytest.raises(ptcap.UsageError, match="no thread 1;"):
        decode.profile(counted(), tid=1)


@pytest.mark.parametrize(
    ("case", "stacks"),
    [
        ("tail_calls", ["tail_calls middle callee", "tail_calls"]),
        ("long_jump", ["long_jump"]),
        ("exception", ["exception guarded", "exception", "exception"]),
        ("signal_returns", ["signal_returns handler", "signal_returns"]),
        ("signal_escapes", ["signal_escapes fault escaping_handler", "signal_escapes"]),
        ("contexts", ["contexts"] * 3),
    ],
)
def test_stacks_survive(cut_every, case, stacks):
    # Under -static, the first throw sorts the whole unwinding table, which is most of the trace.
    linking = "-static-pie" if case == "exception" else "-static"
    session = record(program("unwinding.cpp", "-O2", linking), case)
    profile = decode.profile(session)
    ours = {"main", *" ".join(stacks).split(), "middle", "jumper", "thrower", "coroutine"}
    found = stacks_at(session, "probe")
    assert [" ".join(name for name in stack if name in ours) for stack in found] == [
        *(f"main {stack}" for stack in stacks),
        "main",
    ]
    assert found[-1] == found[-2][:-1]
    assert "int shapes::area<int>(int)" in calls_by_name(profile)
    cut_every(1)
    assert tree_of(assert_views_agree(session)) == tree_of(profile)


def test_stacks_survive_a_storm_of_signals():
    session = record(program("unwinding.cpp", "-O2", "-static"), "timer_storm")
    paths = tree_of(decode.profile(session))
    assert sum(calls for path, (calls, _) in paths.items() if path[-1] == "tick") >= 20
    probes = [path[path.index("main") :] for path in paths if path[-1] == "probe"]
    assert sorted(probes) == [("main", "probe"), ("main", "timer_storm", "probe")]


def test_a_flight_recording_starts_mid_stack():
    session = record(tool("sort"), "-n", input=b"3\n1\n2\n" * 300, last="16K")
    assert_as_libipt(session)
    profile = assert_views_agree(session)
    assert profile.gaps.counts == {"window": 1}
    (root,) = profile.roots
    assert root.calls == 0
    assert "exit" in [child.function.name for child in root.children]


def test_exec_starts_a_new_stack():
    session = record("/bin/sh", "-c", f"exec {program('counted.c', '-O2')}")
    (main,) = (path for path in tree_of(decode.profile(session)) if path[-1] == "main")
    assert [main] == [path for path in tree_of(decode.profile(counted())) if path[-1] == "main"]


@pytest.mark.parametrize("function", ["fibonacci", "tail_caller", "compare"])
def test_a_filtered_function_is_counted(function):
    session = record(program("counted.c", "-O2", "-static"), filter=function)
    assert_as_libipt(session)
    profile = assert_views_agree(session)
    assert calls_by_name(profile)[function] == json.loads(session.stdout)[function]
    assert [entry.function.name for entry in profile.functions] == [function]
    assert max(depth for depth, _ in profile.walk()) <= (9 if function == "fibonacci" else 0)


def test_generated_code_has_its_versions_and_its_names():
    session = record(program("compiler.c"))
    os.unlink(f"/tmp/perf-{session.target.pid}.map")
    assert session.returncode == 0
    assert_as_libipt(session)
    profile = assert_views_agree(session)
    (answer,) = (entry for entry in profile.functions if entry.function.image.filename == "//anon")
    assert answer.function.name == "JS:answer script.js:1"
    assert (answer.calls, answer.instructions) == (30, sum(2 + nops for nops in range(30)))


def test_a_moved_session_decodes_without_its_program(tmp_path):
    copy = shutil.copy(program("counted.c", "-O2"), tmp_path / "gone")
    record(copy, output=tmp_path / "first")
    os.unlink(copy)
    moved = ptcap.load((tmp_path / "first").rename(tmp_path / "second"))
    assert calls_by_name(decode.profile(moved))["work"] == 3


@pytest.mark.parametrize("preset", [None, "coverage"])
def test_new_edges_for_each_input_with_one_block_cache(monkeypatch, preset):
    scans = []
    scan_block = x86.scan_block
    monkeypatch.setattr(x86, "scan_block", lambda *a: scans.append(a) or scan_block(*a))
    seen, news, bitmaps, costs = set(), [], [], []
    with ptcap.Recorder(backend="software", preset=preset) as recorder:
        for text in (b"a", b"b", b"P", b"PT", b"Px", b"PT!"):
            with recorder.run([program("parser.c")], input=text) as session:
                coverage = decode.coverage(session)
            edges = {edge for edge in coverage.edges if edge.image.name == "parser"}
            news.append(len(edges - seen))
            seen |= edges
            bitmaps.append(decode.Coverage(edges={e: coverage.edges[e] for e in edges}).bitmap())
            costs.append(len(scans))
    assert [count > 0 for count in news] == [True, False, True, True, False, True]
    assert bitmaps[0] == bitmaps[1] != bitmaps[2] == bitmaps[4] != bitmaps[5]
    assert costs[-1] - costs[0] < 0.05 * len(coverage.blocks)


def test_coverage_is_what_the_instructions_add_up_to():
    session, expected, previous = counted(), {}, {}
    blocks = [block for block in decode.blocks(session) if block.function.image.name == "counted"]
    base = blocks[0].address - blocks[0].offset
    own = range(base, base + 0x10000)
    for instruction in decode.instructions(session):
        last = previous.get(instruction.tid)
        if (
            last
            and last.address in own
            and instruction.address in own
            and x86.is_branch(last.code, 64)
        ):
            taken = instruction.address != last.address + len(last.code)
            key = last.address - base, instruction.address - base, taken
            expected[key] = expected.get(key, 0) + 1
        previous[instruction.tid] = instruction
    assert expected == {
        (edge.offset, edge.target, edge.taken): count
        for edge, count in decode.coverage(session).edges.items()
        if edge.image.name == edge.target_image.name == "counted"
    }


def test_coverage_merges_and_hashes():
    once, twice = decode.coverage(counted()), decode.coverage(counted())
    twice.update(once)
    assert twice.edges == once.edges + once.edges
    assert twice.blocks == once.blocks + once.blocks
    plain, classes = once.bitmap(), once.bitmap(buckets=True)
    assert len(plain) - plain.count(0) > 0.9 * len(once.edges)
    assert {classes[plain.index(count)] for count in (4, 7)} == {8}
    assert (max(plain), max(classes), len(once.bitmap(100))) == (255, 128, 100)
    script = "import sys, ptcap; from ptcap import decode; "
    script += "sys.stdout.buffer.write(decode.coverage(ptcap.load(sys.argv[1])).bitmap())"
    assert subprocess.check_output([sys.executable, "-c", script, counted().path]) == plain
    with pytest.raises(ptcap.UsageError, match="cannot have 0 entries"):
        once.bitmap(0)


def test_a_full_cache_changes_nothing(monkeypatch):
    expected = tree_of(decode.profile(counted()))
    monkeypatch.setattr(code_regions.cache, "_capacity", 0)
    assert tree_of(decode.profile(counted())) == expected
    assert len(code_regions.cache._entries) == 1


@pytest.mark.parametrize("view", ["instructions", "blocks", "calls", "ptwrites", "history"])
def test_every_view_refuses_a_thread_that_the_trace_lacks(view):
    with pytest.raises(ptcap.UsageError, match="no thread 1"):
        list(getattr(decode, view)(counted(), tid=1))
