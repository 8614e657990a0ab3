"""A run's bitmap is that of a full recording, and depends on nothing but the input."""

import os
import subprocess

import pytest

import ptcap
from tests.capture.software.helpers import behaviour
from tests.capture.software.translator import generator
from tests.fork_server.helpers import (
    FUNCTION,
    bitmap_of,
    deeds,
    edges_before_main,
    edges_within,
    parser,
    seeded_inputs,
    server,
)
from tests.support import build, missing, tool


@pytest.fixture(scope="module")
def recorder():
    with ptcap.Recorder(backend="software") as recorder:
        yield recorder


@pytest.mark.parametrize("linking", ["-pie", "-no-pie"])
def test_the_edges_are_those_of_a_full_recording(recorder, linking):
    program = parser("-O2", linking)
    before = edges_before_main([program], input=b"")
    with server([program]) as forks:
        for data in [*seeded_inputs(8), b"bug"]:
            outcome = forks.run(data)
            with recorder.run([program], input=data) as session:
                assert outcome.bitmap == bitmap_of(edges_within(session, program) - before)
                assert (outcome.returncode, outcome.complete) == (session.returncode, True)
    assert len(outcome.bitmap) == 65536


def test_threads_forks_and_handlers_count(recorder):
    before = edges_before_main([deeds()], input=b"")
    with server([deeds()]) as forks:
        for data in (b"thread", b"fork", b"signal", b"close", b"system", b"abort"):
            with recorder.run([deeds()], input=data) as session:
                assert forks.run(data).bitmap == bitmap_of(edges_within(session, deeds()) - before)


def test_a_filter_adds_a_library():
    if not os.path.isdir("/usr/include/libxml2"):
        missing("libxml2's headers are not installed")
    program = build("fuzzing/xml.c", "-I/usr/include/libxml2", "-lxml2")
    with server([program]) as alone, server([program], filter="libxml2") as both:
        own, more = (forks.run(b"<a b='c'><d/></a>").bitmap for forks in (alone, both))
    assert all(mine <= theirs for mine, theirs in zip(own, more, strict=True))
    assert 65536 - own.count(0) < 30
    assert 65536 - more.count(0) > 500


def test_a_library_that_a_child_loads(recorder):
    plugin = behaviour("plugin.c", "-shared", "-fPIC", "-DANSWER=2")
    env = {"PLUGIN": str(plugin)}
    before = edges_before_main([deeds()], input=b"")
    with (
        server([deeds()], filter=str(plugin), env=env) as forks,
        recorder.run([deeds()], input=b"plugin", env=env) as session,
    ):
        edges = edges_within(session, deeds(), plugin) - before
        assert any(edge.image.name == plugin.name for edge in edges)
        for _ in range(2):
            outcome = forks.run(b"plugin")
            assert (outcome.returncode, outcome.bitmap) == (session.returncode, bitmap_of(edges))


def test_a_filter_within_the_program_narrows_it():
    with server([parser()]) as whole, server([parser()], filter=FUNCTION) as part:
        everything, some = (forks.run(b"hello").bitmap for forks in (whole, part))
    assert 0 < sum(some) < sum(everything)


@pytest.mark.parametrize(("seed", "writable"), [(0, False), (1, False), (2, True)])
def test_generated_programs(recorder, tmp_path, seed, writable):
    """They keep flags and registers live across every kind of branch, and print them."""
    source, program, printed = tmp_path / "random.S", tmp_path / "random", tmp_path / "printed"
    source.write_text(generator.program(seed, rounds=300, writable=writable))
    subprocess.run([tool("gcc"), "-nostdlib", "-static", "-o", program, source], check=True)
    with printed.open("wb") as file, server([program], fork_at="_start", stdout=file) as forks:
        outcome = forks.run(b"")
    with recorder.run([program], stdout=subprocess.PIPE) as session:
        assert (outcome.returncode, printed.read_bytes()) == (0, session.stdout)
        if not writable:  # a recording takes writable code for generated
            assert outcome.bitmap == bitmap_of(edges_within(session, program))
    assert max(outcome.bitmap) == 255


@pytest.mark.parametrize("options", [{}, {"persistent": FUNCTION, "calls_per_child": 7}])
def test_any_order_and_a_restart_give_the_same(options):
    inputs, program = [*seeded_inputs(30), b"bug"], parser("-static")
    with server([program, "@@"], **options) as forks:
        first = [forks.run(data) for data in inputs]
        assert [forks.run(data) for data in reversed(inputs)] == first[::-1]
    with server([program, "@@"], **options) as forks:
        assert [forks.run(data) for data in reversed(inputs)] == first[::-1]
    assert len({outcome.bitmap for outcome in first}) > 10


@pytest.mark.parametrize("linking", ["-pie", "-no-pie", "-static", "-static-pie"])
def test_main_is_found_in_a_stripped_program(linking, tmp_path):
    """Stripping changes a file's salt, so the counters are elsewhere, but they are as many."""
    stripped = tmp_path / "parser"
    subprocess.run([tool("strip"), "-o", stripped, parser(linking)], check=True)
    with server([stripped]) as forks, server([parser(linking)]) as named:
        assert forks._runs.connection.held.fork_point == named._runs.connection.held.fork_point
        assert forks.run(b"bug").returncode == -11
