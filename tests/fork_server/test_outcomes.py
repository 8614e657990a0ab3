"""Whatever a child does, it gets the right outcome, and the server is none the worse."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import ptcap
from tests.capture.software.helpers import behaviour, patch_supervisor
from tests.fork_server.helpers import FUNCTION, deeds, parser, processes_of, seeded_inputs, server
from tests.support import ptcap_command, unprivileged

ENDS = {
    b"": 0,
    b"exit": 4,
    b"abort": -signal.SIGABRT,
    b"thread": 0,
    b"thread crash": -signal.SIGSEGV,
    b"signal": 0,
    b"fork": 5,
    b"daemon": 0,
    b"exec": 7,
    b"system": 8,
    b"close": 0,
    b"bad clone": 0,
    b"descriptor": 3,
    b"kill group": -signal.SIGTERM,
}


@pytest.fixture(scope="module", params=[None, FUNCTION])
def forks(request):
    with server([deeds()], persistent=request.param) as forks:
        yield forks


def assert_only_the_server_is_left(forks):
    """It has no child, once a persistent one has exited."""
    assert forks.run(b"exit").returncode == 4
    assert psutil.Process(forks._runs.connection.held.pid).children() == []
    assert len(psutil.Process(forks._runs.connection.client.pid).children()) == 1


@pytest.mark.parametrize(("data", "returncode"), ENDS.items())
def test_each_end(forks, data, returncode):
    dull = forks.run(b"dull")
    outcome = forks.run(data)
    assert (outcome.returncode, outcome.timed_out, outcome.complete) == (returncode, False, True)
    assert len(processes_of(deeds())) <= 3
    assert forks.run(b"dull") == dull
    assert_only_the_server_is_left(forks)


@pytest.mark.parametrize("data", [b"spin", b"stop", b"hang with children"])
def test_a_hang(forks, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(forks, "_timeout", 0.1)
        outcome = forks.run(data)
    assert (outcome.returncode, outcome.timed_out) == (-signal.SIGKILL, True)
    assert_only_the_server_is_left(forks)


def test_a_time_out_may_come_at_any_moment(forks, monkeypatch):
    dull = forks.run(b"dull")
    monkeypatch.setattr(forks, "_timeout", 1e-9)
    for _ in range(100):
        assert forks.run(b"abort").returncode in (-signal.SIGKILL, -signal.SIGABRT)
        outcome = forks.run(b"dull")
        assert outcome.timed_out or outcome == dull


def test_covered_code_that_runs_uncounted_is_a_loss(forks):
    assert not forks.run(b"exec itself").complete
    assert forks.run(b"").complete


@pytest.mark.parametrize(
    ("source", "case", "complete"),
    [
        *(("signals.c", case, True) for case in ("timer_storm", "edited_context", "restarted")),
        *(("tasks.c", case, True) for case in ("cancellation", "hundreds_of_threads")),
        *(("changing_code.c", case, True) for case in ("patched_text", "differs_after_fork")),
        ("changing_code.c", "rewrites_its_next_instruction", True),
        ("obstacles.c", "mild_sandbox", True),
        ("exceptions.cpp", "", True),
        ("flow.c", "own_gs", False),
    ],
)
def test_programs_that_check_themselves(source, case, complete):
    with server([behaviour(source), case]) as forks:
        for outcome in (forks.run(b""), forks.run(b"")):
            assert (outcome.returncode, outcome.complete) == (0, complete)


def test_what_the_program_has_before_the_fork_point_stays():
    with server([deeds()], env={"EARLY_FILE": "1", "EARLY_CHILD": "1"}) as forks:
        supervisor = psutil.Process(forks._runs.connection.client.pid)
        assert [forks.run(b"shared file").returncode for _ in range(2)] == [0x7F, 0x7F]
        family = supervisor.children(recursive=True)
        assert len(family) == 3
    assert not any(process.is_running() for process in [supervisor, *family])


def test_translations_that_fill_their_memory_are_a_loss_and_start_afresh(monkeypatch):
    """Beside the table and the reserve, there is room for an exit, but not for the loader."""
    size = 0x11000 + 0x200000 + 0x30000
    patch_supervisor(monkeypatch, f"import ptcap.capture.forking.memory as m; m.UNIT_SIZE = {size}")
    plugin = behaviour("plugin.c", "-shared", "-fPIC", "-DANSWER=2")
    with server([deeds()], env={"LD_BIND_NOW": "1", "PLUGIN": str(plugin)}) as forks:
        small, large = forks.run(b"exit"), forks.run(b"plugin")
        assert (small.complete, large.complete, large.returncode) == (True, False, 2)
        assert forks.run(b"exit") == small


def test_a_user_without_privileges():
    script = (
        f"import ptcap; forks = ptcap.ForkServer([{str(deeds())!r}, '@@'], timeout=60);"
        "print(forks.run(b'abort').returncode, forks.run(b'daemon').returncode)"
    )
    assert subprocess.check_output([*unprivileged(), sys.executable, "-c", script]) == b"-6 0\n"


@pytest.mark.parametrize(
    "deed",
    [
        'rm "$1"',
        'chmod 0 "$1"',
        'echo more >> "$1"',
        'mv "$1" "$1.gz"',
        'ln "$1" "$1.bak"',
        'mkdir -p "$1.d/inner"',
        'rm "$1"; mkdir "$1"',
        'ln -sf "$2" "$1"',
        'rm -r "${1%/*}"',
    ],
)
def test_what_a_child_does_to_its_input_is_undone(deed, tmp_path):
    (other := tmp_path / "other").write_text("other")
    script = f'cat "$1"; stat -c " %A %h" "$1"; ls "${{1%/*}}"; {deed}'
    with (
        open(tmp_path / "output", "a") as output,
        server(["sh", "-c", script, "sh", "@@", other], stdout=output) as forks,
    ):
        assert [forks.run(data).returncode for data in (b"longer", b"short")] == [0, 0]
    first, second = (tmp_path / "output").read_text().removeprefix("longer").split("short")
    assert first == second
    assert other.read_text() == "other"


def test_the_flags_of_standard_input_are_put_back():
    with server([deeds()]) as forks:
        assert forks.run(b"append").returncode == 0
        assert forks.run(b"exit").returncode == 4


@pytest.mark.parametrize("arguments", [[], ["@@"]], ids=str)
def test_a_fork_point_after_the_input_is_read_is_refused(arguments):
    with pytest.raises(ptcap.RecordingError, match=f"read its input before {FUNCTION}"):
        server([deeds(), *arguments], fork_at=FUNCTION)


def test_waiting_for_the_translator_is_no_hang():
    with server([deeds()], timeout=1) as forks:
        supervisor = psutil.Process(forks._runs.connection.client.pid)
        forks.run(b"")
        supervisor.suspend()
        threading.Timer(1.5, supervisor.resume).start()
        assert forks.run(b"abort").returncode == -signal.SIGABRT


def test_a_named_fork_point():
    with server([parser()], fork_at="read") as late, server([parser()]) as early:
        assert late.run(b"bug").returncode == -signal.SIGSEGV
        assert 0 < sum(late.run(b"hello").bitmap) < sum(early.run(b"hello").bitmap)


def test_a_persistent_child_makes_so_many_calls():
    with server([deeds()], persistent=FUNCTION, calls_per_child=5) as forks:
        for before, calls in ((0, 1), (3, 4), (7, 3)):
            for _ in range(before):
                forks.run(b"")
            assert forks.run(b"calls").returncode == calls
        assert forks.run(b"initialised").returncode == 1
        assert forks.run(b"overrun").returncode == -signal.SIGSEGV
        with pytest.raises(ptcap.UsageError, match="at most 16 MiB"):
            forks.run(bytes(17 << 20))


@pytest.mark.parametrize("options", [{}, {"persistent": FUNCTION}])
def test_record(options, tmp_path):
    with server([parser(), "@@"], **options) as forks:
        dull = forks.run(b"dull")
        session = forks.record(b"bug", output=tmp_path / "crash", lean=True)
        assert forks.run(b"dull") == dull
    assert (session.returncode, session.timed_out) == (-signal.SIGSEGV, False)
    assert not (session.path / "perf.data").exists()
    assert "planted" in ptcap_command("history", session.path).stdout


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"env": {"EARLY_THREAD": "1"}},
            ptcap.RecordingError,
            "threads before main.*fork_at=",
        ),
        ({"env": {"EARLY_EXIT": "1"}}, ptcap.RecordingError, "status 3 before it reached main"),
        ({"fork_at": "mian"}, ptcap.UsageError, "no function mian"),
        ({"backend": "perf"}, ptcap.UsageError, "cannot start perf"),
        ({"stdout": subprocess.PIPE}, ptcap.UsageError, "give it a file"),
    ],
)
def test_refusals(options, error, words):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(error, match=words):
        server([deeds()], **options)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_closed_server_says_so():
    with server([parser()]) as forks, pytest.raises(ptcap.UsageError, match="encode it"):
        forks.run("text")
    with pytest.raises(ptcap.UsageError, match="closed"):
        forks.run(b"")


def test_nothing_outlives_a_caller_that_is_killed():
    script = (
        f"import ptcap; forks = ptcap.ForkServer([{str(deeds())!r}], timeout=None);"
        "print(forks._input.path, flush=True); forks.run(b'hang with children')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        path = caller.stdout.readline().strip()
        while len(family := psutil.Process(caller.pid).children(recursive=True)) < 7:
            time.sleep(0.01)
        caller.kill()
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family):
        time.sleep(0.01)
    assert not os.path.exists(os.path.dirname(path))


def footprint():
    """Of this process and all below it: memory in MiB, descriptors, and how many they are."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    memory = sum(process.memory_info().rss for process in family) / 2**20
    return memory, sum(process.num_fds() for process in family), len(family)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("persistent", [None, FUNCTION])
def test_a_million_runs_leave_everything_flat(persistent):
    inputs = [*ENDS, *seeded_inputs(1000 - len(ENDS))]
    with server([deeds(), "@@"], persistent=persistent, cpu="auto") as forks:
        footprints = []
        for _ in range(1000):
            for data in inputs:
                assert forks.run(data).returncode == ENDS.get(data, 0) + (
                    data == b"descriptor" and not persistent  # main has opened the input
                )
            forks.run(b"exit")
            footprints.append(footprint())
    print(footprints[1], footprints[-1])
    assert footprints[-1][0] < footprints[1][0] + 2
    assert {counts[1:] for counts in footprints} == {footprints[0][1:]}
